//! Two of three hosts stop. Each is an API server and a DNS endpoint that stays listed.

use std::{thread, time::Instant};

use super::report::{Report, StubResolvers};
use crate::{
    agent::Agent,
    api::{self, ControlPlane},
    backend::{await_backend, set_black_hole, start_coredns},
    client::{Client, shop_fqdn},
    cluster::WEB,
    eventually, millis,
    namespace::Namespace,
    node::{DNS, Node},
    objects,
    scripted::{ScriptedServer, address_of},
    stub::generate_names,
    text::contains_whole,
};

/// How many of 30 runs of `dig` fail. Half ask for a Service, and half for a new outside name.
fn count_dig_failures(from: &Namespace) -> usize {
    let outside = generate_names(15).into_iter().map(|name| (address_of(&name).to_string(), name));
    let dig = |(address, name): (String, String)| {
        let output = crate::process::spawn(
            from.command("dig")
                .args(["+short", "+edns", "+tries=1", "+time=3", &format!("@{DNS}"), &name])
                .stdout(std::process::Stdio::piped()),
        );
        output.wait_with_output().unwrap().stdout.trim_ascii() != address.as_bytes()
    };
    thread::scope(|scope| {
        let runs = Vec::from_iter(
            outside
                .chain(vec![(WEB.to_owned(), shop_fqdn("web")); 15])
                .map(|case| scope.spawn(move || dig(case))),
        );
        runs.into_iter().map(|run| usize::from(run.join().unwrap())).sum()
    })
}

pub fn run() -> Report {
    let node = Node::default();
    let stubs = StubResolvers::build();
    let mut report = Report::default();
    let mut api = ControlPlane::start(&node, 3);
    let pod = node.add_pod();
    let upstream = node.add_pod();
    let _internet = ScriptedServer::start(&upstream, 53);
    let hosts = Vec::from_iter(api.servers.iter().map(|server| &server.host));
    api.apply_all(
        &[
            objects::dns_service(&hosts, 53),
            vec![objects::service("web", &[WEB]), objects::pod("client", &pod)],
        ]
        .concat(),
    );
    node.proxy_dns_to(&hosts, 53);
    let is_listed = |host: &&crate::node::Pod| {
        let slice = api.request(
            http::Method::GET,
            "/apis/discovery.k8s.io/v1/namespaces/default/endpointslices/kubernetes",
            "",
        );
        slice.is_ok_and(|slice| slice.contains(&format!("\"{}\"", host.address)))
    };
    eventually("all API servers are listed", || hosts.iter().all(is_listed));
    let start_server = |host: &&crate::node::Pod| {
        let mut process = start_coredns(
            host,
            Some(&api::kubeconfig(&node, "admin", &api::url(host.address))),
            upstream.address,
            "",
        );
        await_backend(host, &mut process);
        process
    };
    let mut servers = Vec::from_iter(hosts.iter().map(start_server));
    let digs = || [count_dig_failures(&pod), count_dig_failures(&node.host)];
    let cut_off = |api: &ControlPlane, is_enabled| {
        api.servers[..2].iter().for_each(|server| set_black_hole(&server.host, is_enabled))
    };

    for (round, how) in ["black-holed", "stopped"].into_iter().enumerate() {
        // The agent is given only the first server, and discovers the others.
        let flags = format!("--kubeconfig {}", api.kubeconfig("agent").display());
        let first = api::url(api.address());
        let agent = Agent::start(
            &node,
            &format!("{flags} --state-dir {}/state-{round}", node.root.display()),
        );
        assert!(contains_whole(&agent.log(), &format!("watching the API server {first}")));
        let stopped_at = Instant::now();
        let address = format!("10.96.1.{}", round + 1);
        if round == 0 {
            cut_off(&api, true);
        } else {
            (0..2).for_each(|index| api.stop(index));
            servers.drain(..2);
        }
        api.apply(&objects::service(how, &[&address]));
        let moved = thread::scope(|scope| {
            let moved = scope.spawn(|| {
                let client = Client::new(&pod);
                eventually("the new Service resolves", || {
                    client.lookup(&shop_fqdn(how)) == address
                });
                agent.await_log(&format!(
                    "watching the API server {}",
                    api::url(api.servers[2].host.address)
                ));
                stopped_at.elapsed()
            });
            report.record_with_reflex(how, stubs.measure_lookups(&pod, 100, millis(5)));
            assert_eq!(digs(), [0, 0]);
            moved.join().unwrap()
        });
        report.add_line(
            &format!("with Reflex, {how}, dig"),
            format!("0 of 30 fail from a pod, 0 from another host; the watch moves in {moved:.1?}"),
        );
        agent.terminate();
        if round == 0 {
            let [from_pod, from_host] = digs();
            assert!(from_pod > 5 && from_host > 5);
            report.add_line(
                "without Reflex, dig",
                format!("{from_pod} of 30 fail from a pod, {from_host} from another host"),
            );
            report.record_without_reflex(how, stubs.measure_lookups(&pod, 100, millis(5)));
            cut_off(&api, false);
            // The servers' connections to etcd take a while to recover.
            (0..2).for_each(|index| api.await_server(index));
        }
    }
    report
}
