//! Finds servers that forward back to this agent, by asking them a name that nobody else knows.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use hickory_proto::rr::RecordType;

use crate::{
    upstream::Upstream,
    wire::{Name, Question},
};

/// The time between two loop probes to one server.
const INTERVAL: Duration = Duration::from_secs(30);

const LOOP_LABEL: &str = "reflex-loop";

pub fn is_loop_probe(question: &Question) -> bool {
    question.qtype == RecordType::HINFO && question.name.labels().nth(1) == Some(LOOP_LABEL)
}

struct LoopProbe {
    name: Name,
    sent_at: Instant,
    came_back: bool,
}

#[derive(Default)]
pub struct LoopDetector(HashMap<Upstream, LoopProbe>);

impl LoopDetector {
    /// When a looping server may be tried again.
    pub fn due_at(&self, server: Upstream) -> Option<Instant> {
        self.0.get(&server).map(|probe| probe.sent_at + INTERVAL)
    }

    /// A question to send, unless one was sent lately.
    pub fn next_probe(
        &mut self,
        server: Upstream,
        zone: &Name,
        nonce: u64,
        now: Instant,
    ) -> Option<Question> {
        if self.due_at(server).is_some_and(|at| now < at) {
            return None;
        }
        let name = zone.under(&format!("{nonce:016x}.{LOOP_LABEL}")).unwrap_or_default();
        self.0.insert(server, LoopProbe { name: name.clone(), sent_at: now, came_back: false });
        Some(Question::new(name, RecordType::HINFO))
    }

    /// The server that this question was sent to, if it is one of the agent's own.
    pub fn catch(&mut self, question: &Question) -> Option<Upstream> {
        let is_sent =
            |probe: &LoopProbe| question.qtype == RecordType::HINFO && probe.name == question.name;
        let (server, probe) = self.0.iter_mut().find(|(_, probe)| is_sent(probe))?;
        probe.came_back = true;
        Some(*server)
    }

    pub fn came_back(&self, server: Upstream) -> bool {
        self.0.get(&server).is_some_and(|probe| probe.came_back)
    }

    pub fn retain(&mut self, servers: &[Upstream]) {
        self.0.retain(|server, _| servers.contains(server));
    }
}
