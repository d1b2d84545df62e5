//! The thread that reads the kernel's traces. It pairs queries with their replies, and passes them on
//! to the tracer and to a trial.

use std::{
    io,
    sync::Arc,
    time::{Duration, Instant},
};

use dns_common::verdict::{AnyHook, Outcome, Tally, Verdict};
use reflex_core::{
    desired::{DesiredState, Mode},
    event::Handler,
    hooks::HookStatus,
    traces::{Pairing, Passed},
    trial::STALL,
};
use reflex_kernel::{AsyncRing, Ring, TraceClock, read_trace};
use tokio::{
    sync::{mpsc, oneshot},
    time::sleep,
};

use super::{telemetry::Telemetry, tracer::HandedBack};

/// It pauses after each batch. That saves a wake-up for each packet, and bounds what a flood costs.
const BATCH: usize = 1024;
const PAUSE: Duration = Duration::from_millis(2);
/// While queries wait for replies, it looks at least this often.
const TICK: Duration = Duration::from_millis(100);
/// The engine judges a trial's queries, so it gets few at a time, and no more than this in a second.
const TRIAL_BATCH: usize = 64;
const TRIAL_RATE: usize = 20_000;
pub const TRIAL_BACKLOG: usize = 128;

/// Queries to cluster DNS that have passed in observe mode.
pub struct Observed {
    pub queries: Vec<Passed>,
    /// How many others have been left out since the last batch.
    pub missed: u64,
    /// When a query was sent that has stalled, and still has no reply.
    pub overdue_since: Option<Instant>,
}

pub struct TraceReader {
    telemetry: Arc<Telemetry>,
    handed_back: mpsc::Receiver<HandedBack>,
    engine: mpsc::Sender<Observed>,
    pairing: Pairing,
    /// The kernel's count of the packets that found no room in the ring.
    untraced: u64,
    ticked_at: Instant,
    missed_by_trial: u64,
    /// When the current second began, and how many queries the trial may still be given in it.
    allowance: (Instant, usize),
}

impl TraceReader {
    pub fn new(
        telemetry: Arc<Telemetry>,
        handed_back: mpsc::Receiver<HandedBack>,
        engine: mpsc::Sender<Observed>,
    ) -> Self {
        let now = Instant::now();
        Self {
            telemetry,
            handed_back,
            engine,
            pairing: Pairing::default(),
            untraced: 0,
            ticked_at: now,
            missed_by_trial: 0,
            allowance: (now, TRIAL_RATE),
        }
    }

    /// When `stop` closes, it reports all that is left, and returns.
    pub async fn run(mut self, ring: Ring, mut stop: oneshot::Receiver<()>) -> io::Result<()> {
        let mut ring = AsyncRing::new(ring)?;
        let mut switch = self.telemetry.tracer.switch.subscribe();
        loop {
            let is_empty = self.read(&mut ring);
            sleep(PAUSE).await;
            let is_on = *switch.borrow_and_update();
            tokio::select! {
                biased;
                _ = &mut stop => break,
                () = std::future::ready(()), if !is_empty => {}
                ready = ring.wait() => ready?,
                _ = switch.changed() => {}
                () = sleep(TICK), if is_on || self.pairing.oldest().is_some() => {}
            }
        }
        // The hooks are gone, so the ring does not fill again.
        while !self.read(&mut ring) {}
        self.count_losses(Instant::now());
        self.pairing.finish(&mut |query| self.telemetry.tracer.publish(query.event));
        Ok(())
    }

    /// Returns whether the ring is empty now.
    fn read(&mut self, ring: &mut AsyncRing) -> bool {
        let (clock, now) = (TraceClock::now(), Instant::now());
        let mut packets = Vec::new();
        let is_empty = ring.read_now(BATCH, |item| packets.extend(read_trace(item, clock)));
        let telemetry = self.telemetry.clone();
        let hooks = || telemetry.hooks.borrow();
        let mut finished = Vec::new();
        let mut done = |query| finished.push(query);
        // The engine has sent word of each hand-back before the packets of it were traced.
        while let Ok(handed_back) = self.handed_back.try_recv() {
            match handed_back {
                HandedBack::Query(query) => self.pairing.wait_for(query, &mut done),
                HandedBack::Packet(packet) => self.pairing.take(&packet, &hooks(), &mut done),
            }
        }
        packets.iter().for_each(|packet| self.pairing.take(packet, &hooks(), &mut done));
        let desired = telemetry.desired.borrow().clone();
        let mut overdue_since = None;
        if now >= self.ticked_at + TICK {
            self.ticked_at = now;
            let lost = self.count_losses(now);
            if desired.mode == Mode::Observe {
                self.missed_by_trial += lost;
            }
            if desired.mode != Mode::Observe && !telemetry.tracer.is_on() {
                self.pairing.finish(&mut drop);
            }
            let read_until = packets.last().filter(|_| !is_empty).map_or(now, |last| last.at);
            self.pairing.expire(&hooks(), read_until, &mut done);
            overdue_since = self.pairing.oldest().filter(|&at| read_until > at + STALL);
        }
        if desired.mode == Mode::Observe {
            let is_wanted = |query: &&Passed| is_for_trial(query, &hooks(), &desired);
            self.send_to_trial(finished.iter().filter(is_wanted).collect(), overdue_since, now);
        }
        finished.into_iter().for_each(|query| telemetry.tracer.publish(query.event));
        is_empty
    }

    /// Returns how many packets have found no room in the ring since the last call.
    fn count_losses(&mut self, now: Instant) -> u64 {
        let untraced = self.telemetry.counters.tally(Tally::Untraced);
        let lost = untraced.saturating_sub(self.untraced);
        if lost > 0 {
            self.untraced = untraced;
            self.pairing.note_loss(now);
            self.telemetry.tracer.count_missed(lost);
        }
        lost
    }

    fn send_to_trial(
        &mut self,
        queries: Vec<&Passed>,
        mut overdue_since: Option<Instant>,
        now: Instant,
    ) {
        if now >= self.allowance.0 + Duration::from_secs(1) {
            self.allowance = (now, TRIAL_RATE);
        }
        let (taken, left_out) = queries.split_at(queries.len().min(self.allowance.1));
        self.allowance.1 -= taken.len();
        self.missed_by_trial += left_out.len() as u64;
        let has_news = overdue_since.is_some() || self.missed_by_trial > 0;
        let none = (taken.is_empty() && has_news).then_some(taken);
        for batch in taken.chunks(TRIAL_BATCH).chain(none) {
            match self.engine.try_reserve() {
                Ok(slot) => slot.send(Observed {
                    queries: batch.iter().copied().cloned().collect(),
                    missed: std::mem::take(&mut self.missed_by_trial),
                    overdue_since: overdue_since.take(),
                }),
                Err(_) => self.missed_by_trial += batch.len() as u64,
            }
        }
    }
}

/// Whether it has passed to cluster DNS, from a client that would be served.
fn is_for_trial(query: &Passed, hooks: &HookStatus, desired: &DesiredState) -> bool {
    use Outcome::{PassFromAgent, PassNoPermit, PassNotServed, PassSource};
    let server = &query.event.destination;
    match query.event.handler {
        Handler::Kernel(_, PassNotServed | PassFromAgent | PassSource | PassNoPermit) => false,
        Handler::Kernel(_, outcome) => outcome.verdict() == Verdict::Pass,
        Handler::Connection(hook) => {
            let is_behind_nat = hook == AnyHook::Node || hooks.balances_in_socket;
            let is_to_cluster_dns = hooks.served.contains(server)
                || hooks.node_caches.contains(server)
                || is_behind_nat && desired.hooks.backends.contains(server);
            is_to_cluster_dns && hooks.interfaces.contains_key(&query.link)
        }
        Handler::Agent(..) => false,
    }
}
