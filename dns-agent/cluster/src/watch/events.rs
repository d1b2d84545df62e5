//! Follows one watch request to its end, and probes etcd beside it.

use std::{
    ops::RangeInclusive,
    time::{Duration, Instant},
};

use backon::BackoffBuilder;
use reflex_core::model::StoreEvent;
use tokio::time::{sleep_until, timeout_at};
use tracing::debug;

use super::{BACKOFF, Probes, STEADY, Session, Stop, Watch};
use crate::{
    client::{Client, Error},
    evidence::{Position, Probe, is_older},
    requests::{self, Event, EventType, Events},
    target::Selection,
    update::LIVE_FOR,
};

/// How long the watches of kinds outside the zone last, as in client-go.
const LONG_SECONDS: RangeInclusive<u64> = 300..=600;
const OVERDUE: Duration = Duration::from_secs(5);

impl Watch {
    pub(super) async fn watch(
        &mut self,
        session: &Session,
        selection: &Selection,
        mut position: Position,
        probes: &mut Probes,
    ) -> Result<(), Stop> {
        let seconds = match self.kind.is_zone_input() {
            true => self.evidence.next_watch_seconds(Instant::now()),
            false => rand::random_range(LONG_SECONDS),
        };
        if self.evidence.needs_early_probe(seconds) && !self.is_throttled {
            self.schedule_probe(Instant::now(), session, selection, &position, probes);
        }
        let opening =
            Events::open(&session.client, self.kind, selection, &position.version, seconds);
        let (asked_at, mut events) = self.request(session, opening).await?;
        let started_at = Instant::now();
        let length = Duration::from_secs(seconds);
        if !self.kind.is_zone_input() {
            self.send_current(Some(started_at + length + LIVE_FOR)).await;
        } else if let Some(at) = self.evidence.note_watch(asked_at, started_at, seconds) {
            self.schedule_probe(at, session, selection, &position, probes);
        }
        let mut idle_since = started_at;
        let result = loop {
            let deadline = (started_at + length).max(idle_since) + OVERDUE;
            let until = tokio::select! {
                biased;
                Some(Ok(result)) = probes.join_next() => self.take_probe(result, &position)?,
                event = timeout_at(deadline.into(), events.next()) => match event {
                    Ok(Ok(Some(event))) => {
                        let is_change = event.r#type != EventType::Bookmark;
                        self.take_event(event, &mut position).await;
                        if is_change {
                            idle_since = Instant::now();
                        }
                        self.evidence.note_position(&position)
                    }
                    Ok(Ok(None)) if started_at.elapsed() >= length / 2 => break Ok(()),
                    Ok(Ok(None)) => break Err(Error::Ended),
                    Ok(Err(error)) => break Err(error),
                    Err(elapsed) => break Err(elapsed.into()),
                },
            };
            self.send_current(until).await;
        };
        if started_at.elapsed() >= STEADY {
            self.backoff = BACKOFF.build();
            self.is_throttled = false;
            self.has_reported_failure = false;
        }
        result?;
        let until = self.evidence.note_end(&position, idle_since, Instant::now());
        self.send_current(until).await;
        Ok(())
    }

    /// Does nothing while another probe is out.
    fn schedule_probe(
        &self,
        at: Instant,
        session: &Session,
        selection: &Selection,
        position: &Position,
        probes: &mut Probes,
    ) {
        if let Some(probed) = selection.for_probe(self.kind).filter(|_| probes.is_empty()) {
            let at = at.max(self.next_probe_at);
            probes.spawn(probe_at(at, session.client.clone(), probed, position.version.clone()));
        }
    }

    /// The position moves only after the event is sent, because this future may be dropped at any
    /// `await`.
    async fn take_event(&mut self, event: Event, position: &mut Position) {
        let (change, growth): (fn(_) -> _, _) = match event.r#type {
            EventType::Added => (StoreEvent::Put, 1),
            EventType::Deleted => (StoreEvent::Deleted, -1),
            _ => (StoreEvent::Put, 0),
        };
        self.send_event(event.object.map(change)).await;
        position.count = position.count.saturating_add_signed(growth);
        if !event.version.is_empty() {
            position.version = event.version;
        }
        self.position = Some(position.clone());
    }

    /// A probe that fails leaves the watch open: it may be of use until there is a better server.
    fn take_probe(
        &mut self,
        result: Result<Probe, Stop>,
        position: &Position,
    ) -> Result<Option<Instant>, Stop> {
        match result {
            Ok(probe) => Ok(self.evidence.note_probe(probe, position)),
            Err(Stop::ServerFailed(error)) if !Self::is_fatal(&error) => {
                debug!("the probe of {} failed: {error}", self.kind.resource());
                self.evidence.note_probe_failure();
                if let Some(wait) = error.retry_after() {
                    self.next_probe_at = Instant::now() + wait;
                }
                self.note_if_busy(&error);
                Ok(None)
            }
            Err(stop) => Err(stop),
        }
    }
}

/// `seen` is a version that the agent has received by now, so etcd cannot be behind it.
async fn probe_at(
    at: Instant,
    client: Client,
    probed: Selection,
    seen: String,
) -> Result<Probe, Stop> {
    sleep_until(at.into()).await;
    let probe = requests::probe(&client, &probed).await?;
    if is_older(&probe.version, &seen) == Some(true) { Err(Stop::EtcdRestored) } else { Ok(probe) }
}
