//! NetworkPolicy, evaluated for a client in `shop` and backends in `kube-system`.

use std::sync::Arc;

use reflex_core::{
    dns_service::DnsService,
    model::{Key, Namespace, Object, Pod, Policy, Port, Store, StoreEvent, WatchKind},
    policy::{Policies, PolicyObstacle},
};

use crate::builders::{key, pod};

fn labelled_pod(name: &str, addresses: &[&str], labels: &[(&str, &str)]) -> Pod {
    Pod {
        labels: labels.iter().map(|&(key, value)| (key.to_owned(), value.to_owned())).collect(),
        udp_ports: vec![Port { name: "dns".into(), protocol: "udp".into(), number: 5353 }],
        ..pod(name, addresses)
    }
}

/// The DNS pods are `a`, with both families, and `b`.
fn store_with(policies: &[(&str, &str)]) -> Store {
    let mut store = Store::default();
    let mut list = |kind, objects| drop(store.apply(kind, StoreEvent::Listed(objects)));
    WatchKind::all().for_each(|kind| list(kind, Vec::new()));
    let namespace = |name: &str| {
        let labels = [("name".into(), name.into())].into_iter().collect();
        Object::Namespace(Arc::new(Namespace { key: Key::new("", name), labels }))
    };
    list(WatchKind::Namespaces, ["shop", "kube-system"].map(namespace).into());
    let dns_pods = [
        labelled_pod("kube-system/a", &["10.1.0.2", "fd00:1::2"], &[("app", "dns"), ("zone", "a")]),
        labelled_pod("kube-system/b", &["10.1.1.2"], &[("app", "dns"), ("zone", "b")]),
    ];
    list(WatchKind::DnsPods, dns_pods.map(|pod| Object::Pod(pod.into())).into());
    let policy = |(number, (namespace, spec)): (usize, &(&str, &str))| {
        let key = Key::new(namespace, &format!("policy-{number}"));
        Object::Policy(Policy { key, spec: serde_saphyr::from_str(spec).unwrap() }.into())
    };
    list(WatchKind::Policies, policies.iter().enumerate().map(policy).collect());
    store
}

/// The result for a client with these addresses, and whether another host is admitted.
fn evaluate_all(
    policies: &[(&str, &str)],
    backends: &[&str],
    client: &[&str],
    host: &str,
) -> (Result<(), PolicyObstacle>, bool) {
    let store = store_with(policies);
    let dns = DnsService {
        key: Some(key("kube-system/kube-dns")),
        endpoints: backends.iter().map(|backend| backend.parse().unwrap()).collect(),
        ..DnsService::default()
    };
    let policies = Policies::new(&store, &dns, false);
    let client = labelled_pod("shop/client", client, &[("app", "web")]);
    (policies.check(&client), policies.admitted_sources().contains(host.parse().unwrap()))
}

/// For one policy, one backend and IPv4.
fn evaluate(namespace: &str, spec: &str, backend: &str) -> (Result<(), PolicyObstacle>, bool) {
    evaluate_all(&[(namespace, spec)], &[backend], &[CLIENT], HOST)
}

fn egress(rules: &str) -> String {
    format!("{{podSelector: {{}}, policyTypes: [Egress], egress: [{rules}]}}")
}

fn ingress(labels: &str, rules: &str) -> String {
    format!(
        "{{podSelector: {{matchLabels: {{{labels}}}}}, policyTypes: [Ingress], ingress: [{rules}]}}"
    )
}

const CLIENT: &str = "10.2.0.5";
const CLIENT_V6: &str = "fd00:2::5";
const HOST: &str = "192.168.0.1";
const BACKEND_V6: &str = "[fd00:1::2]:5353";
const SECOND_BACKEND: &str = "10.1.1.2:5353";
const BACKEND: &str = "10.1.0.2:5353";

#[test]
fn egress_rules_must_name_both_the_backend_and_its_own_port() {
    for (rule, is_allowed) in [
        ("{}", true),
        ("{ports: [{protocol: UDP}]}", true),
        ("{ports: [{protocol: UDP, port: 5353}]}", true),
        ("{ports: [{protocol: UDP, port: 53}]}", false),
        ("{ports: [{protocol: TCP, port: 5353}]}", false),
        ("{ports: [{port: 5353}]}", false),
        ("{ports: [{protocol: UDP, port: 5000, endPort: 5353}]}", true),
        ("{ports: [{protocol: UDP, port: 5000, endPort: 5352}]}", false),
        ("{ports: [{protocol: UDP, port: dns}]}", true),
        ("{ports: [{protocol: UDP, port: metrics}]}", false),
        ("{to: [{namespaceSelector: {}}]}", true),
        ("{to: [{podSelector: {}}]}", false),
        ("{to: [{podSelector: {matchLabels: {app: dns}}}]}", false),
        (
            "{to: [{namespaceSelector: {matchLabels: {name: kube-system}}, podSelector: \
             {matchLabels: {app: dns}}}]}",
            true,
        ),
        (
            "{to: [{namespaceSelector: {matchLabels: {name: kube-system}}, podSelector: \
             {matchLabels: {app: db}}}]}",
            false,
        ),
        (
            "{to: [{namespaceSelector: {matchExpressions: [{key: name, operator: In, values: [a, \
             kube-system]}]}}]}",
            true,
        ),
        (
            "{to: [{namespaceSelector: {matchExpressions: [{key: name, operator: NotIn, values: \
             [kube-system]}]}}]}",
            false,
        ),
        ("{to: [{namespaceSelector: {matchExpressions: [{key: name, operator: Exists}]}}]}", true),
        (
            "{to: [{namespaceSelector: {matchExpressions: [{key: name, operator: \
             DoesNotExist}]}}]}",
            false,
        ),
        ("{to: [{ipBlock: {cidr: 10.0.0.0/8}}]}", true),
        ("{to: [{ipBlock: {cidr: 10.0.0.0/8, except: [10.1.0.0/30]}}]}", false),
        ("{to: [{ipBlock: {cidr: 10.96.0.10/32}}]}", false),
        ("{to: [{ipBlock: {cidr: '::/0'}}]}", false),
        (
            "{to: [{namespaceSelector: {}}], ports: [{protocol: TCP}]}, {to: [{podSelector: {}}], \
             ports: [{protocol: UDP}]}",
            false,
        ),
    ] {
        let spec = egress(rule);
        assert_eq!(
            evaluate("shop", &spec, BACKEND),
            (if is_allowed { Ok(()) } else { Err(PolicyObstacle::Egress) }, true),
            "{rule}"
        );
    }
}

#[test]
fn a_policy_isolates_only_what_it_selects_and_only_in_its_directions() {
    for (namespace, spec, expected) in [
        ("shop", "{podSelector: {}, policyTypes: [Egress]}", Err(PolicyObstacle::Egress)),
        ("shop", "{podSelector: {}, policyTypes: [Ingress]}", Ok(())),
        ("shop", "{podSelector: {matchLabels: {app: db}}, policyTypes: [Egress]}", Ok(())),
        (
            "shop",
            "{podSelector: {matchExpressions: [{key: tier, operator: NotIn, values: [a]}]}, \
             policyTypes: [Egress]}",
            Err(PolicyObstacle::Egress),
        ),
        ("bank", "{podSelector: {}, policyTypes: [Ingress, Egress]}", Ok(())),
        ("kube-system", "{podSelector: {}, policyTypes: [Egress]}", Ok(())),
        (
            "kube-system",
            "{podSelector: {matchLabels: {app: proxy}}, policyTypes: [Ingress]}",
            Ok(()),
        ),
    ] {
        assert_eq!(evaluate(namespace, spec, BACKEND), (expected, true), "{spec}");
    }
}

#[test]
fn ingress_rules_bind_pods_and_other_hosts() {
    for (rule, admits_pod, admits_host) in [
        ("", false, false),
        ("{ports: [{protocol: UDP, port: dns}]}", true, true),
        ("{ports: [{protocol: TCP}]}", false, false),
        ("{from: [{namespaceSelector: {}}]}", true, false),
        ("{from: [{podSelector: {}}]}", false, false),
        ("{from: [{ipBlock: {cidr: 0.0.0.0/0, except: [10.2.0.0/16]}}]}", false, true),
        ("{from: [{ipBlock: {cidr: 0.0.0.0/0, except: [192.168.0.1/32]}}]}", true, false),
    ] {
        let spec = format!("{{podSelector: {{}}, policyTypes: [Ingress], ingress: [{rule}]}}");
        assert_eq!(
            evaluate("kube-system", &spec, BACKEND),
            (if admits_pod { Ok(()) } else { Err(PolicyObstacle::Ingress) }, admits_host),
            "{rule}"
        );
    }
}

#[test]
fn a_backend_that_is_no_known_pod_matches_no_selector() {
    let spec =
        "{podSelector: {}, policyTypes: [Egress], egress: [{to: [{namespaceSelector: {}}]}]}";
    assert_eq!(evaluate("shop", spec, "10.1.0.3:5353").0, Err(PolicyObstacle::Egress));
    let spec = "{podSelector: {matchLabels: {app: proxy}}, policyTypes: [Ingress], ingress: [{}]}";
    assert_eq!(
        evaluate("kube-system", spec, "10.1.0.3:5353"),
        (Err(PolicyObstacle::Ingress), false)
    );
}

#[test]
fn each_family_is_checked_with_its_own_addresses() {
    let to_v4 = egress("{to: [{ipBlock: {cidr: 10.1.0.0/16}}]}");
    let to_v6 = egress("{to: [{ipBlock: {cidr: 'fd00:1::/64'}}]}");
    let but_this = egress("{to: [{ipBlock: {cidr: '::/0', except: ['fd00:1::2/128']}}]}");
    let both = [BACKEND, BACKEND_V6];
    for (spec, backends, client, is_allowed) in [
        (&to_v6, &[BACKEND_V6][..], &[CLIENT_V6][..], true),
        (&to_v4, &[BACKEND_V6], &[CLIENT_V6], false),
        (&but_this, &[BACKEND_V6], &[CLIENT_V6], false),
        // A pod with one family needs only the backends of that family.
        (&to_v6, &both, &[CLIENT_V6], true),
        (&to_v4, &both, &[CLIENT], true),
        (&to_v4, &both, &[CLIENT, CLIENT_V6], false),
        // With no backend of its family, the agent would ask the other family for it.
        (&to_v4, &[BACKEND_V6], &[CLIENT], false),
    ] {
        let (result, _) = evaluate_all(&[("shop", spec)], backends, client, HOST);
        assert_eq!(result.is_ok(), is_allowed, "{spec} {backends:?} {client:?}");
    }
    let from_v6 = ingress("", "{from: [{ipBlock: {cidr: 'fd00::/16', except: ['fd00:9::/32']}}]}");
    let policies = [("kube-system", from_v6.as_str())];
    assert_eq!(
        evaluate_all(&policies, &[BACKEND_V6], &[CLIENT, CLIENT_V6], "fd00:8::1"),
        (Ok(()), true)
    );
    assert_eq!(
        evaluate_all(&policies, &both, &[CLIENT, CLIENT_V6], "fd00:9::1"),
        (Err(PolicyObstacle::Ingress), false)
    );
}

#[test]
fn policies_that_select_the_same_pod_add_up_and_both_ends_must_allow() {
    let deny_out = egress("");
    let allow_out = egress("{ports: [{protocol: UDP, port: dns}]}");
    let deny_in = ingress("", "");
    let allow_in = ingress("app: dns", "{from: [{namespaceSelector: {}}]}");
    let allow_others_in = ingress("app: proxy", "{}");
    for (policies, expected) in [
        (&[("shop", &*deny_out), ("shop", &allow_out)][..], Ok(())),
        (&[("shop", &deny_out), ("bank", &allow_out)], Err(PolicyObstacle::Egress)),
        (&[("kube-system", &deny_in), ("kube-system", &allow_in)], Ok(())),
        (
            &[("kube-system", &deny_in), ("kube-system", &allow_others_in)],
            Err(PolicyObstacle::Ingress),
        ),
        (&[("shop", &allow_out), ("kube-system", &deny_in)], Err(PolicyObstacle::Ingress)),
    ] {
        assert_eq!(evaluate_all(policies, &[BACKEND], &[CLIENT], HOST).0, expected, "{policies:?}");
    }
}

#[test]
fn every_backend_must_be_reachable() {
    let check = |policies: &[(&str, &str)]| {
        evaluate_all(policies, &[BACKEND, SECOND_BACKEND], &[CLIENT], HOST)
    };
    let to_first = egress("{to: [{ipBlock: {cidr: 10.1.0.0/24}}]}");
    let to_second = egress("{to: [{ipBlock: {cidr: 10.1.1.0/24}}]}");
    assert_eq!(check(&[("shop", &to_first)]).0, Err(PolicyObstacle::Egress));
    assert_eq!(check(&[("shop", &to_second)]).0, Err(PolicyObstacle::Egress));
    assert_eq!(check(&[("shop", &to_first), ("shop", &to_second)]).0, Ok(()));

    let first_hears_all = ingress("zone: a", "{}");
    let second_hears_pods = ingress("zone: b", "{from: [{namespaceSelector: {}}]}");
    let second_hears_hosts = ingress("zone: b", "{from: [{ipBlock: {cidr: 192.168.0.0/16}}]}");
    let with_second = |spec| check(&[("kube-system", &first_hears_all), ("kube-system", spec)]);
    assert_eq!(with_second(&second_hears_pods), (Ok(()), false));
    assert_eq!(with_second(&second_hears_hosts), (Err(PolicyObstacle::Ingress), true));
}
