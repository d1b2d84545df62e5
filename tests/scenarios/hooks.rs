//! Which interfaces are hooked, whose queries are taken, and how the replies travel.

use std::os::fd::AsRawFd;

use aya::programs::{SchedClassifier, TcAttachType};
use hickory_proto::rr::RecordType::A;
use nix::sys::socket::{MsgFlags, send, setsockopt, sockopt::UdpGsoSegment};
use reflex_lab::{
    client::{Client, ReplyExt, query, shop_fqdn, with_edns},
    cluster::{Cluster, ManifestCluster, WEB},
    eventually,
    node::{DNS, DNS6, Pod},
    objects,
};
use serde_json::json;

use crate::checks::assert_resolves;

#[test]
fn a_pod_is_served_while_its_object_says_so_and_only_under_its_own_address() {
    let cluster = Cluster::start("");
    let node = &cluster.node;
    let api = &cluster.api;
    let agent = cluster.start_agent("");
    let is_served = |client: &Client| {
        let (summary, count) = agent.lookup_and_count(&["answer"], client, &shop_fqdn("web"));
        assert_eq!(summary, WEB);
        count > 0
    };
    let becomes = |pod: &Pod, served| {
        eventually("the hook follows", || is_served(&Client::new(pod)) == served)
    };
    // Returns once the agent has acted on every veth that exists now. It reads all interfaces in each
    // pass, so the pass that hooks a newer veth has seen them, and it has ended by the time that
    // another pass releases that veth. Only `cluster.pod` may still be hooked then.
    let await_interface_scan = || {
        let marker = node.add_pod();
        let object = objects::pod("marker", &marker);
        api.apply(&object);
        becomes(&marker, true);
        eventually("the marker is counted", || agent.metric("hooked_interfaces", &["tc"]) > 1);
        node.remove_pod(marker);
        eventually("only the client pod is hooked", || {
            agent.metric("hooked_interfaces", &["tc"]) == 1
        });
        api.delete(&object);
    };
    for pod in [node.add_pod(), node.add_bridged_pod()] {
        let mut object = objects::pod("new", &pod);
        await_interface_scan();
        assert!(!is_served(&Client::new(&pod)));
        api.apply(&object);
        becomes(&pod, true);
        for (intercept, served) in [("false", false), ("true", true)] {
            object["metadata"]["annotations"] = json!({"reflex.dns/intercept": intercept});
            api.apply(&object);
            becomes(&pod, served);
        }
        api.delete(&object);
        becomes(&pod, false);
        agent.await_metric("hooked_interfaces", &["tc"], 1);
        assert!(
            node.enter(|| SchedClassifier::query_tcx(&pod.veth, TcAttachType::Ingress))
                .unwrap()
                .1
                .is_empty()
        );
    }

    let flood = |number| format!("n{number}.hang.example");
    reflex_lab::load::stream(&Client::new(&cluster.pod), 5000, reflex_lab::millis(1500), flood);
    agent.await_log("shedding queries from shop/client, such as n");
    assert!(!agent.metrics().contains("client"));

    let spoofer = node.add_numbered_pod(50);
    api.apply(&objects::pod("thief", &spoofer));
    becomes(&spoofer, true);
    spoofer.ip(&format!("address add {}/32 dev eth0", cluster.pod.address));
    let socket = spoofer.enter(|| std::net::UdpSocket::bind((cluster.pod.address, 0))).unwrap();
    let before = agent.queries(&["pass", "source"]);
    socket.send_to(&query(&shop_fqdn("web"), A).to_vec().unwrap(), (DNS, 53)).unwrap();
    assert_eq!(agent.queries(&["pass", "source"]), before + 1);

    node.remove_pod(spoofer);
    agent.await_metric("hooked_interfaces", &["tc"], 1);
    let successor = node.add_numbered_pod(50);
    await_interface_scan();
    assert!(!is_served(&Client::new(&successor)), "the old Pod's object does not cover a new veth");
    api.apply(&objects::pod("heir", &successor));
    becomes(&successor, true);
}

#[test]
fn checksums_hold_at_every_hook_with_offloads_on_and_off() {
    let cluster = ManifestCluster::default();
    let node = &cluster.node;
    let mut number = 0;
    let ends = [(&*cluster.pod, cluster.pod.veth.as_str()), (&node.host, "eth0")];
    for (mode, hook, misses) in
        [("native", "xdp", "punt"), ("generic", "xdp", "punt"), ("tc", "nic_tc", "steer")]
    {
        let agent = cluster.start_agent(&format!("--xdp-mode {mode} --misses {misses}"));
        // With the node's end off, Linux finishes an offloaded checksum itself and the far end verifies it.
        for (sender, relay) in [("on", "on"), ("on", "off"), ("off", "on"), ("off", "off")] {
            for (from, interface) in ends {
                from.run(&format!("ethtool -K eth0 tx {sender} rx {sender}"));
                node.run(&format!("ethtool -K {interface} tx {relay} rx {relay}"));
                for client in [DNS, DNS6].map(|server| Client::connect(from, (server, 53))) {
                    number += 1;
                    assert_eq!(
                        [client.lookup(&shop_fqdn("web")), client.lookup(&shop_fqdn("odd1"))],
                        [WEB, "NXDOMAIN"]
                    );
                    (0..3).for_each(|_| assert_resolves(&client, &format!("n{number}.example")));
                    (0..3).for_each(|_| {
                        assert_eq!(
                            client
                                .exchange(&with_edns(query("many-60.example", A), 4096))
                                .unwrap()
                                .addresses()
                                .len(),
                            60
                        )
                    });
                }
            }
        }
        assert_eq!(
            [agent.queries(&["tc", "record"]), agent.queries(&[hook, "record"])],
            [8, 8],
            "{mode}"
        );
        agent.terminate();
        assert!(!node.run("ip link show eth0").contains("xdp"));
    }
}

#[test]
fn the_flags_choose_interfaces_and_sources() {
    let cluster = ManifestCluster::default();
    let other = cluster.node.add_pod();
    // The scripted backends deny `web`, so its address can only come from Reflex.
    let served = || {
        [&*cluster.pod, &*other, &cluster.node.host]
            .map(|from| Client::new(from).lookup(&shop_fqdn("web")) == WEB)
    };
    for (flags, expected, hook) in [
        ("--nic auto", [true, true, true], "nic_tc"),
        ("--nic auto --xdp-mode native", [true, true, true], "xdp"),
        (&format!("--nic none --interface {}*", other.veth), [false, true, false], "tc"),
        ("--allow-from 172.16.0.0/12", [true, true, false], "xdp"),
    ] {
        let agent = cluster.start_agent(flags);
        assert_eq!(served(), expected, "{flags}");
        agent.await_metric("hooked_interfaces", &[hook], 1);
        agent.terminate();
    }
    cluster.start_agent("--nic eth9").await_log("there is no Ethernet interface \"eth9\"");
}

#[test]
fn a_bundle_of_queries_takes_the_ordinary_path() {
    let cluster = ManifestCluster::default();
    let agent = cluster.start_agent("");
    let client = Client::new(&cluster.pod);
    let web = query(&shop_fqdn("web"), A);
    let bytes = web.to_vec().unwrap();
    setsockopt(&client.socket, UdpGsoSegment, &(bytes.len() as i32)).unwrap();
    client.socket.send(&bytes.repeat(3)).unwrap();
    (0..3).for_each(|_| drop(client.receive().unwrap()));
    assert_eq!(agent.queries(&["punt"]), 0);
}

/// Data that is appended to a corked datagram lies outside the packet's linear part, where a
/// program cannot read it directly.
#[test]
fn a_query_that_is_written_in_two_parts_is_answered_in_the_kernel() {
    let cluster = ManifestCluster::default();
    let agent = cluster.start_agent("");
    let bytes = query(&shop_fqdn("web"), A).to_vec().unwrap();
    for client in [DNS, DNS6].map(|server| Client::connect(&cluster.pod, (server, 53))) {
        for at in 1..bytes.len() {
            let more = MsgFlags::from_bits_retain(libc::MSG_MORE);
            send(client.socket.as_raw_fd(), &bytes[..at], more).unwrap();
            client.socket.send(&bytes[at..]).unwrap();
            assert_eq!(client.receive().expect("a reply comes").summary(), WEB, "cut at {at}");
        }
    }
    assert_eq!(agent.queries(&["record"]), 2 * (bytes.len() as u64 - 1));
}
