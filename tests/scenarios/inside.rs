//! Pods that have no veth are hooked from inside.

use hickory_proto::rr::RecordType::A;
use nix::sys::signal::Signal;
use reflex_lab::{
    agent::Agent,
    client::{Client, ReplyExt, query, shop_fqdn, with_edns},
    cluster::{Cluster, WEB},
    enforcement::deny_pods,
    eventually, millis,
    node::{DNS, Pod},
    objects,
    stub::{Libc, StubResolver},
};

use crate::checks::{assert_resolves, assert_served, new_name};

/// Kills the agent, and asserts that no query is then taken off the ordinary path.
pub fn assert_inert_when_killed(mut agent: Agent, pods: &[&Pod]) {
    agent.signal(Signal::SIGKILL);
    agent.wait();
    pods.iter().for_each(|pod| assert_resolves(&Client::new(pod), &new_name()));
}

#[test]
fn macvlan_pods_are_served_each_under_its_own_permit_and_left_alone_by_a_dead_agent() {
    let cluster = Cluster::start("");
    let node = &cluster.node;
    let [allowed, denied] = ["allowed", "denied"].map(|name| {
        let pod = node.add_subinterface_pod("macvlan");
        cluster.api.apply(&objects::pod(name, &pod));
        pod
    });
    deny_pods(node, &[&denied]);
    // A pod may filter or route by mark, and no reply on the ordinary path has one.
    allowed.nft("marks", "chain in { type filter hook prerouting priority 0; mark != 0 drop; }");
    let stubs = [Libc::Glibc, Libc::Musl].map(StubResolver::build);
    for flags in ["--tc-mode tcx", "--tc-mode netlink", "--tc-mode netlink"] {
        let agent = cluster.start_agent(flags);
        assert_served(&agent, &allowed);
        for stub in &stubs {
            let name = new_name();
            let address = reflex_lab::scripted::address_of(&name).to_string();
            assert_eq!(
                [stub.addresses(&allowed, "web"), stub.addresses(&allowed, &name)],
                [WEB, &address]
            );
        }
        let large = Client::new(&allowed).exchange(&with_edns(query("many-60.example", A), 4096));
        assert_eq!(large.unwrap().addresses().len(), 60);

        // Its neighbour's address does not get the denied pod served.
        denied.ip(&format!("address add {}/32 dev eth0", allowed.address));
        let socket = denied.enter(|| std::net::UdpSocket::bind((allowed.address, 0))).unwrap();
        let web = query(&shop_fqdn("web"), A).to_vec().unwrap();
        socket.send_to(&web, (DNS, 53)).unwrap();
        denied.ip(&format!("address delete {}/32 dev eth0", allowed.address));
        assert_eq!(
            Client::new(&denied).with_timeout(millis(200)).lookup(&shop_fqdn("web")),
            "no reply"
        );
        assert_eq!([agent.queries(&["source"]), agent.queries(&["no_permit"])], [1, 1]);

        agent.signal(Signal::SIGSTOP);
        let quick = Client::new(&allowed).with_timeout(millis(100));
        eventually("the lease lapses", || quick.lookup(&new_name()) != "no reply");
        agent.signal(Signal::SIGCONT);
        assert!(agent.queries(&["steer", "lease_lapsed"]) > 0);
        assert_served(&agent, &allowed);
        assert_inert_when_killed(agent, &[&allowed]);
    }

    let agent = cluster.start_agent("");
    assert_served(&agent, &allowed);
    let namespace = std::fs::read_link(allowed.path()).unwrap();
    let has_packet_socket = || allowed.run("cat /proc/net/packet").lines().count() > 1;
    assert!(has_packet_socket());
    eventually("the agent closes its socket in the pod", || !has_packet_socket());
    let descriptors = std::fs::read_dir(format!("/proc/{}/fd", agent.id())).unwrap().flatten();
    assert!(descriptors.flat_map(|it| it.path().read_link()).all(|file| file != namespace));

    let slow = Client::new(&allowed).with_timeout(millis(3000));
    cluster.internet.set_delay(millis(1000));
    slow.send(&query("slow.example", A));
    let mut opted_out = objects::pod("allowed", &allowed);
    opted_out["metadata"]["annotations"] = serde_json::json!({"reflex.dns/intercept": "false"});
    cluster.api.apply(&opted_out);
    assert!(slow.receive().is_some(), "a query that was taken is answered after the pod opts out");
}
