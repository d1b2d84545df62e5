//! Finds servers that forward back to this agent, by asking them a name that nobody else knows.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use hickory_proto::rr::RecordType;

use super::Server;
use crate::wire::{Name, Question};

/// Between two such questions to one server.
const INTERVAL: Duration = Duration::from_secs(30);

struct Tracer {
    name: Name,
    sent_at: Instant,
    came_back: bool,
}

#[derive(Default)]
pub struct Loops(HashMap<Server, Tracer>);

impl Loops {
    /// When a looping server may be tried again.
    pub fn due_at(&self, server: Server) -> Option<Instant> {
        self.0.get(&server).map(|tracer| tracer.sent_at + INTERVAL)
    }

    /// A question to send, unless one was sent lately.
    pub fn trace(
        &mut self,
        server: Server,
        zone: &Name,
        nonce: u64,
        now: Instant,
    ) -> Option<Question> {
        if self.due_at(server).is_some_and(|at| now < at) {
            return None;
        }
        let name = zone.under(&format!("{nonce:016x}.reflex-loop")).unwrap_or_default();
        self.0.insert(server, Tracer { name: name.clone(), sent_at: now, came_back: false });
        Some(Question::new(name, RecordType::HINFO))
    }

    /// The server that this question was sent to, if it is one of the agent's own.
    pub fn catch(&mut self, question: &Question) -> Option<Server> {
        let is_sent =
            |tracer: &Tracer| question.qtype == RecordType::HINFO && tracer.name == question.name;
        let (server, tracer) = self.0.iter_mut().find(|(_, tracer)| is_sent(tracer))?;
        tracer.came_back = true;
        Some(*server)
    }

    pub fn came_back(&self, server: Server) -> bool {
        self.0.get(&server).is_some_and(|tracer| tracer.came_back)
    }

    pub fn keep_only(&mut self, servers: &[Server]) {
        self.0.retain(|server, _| servers.contains(server));
    }
}
