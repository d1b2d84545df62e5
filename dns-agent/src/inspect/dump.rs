//! Serves `dump`. It reads the kernel's maps themselves, and not the agent's list of their records.

use std::io;

use dns_common::record::PROOF_TYPE;
use reflex_core::wire::text;
use reflex_kernel::monotonic_ns;
use tokio::sync::mpsc;

use super::inspector::{Inspector, Response};
use crate::{
    control::{DumpedRecord, ReplyText},
    engine::EngineView,
};

pub async fn dump(inspector: &Inspector, response: &mut Response) -> io::Result<()> {
    let open = |engine: EngineView| Ok((engine.records.maps().reader()?, engine.records.seed()));
    let opened = inspector.read_engine(open).await;
    let (reader, seed) = match opened.and_then(|it: io::Result<_>| it.map_err(|it| it.to_string()))
    {
        Ok(opened) => opened,
        Err(why) => return response.send::<()>(Err(why)).await,
    };
    let (sender, mut records) = mpsc::channel(256);
    tokio::task::spawn_blocking(move || {
        let mut decoded = reader.records().filter_map(|record| {
            let (question, reply, ttl) = record.decode(monotonic_ns())?;
            Some((record.is_shortcut(seed, &question), question, reply, ttl))
        });
        decoded.all(|record| sender.blocking_send(record).is_ok())
    });
    while let Some((is_shortcut, question, reply, ttl)) = records.recv().await {
        let (kind, qtype) = match ttl {
            _ if u16::from(question.qtype) == PROOF_TYPE => ("proof", "ANY".to_owned()),
            Some(0) => continue,
            Some(_) if is_shortcut => ("shortcut", text::qtype(question.qtype)),
            Some(_) => ("hot", text::qtype(question.qtype)),
            None => ("record", text::qtype(question.qtype)),
        };
        let record = DumpedRecord {
            name: question.name.to_string(),
            r#type: qtype,
            kind: kind.to_owned(),
            reply: ReplyText::new(&reply, ttl),
        };
        response.send(Ok(record)).await?;
    }
    response.send(Ok(None::<DumpedRecord>)).await
}
