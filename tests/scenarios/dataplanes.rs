//! Reflex beside CNIs, their eBPF programs, and other node caches.

use aya::{
    Ebpf,
    programs::{LinkOrder, SchedClassifier, TcAttachType, Xdp, XdpMode, tc::TcAttachOptions},
};
use reflex_lab::{
    backend::set_black_hole,
    client::{Client, shop_fqdn},
    cluster::{Cluster, ManifestCluster, WEB},
    eventually, millis,
    namespace::Namespace,
    node::{DNS, DNS6, Pod},
    objects,
    scripted::ScriptedServer,
    stub::{Libc, StubResolver},
};
use serde_json::json;

use crate::checks::assert_resolves;

pub fn foreign() -> Ebpf {
    Ebpf::load(aya::include_bytes_aligned!("../bpf/foreign.o")).unwrap()
}

pub fn attach_firewall(node: &Namespace, pod: &Pod, order: fn() -> LinkOrder) -> Ebpf {
    let mut object = foreign();
    for (name, side) in
        [("foreign_in", TcAttachType::Ingress), ("foreign_out", TcAttachType::Egress)]
    {
        let program: &mut SchedClassifier = object.program_mut(name).unwrap().try_into().unwrap();
        program.load().unwrap();
        node.enter(|| {
            program.attach_with_options(&pod.veth, side, TcAttachOptions::TcxOrder(order()))
        })
        .unwrap();
    }
    object
}

#[test]
fn pods_of_real_cni_plugins_are_found_and_served() {
    let cluster = Cluster::start("");
    let pods = [
        cluster.node.add_cni_pod("bridge", 2),
        cluster.node.add_cni_pod("bridge", 2),
        cluster.node.add_cni_pod("ptp", 3),
        cluster.node.add_pod(),
    ];
    cluster.api.apply_all(&Vec::from_iter(pods.iter().map(|pod| objects::pod(&pod.veth, pod))));
    for (misses, stub) in [("punt", Libc::Glibc), ("steer", Libc::Musl)]
        .map(|(misses, libc)| (misses, StubResolver::build(libc)))
    {
        let agent = cluster.start_agent(&format!("--misses {misses}"));
        for (number, client) in pods
            .iter()
            .flat_map(|pod| [DNS, DNS6].map(|server| Client::connect(pod, (server, 53))))
            .enumerate()
        {
            assert_eq!(client.lookup(&shop_fqdn("web")), WEB);
            assert_resolves(&client, &format!("n{number}.example"));
        }
        assert_eq!([agent.queries(&["record"]), agent.queries(&[misses])], [8, 8]);
        pods.iter().for_each(|pod| assert_eq!(stub.addresses(pod, "web"), WEB));
        agent.terminate();
    }
}

#[test]
fn foreign_programs_keep_working_and_stay_attached() {
    let cluster = ManifestCluster::default();
    let node = &cluster.node;
    let late = cluster.node.add_pod();
    let _firewall = attach_firewall(node, &cluster.pod, LinkOrder::last);
    let mut filter = foreign();
    let program: &mut Xdp = filter.program_mut("foreign_xdp").unwrap().try_into().unwrap();
    program.load().unwrap();
    node.enter(|| program.attach("eth0", XdpMode::Driver)).unwrap();
    let [blocked_server, _open_server] =
        [7, 8].map(|port| ScriptedServer::start(&cluster.backends[0], port));
    let still_filters = |from: &Namespace| {
        assert_eq!(
            Client::connect(from, cluster.backends[0].port(7))
                .with_timeout(millis(200))
                .lookup("a.example"),
            "no reply"
        );
        assert_resolves(&Client::connect(from, cluster.backends[0].port(8)), "a.example");
        // The later query has made the round trip, so the first was dropped and is not just slow.
        assert!(blocked_server.received("").is_empty());
    };

    for misses in ["punt", "steer"] {
        let agent = cluster.start_agent(&format!("--misses {misses}"));
        for from in [&*cluster.pod, &node.host] {
            assert_eq!(Client::new(from).lookup(&shop_fqdn("web")), WEB);
            assert_resolves(
                &Client::new(from),
                &format!("{misses}-{:x}.example", rand::random::<u32>()),
            );
            still_filters(from);
        }
        assert_eq!(
            [
                agent.queries(&["tc", "record"]),
                agent.queries(&["nic_tc", "record"]),
                agent.queries(&["steer"])
            ],
            [1, 1, 0]
        );
        assert!(agent.log().contains("refuses XDP"));
        let _in_front = attach_firewall(node, &late, LinkOrder::first);
        agent.await_log(&format!("another program runs ahead of the hook on {:?}", late.veth));
        assert_resolves(&Client::new(&late), "late.example");
        agent.terminate();
    }
    [&*cluster.pod, &node.host].into_iter().for_each(still_filters);
}

#[test]
fn it_steps_aside_for_another_node_cache_but_not_for_a_proxys_address() {
    let cluster = ManifestCluster::default();
    let node = &cluster.node;
    let agent = cluster.start_agent("");
    let is_served = |server| {
        Client::connect(&cluster.pod, (server, 53))
            .with_timeout(millis(200))
            .lookup(&shop_fqdn("web"))
            == WEB
    };
    node.nft("proxy", "");
    node.ip(&format!(
        "link add nodelocaldns type bridge\naddress add {DNS}/32 dev nodelocaldns\nlink add \
         kube-dummy-if type bridge\naddress add {DNS6}/128 dev kube-dummy-if"
    ));
    let cache = ScriptedServer::bind(node, (DNS, 53).into());
    agent.await_log("10.96.0.10 is on \"nodelocaldns\", so another node cache owns it");
    assert_eq!(
        ([DNS, DNS6].map(is_served), cache.received("web.shop.svc.cluster.local.").len()),
        ([false, true], 1)
    );
    node.ip("link delete nodelocaldns");
    eventually("it takes the address back", || is_served(DNS));
}

#[test]
fn a_host_whose_dns_process_has_stopped_answers_hits_and_still_fails_probes() {
    let cluster = ManifestCluster::default();
    let node = &cluster.node;
    let backend = &cluster.backends[0];
    let here = cluster.start_agent("--serve-backends");
    // The other host is a node too. Its kube-proxy has chosen the backend that is about to stop.
    let rule = format!("ip daddr {DNS} udp dport 53 dnat ip to {}", backend.address);
    node.host
        .nft("proxy", &format!("chain output {{\ntype nat hook output priority -100\n{rule}\n}}"));
    let there = reflex_lab::agent::Agent::start(
        &node.host,
        &cluster.agent_flags("--nic none --skip-node --listen 127.0.0.1:53"),
    );
    set_black_hole(backend, true);
    assert_eq!(
        node.host.run(&format!("dig +short +tries=1 @{DNS} {}", shop_fqdn("web"))).trim(),
        WEB
    );
    assert_eq!(here.queries(&["xdp", "record"]), 1);
    eventually("the other agent finds it dead", || {
        assert_resolves(
            &Client::connect(&node.host, ([127, 0, 0, 1], 53)),
            &format!("n{:x}.example", rand::random::<u32>()),
        );
        there.log().contains(&format!("the backend {} is down", backend.port(53)))
    });
    assert!(here.queries(&["xdp", "answer"]) == 1 && here.queries(&["from_agent"]) > 0);
}

#[test]
fn an_ipv6_only_cluster_goes_through_every_verdict() {
    let cluster = ManifestCluster::default();
    let mut dns = objects::dns_service(&cluster.backends.each_ref(), 53);
    dns[0] = objects::service("kube-system/kube-dns", &[&DNS6.to_string()]);
    dns.remove(1);
    cluster.write_manifest("dns", &dns);
    cluster.write_manifest("web", &[objects::service("web", &["fd00:96::20"])]);
    cluster.pod.ip("address flush dev eth0 to 0.0.0.0/0");
    cluster
        .pod
        .write("etc/resolv.conf", format!("nameserver {DNS6}\nsearch shop.svc.cluster.local\n"));
    for (flags, verdict) in [("", "punt"), ("--misses steer", "steer"), ("--mode observe", "pass")]
    {
        let agent = cluster.start_agent(flags);
        assert_resolves(&Client::connect(&cluster.pod, (DNS6, 53)), "a.example");
        assert_eq!(agent.queries(&[verdict]), 1);
        for libc in [Libc::Glibc, Libc::Musl].into_iter().filter(|_| verdict != "pass") {
            assert_eq!(StubResolver::build(libc).addresses(&cluster.pod, "web"), "fd00:96::20");
        }
        agent.terminate();
    }
    assert!(
        cluster
            .servers
            .iter()
            .flat_map(|server| server.received(""))
            .all(|received| received.source.is_ipv6())
    );
}

#[test]
fn a_load_balancer_address_is_served_only_if_it_is_open_to_all() {
    let cluster = ManifestCluster::default();
    let mut dns = objects::dns_service(&cluster.backends.each_ref(), 53);
    dns[0]["status"] = json!({"loadBalancer": {"ingress": [{"ip": "10.200.0.53"}]}});
    cluster.write_manifest("dns", &dns);
    let _agent = cluster.start_agent("");
    let client =
        Client::connect(&cluster.node.host, ([10, 200, 0, 53], 53)).with_timeout(millis(200));
    assert_eq!(client.lookup(&shop_fqdn("web")), WEB);
    dns[0]["spec"]["loadBalancerSourceRanges"] = json!(["172.16.0.0/12"]);
    cluster.write_manifest("dns", &dns);
    eventually("kube-proxy's rules decide", || client.lookup(&shop_fqdn("web")) == "no reply");
}
