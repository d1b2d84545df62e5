//! The permits of the node's pods, and the checks that are under way.

use std::{
    collections::{BTreeMap, HashMap, btree_map::Entry},
    net::{IpAddr, Ipv4Addr},
    ops::RangeInclusive,
    time::{Duration, Instant},
};

use dns_common::maps::Permit;
use rand::{RngExt, SeedableRng, rngs::StdRng, seq::SliceRandom};

use super::{
    basis::{Basis, PodAddress},
    check::{Check, CheckResult, Plan, Probe, ProbeResult, Targets},
    record::{Record, USUAL_JITTER},
};
use crate::{hooks::NoCheck, policy::PodVerdict};

const BACKENDS_PER_CHECK: usize = 3;
const NEIGHBOURS_PER_CHECK: usize = 2;
const MIN_STEP: Duration = Duration::from_millis(15);
const MAX_STEP: Duration = Duration::from_millis(250);
/// The probes of all checks together.
const PROBES_PER_SECOND: f64 = 50.0;
const PROBE_BURST: f64 = 1000.0;
/// About what a check sends in all if the pod is not answered.
const PROBES_PER_DENIAL: f64 = 15.0;
/// One policy may concern every pod of every node, so the checks that follow it are spread out.
const JITTER_PER_ADDRESS: Duration = Duration::from_millis(250);
const MAX_JITTER: Duration = Duration::from_secs(10);
/// For this long after a check has shown an outage, the others send one probe each.
const OUTAGE_IS_KNOWN: Duration = Duration::from_secs(10);
/// Pods that ask show it again more often than this.
const OUTAGE_IS_LIKELY: Duration = Duration::from_secs(35);

#[derive(Debug, PartialEq)]
pub enum PermitEvent {
    /// The datapath's entry for the address. `None` if it is no longer checked.
    Changed(PodAddress, Option<Permit>),
    Send(Probe),
    Checked(PodAddress, CheckResult),
}

pub struct Permits {
    records: BTreeMap<PodAddress, Record>,
    checks: HashMap<PodAddress, Check>,
    last_check: u64,
    targets: Targets,
    step: Duration,
    /// For IPv4 and IPv6, when a check last showed that nobody is answered, unless somebody has been
    /// since.
    outage_at: [Option<Instant>; 2],
    /// When cluster DNS last answered anybody on this node.
    answered_at: Option<Instant>,
    allowance: (f64, Instant),
    /// Whether an address is checked only while it asks. The node's always are.
    is_lazy: bool,
    random: StdRng,
    events: Vec<PermitEvent>,
}

impl Permits {
    pub fn new(seed: u64, now: Instant) -> Self {
        Self {
            records: BTreeMap::new(),
            checks: HashMap::new(),
            last_check: 0,
            targets: Targets::default(),
            step: MIN_STEP,
            outage_at: [None; 2],
            answered_at: None,
            allowance: (PROBE_BURST, now),
            is_lazy: false,
            random: StdRng::seed_from_u64(seed),
            events: Vec::new(),
        }
    }

    /// For TCP, which most pods never use.
    pub fn lazy(seed: u64, now: Instant) -> Self {
        Self { is_lazy: true, ..Self::new(seed, now) }
    }

    pub fn basis(&self, own: PodAddress) -> Option<Basis> {
        self.records.get(&own).map(|record| record.basis)
    }

    pub fn has_events(&self) -> bool {
        !self.events.is_empty()
    }

    pub fn take_events(&mut self) -> Vec<PermitEvent> {
        std::mem::take(&mut self.events)
    }

    pub fn bases(&self) -> BTreeMap<PodAddress, Basis> {
        self.records.iter().map(|(&own, record)| (own, record.basis)).collect()
    }

    /// `None` for an address that is not checked.
    pub fn entry(&self, own: PodAddress) -> Option<Permit> {
        let Record { basis, verdict: PodVerdict { has_foreign_policy, .. }, .. } =
            self.records.get(&own)?;
        let state = basis.state(*has_foreign_policy);
        Some(Permit { state, has_asked: 0, is_assumable: (!has_foreign_policy).into() })
    }

    /// The addresses at these links from which `server` may be asked.
    pub fn permitted(
        &self,
        links: RangeInclusive<u32>,
        server: IpAddr,
    ) -> impl Iterator<Item = PodAddress> {
        let first = PodAddress { link: *links.start(), address: Ipv4Addr::UNSPECIFIED.into() };
        let at_links =
            self.records.range(first..).take_while(move |(it, _)| it.link <= *links.end());
        let permitted = at_links.filter(|(_, record)| record.may_ask_backends());
        // A backend's query to itself would not leave its pod.
        let may_ask = move |own: &PodAddress| {
            own.address.is_ipv4() == server.is_ipv4() && own.address != server && !own.is_node()
        };
        permitted.map(|(&own, _)| own).filter(may_ask)
    }

    pub fn awaits_check(&self, own: PodAddress) -> bool {
        self.records.get(&own).is_some_and(|it| matches!(it.basis, Basis::Idle | Basis::Pending))
    }

    pub fn may_ask_backends(&self, own: PodAddress) -> bool {
        self.records.get(&own).is_some_and(Record::may_ask_backends)
    }

    pub fn is_checking(&self, own: PodAddress) -> bool {
        self.checks.contains_key(&own)
    }

    /// Whether every address has had its first check.
    pub fn is_settled(&self) -> bool {
        !self.checks.keys().any(|own| self.records[own].basis == Basis::Idle)
    }

    pub fn set_targets(&mut self, targets: Targets) {
        self.targets = targets;
    }

    pub fn set_pods(&mut self, pods: &BTreeMap<PodAddress, PodVerdict>, now: Instant) {
        for (own, _) in self.records.extract_if(.., |own, _| !pods.contains_key(own)) {
            self.checks.remove(&own);
            self.events.push(PermitEvent::Changed(own, None));
        }
        let differs = |(own, verdict): &(&PodAddress, &PodVerdict)| {
            self.records.get(own).is_none_or(|record| record.verdict != **verdict)
        };
        let changed = Vec::from_iter(pods.iter().filter(differs));
        let spread = MAX_JITTER.min(JITTER_PER_ADDRESS * changed.len() as u32);
        for (&own, &verdict) in changed {
            if let Entry::Vacant(place) = self.records.entry(own) {
                let is_lazy = self.is_lazy || own.is_node();
                place.insert(Record::new(verdict, is_lazy, now));
                self.events.push(PermitEvent::Changed(own, self.entry(own)));
                if !is_lazy {
                    self.start_if_spare(own, now);
                }
                continue;
            }
            // A check that is under way may have met the old policy.
            let was_checking = self.checks.remove(&own).is_some();
            let check_at = now + self.jitter(spread);
            let is_outage = self.is_outage(own, OUTAGE_IS_LIKELY, now);
            self.edit(own, |record| {
                record.revise(verdict, is_outage, check_at);
                record.is_owed |= was_checking;
            });
        }
    }

    /// A query of this address is waiting, so it is checked at once, or else as soon as it can be.
    pub fn hurry(&mut self, own: PodAddress, now: Instant) {
        let is_checking = self.is_checking(own);
        let Some(record) = self.records.get_mut(&own).filter(|_| !is_checking) else { return };
        (record.due_at, record.is_owed) = (now.max(record.retry_at), true);
        if now >= record.due_at && self.probes_left(now) >= 1.0 {
            self.start(own, now);
        }
    }

    /// Cluster DNS has answered somebody on this node.
    pub fn note_answer(&mut self, now: Instant) {
        self.answered_at = Some(now);
        if std::mem::take(&mut self.outage_at) != [None; 2] {
            let spread = MAX_JITTER.min(JITTER_PER_ADDRESS * self.records.len() as u32);
            for record in self.records.values_mut() {
                record.end_outage(now + spread.mul_f64(self.random.random()));
            }
        }
    }

    /// `took` is the time since the probe was sent.
    pub fn report(&mut self, probe: &Probe, result: ProbeResult, took: Duration, now: Instant) {
        if result == ProbeResult::Answered {
            self.step = ((3 * self.step + 3 * took) / 4).clamp(MIN_STEP, MAX_STEP);
            self.note_answer(now);
            // The reply may well come after the check has ended.
            let sender = probe.from.filter(|_| !self.targets.service.contains(&probe.to));
            if let Some(record) = sender.and_then(|own| self.records.get_mut(&own)) {
                record.note_backend_reply();
            }
        }
        if let Some(check) = self.checks.get_mut(&probe.subject).filter(|it| it.id == probe.check) {
            check.report(probe, result, now);
            self.advance(probe.subject, now);
        }
    }

    /// When `poll_checks` next has something to do.
    pub fn wakes_at(&self, now: Instant) -> Option<Instant> {
        let is_outage = |own| self.is_outage(own, OUTAGE_IS_KNOWN, now);
        self.checks.iter().map(|(&own, check)| check.wakes_at(is_outage(own))).min()
    }

    pub fn poll_checks(&mut self, now: Instant) {
        for own in Vec::from_iter(self.checks.keys().copied()) {
            self.advance(own, now);
        }
    }

    /// Expires permits, and starts the checks that are due. `take_asked` says whether an address has
    /// sent a query since it was last called for that.
    pub fn poll(&mut self, mut take_asked: impl FnMut(PodAddress) -> bool, now: Instant) {
        let due = self.records.iter().filter(|(_, record)| now >= record.wakes_at());
        for own in Vec::from_iter(due.map(|(&own, _)| own)) {
            let is_outage = self.is_outage(own, OUTAGE_IS_LIKELY, now);
            self.edit(own, |record| record.expire_if_due(is_outage, now));
            let record = self.records.get_mut(&own).expect("it was just listed");
            if now < record.due_at || self.checks.contains_key(&own) {
                continue;
            }
            record.is_owed |= take_asked(own);
            match record.is_owed {
                true => self.start_if_spare(own, now),
                false => record.put_off(now),
            }
        }
    }

    fn is_outage(&self, own: PodAddress, within: Duration, now: Instant) -> bool {
        self.outage_at[usize::from(own.address.is_ipv6())].is_some_and(|at| now < at + within)
    }

    fn jitter(&mut self, most: Duration) -> Duration {
        most.mul_f64(self.random.random())
    }

    fn edit(&mut self, own: PodAddress, edit: impl FnOnce(&mut Record)) {
        let old = (self.entry(own), self.records[&own].basis);
        self.records.get_mut(&own).map(edit);
        if (self.entry(own), self.records[&own].basis) != old {
            self.events.push(PermitEvent::Changed(own, self.entry(own)));
        }
    }

    fn probes_left(&mut self, now: Instant) -> f64 {
        let (left, counted_at) = self.allowance;
        let left = PROBE_BURST.min(left + (now - counted_at).as_secs_f64() * PROBES_PER_SECOND);
        self.allowance = (left, now);
        left
    }

    /// For a check that no query waits for. It leaves enough for those under way, or hundreds that
    /// began together could overdraw the allowance and keep all pods waiting for most of a minute.
    fn start_if_spare(&mut self, own: PodAddress, now: Instant) {
        let promised = PROBES_PER_DENIAL * self.checks.len() as f64;
        let kept = if self.records[&own].is_early_repeat() { PROBE_BURST / 4.0 } else { 1.0 };
        if self.probes_left(now) >= promised + kept {
            self.start(own, now);
        }
    }

    fn start(&mut self, own: PodAddress, now: Instant) {
        match self.plan(own) {
            Some(plan) => {
                self.last_check += 1;
                self.checks.insert(own, Check::new(self.last_check, own, plan, now));
                self.advance(own, now);
            }
            None => self.edit(own, |record| {
                record.hold(Basis::Fallback(NoCheck::NoTarget), now, Duration::ZERO);
            }),
        }
    }

    fn plan(&mut self, own: PodAddress) -> Option<Plan> {
        let is_ipv4 = own.address.is_ipv4();
        let service = *self.targets.service.iter().find(|it| it.is_ipv4() == is_ipv4)?;
        let mut backends = self.targets.backends.clone();
        backends.retain(|(it, _)| it.is_ipv4() == is_ipv4 && it.ip() != own.address);
        backends.shuffle(&mut self.random);
        backends.sort_by_key(|(_, is_healthy)| !is_healthy);
        let answered = self.records.iter().filter(|(other, record)| {
            record.was_answered == Some(true)
                && other.link != own.link
                && other.address.is_ipv4() == is_ipv4
        });
        let mut neighbours = Vec::from_iter(answered.map(|(&other, _)| other));
        neighbours.shuffle(&mut self.random);
        neighbours.truncate(NEIGHBOURS_PER_CHECK);
        Some(Plan {
            service,
            tries_backend: self
                .records
                .get_mut(&own)?
                .take_backend_try(self.targets.are_asked_as_pod),
            backends: backends.iter().take(BACKENDS_PER_CHECK).map(|(it, _)| *it).collect(),
            neighbours,
            step: self.step,
        })
    }

    fn advance(&mut self, own: PodAddress, now: Instant) {
        let is_outage = self.is_outage(own, OUTAGE_IS_KNOWN, now);
        let Some(check) = self.checks.get_mut(&own) else { return };
        let mut probes = Vec::new();
        let result = check.poll(is_outage, now, &mut probes);
        let (started_at, was_thorough) = (check.started_at, check.was_thorough());
        self.allowance.0 -= probes.len() as f64;
        self.events.extend(probes.into_iter().map(PermitEvent::Send));
        let Some(mut result) = result else { return };
        self.checks.remove(&own);
        // The senders that it has chosen may all be denied, while others are not.
        if result == CheckResult::Outage && self.answered_at.is_some_and(|at| at > started_at) {
            result = CheckResult::Denied;
        }
        if result == CheckResult::Outage && was_thorough {
            self.outage_at[usize::from(own.address.is_ipv6())] = Some(now);
        }
        let jitter = self.jitter(USUAL_JITTER);
        self.edit(own, |record| record.conclude(result, started_at, jitter));
        self.events.push(PermitEvent::Checked(own, result));
    }
}
