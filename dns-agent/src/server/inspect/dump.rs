//! Reads the maps of records themselves, and not the agent's books on them.

use std::io;

use dns_common::record::PROOF_TYPE;
use tokio::sync::mpsc;

use super::{Inspector, Response};
use crate::{
    control::{Reply, Stored},
    kernel::monotonic_ns,
    wire::text,
};

impl Inspector {
    pub(super) async fn dump(&self, response: &mut Response) -> io::Result<()> {
        let shelves = self.look(|engine| engine.table.shelves().try_clone()).await;
        let shelves = match shelves.and_then(|it| it.map_err(|error| error.to_string())) {
            Ok(shelves) => shelves,
            Err(why) => return response.send::<()>(Err(why)).await,
        };
        let (sender, mut records) = mpsc::channel(256);
        tokio::task::spawn_blocking(move || {
            let decoded = shelves.contents().filter_map(|record| record.decode(monotonic_ns()));
            decoded.map(|it| sender.blocking_send(it)).all(|sent| sent.is_ok())
        });
        while let Some((question, reply, ttl)) = records.recv().await {
            let (kind, qtype) = match ttl {
                _ if u16::from(question.qtype) == PROOF_TYPE => ("proof", "ANY".to_owned()),
                Some(0) => continue,
                Some(_) => ("hot", text::qtype(question.qtype)),
                None => ("record", text::qtype(question.qtype)),
            };
            let (name, reply) = (question.name.to_string(), Reply::new(&reply, ttl));
            response.send(Ok(Stored { name, r#type: qtype, kind: kind.to_owned(), reply })).await?;
        }
        response.send(Ok(None::<Stored>)).await
    }
}
