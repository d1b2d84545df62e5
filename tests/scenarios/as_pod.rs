//! Where the node's address will not do, the agent asks under the pod's, and still hedges.

use hickory_proto::rr::RecordType::A;
use reflex_lab::{
    agent::Agent,
    backend::set_black_hole,
    client::{Client, query, shop_fqdn, with_edns},
    cluster::{Cluster, WEB},
    enforcement::{deny_before_nat, deny_node},
    eventually, millis,
    node::{DNS, DNS6},
    scripted::{address_of, answer},
};

use crate::checks::{add_pods, assert_resolves, new_name};

/// One backend is dead, and the client does not retry. On the ordinary path half would be lost.
#[track_caller]
fn assert_hedged(cluster: &Cluster, agent: &Agent) {
    set_black_hole(&cluster.backends[0], true);
    let before = agent.metric("resolver_replies_total", &["backend"]);
    (0..20).for_each(|_| assert_resolves(&Client::new(&cluster.pod), &new_name()));
    assert_eq!(agent.metric("resolver_replies_total", &["backend"]), before + 20);
    set_black_hole(&cluster.backends[0], false);
}

#[test]
fn a_rule_that_reads_the_client_sees_each_pod_and_no_pod_waits_for_a_dead_backend() {
    let mut cluster = Cluster::start("");
    let [blocked] = add_pods(&cluster, ["blocked"]);
    let acl = format!("acl example {{\nblock net {}\n}}\ncache 30\nbufsize 1400", blocked.address);
    cluster.deploy_corefile(&cluster.corefile(&acl));
    let agent = cluster.start_agent("");
    for _ in 0..3 {
        assert_resolves(&Client::new(&cluster.pod), "same.example");
        assert_eq!(Client::new(&blocked).lookup("same.example"), "REFUSED");
    }
    assert_eq!((agent.queries(&["punt"]), agent.queries(&["steer"])), (6, 0));
    // Under `bufsize`, CoreDNS 1.8 sends these in one datagram, though the agent has offered less.
    let long = query("many-80.example", A);
    let client = Client::new(&cluster.pod);
    assert_eq!(client.exchange(&with_edns(long.clone(), 4096)).unwrap().answers.len(), 80);
    assert_eq!(client.exchange_over_tcp(&long).answers.len(), 80);
    assert_hedged(&cluster, &agent);
}

#[test]
fn a_node_that_may_not_reach_the_backends_serves_nothing_stale() {
    let cluster = Cluster::start("");
    let backends = cluster.backends.each_ref();
    let client = Client::new(&cluster.pod);
    for (flags, may_ask_as_pod) in [("", true), ("--netns-dir /nowhere", false)] {
        let set_address = |address: [u8; 4]| {
            cluster.internet.set_script(move |received| {
                let (code, ttl) = (hickory_proto::op::ResponseCode::NoError, 1);
                let changing = received.name.starts_with("changing");
                let address = if changing { address.into() } else { address_of(&received.name) };
                vec![answer(&received.query, code, &[address], ttl)]
            });
        };
        let agent = cluster.start_agent(flags);
        set_address([192, 0, 2, 1]);
        assert_eq!(client.lookup("changing.example"), "192.0.2.1");
        deny_node(&backends, true);
        assert_resolves(&Client::new(&cluster.pod).with_timeout(millis(3000)), &new_name());
        set_address([192, 0, 2, 2]);
        eventually("the answer is fresh", || client.lookup("changing.example") == "192.0.2.2");
        agent.await_log("because it answers pods and not the node");
        assert_eq!(
            agent.lookup_and_count(&["record"], &client, &shop_fqdn("web")),
            (WEB.into(), 1)
        );
        if may_ask_as_pod {
            assert_hedged(&cluster, &agent);
        } else {
            let handed_back = || agent.metric("resolver_replies_total", &["handed_back"]);
            let before = handed_back();
            assert_resolves(&client, &new_name());
            assert_eq!(handed_back(), before + 1);
        }
        deny_node(&backends, false);
        agent.terminate();
    }
}

#[test]
fn where_only_pods_traffic_is_encrypted_no_name_leaves_under_the_nodes_address() {
    let cluster = Cluster::start("");
    let node = &cluster.node;
    let [other, admin] = add_pods(&cluster, ["other", "admin"]);
    let mut object = reflex_lab::objects::pod("admin", &admin);
    cluster.api.delete(&object);
    object["spec"]["containers"][0]["securityContext"] =
        serde_json::json!({"capabilities": {"add": ["NET_ADMIN"]}});
    cluster.api.apply(&object);
    node.ip("link add cilium_wg0 type bridge");
    // Probes and checks, which give no name away, have these lengths.
    let rule = "udp dport 53 udp length != { 50, 73 } counter";
    node.nft("clear", &format!("chain clear {{\ntype filter hook output priority 0\n{rule}\n}}"));
    let agent = cluster.start_agent("");
    agent.await_log("only pods' traffic is encrypted");

    let name = new_name();
    for pod in [&cluster.pod, &other] {
        assert_resolves(&Client::new(pod), &name);
    }
    assert_eq!(agent.metric("resolver_replies_total", &["cache"]), 1, "the reply is shared");
    assert_resolves(&Client::new(&admin).with_timeout(millis(2000)), &new_name());
    assert_eq!(agent.metric("resolver_replies_total", &["handed_back"]), 1);
    assert_hedged(&cluster, &agent);
    assert!(node.run("nft list table inet clear").contains("packets 0 "));
}

#[test]
fn a_pod_that_may_reach_only_the_service_has_its_misses_handed_back() {
    let mut cluster = Cluster::start("");
    cluster.deploy_corefile(&cluster.corefile("acl example {\nblock net 192.0.2.1\n}"));
    let rules = [format!("ip daddr != {DNS}"), format!("ip6 daddr != {DNS6}")];
    deny_before_nat(&cluster.node, &cluster.pod, &rules);
    let agent = cluster.start_agent("");
    (0..3).for_each(|_| assert_resolves(&Client::new(&cluster.pod), &new_name()));
    assert_eq!(agent.metric("resolver_replies_total", &["handed_back"]), 3);
}
