//! DNS starts while the API server is down, and has only itself to ask for that server's address.

use hickory_proto::op::ResponseCode;

use super::{Report, Stubs};
use crate::{
    agent::Agent,
    api::{self, ControlPlane, HOST_NAME},
    backend::coredns,
    client::{Client, in_shop},
    cluster::WEB,
    eventually, millis,
    node::Node,
    objects,
    scripted::{self, Scripted},
};

pub fn no_api_server() -> Report {
    let node = Node::default();
    let stubs = Stubs::build();
    let mut report = Report::default();
    let mut api = ControlPlane::start(&node, 1);
    let [pod, backend, upstream] = [(); 3].map(|()| node.pod());
    api.apply(&objects::service("web", &[WEB]));
    api.stop(0);
    let internet = Scripted::start(&upstream, 53);
    let api_address = api.address();
    internet.script(move |seen| match seen.query.queries[0].query_type {
        hickory_proto::rr::RecordType::A if seen.name.starts_with(HOST_NAME) => {
            vec![scripted::answer(&seen.query, ResponseCode::NoError, &[api_address], 60)]
        }
        _ => scripted::internet(seen),
    });
    let lookups = || stubs.tally(&pod, 100, millis(5));

    node.proxy_dns_to(&[&backend], 53);
    let server = coredns(
        &backend,
        Some(&api::kubeconfig(&node, "admin", &api::url(HOST_NAME))),
        upstream.address,
        "",
    );
    std::thread::sleep(millis(1000));
    report.without("outside names a second after the start", lookups());
    drop(server);

    let kubeconfig = api::kubeconfig(&node, "agent", &api::url(HOST_NAME));
    let flags = format!(
        "--kubeconfig {} --listen 0.0.0.0:53 --allow-from 0.0.0.0/0 --upstream {}",
        kubeconfig.display(),
        upstream.address
    );
    let agent = Agent::launch(&node, &flags).once("/healthz");
    pod.write("etc/resolv.conf", format!("nameserver {}\n", crate::node::GATEWAY));
    report.with("outside names at once", lookups());
    let client = Client::of(&pod, (crate::node::GATEWAY, 53));
    assert_eq!(["web", "gone"].map(|name| client.lookup(&in_shop(name))), ["SERVFAIL"; 2]);
    agent.await_log("does not work");
    assert_eq!([agent.status("/healthz"), agent.status("/readyz")], [Some(200), Some(503)]);

    api.launch(0);
    api.await_ready();
    let took = eventually("the agent is ready", || {
        assert_ne!(client.lookup(&in_shop("web")), "NXDOMAIN");
        agent.status("/readyz") == Some(200)
    });
    assert_eq!(["web", "gone"].map(|name| client.lookup(&in_shop(name))), [WEB, "NXDOMAIN"]);
    report.note("ready after the API server's return", format!("{took:.1?}"));
    report
}
