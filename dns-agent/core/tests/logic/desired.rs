//! What is to be served, and to whom, for given objects and settings.

use reflex_core::{
    desired::{BypassReason, ClusterSettings, DesiredState, Discovered, Mode, OwnSockets},
    model::{Object, Pod, Store, StoreEvent, WatchKind},
    policy::PolicyObstacle,
    routes::ClusterDns,
    rules::Deferral,
    zone::WatchedEndpoints,
};

use crate::builders::{config_map, corefile_with, key, pod, server, service, slice, stand_in};

const DNS: &str = "kube-system/kube-dns";

struct Cluster {
    store: Store,
    settings: ClusterSettings,
    own: OwnSockets,
    desired: DesiredState,
}

impl Cluster {
    /// A synced cluster with one backend and one client pod.
    fn new() -> Self {
        let settings = ClusterSettings {
            node: "node-1".to_owned(),
            watches_pods: true,
            dns_service: None,
            extra_addresses: Vec::new(),
            corefile: None,
            domain: None,
            ttl: None,
            endpoints: WatchedEndpoints::Headless,
            mode: Mode::Serve,
            mode_config_map: key("kube-system/reflex"),
            assumes_dns_allowed: false,
            serves_backends: false,
            max_services: 10_000,
            allowed_hosts: vec!["192.168.0.0/16".parse().unwrap()],
        };
        let mut store = Store::default();
        WatchKind::all().for_each(|kind| _ = store.apply(kind, StoreEvent::Listed(Vec::new())));
        let mut cluster =
            Self { store, settings, own: OwnSockets::default(), desired: DesiredState::default() };
        cluster.put(WatchKind::Services, service(DNS, "10.96.0.10"));
        cluster.put(WatchKind::ServerSlices, slice(DNS, &["10.0.0.1"]));
        cluster.put(WatchKind::Pods, Object::Pod(pod("shop/client", &["10.1.0.5"]).into()));
        cluster
    }

    fn compute(&mut self) -> &DesiredState {
        self.desired = DesiredState::compute(&self.store, &self.settings, &self.own, &self.desired);
        &self.desired
    }

    fn put(&mut self, kind: WatchKind, object: Object) -> &DesiredState {
        self.store.apply(kind, StoreEvent::Put(object));
        self.compute()
    }

    fn put_corefile(&mut self, text: &str) -> Option<Deferral> {
        let object = config_map("kube-system/coredns", &[("Corefile", text)]);
        self.put(WatchKind::Corefile, object).dns_config.rules.deferral.clone()
    }
}

#[test]
fn each_pod_is_served_or_has_a_reason() {
    let mut cluster = Cluster::new();
    let opted_out = Pod { has_opted_out: true, ..pod("shop/shy", &["10.1.0.6"]) };
    cluster.put(WatchKind::Pods, Object::Pod(opted_out.into()));
    let desired = cluster.put(WatchKind::Pods, Object::Pod(pod("shop/host", &[]).into()));
    let reasons =
        Vec::from_iter(desired.pods.iter().map(|(pod, reason)| (pod.name.as_str(), *reason)));
    assert_eq!(
        reasons,
        [
            ("client", None),
            ("host", Some(BypassReason::NoAddress)),
            ("shy", Some(BypassReason::OptedOut))
        ]
    );
    assert_eq!(desired.hooks.bypassed, ["shop/host", "shop/shy"].map(str::to_owned).into());
    assert_eq!(desired.hooks.served, ["10.96.0.10".parse::<std::net::IpAddr>().unwrap()]);
    assert!(desired.hooks.allowed_hosts.contains([192, 168, 0, 1].into()));
}

#[test]
fn nobody_is_served_until_the_corefile_and_the_mode_are_read_or_refused() {
    for kind in [WatchKind::Corefile, WatchKind::ModeOverride] {
        let mut cluster = Cluster::new();
        cluster.store.forget(kind);
        let desired = cluster.compute();
        assert_eq!(
            desired.pods[&key("shop/client")],
            Some(BypassReason::Policy(PolicyObstacle::Unread))
        );
        assert_eq!(desired.hooks.allowed_hosts.networks().count(), 0);
        cluster.store.set_forbidden(kind, true);
        let desired = cluster.compute();
        assert_eq!(desired.pods[&key("shop/client")], None);
        assert_eq!(desired.dns_config.rules.deferral.is_some(), kind == WatchKind::Corefile);
    }
}

#[test]
fn a_dns_service_that_is_down_differs_from_one_that_is_reflex_itself() {
    let mut cluster = Cluster::new();
    assert!(cluster.put_corefile(&corefile_with("made-up")).is_some());
    assert_eq!(cluster.desired.cluster_dns, ClusterDns::Ready(vec![server(1)]));

    let desired = cluster.put(WatchKind::ServerSlices, slice(DNS, &[]));
    assert_eq!(
        desired.cluster_dns,
        ClusterDns::NoReadyEndpoint { service: vec!["10.96.0.10".parse().unwrap()] }
    );
    assert!(desired.dns_config.rules.deferral.is_some(), "its Corefile still counts");

    cluster.own = OwnSockets {
        listen: vec!["[::]:53".parse().unwrap()],
        local_addresses: vec![[10, 0, 0, 2].into()],
    };
    let desired = cluster.put(WatchKind::ServerSlices, slice(DNS, &["10.0.0.2", "10.0.0.3"]));
    assert_eq!(desired.cluster_dns, ClusterDns::ReflexOnly);
    assert_eq!(desired.dns_config.rules.deferral, None, "no server runs the Corefile");
}

#[test]
fn a_broken_corefile_keeps_what_the_last_good_one_forbade() {
    let mut cluster = Cluster::new();
    assert!(matches!(cluster.put_corefile("}"), Some(Deferral::Unreadable(_))));
    assert!(matches!(cluster.put_corefile(&corefile_with("acl")), Some(Deferral::ReadsClient(_))));
    assert!(matches!(cluster.put_corefile("}"), Some(Deferral::ReadsClient(_))));
    assert_eq!(cluster.put_corefile(&corefile_with("")), None);
}

#[test]
fn the_config_map_overrides_the_mode() {
    let mut cluster = Cluster::new();
    for (word, mode) in
        [(" OFF\n", Mode::Off), ("false", Mode::Off), ("", Mode::Serve), ("of", Mode::Observe)]
    {
        let desired = cluster
            .put(WatchKind::ModeOverride, config_map("kube-system/reflex", &[("mode", word)]));
        assert_eq!((desired.mode, desired.hooks.is_on), (mode, mode != Mode::Off), "{word:?}");
        assert_eq!(desired.unknown_mode.is_some(), word == "of");
    }
}

#[test]
fn the_corefile_is_looked_for_beside_the_dns_service_that_exists() {
    let mut cluster = Cluster::new();
    let corefile = |cluster: &Cluster| Discovered::of(&cluster.store, &cluster.settings).corefile;
    assert_eq!(corefile(&cluster), Some(key("kube-system/coredns")));
    let openshift = vec![service("openshift-dns/dns-default", "172.30.0.10")];
    cluster.store.apply(WatchKind::Services, StoreEvent::Listed(openshift));
    assert_eq!(corefile(&cluster), Some(key("openshift-dns/dns-default")));
    cluster.store.forget(WatchKind::Services);
    assert_eq!(corefile(&cluster), None);
}

#[test]
fn a_config_map_that_is_not_stored_is_not_taken_for_absent() {
    let mut cluster = Cluster::new();
    cluster.put(WatchKind::Corefile, stand_in(WatchKind::Corefile, "kube-system/coredns", None));
    assert!(matches!(cluster.desired.dns_config.rules.deferral, Some(Deferral::Unreadable(_))));
    let kind = WatchKind::ModeOverride;
    cluster.put(kind, stand_in(kind, "kube-system/reflex", None));
    assert_eq!(cluster.desired.mode, Mode::Observe);
}
