//! Finds the domains that are asked far more than real workloads ask, and that answer nothing.
//!
//! Only those are shed, and only for the origins that flood them. A flood begins just like a burst
//! of slow names, and a small backend is full before the two can be told apart. So a burst that has
//! had no answer is held until it ends or gets an answer. One that is large enough to be a flood is
//! held until the domain has been silent for too long, and until then only what has no room is shed.

use std::{
    collections::{HashMap, VecDeque},
    time::{Duration, Instant},
};

use dns_common::hash::name_hash;
use quick_cache::unsync;

use super::{attempt::DEADLINE, shares::Origin};
use crate::wire::Name;

/// How many of the domains above a name are watched, from the registered one down.
const MAX_DOMAINS: usize = 4;
/// More than 5,000 a second.
const BURST: Rate = Rate { interval: Duration::from_micros(200), excess: 32 };
/// More than 400 a second, for so long that 4,096 have piled up.
const FLOOD: Rate = Rate { interval: Duration::from_micros(2500), excess: FLOOD_QUERIES as u32 };
pub const FLOOD_QUERIES: usize = 4096;
/// An origin that asks a domain for under 100 names a second is never held or shed.
const HEAVY: Rate = Rate { interval: Duration::from_millis(10), excess: 32 };
/// What is still sent for one that asks for more. An answer to one of these ends the shedding.
const SAMPLES: Rate = Rate { interval: Duration::from_millis(250), excess: 8 };
/// A domain that has been asked this recently can do without a sample for which there is no room.
const MAX_SAMPLE_GAP: Duration = Duration::from_secs(1);
const ORIGINS: usize = 1024;
/// A domain's questions are not counted for this long after it has answered.
const GRACE: Duration = Duration::from_millis(100);
/// A burst has ended once it has paused for this long, and for as long again as it has lasted.
const PAUSE: Duration = Duration::from_millis(20);
/// A burst that never pauses has proved to be a flood by then.
const MAX_HOLD: Duration = Duration::from_secs(1);
/// Held queries leave in batches, so that they are no harder on a backend than when they came.
const BATCH: usize = 16;
const BATCH_INTERVAL: Duration = Duration::from_millis(1);

/// A leaky bucket, whose state is the time at which it will be empty.
struct Rate {
    interval: Duration,
    excess: u32,
}

impl Rate {
    fn is_exceeded(&self, empty_at: Instant, now: Instant) -> bool {
        empty_at >= now + self.interval * self.excess
    }

    /// The bucket holds only a little more than `excess`, so it soon falls below that again.
    fn count(&self, empty_at: &mut Instant, now: Instant) -> bool {
        let full_at = now + self.interval * (self.excess + self.excess.min(256));
        *empty_at = (now.max(*empty_at) + self.interval).min(full_at);
        self.is_exceeded(*empty_at, now)
    }
}

/// The hashes of the domains above a name, the deepest first. A public suffix, such as `com` or
/// `co.uk`, is left out: it is no evidence about the domains in it.
pub struct Domains(Vec<u64>);

impl Domains {
    pub fn of(name: &Name, seed: u64) -> Self {
        let text = name.as_str().as_bytes();
        let suffix_len = psl::suffix(text).map_or(1, |suffix| suffix.as_bytes().len());
        let below_suffix = &name.as_str()[..text.len().saturating_sub(suffix_len + 1)];
        let dots = below_suffix.rmatch_indices('.');
        let hashes = dots.map(|(at, _)| name_hash(seed, &text[at + 1..]));
        let mut hashes = Vec::from_iter(hashes.take(MAX_DOMAINS));
        hashes.reverse();
        Self(hashes)
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Verdict {
    Ask,
    /// Ask even without room, because nothing else may show whether this domain answers.
    Sample,
    /// Pass the query to `Floods::hold`, with this domain.
    Hold(u64),
    /// As `Hold` if there is room, and otherwise as `Shed`.
    HoldOrShed(u64),
    /// Wait for a question that is open already if there is room, and otherwise as `Shed`.
    JoinOrShed,
    Shed,
}

struct Domain {
    open_questions: usize,
    asked_at: Instant,
    counts_from: Instant,
    burst: Instant,
    flood: Instant,
}

#[derive(Clone, Copy)]
struct OriginRates {
    queries: Instant,
    samples: Instant,
}

struct Hold<Q> {
    queries: VecDeque<Q>,
    began_at: Instant,
    due_at: Instant,
    /// If so, the queries are shed when they are due, unless the domain answers first.
    is_flood: bool,
    /// It is set once the queries have begun to leave.
    verdict: Option<Verdict>,
}

impl<Q> Hold<Q> {
    fn new(now: Instant) -> Self {
        Self {
            queries: VecDeque::new(),
            began_at: now,
            due_at: now,
            is_flood: false,
            verdict: None,
        }
    }
}

/// `Q` is a query that is held.
pub struct Floods<Q> {
    /// A domain is known only while it has a question open.
    domains: HashMap<u64, Domain>,
    holds: HashMap<u64, Hold<Q>>,
    origins: unsync::Cache<(u64, Origin), OriginRates>,
}

impl<Q> Floods<Q> {
    pub fn new() -> Self {
        let origins = unsync::Cache::new(ORIGINS);
        Self { domains: HashMap::new(), holds: HashMap::new(), origins }
    }

    /// Counts a new question. The deepest domain that has too many takes the blame, so that its
    /// parents, and their other children, do not.
    pub fn judge(&mut self, domains: &Domains, origin: Origin, now: Instant) -> Verdict {
        for &key in &domains.0 {
            let Some(domain) = self.domains.get_mut(&key).filter(|it| it.counts_from <= now) else {
                continue;
            };
            let is_burst = BURST.count(&mut domain.burst, now);
            let is_flood = FLOOD.count(&mut domain.flood, now);
            let too_silent_at = domain.counts_from + DEADLINE;
            match self.count_origin(key, origin, now) {
                Verdict::Shed if is_flood && now < too_silent_at => {
                    let hold = self.holds.entry(key).or_insert_with(|| Hold::new(now));
                    (hold.is_flood, hold.verdict, hold.due_at) = (true, None, too_silent_at);
                    return Verdict::HoldOrShed(key);
                }
                Verdict::Shed if is_flood => {
                    self.end_hold(key, Verdict::Shed, now);
                    return Verdict::Shed;
                }
                Verdict::Shed if is_burst => {
                    self.prolong_hold(key, now);
                    return Verdict::Hold(key);
                }
                // On a busy node a flood comes in clumps, and the start of each is no burst yet.
                Verdict::Shed if self.holds.get(&key).is_some_and(|it| it.verdict.is_none()) => {
                    return Verdict::Hold(key);
                }
                Verdict::Sample => return Verdict::Sample,
                _ if is_burst || is_flood => break,
                _ => {}
            }
        }
        Verdict::Ask
    }

    /// What becomes of an origin's query if `subject`, a domain or one question, is flooded.
    pub fn count_origin(&mut self, subject: u64, origin: Origin, now: Instant) -> Verdict {
        let known = self.origins.get(&(subject, origin)).copied();
        let mut own = known.unwrap_or(OriginRates { queries: now, samples: now });
        let verdict = if !HEAVY.count(&mut own.queries, now) {
            Verdict::Ask
        } else if SAMPLES.is_exceeded(own.samples, now) {
            Verdict::Shed
        } else {
            SAMPLES.count(&mut own.samples, now);
            Verdict::Sample
        };
        self.origins.insert((subject, origin), own);
        verdict
    }

    pub fn hold(&mut self, domain: u64, query: Q) {
        self.holds.get_mut(&domain).expect("`judge` has named it").queries.push_back(query);
    }

    pub fn is_holding(&self, domains: &Domains) -> bool {
        domains.0.iter().any(|key| self.holds.contains_key(key))
    }

    fn prolong_hold(&mut self, domain: u64, now: Instant) {
        let hold = self.holds.entry(domain).or_insert_with(|| Hold::new(now));
        if hold.verdict.is_none() && !hold.is_flood {
            let paused_at = now + PAUSE + now.duration_since(hold.began_at);
            hold.due_at = paused_at.min(hold.began_at + MAX_HOLD);
        }
    }

    fn end_hold(&mut self, domain: u64, verdict: Verdict, now: Instant) {
        if let Some(hold) = self.holds.get_mut(&domain)
            && hold.verdict.replace(verdict).is_none()
        {
            hold.due_at = now;
        }
    }

    /// `usual_time` is how long the name's siblings have taken. A silence that short is no evidence.
    pub fn note_open(&mut self, domains: &Domains, usual_time: Option<Duration>, now: Instant) {
        let is_first = domains.0.first().is_some_and(|key| !self.domains.contains_key(key));
        let new = || Domain {
            open_questions: 0,
            asked_at: now,
            counts_from: now,
            burst: now,
            flood: now,
        };
        for &key in &domains.0 {
            let domain = self.domains.entry(key).or_insert_with(new);
            domain.open_questions += 1;
            domain.asked_at = now;
            if let Some(time) = usual_time.filter(|_| is_first) {
                domain.counts_from = domain.counts_from.max(now + time);
            }
        }
    }

    pub fn note_closed(&mut self, domains: &Domains, was_answered: bool, now: Instant) {
        for &key in &domains.0 {
            let domain = self.domains.get_mut(&key).expect("it was noted as open");
            domain.open_questions -= 1;
            if domain.open_questions == 0 {
                self.domains.remove(&key);
            }
        }
        if was_answered {
            self.drop_evidence(domains, now);
        }
    }

    pub fn needs_sample(&self, domains: &Domains, now: Instant) -> bool {
        let deepest = domains.0.first().and_then(|key| self.domains.get(key));
        deepest.is_none_or(|domain| now >= domain.asked_at + MAX_SAMPLE_GAP)
    }

    /// These domains have answered, or the agent cannot find out whether they do.
    pub fn drop_evidence(&mut self, domains: &Domains, now: Instant) {
        for &key in &domains.0 {
            if let Some(domain) = self.domains.get_mut(&key) {
                domain.counts_from = domain.counts_from.max(now + GRACE);
                (domain.burst, domain.flood) = (now, now);
            }
            self.end_hold(key, Verdict::Ask, now);
        }
    }

    pub fn wakes_at(&self) -> Option<Instant> {
        self.holds.values().map(|hold| hold.due_at).min()
    }

    /// The next held queries that are due, and whether to ask or to shed them.
    pub fn next_batch(&mut self, now: Instant) -> Option<(Vec<Q>, Verdict)> {
        let (&key, hold) = self.holds.iter_mut().find(|(_, hold)| hold.due_at <= now)?;
        let unanswered = if hold.is_flood { Verdict::Shed } else { Verdict::Ask };
        let verdict = *hold.verdict.get_or_insert(unanswered);
        let batch = Vec::from_iter(hold.queries.drain(..BATCH.min(hold.queries.len())));
        hold.due_at = now + BATCH_INTERVAL;
        if hold.queries.is_empty() {
            self.holds.remove(&key);
        }
        Some((batch, verdict))
    }
}
