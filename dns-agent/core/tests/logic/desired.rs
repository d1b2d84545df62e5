//! What is to be served, and to whom, for given objects and settings.

use std::sync::Arc;

use reflex_core::{
    corefile::Stage,
    desired::{BypassReason, ClusterSettings, DesiredState, Discovered, Mode, OwnSockets},
    model::{DnsFiles, DnsServer, Hints, Mount, Node, Object, Pod, Store, StoreEvent, WatchKind},
    policy::PolicyObstacle,
    routes::ClusterDns,
    rules::Deferral,
    zone::WatchedEndpoints,
};

use crate::builders::{
    config_map, corefile_with, key, pod, question, server, service, slice, stand_in,
};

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
            skips_node: false,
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

    fn put_dns_pod(&mut self, name: &str, server: DnsServer) -> &DesiredState {
        let pod = Pod { dns_server: Some(server.into()), ..pod(name, &[]) };
        self.put(WatchKind::DnsPods, Object::Pod(pod.into()))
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
    assert_eq!(desired.hooks.bypassed, ["shop/shy".to_owned()].into());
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
    assert_eq!(cluster.desired.cluster_dns, ClusterDns::Ready(vec![server(1)].into()));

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
    assert!(matches!(cluster.put_corefile(&corefile_with("view")), Some(Deferral::ReadsClient(_))));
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
    let corefile = |cluster: &Cluster| {
        let discovered = Discovered::of(&cluster.store, &cluster.settings, &Discovered::default());
        discovered.config_sources.map(|sources| sources.corefile)
    };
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

fn coredns_with(mounts: &[(&str, &str)]) -> DnsServer {
    let mount = |&(path, name): &(&str, &str)| Mount {
        path: path.to_owned(),
        config_map: Some(name.to_owned()).filter(|name| !name.is_empty()),
        ..Mount::default()
    };
    let corefile = "/etc/coredns/Corefile".to_owned();
    DnsServer::CoreDns(DnsFiles { corefile, mounts: mounts.iter().map(mount).collect() })
}

#[test]
fn the_corefile_and_its_imports_are_found_from_the_pods_volumes() {
    let mut cluster = Cluster::new();
    let mounts = [
        ("/etc/coredns", "base"),
        ("/etc/coredns/more", "near"),
        ("/etc/ssl", "roots"),
        ("/opt/zones", "far"),
    ];
    let desired = cluster.put_dns_pod("kube-system/one", coredns_with(&mounts));
    assert!(matches!(desired.dns_config.rules.deferral, Some(Deferral::Unreadable(_))));

    let text = corefile_with("import more/*.conf\nimport /opt/zones/*");
    let desired =
        cluster.put(WatchKind::Corefile, config_map("kube-system/base", &[("Corefile", &text)]));
    let watched = WatchKind::IMPORTS.map(|kind| desired.config_sources.config_map(kind));
    assert_eq!(watched, [Some(key("kube-system/near")), Some(key("kube-system/far")), None]);
    let files = [("a.conf", "rewrite name a.test b.test"), ("a.txt", "view")];
    cluster.put(WatchKind::CorefileImports, config_map("kube-system/near", &files));
    cluster.put(WatchKind::SecondImports, config_map("kube-system/far", &[("b", "local")]));

    // What the pods have shown outlasts them.
    cluster.store.apply(WatchKind::DnsPods, StoreEvent::Listed(Vec::new()));
    let rules = &cluster.compute().dns_config.rules;
    let sources = ["a.test", "localhost"].map(|it| rules.rule_at(Stage::BeforeZone, &question(it)));
    assert_eq!(
        sources,
        [Some("a.conf line 1: rewrite name a.test b.test"), Some("b line 1: local")]
    );
    assert_eq!(rules.deferral, None);

    cluster.store.forget(WatchKind::SecondImports);
    cluster.store.set_forbidden(WatchKind::SecondImports, true);
    assert!(cluster.compute().dns_config.rules.all_need_client());
}

#[test]
fn coredns_pods_whose_corefile_cannot_be_read_leave_every_name_to_them() {
    let usual = || coredns_with(&[("/etc/coredns", "coredns")]);
    for servers in [
        vec![coredns_with(&[("/etc/coredns", "")])],
        vec![coredns_with(&[])],
        vec![usual(), coredns_with(&[("/etc/coredns", "other")])],
        vec![usual(), DnsServer::KubeDns],
    ] {
        let mut cluster = Cluster::new();
        assert_eq!(cluster.put_corefile(&corefile_with("")), None);
        for (number, server) in servers.into_iter().enumerate() {
            cluster.put_dns_pod(&format!("kube-system/dns-{number}"), server);
        }
        let rules = &cluster.desired.dns_config.rules;
        assert!(matches!(rules.deferral, Some(Deferral::Unreadable(_))) && rules.all_need_client());
    }
}

#[test]
fn kube_dns_is_known_by_its_pods_whatever_config_maps_there_are() {
    let mut cluster = Cluster::new();
    cluster.put_corefile(&corefile_with("view"));
    let rules = &cluster.put_dns_pod("kube-system/one", DnsServer::KubeDns).dns_config.rules;
    assert!(rules.is_from_kube_dns() && rules.zone_options.exposure.renames_endpoints);
}

#[test]
fn hints_order_the_backends_as_kube_proxy_would() {
    for (hints, zone, expected) in [
        (["/a", "/b", "/b"], Some("a"), [0, 1, 1]),
        (["/a", "/b", "/b"], Some("c"), [0, 0, 0]),
        (["/a", "/b", "/b"], None, [0, 0, 0]),
        (["/a", "/b", "/"], Some("a"), [0, 0, 0]),
        (["node-1/a", "node-2/a", "node-3/b"], Some("a"), [0, 1, 2]),
        (["node-4/a", "node-2/a", "node-3/b"], Some("a"), [0, 0, 1]),
        (["node-1/a", "/a", "node-3/b"], Some("a"), [0, 0, 1]),
    ] {
        let mut cluster = Cluster::new();
        let node = Node { key: key("/node-1"), zone: zone.map(str::to_owned), mode: None };
        cluster.put(WatchKind::Node, Object::Node(node.into()));
        let Object::Slice(mut slice) = slice(DNS, &["10.0.0.1", "10.0.0.2", "10.0.0.3"]) else {
            panic!()
        };
        for (endpoint, text) in Arc::make_mut(&mut slice).endpoints.iter_mut().zip(hints) {
            let list = |word: &str| Vec::from_iter((!word.is_empty()).then(|| word.to_owned()));
            let (node, zone) = text.split_once('/').unwrap();
            endpoint.hints = Some(Hints { nodes: list(node), zones: list(zone) }.into());
        }
        let distances =
            &cluster.put(WatchKind::ServerSlices, Object::Slice(slice)).dns_service.distances;
        let actual = [1, 2, 3].map(|host| distances.get(&server(host)).copied().unwrap_or(0));
        assert_eq!(actual, expected, "{hints:?} from {zone:?}");
    }
}

#[test]
fn nothing_is_hooked_while_the_mode_may_be_outdated() {
    for kind in WatchKind::MODE_SOURCES {
        let mut cluster = Cluster::new();
        cluster.settings.assumes_dns_allowed = true;
        cluster.store.set_outdated(kind, true);
        assert!(!cluster.compute().hooks.is_on);
        cluster.store.apply(kind, StoreEvent::Listed(Vec::new()));
        assert!(cluster.compute().hooks.is_on);
    }
}
