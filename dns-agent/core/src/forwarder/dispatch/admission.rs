//! Decides whether a client's query is taken, held, or refused.
//!
//! Nothing queues for room here. A query that does not fit fails at once, so that the caller can
//! hand it back.

use std::time::Instant;

use super::{Events, Forwarder, Request, waiter_bytes};
use crate::forwarder::{
    attempt::{Failure, QuestionId},
    floods::{FLOOD_QUERIES, Verdict},
    shares::Origin,
};

/// A flood leaves this much of its origin's share for that origin's other queries.
const SPARED_BYTES: usize = 256 << 10;

impl<W> Forwarder<W> {
    /// Adds a waiter to a question, and opens that if it is new.
    pub fn ask(&mut self, mut request: Request<W>, now: Instant, events: &mut Events<W>) {
        let verdict = self.judge(&request, now);
        if let Err(failure) = self.take_waiting_room(&mut request, verdict, now) {
            events.push(request.into_failure(failure));
        } else if let Verdict::Hold(domain) | Verdict::HoldOrShed(domain) = verdict {
            self.floods.hold(domain, request);
        } else {
            if verdict == Verdict::Sample && !self.ids.contains_key(&request.key) {
                self.open_sample(&request, now);
            }
            self.join(request, now, events);
        }
        self.poll(now, events);
    }

    fn judge(&mut self, Request { key, waiter, .. }: &Request<W>, now: Instant) -> Verdict {
        match self.ids.get(key) {
            Some(&id) if self.is_flooded(id, now) => {
                match self.floods.count_origin(id, waiter.origin, now) {
                    Verdict::Shed => Verdict::JoinOrShed,
                    verdict => verdict,
                }
            }
            Some(_) => Verdict::Ask,
            None => self.floods.judge(&self.domains_of(key), waiter.origin, now),
        }
    }

    fn take_waiting_room(
        &mut self,
        Request { key, waiter, may_be_declined, .. }: &mut Request<W>,
        verdict: Verdict,
        now: Instant,
    ) -> Result<(), Failure> {
        let bytes = waiter_bytes(key);
        match verdict {
            Verdict::Shed => Err(Failure::Flood),
            Verdict::Ask if *may_be_declined => Err(Failure::Overload),
            Verdict::HoldOrShed(_) | Verdict::JoinOrShed
                if !self.waiter_shares.has_room(waiter.origin, bytes + SPARED_BYTES) =>
            {
                Err(Failure::Flood)
            }
            _ if self.waiter_shares.try_take(waiter.origin, bytes) => Ok(()),
            Verdict::Sample => {
                let domains = self.domains_of(key);
                // Held queries may fill their origin's share, and only a sample can free them.
                if self.floods.is_holding(&domains)
                    && self.waiter_shares.try_take(Origin::Agent, bytes)
                {
                    waiter.origin = Origin::Agent;
                    return Ok(());
                }
                self.floods.drop_evidence(&domains, now);
                Err(Failure::Overload)
            }
            _ => Err(Failure::Overload),
        }
    }

    fn is_flooded(&self, id: QuestionId, now: Instant) -> bool {
        let open = &self.open[&id];
        open.waiters.len() >= FLOOD_QUERIES
            && Some(open.timers.age(now)) >= self.usual_time(open.parent)
    }

    /// The agent does not see the answers to queries that it hands back. So a sample is sent even
    /// if its origin has no room, and without samples nothing is shed.
    fn open_sample(&mut self, Request { key, query_id, waiter, .. }: &Request<W>, now: Instant) {
        let domains = self.domains_of(key);
        if self.open_question(key, *query_id, waiter.origin, now).is_none()
            && self.floods.needs_sample(&domains, now)
            && self.open_question(key, *query_id, Origin::Agent, now).is_none()
        {
            self.floods.drop_evidence(&domains, now);
        }
    }
}
