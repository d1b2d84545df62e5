//! DNS starts while the API server is down, and has only itself to ask for that server's address.

use hickory_proto::op::ResponseCode;

use super::report::{Report, StubResolvers};
use crate::{
    agent::Agent,
    api::{self, ControlPlane, HOST_NAME},
    backend::start_coredns,
    client::{Client, shop_fqdn},
    cluster::WEB,
    eventually, millis,
    node::Node,
    objects,
    scripted::{self, ScriptedServer},
};

pub fn run() -> Report {
    let node = Node::default();
    let stubs = StubResolvers::build();
    let mut report = Report::default();
    let mut api = ControlPlane::start(&node, 1);
    let [pod, backend, upstream] = [(); 3].map(|()| node.add_pod());
    api.apply(&objects::service("web", &[WEB]));
    api.stop(0);
    let internet = ScriptedServer::start(&upstream, 53);
    let api_address = api.address();
    internet.set_script(move |received| match received.query.queries[0].query_type {
        hickory_proto::rr::RecordType::A if received.name.starts_with(HOST_NAME) => {
            vec![scripted::answer(&received.query, ResponseCode::NoError, &[api_address], 60)]
        }
        _ => scripted::answer_as_internet(received),
    });
    let lookups = || stubs.measure_lookups(&pod, 100, millis(5));

    node.proxy_dns_to(&[&backend], 53);
    let mut server = start_coredns(
        &backend,
        Some(&api::kubeconfig(&node, "admin", &api::url(HOST_NAME))),
        upstream.address,
        "",
    );
    std::thread::sleep(millis(1000));
    report.record_without_reflex("outside names a second after the start", lookups());
    // The lookups failed because CoreDNS was waiting for the API server, not because it had exited.
    server.assert_running();
    drop(server);

    let kubeconfig = api::kubeconfig(&node, "agent", &api::url(HOST_NAME));
    let flags = format!(
        "--kubeconfig {} --listen 0.0.0.0:53 --allow-from 0.0.0.0/0 --upstream {}",
        kubeconfig.display(),
        upstream.address
    );
    let agent = Agent::launch(&node, &flags).wait_until_ok("/healthz");
    pod.write("etc/resolv.conf", format!("nameserver {}\n", crate::node::GATEWAY));
    report.record_with_reflex("outside names at once", lookups());
    let client = Client::connect(&pod, (crate::node::GATEWAY, 53));
    assert_eq!(["web", "gone"].map(|name| client.lookup(&shop_fqdn(name))), ["SERVFAIL"; 2]);
    agent.await_log("does not work");
    assert_eq!(
        [agent.http_status("/healthz"), agent.http_status("/readyz")],
        [Some(200), Some(503)]
    );

    api.launch(0);
    api.await_ready();
    let took = eventually("the agent is ready", || {
        assert_ne!(client.lookup(&shop_fqdn("web")), "NXDOMAIN");
        agent.http_status("/readyz") == Some(200)
    });
    assert_eq!(["web", "gone"].map(|name| client.lookup(&shop_fqdn(name))), [WEB, "NXDOMAIN"]);
    report.add_line("ready after the API server's return", format!("{took:.1?}"));
    report
}
