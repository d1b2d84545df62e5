//! `resolv.conf` as real nodes have it.

use reflex_core::{
    model::{Key, Pod},
    resolv_conf::{PodResolver, ResolvConf},
};
use serde_json::{Value, json};

fn parse(text: &str) -> ResolvConf {
    ResolvConf::parse(text, |scope| {
        [("eth0", 7), ("2", 2)].iter().find(|known| known.0 == scope).map(|known| known.1)
    })
}

fn fixture(name: &str) -> ResolvConf {
    parse(&crate::builders::fixture(&format!("resolv/{name}.conf")))
}

fn servers(conf: &ResolvConf) -> String {
    Vec::from_iter(conf.servers.iter().map(ToString::to_string)).join(" ")
}

#[test]
fn each_file_gives_its_servers_in_order() {
    for (name, expected, warnings) in [
        ("systemd-stub", "127.0.0.53:53", 0),
        ("crlf", "192.0.2.53:53 192.0.2.54:53", 0),
        ("trailing-comments", "192.0.2.53:53 192.0.2.54:53", 0),
        ("unknown-options", "192.0.2.53:53 192.0.2.54:53", 0),
        ("ipv6-zone", "[fe80::53%7]:53 [fe80::54%2]:53 [2001:db8::53]:53", 0),
        ("search-dot", "192.0.2.53:53", 0),
        ("five-servers", "192.0.2.53:53 192.0.2.54:53 [2001:db8::53]:53", 2),
        ("no-server", "", 0),
        ("tabs-upper-case", "192.0.2.53:53 [2001:db8::ab]:53", 0),
    ] {
        let conf = fixture(name);
        assert_eq!((servers(&conf).as_str(), conf.warnings.len()), (expected, warnings), "{name}");
    }
}

#[test]
fn a_server_that_cannot_be_used_is_skipped_with_its_line() {
    let conf = parse("nameserver fe80::1%wlan0\nnameserver dns.example\nnameserver 192.0.2.53\n");
    assert_eq!(servers(&conf), "192.0.2.53:53");
    assert!(
        conf.warnings[0].starts_with("line 1") && conf.warnings[0].ends_with("no such interface")
    );
    assert!(
        conf.warnings[1].starts_with("line 2") && conf.warnings[1].ends_with("not an IP address")
    );
}

#[test]
fn systemds_stub_gives_way_to_its_own_servers_if_there_are_any() {
    for (real, expected) in [
        (Some("crlf"), "192.0.2.53:53 192.0.2.54:53"),
        (Some("no-server"), "127.0.0.53:53"),
        (None, "127.0.0.53:53"),
    ] {
        let mut conf = fixture("systemd-stub");
        conf.bypass_stub(|| real.map(fixture));
        assert_eq!(servers(&conf), expected);
    }
}

/// The servers, search list and `ndots` of a pod in `shop` that has these fields of the model.
fn of_pod(mut fields: Value, node: Option<&ResolvConf>) -> Option<String> {
    let mut pod: Pod = usual_pod();
    pod.dns_policy = serde_json::from_value(fields["policy"].take()).unwrap();
    pod.dns_config = serde_json::from_value(fields["config"].take()).unwrap();
    pod.is_on_host_network = fields["host"] == true;
    let resolver = PodResolver::of(&pod, &"k8s".parse().unwrap(), node)?;
    let words = (resolver.asks_cluster_dns_first.then(|| "cluster".to_owned()).into_iter())
        .chain(resolver.servers.iter().map(ToString::to_string))
        .chain(resolver.search.iter().map(ToString::to_string))
        .chain([resolver.ndots.to_string()])
        .chain(resolver.lacks_node_settings.then(|| "unknown".to_owned()));
    Some(Vec::from_iter(words).join(" "))
}

fn usual_pod() -> Pod {
    let key = Key::new("shop", "web");
    serde_json::from_value(json!({"key": key, "uid": "1", "addresses": [], "has_opted_out": false}))
        .unwrap()
}

#[test]
fn a_pods_file_is_what_the_kubelet_makes_of_its_policy_and_its_config() {
    let node = parse("nameserver 192.0.2.1\nsearch corp k8s\noptions ndots:3 rotate\n");
    let config = json!({
        "nameservers": ["192.0.2.1", "192.0.2.2", "192.0.2.3"], "searches": ["corp.", "own", "."],
        "options": ["ndots:99"],
    });
    for (fields, with_node, without) in [
        (
            json!({"policy": "ClusterFirst"}),
            "cluster shop.svc.k8s. svc.k8s. k8s. corp. 5",
            "cluster shop.svc.k8s. svc.k8s. k8s. 5 unknown",
        ),
        (json!({"policy": "ClusterFirst", "host": true}), "192.0.2.1 corp. k8s. 3", "1 unknown"),
        (
            json!({"policy": "ClusterFirstWithHostNet", "host": true, "config": config}),
            "cluster 192.0.2.1 192.0.2.2 shop.svc.k8s. svc.k8s. k8s. corp. own. . 15",
            "cluster 192.0.2.1 192.0.2.2 shop.svc.k8s. svc.k8s. k8s. corp. own. . 15 unknown",
        ),
        (
            json!({"policy": "Default", "config": config}),
            "192.0.2.1 192.0.2.2 192.0.2.3 corp. k8s. own. . 15",
            "corp. own. . 15 unknown",
        ),
        (
            json!({"policy": "None", "config": config}),
            "192.0.2.1 192.0.2.2 192.0.2.3 corp. own. . 15",
            "192.0.2.1 192.0.2.2 192.0.2.3 corp. own. . 15",
        ),
    ] {
        assert_eq!(of_pod(fields.clone(), Some(&node)).unwrap(), with_node, "{fields}");
        assert_eq!(of_pod(fields.clone(), None).unwrap(), without, "{fields}");
    }
    assert_eq!(of_pod(json!({}), Some(&node)), None);
}
