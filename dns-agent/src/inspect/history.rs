//! Keeps the last minute of the counters, so that `status` can give rates and not only totals.

use std::{
    collections::{BTreeMap, VecDeque},
    io,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::{Duration, Instant},
};

use dns_common::{
    verdict::{Outcome, Tally, Verdict},
    wire::flag::RCODE,
};
use hickory_proto::op::ResponseCode;
use reflex_core::{resolver::ReplySource, wire::text};
use strum::VariantArray;
use tokio::time::sleep;

use crate::{control::Recent, observe::Telemetry};

const INTERVAL: Duration = Duration::from_secs(5);
const SAMPLES: usize = 12;
/// What is happening now is judged on at least this much time and, where the last minute has them,
/// this many lookups.
const MIN_SPAN: Duration = Duration::from_secs(10);
const MIN_LOOKUPS: u64 = 20;
const RCODES: usize = RCODE as usize + 1;

/// Queries to served addresses and to `--listen`, either since the start or over some span.
#[derive(Clone, Copy, Debug, Default)]
pub struct Counts {
    pub span: Duration,
    pub in_kernel: u64,
    /// Steered or passed, so that their replies are not Reflex's.
    pub left_alone: u64,
    /// Those of them that the agent would have taken, had it kept up.
    pub bypassed: u64,
    pub by_source: [u64; ReplySource::VARIANTS.len()],
    /// The replies of the kernel and of the agent.
    pub by_rcode: [u64; RCODES],
    pub slow: u64,
}

impl Counts {
    fn read(Telemetry { metrics, counters, .. }: &Telemetry, span: Duration) -> Self {
        use Outcome::*;
        let mut by_rcode: [_; RCODES] =
            std::array::from_fn(|code| metrics.replies_with(ResponseCode::from_low(code as u8)));
        let by_source = std::array::from_fn(|at| metrics.replies_from(ReplySource::VARIANTS[at]));
        let [affirmed, denied] = [Tally::Affirmed, Tally::Denied].map(|it| counters.tally(it));
        by_rcode[usize::from(ResponseCode::NoError.low())] += affirmed;
        by_rcode[usize::from(ResponseCode::NXDomain.low())] += denied;
        let is_left_alone = |outcome: &Outcome| {
            matches!(outcome.verdict(), Verdict::Steer | Verdict::Pass)
                && !matches!(outcome, PassNotServed | PassFromAgent | PassSource)
        };
        let steered = [SteerPuntBudget, SteerRingFull, SteerLeaseLapsed];
        let passed = [PassPuntBudget, PassRingFull, PassLeaseLapsed];
        Self {
            span,
            in_kernel: affirmed + denied,
            left_alone: counters.sum(Outcome::ALL.iter().copied().filter(is_left_alone)),
            bypassed: counters.sum(steered.into_iter().chain(passed)),
            by_source,
            by_rcode,
            slow: metrics.slow_replies(),
        }
    }

    fn since(&self, earlier: &Self) -> Self {
        let less = u64::saturating_sub;
        Self {
            span: self.span.saturating_sub(earlier.span),
            in_kernel: less(self.in_kernel, earlier.in_kernel),
            left_alone: less(self.left_alone, earlier.left_alone),
            bypassed: less(self.bypassed, earlier.bypassed),
            by_source: std::array::from_fn(|at| less(self.by_source[at], earlier.by_source[at])),
            by_rcode: std::array::from_fn(|at| less(self.by_rcode[at], earlier.by_rcode[at])),
            slow: less(self.slow, earlier.slow),
        }
    }

    pub fn from(&self, source: ReplySource) -> u64 {
        self.by_source[source as usize]
    }

    fn in_agent(&self) -> u64 {
        self.by_source.iter().sum()
    }

    pub fn queries(&self) -> u64 {
        self.in_kernel + self.left_alone + self.in_agent()
    }

    /// The queries that the agent has needed a server or its cache for.
    pub fn lookups(&self) -> u64 {
        self.in_agent() - self.from(ReplySource::Zone)
    }

    /// The queries of which Reflex knows what the client got.
    fn finished(&self) -> u64 {
        self.in_kernel + self.in_agent() - self.from(ReplySource::HandedBack)
    }

    /// The counters are not read at one instant, so the difference alone may be a little too high.
    fn unanswered(&self) -> u64 {
        let without_rcode = self.finished().saturating_sub(self.by_rcode.iter().sum());
        without_rcode.min(self.from(ReplySource::Failed))
    }

    /// SERVFAIL, REFUSED and no reply. Other errors are about the query itself.
    pub fn failed(&self) -> u64 {
        let with = |code: ResponseCode| self.by_rcode[usize::from(code.low())];
        with(ResponseCode::ServFail) + with(ResponseCode::Refused) + self.unanswered()
    }

    pub fn summary(&self) -> Recent {
        let share =
            |part: u64, whole: u64| (whole > 0).then(|| (part as f64 / whole as f64).min(1.0));
        let mut rcodes = BTreeMap::new();
        for (code, count) in (0..).zip(self.by_rcode).filter(|&(_, count)| count > 0) {
            let name = text::rcode(ResponseCode::from_low(code));
            *rcodes.entry(name.to_owned()).or_default() += count;
        }
        let seconds = self.span.as_secs_f64();
        Recent {
            seconds,
            queries: self.queries(),
            queries_per_second: self.queries() as f64 / seconds.max(1.0),
            kernel_share: share(self.in_kernel, self.queries()),
            failure_share: share(self.failed(), self.finished()),
            rcodes,
            unanswered: self.unanswered(),
            slow: self.slow,
            stale: self.from(ReplySource::Stale),
            handed_back: self.from(ReplySource::HandedBack),
        }
    }
}

pub struct History {
    started_at: Instant,
    telemetry: Arc<Telemetry>,
    /// Totals, the newest first. It is never empty.
    samples: Mutex<VecDeque<Counts>>,
}

pub struct Spans {
    pub last_minute: Counts,
    /// The shortest span that says what is happening now. On a busy node a problem thus shows, and
    /// goes, within seconds.
    pub latest: Counts,
}

impl History {
    pub fn new(started_at: Instant, telemetry: Arc<Telemetry>) -> Self {
        Self { started_at, telemetry, samples: Mutex::new([Counts::default()].into()) }
    }

    fn samples(&self) -> MutexGuard<'_, VecDeque<Counts>> {
        self.samples.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn totals(&self) -> Counts {
        Counts::read(&self.telemetry, self.started_at.elapsed())
    }

    pub async fn record(self: Arc<Self>) -> io::Result<()> {
        loop {
            sleep(INTERVAL).await;
            add_sample(&mut self.samples(), self.totals());
        }
    }

    pub fn spans(&self) -> Spans {
        spans(&self.samples(), &self.totals())
    }
}

fn add_sample(samples: &mut VecDeque<Counts>, totals: Counts) {
    samples.truncate(SAMPLES - 1);
    samples.push_front(totals);
}

fn spans(samples: &VecDeque<Counts>, totals: &Counts) -> Spans {
    let mut spans = samples.iter().map(|earlier| totals.since(earlier));
    let last_minute = spans.next_back().unwrap_or_default();
    let latest = spans.find(|it| it.span >= MIN_SPAN && it.lookups() >= MIN_LOOKUPS);
    Spans { last_minute, latest: latest.unwrap_or(last_minute) }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The spans after intervals in which this many lookups were answered, and this many were not.
    fn after(intervals: &[(u64, u64)]) -> Spans {
        let mut totals = Counts::default();
        let mut samples = VecDeque::from([totals]);
        for (answered, unanswered) in intervals {
            add_sample(&mut samples, totals);
            totals.span += INTERVAL;
            totals.by_source[ReplySource::Backend as usize] += answered;
            totals.by_rcode[0] += answered;
            totals.by_source[ReplySource::Failed as usize] += unanswered;
        }
        assert!(samples.len() <= SAMPLES);
        spans(&samples, &totals)
    }

    #[test]
    fn rates_cover_the_last_minute_alone() {
        let recent = after(&[[(0, 500); 30], [(45, 5); 30]].concat()).last_minute.summary();
        assert_eq!((recent.seconds, recent.queries_per_second), (60.0, 10.0));
        assert_eq!((recent.failure_share, recent.unanswered), (Some(0.1), 60));
        assert_eq!(recent.rcodes, [("NOERROR".to_owned(), 540)].into());
        assert_eq!(after(&[(0, 0); 3]).last_minute.summary().failure_share, None);
    }

    #[test]
    fn failures_are_over_within_seconds_on_a_busy_node_and_within_a_minute_on_a_quiet_one() {
        let busy = after(&[(0, 100), (100, 0), (100, 0)]);
        assert_eq!((busy.latest.failed(), busy.last_minute.failed()), (0, 100));
        let quiet = |count| after(&[vec![(0, 5)], vec![(1, 0); count]].concat()).latest.failed();
        assert_eq!([quiet(SAMPLES - 1), quiet(SAMPLES)], [5, 0]);
    }
}
