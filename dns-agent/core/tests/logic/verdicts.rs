//! Verdicts on policy that are kept up to date edit by edit, and policies that are not stored.

use std::collections::BTreeSet;

use rand::{RngExt, SeedableRng, rngs::StdRng, seq::IndexedRandom};
use reflex_core::{
    dns_service::DnsService,
    model::{
        Key, Labels, Namespace, Object, Pod, Policy, Store, StoreEvent, StoreLimits, WatchKind,
    },
    policy::{Policies, PolicyObstacle, Verdicts},
};

use crate::builders::{key, pod, server, stand_in};

struct Node {
    store: Store,
    dns: DnsService,
    verdicts: Verdicts,
}

fn labels(app: &str) -> Labels {
    [("app".to_owned(), app.to_owned())].into_iter().collect()
}

fn labelled_pod(name: &str, address: &str, app: &str) -> Object {
    Object::Pod(Pod { labels: labels(app), ..pod(name, &[address]) }.into())
}

/// A policy for the pods with the label `app`, or for all.
fn policy(name: &str, app: &str, direction: &str, rules: &str) -> Object {
    let labels = if app.is_empty() { String::new() } else { format!(r#""app": "{app}""#) };
    let spec = format!(
        r#"{{"podSelector": {{"matchLabels": {{{labels}}}}}, "policyTypes": ["{direction}"], "{}": [{rules}]}}"#,
        direction.to_lowercase()
    );
    Object::Policy(Policy { key: key(name), spec: serde_json::from_str(&spec).unwrap() }.into())
}

impl Node {
    fn new() -> Self {
        let limits =
            StoreLimits { dns_namespaces: vec!["kube-system".into()], ..Default::default() };
        let mut store = Store::with_limits(limits);
        WatchKind::all().for_each(|kind| _ = store.apply(kind, StoreEvent::Listed(Vec::new())));
        let key = Some(key("kube-system/kube-dns"));
        let dns = DnsService { key, endpoints: vec![server(1)], ..DnsService::default() };
        let mut node = Self { store, dns, verdicts: Verdicts::default() };
        node.put(WatchKind::DnsPods, labelled_pod("kube-system/dns", "10.0.0.1", "dns"));
        node
    }

    fn put(&mut self, kind: WatchKind, object: Object) {
        self.store.apply(kind, StoreEvent::Put(object));
    }

    fn update(&mut self) -> Vec<Result<(), PolicyObstacle>> {
        self.verdicts = self.verdicts.updated(&Policies::new(&self.store, &self.dns, false));
        self.verdicts.pods().map(|(_, verdict)| verdict.obstacle.map_or(Ok(()), Err)).collect()
    }

    fn edit_at_random(&mut self, random: &mut StdRng) {
        const RULES: [&str; 7] = [
            "",
            "{}",
            r#"{"ports": [{"protocol": "TCP"}]}"#,
            r#"{"PEERS": [{"ipBlock": {"cidr": "10.0.0.0/31"}}]}"#,
            r#"{"PEERS": [{"ipBlock": {"cidr": "10.0.0.0/8", "except": ["10.0.0.1/32"]}}]}"#,
            r#"{"PEERS": [{"namespaceSelector": {"matchLabels": {"app": "a"}}}]}"#,
            r#"{"PEERS": [{"namespaceSelector": {}, "podSelector": {"matchLabels": {"app": "b"}}}]}"#,
        ];
        let mut pick = |choices: &[&'static str]| *choices.choose(random).unwrap();
        let namespace = pick(&["shop", "bank", "kube-system"]);
        let name = format!("{namespace}/{}", pick(&["x", "y", "z"]));
        let [app, selected] = [pick(&["a", "b"]), pick(&["a", "b", ""])];
        let address = pick(&["10.0.0.1", "10.0.0.2", "fd00::1"]);
        let rules = pick(&RULES);
        let (kind, object) = match random.random_range(0..20) {
            0..5 => (WatchKind::Pods, labelled_pod(&name, address, app)),
            5..9 => (
                WatchKind::Policies,
                policy(&name, selected, "Egress", &rules.replace("PEERS", "to")),
            ),
            9..13 => (
                WatchKind::Policies,
                policy(&name, selected, "Ingress", &rules.replace("PEERS", "from")),
            ),
            13 => (WatchKind::Policies, stand_in(WatchKind::Policies, &name, None)),
            14..17 => {
                let object = Namespace { key: Key::new("", namespace), labels: labels(app) };
                (WatchKind::Namespaces, Object::Namespace(object.into()))
            }
            17 => {
                (WatchKind::DnsPods, labelled_pod(&format!("kube-system/{address}"), address, app))
            }
            18 => (WatchKind::ApiGroups, Object::Other(key("/v2.cilium.io").into())),
            _ => return self.dns.endpoints = (1..random.random_range(1..4)).map(server).collect(),
        };
        let event = if random.random_bool(0.3) { StoreEvent::Deleted } else { StoreEvent::Put };
        self.store.apply(kind, event(object));
    }
}

#[test]
fn after_any_edits_the_verdicts_equal_those_from_scratch() {
    let mut seen = BTreeSet::new();
    for seed in 0..30 {
        let mut random = StdRng::seed_from_u64(seed);
        let mut node = Node::new();
        for _ in 0..200 {
            (0..random.random_range(1..4)).for_each(|_| node.edit_at_random(&mut random));
            let verdicts = node.update();
            let policies = Policies::new(&node.store, &node.dns, false);
            let from_scratch = node.store.pods(WatchKind::Pods).map(|pod| policies.check(pod));
            assert_eq!(verdicts, Vec::from_iter(from_scratch), "seed {seed}");
            assert_eq!(
                *node.verdicts.admitted_sources(),
                policies.admitted_sources(),
                "seed {seed}"
            );
            seen.extend(verdicts);
        }
    }
    assert_eq!(seen, [Ok(()), Err(PolicyObstacle::Egress), Err(PolicyObstacle::Ingress)].into());
}

#[test]
fn an_edit_is_matched_only_against_what_it_could_touch() {
    let mut node = Node::new();
    for number in 0..1100 {
        node.put(WatchKind::Pods, labelled_pod(&format!("shop/p{number}"), "10.1.0.1", "a"));
    }
    for number in 0..1000 {
        node.put(WatchKind::Policies, policy(&format!("shop/n{number}"), "", "Egress", "{}"));
    }
    node.update();
    for (kind, object, matches) in [
        (WatchKind::Pods, labelled_pod("shop/p7", "10.1.0.1", "b"), 1000),
        (WatchKind::Policies, policy("shop/n7", "b", "Egress", ""), 2 * 1100),
        (WatchKind::Policies, policy("shop/in", "", "Ingress", ""), 0),
        (WatchKind::Policies, policy("bank/n7", "", "Egress", ""), 0),
        (WatchKind::Policies, policy("kube-system/n7", "proxy", "Ingress", ""), 0),
    ] {
        node.put(kind, object);
        assert!(node.update().iter().all(Result::is_ok));
        assert_eq!(node.verdicts.matches, matches);
    }
}

#[test]
fn a_policy_that_is_not_stored_allows_nothing_and_isolates_whom_it_could() {
    use PolicyObstacle::{Egress, Ingress};
    let huge = ["{}"; 3000].join(",");
    let unknown = |name| stand_in(WatchKind::Policies, name, None);
    for (object, expected) in [
        (policy("shop/huge", "a", "Egress", &huge), [None, Some(Egress), None]),
        (policy("shop/huge", "", "Ingress", &huge), [None; 3]),
        (policy("other/huge", "", "Egress", &huge), [None; 3]),
        (policy("kube-system/huge", "proxy", "Ingress", &huge), [None; 3]),
        (policy("kube-system/huge", "dns", "Ingress", &huge), [Some(Ingress); 3]),
        (unknown("shop/unreadable"), [None, Some(Egress), Some(Egress)]),
        (unknown("bank/"), [Some(Egress), None, None]),
        (unknown("/"), [Some(Egress); 3]),
    ] {
        let mut node = Node::new();
        for (name, app) in [("bank/a", "a"), ("shop/a", "a"), ("shop/b", "b")] {
            node.put(WatchKind::Pods, labelled_pod(name, "10.1.0.1", app));
        }
        node.put(WatchKind::Policies, object.clone());
        assert!(node.store.bytes(WatchKind::Policies) < 2048);
        let obstacles = Vec::from_iter(node.update().into_iter().map(Result::err));
        assert_eq!(obstacles, expected, "{}", object.key());
        node.store.apply(WatchKind::Policies, StoreEvent::Deleted(object));
        assert_eq!(node.update(), [Ok(()); 3]);
    }
}

#[test]
fn tcp_and_the_node_have_verdicts_of_their_own() {
    let mut node = Node::new();
    node.put(WatchKind::Pods, labelled_pod("shop/client", "10.0.1.1", "web"));
    for (rule, needs_permit) in [
        (r#"{"ports": [{"protocol": "TCP", "port": 53}]}"#, false),
        (r#"{"ports": [{"port": 1, "endPort": 100}]}"#, false),
        (r#"{"ports": [{"protocol": "TCP", "port": 443}]}"#, true),
        (r#"{"ports": [{"protocol": "SCTP", "port": 53}]}"#, true),
        (r#"{"ports": [{"port": 53}], "to": [{"podSelector": {}}]}"#, true),
    ] {
        let rules = format!(r#"{{"ports": [{{"protocol": "UDP", "port": 53}}]}}, {rule}"#);
        node.put(WatchKind::Policies, policy("shop/dns", "web", "Egress", &rules));
        assert_eq!(node.update(), [Ok(())]);
        assert_eq!(node.verdicts.pods().next().unwrap().1.needs_tcp_permit, needs_permit, "{rule}");
    }
    let before = node.verdicts.node;
    node.put(WatchKind::Policies, policy("kube-system/dns", "dns", "Ingress", "{}"));
    node.update();
    assert_eq!([before, node.verdicts.node].map(|it| it.has_foreign_policy), [false, true]);
    assert_ne!(before.revision, node.verdicts.node.revision);
}
