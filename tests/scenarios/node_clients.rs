//! The node's own queries, which are also those of its host-network pods.

use std::net::{IpAddr, UdpSocket};

use hickory_proto::{op::Message, rr::RecordType::A};
use reflex_lab::{
    agent::{self, Agent, run_command},
    backend::{set_black_hole, start_dnsmasq},
    client::{Client, ReplyExt, query, shop_fqdn, with_edns},
    cluster::{Cluster, ManifestCluster, WEB},
    connection::Connection,
    enforcement::deny_node,
    eventually, millis,
    namespace::Namespace,
    node::{DNS, DNS6, Pod},
    objects,
    process::Process,
    scripted::{ScriptedServer, address_of},
    seccomp::fail_call,
    tunnel::add_tunnelled_pod,
};

use crate::{
    checks::{assert_contains, assert_resolves, new_name},
    tcp::assert_served_over_tcp,
};

/// Asks from a socket that is not connected, as musl does.
fn look_up_unconnected(from: &Namespace, server: IpAddr, name: &str) -> String {
    let socket = from.enter(|| UdpSocket::bind("[::]:0")).unwrap();
    socket.set_read_timeout(Some(millis(8000))).unwrap();
    socket.send_to(&query(name, A).to_vec().unwrap(), (server, 53)).unwrap();
    let mut reply = [0; 512];
    let (len, source) = socket.recv_from(&mut reply).expect("a reply comes");
    assert_eq!(source.ip().to_canonical(), server);
    Message::from_vec(&reply[..len]).unwrap().summary()
}

/// For a scripted backend, which denies `web`. So each answer shows who has given it.
#[track_caller]
pub fn assert_node_is_served(agent: &Agent, node: &Namespace, service: IpAddr, backend: IpAddr) {
    let (client, web) = (Client::connect(node, (service, 53)), shop_fqdn("web"));
    agent.await_lookup(&["node", "record"], &client, &web, WEB);
    assert_resolves(&client, &new_name());
    assert_eq!(look_up_unconnected(node, service, &web), WEB);
    let over_tcp =
        |server| Connection::open(node, (server, 53), millis(8000)).unwrap().lookup(&web);
    assert_eq!(over_tcp(service), WEB);

    assert_eq!(Client::connect(node, (backend, 53)).lookup(&web), "NXDOMAIN");
    assert_eq!(look_up_unconnected(node, backend, &web), "NXDOMAIN");
    assert_eq!(over_tcp(backend), "NXDOMAIN");

    let handed_back = || agent.metric("resolver_replies_total", &["handed_back"]);
    let (before, name) = (handed_back(), new_name());
    let mut without_recursion = query(&name, A);
    without_recursion.metadata.recursion_desired = false;
    assert_eq!(client.exchange(&without_recursion).unwrap().addresses(), [address_of(&name)]);
    assert_eq!(handed_back(), before + 1);
}

/// Makes a pod the one backend.
pub fn use_backend(cluster: &ManifestCluster, backend: &Pod) -> ScriptedServer {
    cluster.write_manifest("dns", &objects::dns_service(&[backend], 53));
    cluster.node.proxy_dns_to(&[backend], 53);
    ScriptedServer::start(backend, 53)
}

#[test]
fn the_node_is_served_on_any_device_and_a_query_for_one_backend_reaches_it() {
    for mode in ["tcx", "netlink"] {
        let cluster = ManifestCluster::default();
        let node = &cluster.node;
        node.sysctl("ipv4/conf/all/rp_filter", "1");
        let input = "type filter hook input priority 0; policy drop\niif lo accept\n\
                     ct state established,related accept\nmeta l4proto icmpv6 accept\nudp dport 4789 accept";
        let masquerade = "type nat hook postrouting priority 100\nct status dnat masquerade";
        node.nft("host", &format!("chain input {{\n{input}\n}}\nchain out {{\n{masquerade}\n}}"));
        let agent = cluster.start_agent(&format!("--tc-mode {mode}"));
        let tunnelled = ["vxlan", "tun"].map(|kind| add_tunnelled_pod(node, kind));
        let backends =
            Vec::from_iter([node.add_pod(), node.add_bridged_pod()].into_iter().chain(tunnelled));
        for (hooks, backend) in (3..).zip(&backends) {
            let _server = use_backend(&cluster, backend);
            // As kube-proxy does. A socket that drew an earlier one's port would go to the last backend.
            node.run("conntrack --flush");
            agent.await_metric("hooked_interfaces", &["node"], hooks);
            assert_node_is_served(&agent, node, DNS, backend.address);
            assert_node_is_served(&agent, node, DNS6, backend.address6);
        }
        assert_eq!(agent.metric("resolver_replies_total", &["failed"]), 0);
        agent.terminate();
        assert!(!node.run("bpftool net show").contains("reflex"));
    }
}

#[test]
fn where_conntrack_cannot_be_read_only_unconnected_sockets_take_the_ordinary_path() {
    const WHY: &str = "conntrack cannot be read";
    let cluster = ManifestCluster::default();
    let (node, web) = (&cluster.node, shop_fqdn("web"));
    let start = |flags| {
        let mut command = agent::command(node, &format!("run {}", cluster.agent_flags(flags)));
        let for_netfilter = [(0, libc::AF_NETLINK), (2, libc::NETLINK_NETFILTER)];
        fail_call(&mut command, libc::SYS_socket, &for_netfilter, libc::EPROTONOSUPPORT);
        Agent::from_command(node, &mut command).wait_until_ok("/readyz")
    };
    let agent = start("");
    agent.await_log(WHY);
    agent.await_lookup(&["node", "record"], &Client::new(node), &web, WEB);
    assert_eq!(look_up_unconnected(node, DNS, &web), "NXDOMAIN");
    agent.terminate();

    let skipping = start("--skip-node");
    skipping.await_log("ready, with");
    assert!(!skipping.log().contains(WHY));
}

#[test]
fn a_forwarded_query_is_never_taken_for_the_nodes() {
    let cluster = ManifestCluster::default();
    let node = &cluster.node;
    node.nft(
        "host",
        "chain out {\ntype nat hook postrouting priority 100\nct status dnat masquerade\n}",
    );
    let agent = cluster.start_agent("--interface none --nic none");
    let web = shop_fqdn("web");
    assert_eq!(Client::new(node).lookup(&web), WEB);
    for client in [&*cluster.pod, &node.host] {
        assert_eq!(Client::new(client).lookup(&web), "NXDOMAIN");
        assert_eq!(Connection::new(client).lookup(&web), "NXDOMAIN");
    }
    assert_eq!(agent.queries(&["node"]), 1);

    // Nor is one that the node's own rule has sent to a filter, beside a backend.
    let filter = "10.244.9.9";
    let backend = &cluster.backends[0];
    backend.ip(&format!("address add {filter} dev eth0"));
    node.ip(&format!("route add {filter} dev {}", backend.veth));
    let rule = format!(
        "type nat hook output priority -150\nip daddr {DNS} tcp dport 53 dnat ip to {filter}"
    );
    node.nft("filter", &format!("chain out {{\n{rule}\n}}"));
    assert_eq!(Connection::new(node).lookup(&web), "NXDOMAIN");
    agent.terminate();

    let agent = cluster.start_agent("--skip-node");
    assert_eq!(
        (Client::new(node).lookup(&web).as_str(), agent.queries(&["node"])),
        ("NXDOMAIN", 0)
    );
    assert_contains(&run_command(node, "status").expect_success(), &["Node passed: --skip-node"]);
}

#[test]
fn the_node_is_served_only_as_far_as_its_firewall_and_its_checks_allow() {
    let cluster = Cluster::start("");
    let (node, backends) = (&cluster.node, cluster.backends.each_ref());
    let lookup = || Client::new(node).with_timeout(millis(1000)).lookup(&shop_fqdn("web"));
    let status = || run_command(node, "status").expect_success();
    let agent = cluster.start_agent("");
    let mut trace = Process::start(&mut agent::command(node, "trace --json --count 1 --name web"));
    trace.await_log("\n");
    set_black_hole(backends[0], true);
    for _ in 0..10 {
        assert_eq!(lookup(), WEB);
        assert_resolves(&Client::new(node), &new_name());
    }
    assert_served_over_tcp(&agent, node);
    assert_contains(&status(), &["Node served: cluster DNS has answered a check"]);
    assert!(trace.wait().success());
    assert_contains(&trace.log(), &["\"hook\":\"node\"", &format!("\"destination\":\"{DNS}\"")]);
    set_black_hole(backends[0], false);

    for (hook, port) in [("output", "dport"), ("input", "sport")] {
        let rule = format!("type filter hook {hook} priority 0\nudp {port} 53 drop");
        node.nft("firewall", &format!("chain deny {{\n{rule}\n}}"));
        assert_eq!(lookup(), "no reply", "{hook}");
    }
    node.nft("firewall", "");
    eventually("the node is served again", || lookup() == WEB);
    agent.terminate();

    deny_node(&backends, true);
    let agent = cluster.start_agent("");
    assert_eq!(lookup(), "no reply");
    assert!(Connection::open(node, (DNS, 53), millis(8000)).is_ok(), "only UDP is denied");
    assert_contains(&status(), &["Node passed: cluster DNS answers others, but not its checks"]);
    assert_eq!(agent.queries(&["node", "answer"]), 0);
}

#[test]
fn an_upstream_on_the_node_may_forward_to_cluster_dns() {
    let cluster = ManifestCluster::default();
    let (on_loopback, on_nic) = ([127, 0, 0, 53].into(), [192, 168, 50, 1].into());
    let _forwarders = [on_loopback, on_nic].map(|at| start_dnsmasq(&cluster.node, at, DNS));
    // The agent cannot tell that this one is on the node.
    let behind_nat = IpAddr::from([192, 168, 50, 53]);
    let rule = format!("ip daddr {behind_nat} dnat ip to {on_nic}");
    cluster
        .node
        .nft("alias", &format!("chain out {{\ntype nat hook output priority -100\n{rule}\n}}"));
    for (upstream, answered) in [(behind_nat, 10), (on_nic, 5), (on_loopback, 5)] {
        let agent = cluster.start_agent(&format!("--upstream {upstream}"));
        for client in [&*cluster.pod, &cluster.node] {
            (0..5).for_each(|_| assert_resolves(&Client::new(client), &new_name()));
        }
        assert_eq!(agent.metric("resolver_replies_total", &["backend"]), answered);
        assert!(!agent.log().contains("forwarding loop"));
        if upstream != behind_nat {
            // dnsmasq would merge the agent's question with this one, which has the same flags.
            let mut like_dig = with_edns(query(&new_name(), A), 1232);
            like_dig.metadata.authentic_data = true;
            let client = Client::connect(&cluster.node, (upstream, 53)).with_timeout(millis(4000));
            assert_eq!(client.exchange(&like_dig).expect("it does not stall").answers.len(), 1);
        }
        agent.terminate();
    }
}

/// Such a query waits for the neighbour, ahead of any hook.
#[test]
fn a_failed_neighbour_hides_the_nodes_query_and_costs_it_no_more_than_without_reflex() {
    let cluster = ManifestCluster::default();
    let (node, [dead, _]) = (&cluster.node, &cluster.backends);
    let agent = cluster.start_agent("");
    node.proxy_dns_to(&[dead], 53);
    let lookup = |from| Client::new(from).with_timeout(millis(500)).lookup(&shop_fqdn("web"));
    assert_eq!(lookup(node), WEB);
    dead.ip("link set eth0 arp off");
    set_black_hole(dead, true);
    node.ip(&format!("neighbour flush dev {}", dead.veth));
    assert_eq!([lookup(node), lookup(&cluster.pod)], ["no reply", WEB]);
    assert_eq!(agent.queries(&["node"]), 1);
}
