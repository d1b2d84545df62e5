//! NetworkPolicy, evaluated for one client in `shop` and one backend in `kube-system`.

use std::sync::Arc;

use dns_agent::cluster::{
    dns_service::DnsService,
    feed::Feed,
    objects::{Key, Namespace, Object, Pod, Policy, Port},
    policy::{Doubt, Policies},
    store::{Event, Store},
};

fn pod(namespace: &str, address: &str, label: (&str, &str)) -> Pod {
    let udp_ports = vec![Port { name: "dns".into(), protocol: "udp".into(), number: 5353 }];
    let labels = [(label.0.to_owned(), label.1.to_owned())].into();
    Pod {
        key: Key::new(namespace, "pod"),
        addresses: vec![address.parse().unwrap()],
        labels,
        udp_ports,
        ..Pod::default()
    }
}

/// The verdict on the client, and whether another host at 192.168.0.1 is admitted.
fn evaluate(namespace: &str, spec: &str, backend: &str) -> (Result<(), Doubt>, bool) {
    let mut store = Store::default();
    let mut list = |feed, objects| drop(store.apply(feed, Event::Listed(objects)));
    Feed::all().for_each(|feed| list(feed, Vec::new()));
    let named = |name: &str| {
        Object::Namespace(Arc::new(Namespace {
            key: Key::new("", name),
            labels: [("name".into(), name.into())].into(),
        }))
    };
    list(Feed::Namespaces, ["shop", "kube-system"].map(named).into());
    list(Feed::DnsPods, vec![Object::Pod(pod("kube-system", "10.1.0.2", ("app", "dns")).into())]);
    let spec = serde_saphyr::from_str(spec).unwrap();
    list(
        Feed::Policies,
        vec![Object::Policy(Policy { key: Key::new(namespace, "policy"), spec }.into())],
    );
    let dns = DnsService {
        key: Some(Key::new("kube-system", "kube-dns")),
        endpoints: vec![backend.parse().unwrap()],
        ..DnsService::default()
    };
    let policies = Policies::new(&store, &dns, false);
    (
        policies.check(&pod("shop", "10.2.0.5", ("app", "web"))),
        policies.admitted_sources().contains([192, 168, 0, 1].into()),
    )
}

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
        let spec = format!("{{podSelector: {{}}, policyTypes: [Egress], egress: [{rule}]}}");
        assert_eq!(
            evaluate("shop", &spec, BACKEND),
            (if is_allowed { Ok(()) } else { Err(Doubt::Egress) }, true),
            "{rule}"
        );
    }
}

#[test]
fn a_policy_isolates_only_what_it_selects_and_only_in_its_directions() {
    for (namespace, spec, expected) in [
        ("shop", "{podSelector: {}, policyTypes: [Egress]}", Err(Doubt::Egress)),
        ("shop", "{podSelector: {}, policyTypes: [Ingress]}", Ok(())),
        ("shop", "{podSelector: {matchLabels: {app: db}}, policyTypes: [Egress]}", Ok(())),
        (
            "shop",
            "{podSelector: {matchExpressions: [{key: tier, operator: NotIn, values: [a]}]}, \
             policyTypes: [Egress]}",
            Err(Doubt::Egress),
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
            (if admits_pod { Ok(()) } else { Err(Doubt::Ingress) }, admits_host),
            "{rule}"
        );
    }
}

#[test]
fn a_backend_that_is_no_known_pod_matches_no_selector() {
    let spec =
        "{podSelector: {}, policyTypes: [Egress], egress: [{to: [{namespaceSelector: {}}]}]}";
    assert_eq!(evaluate("shop", spec, "10.1.0.3:5353").0, Err(Doubt::Egress));
    let spec = "{podSelector: {matchLabels: {app: proxy}}, policyTypes: [Ingress], ingress: [{}]}";
    assert_eq!(evaluate("kube-system", spec, "10.1.0.3:5353"), (Err(Doubt::Ingress), false));
}
