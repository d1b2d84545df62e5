//! Classic tc filters, as kernels before 6.6 have them. These also run on 6.1 under QEMU.

use nix::sys::signal::Signal;
use reflex_lab::{
    client::{Client, in_shop},
    cluster::{Sketch, WEB},
    eventually,
    node::{DNS, DNS6},
    objects,
    scripted::Scripted,
};

use crate::misses::assert_resolves;

const NETLINK: &str = "--tc-mode netlink";

fn filters(sketch: &Sketch, interface: &str) -> String {
    ["ingress", "egress"]
        .map(|side| sketch.node.run(&format!("tc filter show dev {interface} {side}")))
        .concat()
}

/// The scripted backends deny `web`, so its address can only come from Reflex.
fn is_served(client: &Client) -> bool {
    client.lookup(&in_shop("web")) == WEB
}

#[test]
fn every_verdict_works_and_a_clean_exit_leaves_no_filter() {
    let sketch = Sketch::default();
    let bridged = sketch.node.bridged_pod();
    let agent = sketch.agent(NETLINK);
    let clients = Vec::from_iter(
        [&*sketch.pod, &*bridged, &sketch.node.host]
            .into_iter()
            .flat_map(|from| [DNS, DNS6].map(|server| Client::of(from, (server, 53)))),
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

    agent.signal(Signal::SIGSTOP);
    eventually("the lease lapses", || !is_served(&clients[0]));
    clients.iter().for_each(|client| assert_resolves(client, "steered.example"));
    agent.signal(Signal::SIGCONT);
    assert_eq!(agent.queries(&["steer"]), 1 + 4);

    sketch
        .node
        .nft("firewall", "chain deny {\ntype filter hook output priority 0\nudp dport 53 drop\n}");
    eventually("it answers again", || is_served(&clients[0]));
    clients.iter().for_each(|client| assert_resolves(client, "handed-back.example"));
    assert!(filters(&sketch, &sketch.pod.veth).contains("reflex_pod"));
    agent.terminate();
    assert_eq!(filters(&sketch, &sketch.pod.veth) + &filters(&sketch, "eth0"), "");
}

#[test]
fn what_a_killed_agent_leaves_is_inert_and_the_next_one_removes_it() {
    let sketch = Sketch::default();
    let mut agent = sketch.agent(&format!("{NETLINK} --xdp-mode tc"));
    let client = Client::new(&sketch.pod);
    agent.signal(Signal::SIGKILL);
    agent.wait();
    assert!(filters(&sketch, &sketch.pod.veth).contains("reflex_pod"));

    // Every backend that the dead agent knew is replaced.
    let new = sketch.node.pod();
    let _server = Scripted::start(&new, 53);
    sketch.node.proxy_dns_to(&[&new], 53);
    sketch.backends.iter().for_each(|old| reflex_lab::backend::black_hole(old, true));
    assert_resolves(&client, "a.example");
    assert_resolves(&Client::new(&sketch.node.host), "a.example");
    eventually("the lease lapses", || !is_served(&client));
    assert_resolves(&client, "later.example");

    sketch.write("dns", &objects::dns_service(&[&new], 53));
    let _agent = sketch.agent(&format!("{NETLINK} --nic none"));
    assert!(is_served(&client));
    assert_eq!(
        (
            filters(&sketch, &sketch.pod.veth).matches("name reflex_pod").count(),
            filters(&sketch, "eth0")
        ),
        (2, String::new())
    );
}

#[test]
fn a_foreign_filter_is_never_removed_and_a_lost_hook_is_reported() {
    let sketch = Sketch::default();
    let early = sketch.node.pod();
    let late = sketch.node.pod();
    let add_foreign = |veth: &str, priority| {
        sketch.node.run(&format!(
            "tc filter add dev {veth} ingress prio {priority} u32 match u8 0 0 flowid 1:1"
        ))
    };
    sketch.node.run(&format!("tc qdisc add dev {} clsact", early.veth));
    add_foreign(&early.veth, 1);
    let agent = sketch.agent(&format!("{NETLINK} --nic none"));
    assert_eq!(
        [&sketch.pod, &early, &late].map(|pod| is_served(&Client::new(pod))),
        [true, false, true]
    );
    agent.await_log(&format!("{:?} has another tc filter", early.veth));

    sketch.node.run(&format!("tc filter del dev {} ingress", sketch.pod.veth));
    agent.await_log("removed by someone else");
    eventually("it is put back", || is_served(&Client::new(&sketch.pod)));

    // This one takes the very place of ours.
    agent.signal(Signal::SIGSTOP);
    sketch.node.run(&format!("tc filter del dev {} ingress", late.veth));
    add_foreign(&late.veth, 0x5246);
    agent.signal(Signal::SIGCONT);
    agent.await_log(&format!("{:?} has another tc filter", late.veth));
    agent.terminate();
    for pod in [early, late] {
        let left = filters(&sketch, &pod.veth);
        assert!(left.contains("u32") && !left.contains("reflex"), "{left}");
    }
}
