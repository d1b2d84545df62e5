//! Checks and permits on a simulated network, with a clock that is turned by hand.

use std::{
    collections::BTreeMap,
    net::SocketAddr,
    time::{Duration, Instant},
};

use reflex_core::{
    hooks::NoCheck,
    permits::{
        Basis, CheckResult, HeldQueries, NodeReach, PermitEvent, Permits, PodAddress, Probe,
        ProbeResult, Progress, ReachAction, Release, Targets,
    },
    policy::PodVerdict,
};

const TICK: Duration = Duration::from_millis(5);

fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}

fn pod(link: u32) -> PodAddress {
    PodAddress { link, address: std::net::Ipv4Addr::from_bits(0x0af4_0000 + link).into() }
}

fn service() -> SocketAddr {
    ([10, 96, 0, 10], 53).into()
}

fn backend(host: u8) -> SocketAddr {
    ([10, 0, 0, host], 53).into()
}

fn targets(are_asked_as_pod: bool) -> Targets {
    let backends = vec![(backend(1), true), (backend(2), true)];
    Targets { service: vec![service()], backends, are_asked_as_pod }
}

struct Network {
    started_at: Instant,
    now: Instant,
    permits: Permits,
    pods: BTreeMap<PodAddress, PodVerdict>,
    /// Whether a probe is answered.
    answers: fn(&Probe) -> bool,
    pods_ask: bool,
    probes: usize,
    /// Each with the whole seconds since the start.
    checks: Vec<(u64, PodAddress, CheckResult)>,
}

impl Network {
    fn new(seed: u64, pods: u32, answers: fn(&Probe) -> bool) -> Self {
        let now = Instant::now();
        let mut permits = Permits::new(seed, now);
        permits.set_targets(targets(false));
        let pods = (1..=pods).map(|link| (pod(link), PodVerdict::default())).collect();
        permits.set_pods(&pods, now);
        let checks = Vec::new();
        Self { started_at: now, now, permits, pods, answers, pods_ask: true, probes: 0, checks }
    }

    fn tick(&mut self) {
        self.now += TICK;
        for event in self.permits.take_events() {
            match event {
                PermitEvent::Send(probe) => {
                    self.probes += 1;
                    if (self.answers)(&probe) {
                        self.permits.report(&probe, ProbeResult::Answered, TICK, self.now);
                    }
                }
                PermitEvent::Checked(own, result) => {
                    self.checks.push(((self.now - self.started_at).as_secs(), own, result));
                }
                PermitEvent::Changed(..) => {}
            }
        }
        self.permits.poll(|_| self.pods_ask, self.now);
        self.permits.poll_checks(self.now);
    }

    fn pass(&mut self, time: Duration) {
        (0..time.div_duration_f64(TICK) as u32).for_each(|_| self.tick());
    }

    fn basis(&self, link: u32) -> Basis {
        self.permits.bases()[&pod(link)]
    }

    #[track_caller]
    fn assert_within(&mut self, limit: Duration, link: u32, basis: Basis) {
        let ends_at = self.now + limit;
        while self.basis(link) != basis {
            assert!(self.now < ends_at, "{:?} and not {basis:?}", self.basis(link));
            self.tick();
        }
    }

    #[track_caller]
    fn assert_throughout(&mut self, time: Duration, link: u32, basis: Basis) {
        let ends_at = self.now + time;
        while self.now < ends_at {
            assert_eq!(self.basis(link), basis, "{:?} before the end", ends_at - self.now);
            self.tick();
        }
    }

    fn revise(&mut self, link: u32, edit: impl FnOnce(&mut PodVerdict)) {
        self.pods.get_mut(&pod(link)).map(edit);
        self.permits.set_pods(&self.pods, self.now);
    }
}

fn all_but_the_first_pod(probe: &Probe) -> bool {
    probe.from != Some(pod(1))
}

#[test]
fn a_pod_is_checked_often_at_first_and_later_only_while_it_asks() {
    let mut network = Network::new(1, 1, |_| true);
    network.pods_ask = false;
    network.pass(seconds(600));
    let times = Vec::from_iter(network.checks.iter().map(|check| check.0));
    assert_eq!((&times[..], network.probes), (&[0, 1, 2, 4, 8, 16][..], 7));
    assert_eq!(network.basis(1), Basis::Idle);

    network.permits.hurry(pod(1), network.now);
    network.pods_ask = true;
    network.assert_within(2 * TICK, 1, Basis::Permit);
    network.assert_throughout(seconds(600), 1, Basis::Permit);
    assert!((21..=23).contains(&(network.probes - 7)), "one query about every 30 s");
}

#[test]
fn a_denial_and_then_a_permit_each_hold_within_35_seconds() {
    for seed in 0..20 {
        let mut network = Network::new(seed, 2, |_| true);
        network.pass(seconds(16 + 3 * seed));
        network.answers = all_but_the_first_pod;
        network.assert_within(seconds(35), 1, Basis::Denied);
        network.assert_throughout(seconds(40 + 3 * seed), 1, Basis::Denied);
        assert_eq!(network.basis(2), Basis::Permit);
        network.answers = |_| true;
        network.assert_within(seconds(35), 1, Basis::Permit);
    }
}

#[test]
fn a_denied_pod_that_does_not_ask_is_checked_once() {
    let mut network = Network::new(1, 1, all_but_the_first_pod);
    network.pods_ask = false;
    network.pass(seconds(120));
    assert_eq!(network.checks, [(0, pod(1), CheckResult::Denied)]);
}

#[test]
fn a_dead_backend_is_no_denial_but_a_rule_about_the_service_is() {
    let every_flow_is_lost = |probe: &Probe| probe.to == backend(2);
    let proxy_is_broken = |probe: &Probe| probe.to != service();
    let service_is_denied = |probe: &Probe| probe.to != service() || probe.from != Some(pod(1));
    let one_is_dead_too = |probe: &Probe| {
        probe.to != backend(1) && (probe.to != service() || probe.from != Some(pod(1)))
    };
    let node_is_denied_too = |probe: &Probe| probe.from == Some(pod(2));
    for (answers, basis) in [
        (every_flow_is_lost as fn(&Probe) -> bool, Basis::Permit),
        (proxy_is_broken, Basis::Permit),
        (service_is_denied, Basis::Denied),
        (one_is_dead_too, Basis::Denied),
        (node_is_denied_too, Basis::Denied),
    ] {
        let mut network = Network::new(1, 2, |_| true);
        network.pass(seconds(20));
        network.answers = answers;
        network.pass(seconds(35));
        network.assert_throughout(seconds(70), 1, basis);
    }
}

#[test]
fn silence_is_no_outage_while_anybody_is_answered() {
    let mut network = Network::new(1, 1, |_| false);
    network.pass(10 * TICK);
    network.permits.note_answer(network.now);
    network.assert_within(seconds(1), 1, Basis::Denied);
}

#[test]
fn backends_are_asked_as_a_pod_only_while_it_reaches_them() {
    let only_the_service = |probe: &Probe| probe.to == service();
    let mut network = Network::new(1, 1, only_the_service);
    network.permits.set_targets(targets(true));
    for (answers, may_ask) in [
        (only_the_service as fn(&Probe) -> bool, false),
        (|_| true, true),
        (only_the_service, false),
    ] {
        network.answers = answers;
        network.pass(seconds(95));
        let found = (network.basis(1), network.permits.may_ask_backends(pod(1)));
        assert_eq!(found, (Basis::Permit, may_ask));
    }
}

#[test]
fn an_outage_changes_no_standing_and_costs_little() {
    let mut network = Network::new(1, 20, all_but_the_first_pod);
    network.pass(seconds(60));
    network.answers = |_| false;
    let before = network.probes;
    network.assert_throughout(seconds(300), 2, Basis::Permit);
    assert_eq!(network.basis(1), Basis::Denied);
    assert!(network.probes - before < 2 * 300, "{} probes", network.probes - before);

    network.revise(2, |verdict| verdict.revision += 1);
    network.assert_throughout(seconds(60), 2, Basis::Permit);
    network.revise(2, |verdict| verdict.denial_revision += 1);
    assert_eq!(network.basis(2), Basis::Pending);
    network.assert_within(seconds(2), 2, Basis::Fallback(NoCheck::Outage));

    network.answers = |probe| probe.from != Some(pod(3));
    network.permits.note_answer(network.now);
    network.assert_within(seconds(7), 3, Basis::Denied);
}

#[test]
fn a_policy_for_all_pods_suspends_each_permit_until_its_own_check() {
    let mut network = Network::new(1, 100, |_| true);
    network.pass(seconds(20));
    network.checks.clear();
    network.pods.values_mut().for_each(|verdict| verdict.revision += 1);
    network.revise(1, |_| {});
    let count = |network: &Network, basis| {
        network.permits.bases().into_values().filter(|&own| own == basis).count()
    };
    assert_eq!(count(&network, Basis::Pending), 100);
    network.pass(seconds(5));
    assert!((30..70).contains(&count(&network, Basis::Permit)), "the checks are spread out");
    network.pass(seconds(6));
    assert_eq!(count(&network, Basis::Permit), 100);
}

#[test]
fn checks_stay_within_their_budget() {
    let mut network = Network::new(1, 500, |probe| probe.from.is_none());
    network.pass(seconds(60));
    let before = network.probes;
    network.pass(seconds(120));
    assert!(network.probes - before <= 1000 + 50 * 120, "{} probes", network.probes - before);
    assert!(network.permits.bases().into_values().all(|basis| basis != Basis::Permit));
}

#[test]
fn a_start_during_an_outage_leaves_budget_for_a_pod_that_asks() {
    let mut network = Network::new(1, 500, |_| false);
    network.pods_ask = false;
    network.pass(seconds(2));
    assert!(network.probes <= 1000 + 50 * 2, "{} probes", network.probes);
    assert_eq!(network.basis(500), Basis::Idle);
    network.now += seconds(1);
    network.permits.hurry(pod(500), network.now);
    network.assert_within(seconds(1), 500, Basis::Fallback(NoCheck::Outage));
}

#[test]
fn a_held_query_is_handed_back_after_100_ms_unless_its_name_is_private() {
    let now = Instant::now();
    let mut held = HeldQueries::default();
    assert_eq!(held.hold(pod(1), "public", false, now), None);
    assert_eq!(held.hold(pod(1), "private", true, now), None);
    let mut released = |progress, millis| {
        let mut all = Vec::new();
        let at = now + Duration::from_millis(millis);
        held.poll(|_| progress, at, |&query, how| all.push((query, how)));
        all
    };
    assert_eq!(released(Progress::Checking, 99), []);
    assert_eq!(released(Progress::Checking, 100), [("public", Release::HandBack)]);
    assert_eq!(released(Progress::Checking, 500), []);
    assert_eq!(released(Progress::Delayed, 550), []);
    assert_eq!(released(Progress::NotServed, 600), [("private", Release::HandBack)]);
    assert!(held.is_empty());
}

#[test]
fn the_node_counts_as_blocked_only_if_it_still_fails_after_a_pod_was_answered() {
    for node_is_answered in [false, true] {
        let now = Instant::now();
        let mut reach = NodeReach::default();
        assert_eq!(reach.poll(false, now), None);
        assert_eq!(reach.poll(true, now), Some(ReachAction::AskByOrdinaryPath));
        assert_eq!(reach.poll(true, now + TICK), None);
        reach.note_answer_by_ordinary_path();
        assert_eq!(reach.poll(true, now + TICK), Some(ReachAction::AskAsNode));
        if node_is_answered {
            reach.note_answer_to_node();
        }
        reach.poll(true, now + seconds(1));
        assert_eq!(reach.is_blocked(), !node_is_answered);
    }
}

#[test]
fn the_node_is_checked_only_while_it_asks() {
    let mut network = Network::new(1, 0, |_| true);
    let [node, _] = PodAddress::NODE;
    network.permits.set_pods(&[(node, PodVerdict::default())].into(), network.now);
    network.pods_ask = false;
    network.pass(seconds(60));
    assert_eq!(network.probes, 0);
    network.permits.hurry(node, network.now);
    network.pass(seconds(30));
    assert_eq!((network.permits.basis(node), network.checks.len()), (Some(Basis::Permit), 1));
    assert_eq!(network.permits.permitted(0..=u32::MAX, backend(1).ip()).count(), 0, "it is no pod");
}
