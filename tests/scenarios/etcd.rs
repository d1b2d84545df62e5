//! An API server whose cache no longer shows what etcd holds.

use std::time::{Duration, Instant};

use reflex_lab::{
    agent::Agent,
    api::{self, ControlPlane},
    api_front::{Action, ApiFront},
    backend::{await_backend, start_coredns},
    client::{Client, shop_fqdn},
    cluster::Cluster,
    eventually, millis,
    node::Node,
    objects,
    scripted::ScriptedServer,
};

/// The longest that a Service which exists may be denied.
const LIMIT: Duration = Duration::from_secs(25);

#[test]
fn a_server_that_has_lost_etcd_is_not_believed_and_is_left() {
    let node = Node::default();
    let api = ControlPlane::start(&node, 2);
    let [pod, backend, upstream, other_node] = [(); 4].map(|()| node.add_pod());
    let [cut, healthy] = [0, 1].map(|index| api.servers[index].host.address);
    let _internet = ScriptedServer::start(&upstream, 53);
    api.await_server(0);
    api.apply_all(&objects::dns_service(&[&backend], 53));
    api.apply(&objects::pod("client", &pod));
    let kubeconfig = api::kubeconfig(&node, "admin", &api::url(healthy));
    let mut coredns = start_coredns(&backend, Some(&kubeconfig), upstream.address, "");
    await_backend(&backend, &mut coredns);
    node.proxy_dns_to(&[&backend], 53);
    eventually("the second server is listed", || {
        let path = "/apis/discovery.k8s.io/v1/namespaces/default/endpointslices/kubernetes";
        api.request(http::Method::GET, path, "")
            .is_ok_and(|slice| slice.contains(&format!("\"{healthy}\"")))
    });
    let agent = Agent::start(&node, &format!("--kubeconfig {}", api.kubeconfig("agent").display()));
    agent.await_log(&format!("watching the API server {}", api::url(cut)));
    let client = Client::new(&pod);
    agent.await_lookup(&["proof"], &client, &shop_fqdn("first"), "NXDOMAIN");

    api.cut_off_etcd(0, true);
    api.apply(&objects::service("first", &["10.96.0.31"]));
    let created_at = Instant::now();

    // This agent's server reaches etcd, but its cache is stuck.
    let front = ApiFront::start(&node, &other_node, move |request| {
        Action::Forward(if request.is_for_cache() { cut } else { healthy })
    });
    let flags = format!("--kubeconfig {} --listen 127.0.0.1:53", front.kubeconfig.display());
    let behind = Agent::start(&other_node, &flags);
    behind.await_log("cache of services is behind");
    let listener = Client::connect(&other_node, ([127, 0, 0, 1], 53));
    assert_eq!(listener.lookup(&shop_fqdn("first")), "10.96.0.31");
    assert_eq!(behind.metric("resolver_replies_total", &["backend"]), 0);
    api.apply(&objects::service("second", &["10.96.0.32"]));

    let await_address = |client: &Client, name, address, created_at: Instant| loop {
        let age = created_at.elapsed();
        if client.lookup(&shop_fqdn(name)) == address {
            break println!("{name} resolves after {age:.1?}");
        }
        assert!(age < LIMIT, "{name} is still denied");
        std::thread::sleep(millis(100));
    };
    let second_created_at = Instant::now();
    await_address(&client, "first", "10.96.0.31", created_at);
    await_address(&listener, "second", "10.96.0.32", second_created_at);
    agent.await_log(&format!("watching the API server {}", api::url(healthy)));
    agent.await_lookup(&["record"], &client, &shop_fqdn("second"), "10.96.0.32");
    println!("the zone is live on the other server after {:.1?}", created_at.elapsed());
    assert_eq!(behind.metric("zone_state", &["stale"]), 1);
}

#[test]
fn a_change_during_a_move_is_not_taken_for_a_restore() {
    let node = Node::default();
    let api = ControlPlane::start(&node, 1);
    let server = api.address();
    let front = ApiFront::start(&node, &node, move |request| match request.is_for_cache() {
        true => Action::Forward(server),
        false if request.path.contains("/services") => Action::ForwardAfter(LIMIT, server),
        false => Action::ReplyAfter(millis(300), server),
    });
    let agent = Agent::launch(&node, &format!("--kubeconfig {}", front.kubeconfig.display()));
    let deadline = Instant::now() + 2 * LIMIT;
    for number in 0.. {
        api.apply(&objects::namespace(&format!("n{number}")));
        std::thread::sleep(millis(100));
        if agent.log().matches("watching the API server").count() == 2 {
            break;
        }
        assert!(Instant::now() < deadline, "the watches have not moved: {}", agent.log());
    }
    std::thread::sleep(millis(500));
    assert!(!agent.log().contains("etcd has gone back"), "{}", agent.log());
}

#[test]
fn after_etcd_is_restored_from_a_backup_everything_is_listed_again() {
    let mut cluster = Cluster::start("");
    cluster.coredns.clear();
    cluster.api.back_up_etcd();
    // There are more of these than the restarted server makes writes of its own.
    let lost = (1..200)
        .map(|number| objects::service(&format!("lost-{number}"), &[&format!("10.96.1.{number}")]));
    cluster.api.apply_all(&Vec::from_iter(lost));
    let agent = cluster.start_agent("");
    let client = Client::new(&cluster.pod);
    agent.await_lookup(&["record"], &client, &shop_fqdn("lost-7"), "10.96.1.7");

    cluster.api.restore_etcd();
    cluster.api.apply(&objects::service("new", &["10.96.0.30"]));
    agent.await_log("etcd has gone back");
    agent.await_lookup(&["record"], &client, &shop_fqdn("new"), "10.96.0.30");
    agent.await_lookup(&["proof"], &client, &shop_fqdn("lost-7"), "NXDOMAIN");
}
