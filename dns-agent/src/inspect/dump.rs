//! Serves `dump`. It reads the kernel's maps themselves, and not the agent's list of their records.

use std::io;

use dns_common::record::PROOF_TYPE;
use reflex_core::wire::text;
use reflex_kernel::monotonic_ns;
use tokio::sync::mpsc;

use super::inspector::{Inspector, Response};
use crate::control::{DumpedRecord, ReplyText};

pub async fn dump(inspector: &Inspector, response: &mut Response) -> io::Result<()> {
    let reader = inspector.read_engine(|engine| engine.records.maps().reader()).await;
    let reader = match reader.and_then(|opened| opened.map_err(|error| error.to_string())) {
        Ok(reader) => reader,
        Err(why) => return response.send::<()>(Err(why)).await,
    };
    let (sender, mut records) = mpsc::channel(256);
    tokio::task::spawn_blocking(move || {
        let mut decoded = reader.records().filter_map(|record| record.decode(monotonic_ns()));
        decoded.all(|record| sender.blocking_send(record).is_ok())
    });
    while let Some((question, reply, ttl)) = records.recv().await {
        let (kind, qtype) = match ttl {
            _ if u16::from(question.qtype) == PROOF_TYPE => ("proof", "ANY".to_owned()),
            Some(0) => continue,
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
