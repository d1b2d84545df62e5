//! Classic tc filters, as kernels before 6.6 have them. These also run on 6.1 under QEMU.

use nix::sys::signal::Signal;
use reflex_lab::{
    client::{Client, shop_fqdn},
    cluster::{ManifestCluster, WEB},
    connection::Connection,
    eventually,
    node::{DNS, DNS6},
    objects,
    scripted::ScriptedServer,
};

use crate::checks::assert_resolves;

const NETLINK: &str = "--tc-mode netlink";

fn filters(cluster: &ManifestCluster, interface: &str) -> String {
    ["ingress", "egress"]
        .map(|side| cluster.node.run(&format!("tc filter show dev {interface} {side}")))
        .concat()
}

/// The scripted backends deny `web`, so its address can only come from Reflex.
fn is_served(client: &Client) -> bool {
    client.lookup(&shop_fqdn("web")) == WEB
}

#[test]
fn every_verdict_works_and_a_clean_exit_leaves_no_filter() {
    let cluster = ManifestCluster::default();
    let bridged = cluster.node.add_bridged_pod();
    let agent = cluster.start_agent(NETLINK);
    let clients = Vec::from_iter(
        [&*cluster.pod, &*bridged, &cluster.node.host]
            .into_iter()
            .flat_map(|from| [DNS, DNS6].map(|server| Client::connect(from, (server, 53)))),
    );
    for (number, client) in clients.iter().enumerate() {
        assert!(is_served(client));
        assert_resolves(client, &format!("n{number}.example"));
    }
    assert_eq!(
        [
            agent.queries(&["tc", "answer"]),
            agent.queries(&["xdp", "answer"]),
            agent.queries(&["punt"])
        ],
        [4, 2, 6]
    );

    assert_eq!(Connection::new(&cluster.pod).lookup(&shop_fqdn("web")), WEB);
    assert_eq!(Connection::new(&cluster.node).lookup(&shop_fqdn("web")), WEB);
    assert!(is_served(&Client::new(&cluster.node)));

    agent.signal(Signal::SIGSTOP);
    eventually("the lease lapses", || !is_served(&clients[0]));
    clients.iter().for_each(|client| assert_resolves(client, "steered.example"));
    agent.signal(Signal::SIGCONT);
    assert_eq!(agent.queries(&["steer"]), 1 + 4);

    cluster
        .node
        .nft("firewall", "chain deny {\ntype filter hook output priority 0\nudp dport 53 drop\n}");
    eventually("it answers again", || is_served(&clients[0]));
    clients.iter().for_each(|client| assert_resolves(client, "handed-back.example"));
    assert!(filters(&cluster, &cluster.pod.veth).contains("reflex_pod"));
    agent.terminate();
    assert_eq!(filters(&cluster, &cluster.pod.veth) + &filters(&cluster, "eth0"), "");
}

#[test]
fn what_a_killed_agent_leaves_is_inert_and_the_next_one_removes_it() {
    let cluster = ManifestCluster::default();
    let mut agent = cluster.start_agent(&format!("{NETLINK} --xdp-mode tc"));
    let client = Client::new(&cluster.pod);
    agent.signal(Signal::SIGKILL);
    agent.wait();
    assert!(filters(&cluster, &cluster.pod.veth).contains("reflex_pod"));

    // Every backend that the dead agent knew is replaced.
    let new = cluster.node.add_pod();
    let _server = ScriptedServer::start(&new, 53);
    cluster.node.proxy_dns_to(&[&new], 53);
    cluster.backends.iter().for_each(|old| reflex_lab::backend::set_black_hole(old, true));
    assert_resolves(&client, "a.example");
    assert_resolves(&Client::new(&cluster.node.host), "a.example");
    eventually("the lease lapses", || !is_served(&client));
    assert_resolves(&client, "later.example");

    cluster.write_manifest("dns", &objects::dns_service(&[&new], 53));
    let _agent = cluster.start_agent(&format!("{NETLINK} --nic none"));
    assert!(is_served(&client));
    assert_eq!(
        (
            filters(&cluster, &cluster.pod.veth).matches("name reflex_pod").count(),
            filters(&cluster, "eth0")
        ),
        (2, String::new())
    );
}

#[test]
fn a_foreign_filter_is_never_removed_and_a_lost_hook_is_reported() {
    let cluster = ManifestCluster::default();
    let early = cluster.node.add_pod();
    let late = cluster.node.add_pod();
    let add_foreign = |veth: &str, priority| {
        cluster.node.run(&format!(
            "tc filter add dev {veth} ingress prio {priority} u32 match u8 0 0 flowid 1:1"
        ))
    };
    cluster.node.run(&format!("tc qdisc add dev {} clsact", early.veth));
    add_foreign(&early.veth, 1);
    let agent = cluster.start_agent(&format!("{NETLINK} --nic none"));
    assert!(is_served(&Client::new(&early)), "the hook goes inside the pod");
    assert!(early.run("tc filter show dev eth0 egress").contains("reflex_stub"));
    agent.terminate();
    assert_eq!(early.run("tc filter show dev eth0 egress"), "");

    let agent = cluster.start_agent(&format!("{NETLINK} --nic none --netns-dir /nowhere"));
    assert_eq!(
        [&cluster.pod, &early, &late].map(|pod| is_served(&Client::new(pod))),
        [true, false, true]
    );
    agent.await_log(&format!("{:?} has another tc filter", early.veth));

    cluster.node.run(&format!("tc filter del dev {} ingress", cluster.pod.veth));
    agent.await_log("removed by someone else");
    eventually("it is put back", || is_served(&Client::new(&cluster.pod)));

    // This foreign filter has the same priority as Reflex's.
    agent.signal(Signal::SIGSTOP);
    cluster.node.run(&format!("tc filter del dev {} ingress", late.veth));
    add_foreign(&late.veth, 0x5246);
    agent.signal(Signal::SIGCONT);
    agent.await_log(&format!("{:?} has another tc filter", late.veth));
    agent.terminate();
    for pod in [early, late] {
        let left = filters(&cluster, &pod.veth);
        assert!(left.contains("u32") && !left.contains("reflex"), "{left}");
    }
}
