//! What becomes of TCP connections when the agent is killed, frozen, replaced or turned off.

use std::{
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    thread,
};

use hickory_proto::rr::RecordType::A;
use nix::sys::signal::Signal;
use reflex_lab::{
    client::{Client, ReplyExt, query, shop_fqdn},
    cluster::{Cluster, WEB},
    connection::Connection,
    eventually, millis,
    namespace::Namespace,
    objects,
    scripted::address_of,
    stub::{Libc, StubResolver, generate_names},
};
use serde_json::json;

use crate::{checks::new_name, tcp::assert_served_over_tcp};

#[test]
fn a_killed_or_frozen_agents_clients_are_reset_and_connect_again() {
    let cluster = Cluster::start("");
    let inside = cluster.node.add_subinterface_pod("macvlan");
    cluster.api.apply(&objects::pod("inside", &inside));
    let clients: [&Namespace; 3] = [&cluster.pod, &inside, &cluster.node];
    for (mode, signal) in
        [("tcx", Signal::SIGKILL), ("netlink", Signal::SIGKILL), ("tcx", Signal::SIGSTOP)]
    {
        let agent = cluster.start_agent(&format!("--tc-mode {mode}"));
        clients.iter().for_each(|client| assert_served_over_tcp(&agent, client));
        let mut connections = clients.map(|client| [(); 2].map(|()| Connection::new(client)));
        for [waiting, _] in &mut connections {
            waiting.send(&query("a.hang.example", A));
        }
        agent.await_metric("resolver_waiting", &[], 3);
        agent.signal(signal);
        for [_, idle] in &mut connections {
            idle.send(&query(&shop_fqdn("web"), A));
        }
        let endings = connections.each_mut().map(|pair| pair.each_mut().map(Connection::ending));
        assert_eq!(endings, [["reset"; 2]; 3], "{mode} {signal}");
        for client in clients {
            assert_eq!(Connection::new(client).lookup(&shop_fqdn("web")), WEB);
        }
    }
}

#[test]
fn a_stopping_agent_answers_what_it_has_taken_and_no_lookup_fails_in_an_upgrade() {
    let cluster = Cluster::start("");
    let mut agent = cluster.start_agent("");
    let [mut waiting, mut idle] = [(); 2].map(|()| Connection::new(&cluster.pod));
    assert_eq!(idle.lookup(&shop_fqdn("web")), WEB);
    cluster.internet.set_delay(millis(1000));
    let name = new_name();
    waiting.send(&query(&name, A));
    agent.await_metric("resolver_waiting", &[], 1);
    agent.stop();
    assert_eq!(waiting.receive().unwrap().summary(), address_of(&name).to_string());
    assert_ne!([waiting.ending(), idle.ending()], ["open"; 2]);
    cluster.internet.set_delay(millis(0));

    let glibc = StubResolver::build(Libc::Glibc);
    for signal in [Signal::SIGTERM, Signal::SIGKILL, Signal::SIGTERM] {
        let is_done = AtomicBool::new(false);
        let load = |client: &Namespace| {
            client.write("etc/resolv.conf", "nameserver 10.96.0.10\noptions use-vc\n");
            let batches = (0..100).take_while(|_| !is_done.load(Relaxed));
            let batch = |_| glibc.look_up_concurrently(client, &generate_names(100), millis(4));
            Vec::from_iter(batches.flat_map(batch))
        };
        let lookups = thread::scope(|scope| {
            let loads = [&*cluster.pod, &cluster.node].map(|client| scope.spawn(|| load(client)));
            let mut agent = cluster.start_agent("");
            eventually("it is under load", || {
                agent.metric("resolver_queries_total", &["tcp"]) > 300
            });
            agent.signal(signal);
            agent.wait();
            is_done.store(true, Relaxed);
            Vec::from_iter(loads.into_iter().flat_map(|load| load.join().unwrap()))
        });
        // glibc has no timeout here, so none has hung. It does not connect again if the reset comes
        // before it has written its query.
        let failed = lookups.iter().filter(|it| it.addresses != [address_of(&it.name)]);
        let failed = Vec::from_iter(failed.map(|it| (&it.name, it.took)));
        let most = if signal == Signal::SIGKILL { lookups.len() / 20 } else { 0 };
        assert!(failed.len() <= most, "{signal}: {failed:?}");
    }
}

#[test]
fn the_mode_off_answers_what_the_agent_has_taken_before_it_removes_the_hooks() {
    let cluster = Cluster::start("");
    let agent = cluster.start_agent("");
    let sources = [&*cluster.pod, &cluster.node];
    sources.iter().for_each(|source| assert_served_over_tcp(&agent, source));
    cluster.internet.set_delay(millis(1500));
    let name = new_name();
    let mut clients = sources.map(|source| (Client::new(source), Connection::new(source)));
    for (client, connection) in &mut clients {
        client.send(&query(&name, A));
        connection.send(&query(&name, A));
    }
    // Pipelined queries are acknowledged, so their client would never find the agent gone.
    let mut stuck = Connection::new(&cluster.node);
    (0..3).for_each(|number| stuck.send(&query(&format!("n{number}.hang.example"), A)));
    agent.await_metric("resolver_waiting", &[], 7);
    cluster.api.apply(&objects::config_map("kube-system/reflex", json!({"mode": "off"})));
    for (client, connection) in &mut clients {
        let replies = [client.receive(), connection.receive()].map(|it| Some(it?.addresses()));
        assert_eq!(replies, [(); 2].map(|()| Some(vec![address_of(&name)])));
        assert_eq!(connection.ending(), "closed");
    }
    agent.await_metric("hooked_interfaces", &[], 0);
    // On a slow machine, CoreDNS's SERVFAIL may come first.
    while stuck.receive().is_some() {}
    assert_ne!(stuck.ending(), "open");
}
