//! One object from an API server, when it is too large, cut off or unreadable.

use reflex_cluster::raw::{read, read_start};
use reflex_core::model::{DnsPolicy, DnsServer, Key, Object, Omission, Pod, StandIn, WatchKind};

const METADATA: &str = r#""metadata": {"name": "db-1", "namespace": "shop", "resourceVersion": "7",
    "labels": {"kubernetes.io/service-name": "db"}}"#;

fn object(fields: &str) -> Vec<u8> {
    format!("{{{METADATA}, {fields}}}").into()
}

fn repeated(item: &str, count: usize) -> String {
    vec![item; count].join(",")
}

#[track_caller]
fn stand_in(result: Option<(Object, String)>) -> StandIn {
    let Some((Object::StandIn(stand_in), version)) = result else { panic!("{result:?}") };
    assert_eq!((&stand_in.key, &*version), (&Key::new("shop", "db-1"), "7"));
    (*stand_in).clone()
}

#[test]
fn an_unreadable_object_yields_a_stand_in_unless_it_has_no_name() {
    let slice = stand_in(read(WatchKind::Slices, &object(r#""endpoints": 5"#)));
    assert_eq!((slice.cause, slice.service.as_deref()), (Omission::Unreadable, Some("db")));
    assert_eq!(slice.to_string(), "shop/db-1 (endpointslices): cannot be parsed");
    assert_eq!(stand_in(read(WatchKind::Policies, &object(r#""spec": 5"#))).policy, None);
    assert_eq!(read(WatchKind::Services, br#"{"spec": 5}"#), None);
}

#[test]
fn the_start_of_a_slice_names_its_service_or_leaves_that_open() {
    let whole = object(r#""endpoints": []"#);
    let labels_at = METADATA.find("\"labels").unwrap();
    let service = |len| stand_in(read_start(WatchKind::Slices, &whole[..len])).service;
    let mut services = Vec::from_iter((labels_at..whole.len()).map(service));
    services.dedup();
    assert_eq!(services, [None, Some("db".to_owned())]);
}

#[test]
fn a_large_policy_keeps_only_whom_it_isolates() {
    let peer = r#"{"ipBlock": {"cidr": "10.0.0.0/8"}}"#;
    for peers in [repeated(peer, 1000), repeated(peer, 15_000), repeated("{}", 300_000)] {
        let spec = format!(
            r#""spec": {{"podSelector": {{"matchLabels": {{"app": "db"}}}}, "egress": [{{"to": [{peers}]}}], "policyTypes": ["Egress"]}}"#
        );
        let StandIn { cause, policy, .. } = stand_in(read(WatchKind::Policies, &object(&spec)));
        assert_eq!(cause, Omission::TooLarge);
        assert_eq!(
            serde_json::to_string(&policy).unwrap(),
            r#"{"podSelector":{"matchLabels":{"app":"db"}},"policyTypes":["Egress"]}"#
        );
    }
}

#[test]
fn the_largest_slice_that_the_controller_writes_is_stored() {
    let long = "x".repeat(63);
    let endpoint = format!(
        r#"{{"addresses": ["fd00::1"], "conditions": {{"ready": true, "serving": true, "terminating": false}},
        "hostname": "{long}", "nodeName": "{long}", "zone": "a", "hints": {{"forZones": [{{"name": "a"}}]}},
        "targetRef": {{"kind": "Pod", "namespace": "shop", "name": "{long}", "uid": "{long}"}}}}"#
    );
    let json = object(&format!(r#""endpoints": [{}]"#, repeated(&endpoint, 1000)));
    let Some((Object::Slice(slice), _)) = read(WatchKind::Slices, &json) else { panic!() };
    assert_eq!(slice.endpoints.len(), 1000);
}

#[test]
fn a_dns_pod_shows_its_server_and_the_config_map_with_its_corefile() {
    let server = |fields: &str| {
        let Some((Object::Pod(pod), _)) = read(WatchKind::DnsPods, &object(fields)) else {
            panic!()
        };
        pod.dns_server.as_deref().map(|server| match server {
            DnsServer::CoreDns(files) => {
                format!("{} {:?}", files.corefile, files.corefile_config_map())
            }
            DnsServer::KubeDns => "kube-dns".to_owned(),
        })
    };
    let volumes = r#"[{"name": "base", "configMap": {"name": "base"}}, {"name": "secret", "secret": {}},
        {"name": "all", "projected": {"sources": [
            {"configMap": {"name": "hosts", "items": [{"key": "hosts", "path": "hosts"}]}},
            {"configMap": {"name": "main", "items": [{"key": "conf", "path": "Corefile"}]}}]}}]"#;
    let conf = r#""args": ["-conf", "/etc/coredns/Corefile"]"#;
    for (container, mount, expected) in [
        (
            conf,
            r#""name": "base", "mountPath": "/etc/coredns/""#,
            r#"/etc/coredns/Corefile Some("base")"#,
        ),
        (
            conf,
            r#""name": "all", "mountPath": "/etc/coredns""#,
            r#"/etc/coredns/Corefile Some("main")"#,
        ),
        (conf, r#""name": "secret", "mountPath": "/etc/coredns""#, "/etc/coredns/Corefile None"),
        (
            r#""command": ["sh", "-c", "exec /coredns --conf=conf/a"], "workingDir": "/srv""#,
            r#""name": "base", "mountPath": "/srv/conf/a", "subPath": "Corefile""#,
            r#"/srv/conf/a Some("base")"#,
        ),
        (r#""image": "coredns:1""#, r#""name": "base", "mountPath": "/etc""#, "/Corefile None"),
        (r#""name": "kubedns""#, r#""name": "base", "mountPath": "/config""#, "kube-dns"),
    ] {
        let containers =
            format!(r#"[{{"name": "sidecar"}}, {{{container}, "volumeMounts": [{{{mount}}}]}}]"#);
        let spec = format!(r#""spec": {{"volumes": {volumes}, "containers": {containers}}}"#);
        assert_eq!(server(&spec).as_deref(), Some(expected));
        assert_eq!(server(&format!(r#"{spec}, "status": {{"phase": "Failed"}}"#)), None);
    }
    assert_eq!(server(r#""spec": {"containers": [{"name": "unbound"}]}"#), None);
}

fn pod(fields: &str) -> std::sync::Arc<Pod> {
    let Some((Object::Pod(pod), _)) = read(WatchKind::Pods, &object(fields)) else { panic!() };
    pod
}

#[test]
fn any_container_with_enough_privilege_controls_the_pods_network() {
    for list in ["containers", "initContainers", "ephemeralContainers"] {
        for (context, expected) in [
            (r#"{"privileged": true}"#, true),
            (r#"{"capabilities": {"add": ["NET_RAW", "net_admin"]}}"#, true),
            (r#"{"capabilities": {"add": ["CAP_SYS_ADMIN"]}}"#, true),
            (r#"{"capabilities": {"add": ["all"]}}"#, true),
            (
                r#"{"privileged": false, "capabilities": {"add": ["NET_RAW"], "drop": ["ALL"]}}"#,
                false,
            ),
            ("null", false),
        ] {
            let spec = format!(r#""spec": {{"{list}": [{{}}, {{"securityContext": {context}}}]}}"#);
            assert_eq!(pod(&spec).controls_network, expected, "{spec}");
        }
    }
}

#[test]
fn a_pod_awaits_an_address_only_if_it_will_get_one() {
    for (fields, expected) in [
        (r#""status": {"phase": "Pending"}"#, true),
        (r#""status": {"podIPs": [{"ip": "10.1.0.1"}]}"#, false),
        (r#""status": {"phase": "Succeeded"}"#, false),
        (r#""spec": {"hostNetwork": true}"#, false),
    ] {
        assert_eq!(pod(fields).awaits_address, expected, "{fields}");
    }
}

#[test]
fn a_mirror_pod_has_the_kubelets_uid_too() {
    let json = br#"{"metadata": {"name": "a", "uid": "1", "annotations": {"kubernetes.io/config.mirror": "2"}},
        "spec": {"runtimeClassName": "kata"}}"#;
    let Some((Object::Pod(pod), _)) = read(WatchKind::Pods, json) else { panic!() };
    assert_eq!(
        (&*pod.uid, pod.static_uid.as_deref(), pod.has_runtime_class),
        ("1", Some("2"), true)
    );
}

#[test]
fn a_pods_resolver_is_kept_within_bounds() {
    let pod = |fields: &str| match read(WatchKind::Pods, &object(fields)) {
        Some((Object::Pod(pod), _)) => pod,
        other => panic!("{other:?}"),
    };
    let usual = pod(r#""spec": {}"#);
    assert_eq!((usual.dns_policy, &usual.dns_config), (Some(DnsPolicy::ClusterFirst), &None));
    assert!(!usual.is_on_host_network && !usual.has_finished);

    let padding = String::from_iter((0..5000).map(|at| format!(r#"{{"name": "o{at}"}},"#)));
    let own = pod(&format!(
        r#""status": {{"phase": "Failed"}}, "spec": {{"hostNetwork": true, "dnsPolicy": "None",
        "dnsConfig": {{"nameservers": ["010.0.0.2"], "searches": ["corp.example"], "options": [
        {{"name": "ndots", "value": "1"}}, {{"name": "use-vc", "value": ""}}, {padding}
        {{"name": "ndots", "value": "2"}}]}}}}"#
    ));
    assert!(own.is_on_host_network && own.has_finished);
    assert_eq!(own.dns_policy, Some(DnsPolicy::None));
    let config = own.dns_config.as_ref().unwrap();
    assert_eq!(
        format!("{:?} {:?}", config.nameservers, config.searches),
        r#"[10.0.0.2] ["corp.example"]"#
    );
    assert_eq!(config.options.len(), 32);
    assert_eq!([&config.options[0], &config.options[31]], ["use-vc", "ndots:2"]);
    assert!(Object::Pod(own).bytes() > Object::Pod(usual).bytes() + 1024);
}

#[test]
fn a_container_with_a_resolver_of_its_own_is_noticed() {
    for (container, is_plain) in [
        (r#"{"env": [{"name": "HOME"}], "volumeMounts": [{"mountPath": "/etc/app"}]}"#, true),
        (r#"{"env": [{"name": "RES_OPTIONS", "value": "ndots:1"}]}"#, false),
        (r#"{"volumeMounts": [{"mountPath": "/etc//resolv.conf"}]}"#, false),
    ] {
        let json = object(&format!(r#""spec": {{"initContainers": [{container}]}}"#));
        let Some((Object::Pod(pod), _)) = read(WatchKind::Pods, &json) else { panic!() };
        assert_eq!(pod.has_plain_resolver, is_plain, "{container}");
    }
}
