//! What the development kernel may lack: netkit, ipvlan, Open vSwitch, IPVS and IPIP. These run on Linux
//! 6.12 under QEMU, where a test may also attach programs to the guest's cgroup.

use std::{fs, net::IpAddr};

use aya::{
    Ebpf,
    maps::Array,
    programs::{CgroupAttachMode, CgroupSockAddr},
};
use reflex_lab::{
    agent::Agent,
    backend::set_black_hole,
    client::{Client, shop_fqdn},
    cluster::{Cluster, ManifestCluster, WEB},
    connection::Connection,
    enforcement::deny_pods,
    eventually, millis,
    namespace::Namespace,
    node::{DNS, Node, Pod},
    objects,
    process::Process,
    scripted::ScriptedServer,
    stub::{Libc, StubResolver},
    tunnel::add_tunnelled_pod,
};

use crate::{
    checks::{assert_resolves, assert_served, new_name},
    dataplanes::foreign,
    inside::assert_inert_when_killed,
    node_clients::{assert_node_is_served, use_backend},
};

/// A pod on a bridge of Open vSwitch, as Antrea and OVN-Kubernetes wire it, with the two daemons.
fn add_ovs_pod(node: &Node) -> (Pod, [Process; 2]) {
    node.run("ovsdb-tool create");
    let mut server = node.command("ovsdb-server");
    let server = Process::start(server.arg("--remote=punix:/run/db.sock"));
    node.run("ovs-vsctl --retry --timeout=60 --no-wait init");
    let switch = Process::start(&mut node.command("ovs-vswitchd"));
    let pod = node.add_unplugged_pod(7);
    node.run(&format!("ovs-vsctl --timeout=60 add-br br-int -- add-port br-int {}", pod.veth));
    node.ip(&format!(
        "link set {} up
         link set br-int up
         address add 10.244.7.1/24 dev br-int
         address add fd00:244:7::1/64 dev br-int",
        pod.veth
    ));
    (pod, [server, switch])
}

/// Translates the DNS Service's IPv4 address in every socket of the guest.
fn balance_in_socket(backends: &[Pod; 2]) -> Ebpf {
    let mounts = fs::read_to_string("/proc/mounts").unwrap();
    assert!(mounts.contains("host / 9p"), "this needs `cargo xtask test --suite new-kernel`");
    let mut object = foreign();
    let mut addresses = Array::try_from(object.map_mut("BALANCED").unwrap()).unwrap();
    for (at, address) in (0..).zip([DNS, backends[0].address, backends[1].address]) {
        let IpAddr::V4(address) = address else { unreachable!("these are IPv4") };
        addresses.set(at, u32::from_ne_bytes(address.octets()), 0).unwrap();
    }
    for name in ["foreign_connect", "foreign_send", "foreign_receive"] {
        let program: &mut CgroupSockAddr = object.program_mut(name).unwrap().try_into().unwrap();
        program.load().unwrap();
        program
            .attach(fs::File::open("/sys/fs/cgroup").unwrap(), CgroupAttachMode::Single)
            .unwrap();
    }
    object
}

/// Under emulation, a check may be too slow for the first connection.
fn is_served_over_tcp(agent: &Agent, from: &Namespace) -> bool {
    let before = agent.metric("resolver_queries_total", &["tcp"]);
    let connection = Connection::open(from, (DNS, 53), millis(8000));
    connection.is_ok_and(|mut it| it.lookup(&shop_fqdn("web")) == WEB)
        && agent.metric("resolver_queries_total", &["tcp"]) > before
}

#[test]
#[ignore = "needs Linux 6.12"]
fn the_node_is_served_on_an_ipip_tunnel() {
    let cluster = ManifestCluster::default();
    let backend = add_tunnelled_pod(&cluster.node, "ipip");
    let _server = use_backend(&cluster, &backend);
    cluster.node.nft(
        "host",
        "chain out {\ntype nat hook postrouting priority 100\nct status dnat masquerade\n}",
    );
    assert_eq!(Client::new(&cluster.node).lookup(&shop_fqdn("web")), "NXDOMAIN");
    let agent = cluster.start_agent("--nic none");
    assert_node_is_served(&agent, &cluster.node, DNS, backend.address);
}

/// An API server takes long to start under emulation, so these share one.
#[test]
#[ignore = "needs Linux 6.12"]
fn every_wiring_and_proxy_is_served() {
    let cluster = Cluster::start("");
    let node = &cluster.node;
    let (on_ovs, _daemons) = add_ovs_pod(node);
    let pods = [node.add_netkit_pod(), node.add_subinterface_pod("ipvlan"), on_ovs];
    let denied = node.add_netkit_pod();
    let all = pods.iter().chain([&denied]);
    cluster.api.apply_all(&Vec::from_iter(all.map(|pod| objects::pod(&pod.veth, pod))));
    deny_pods(node, &[&denied]);
    let agent = cluster.start_agent("--nic none");
    for pod in &pods {
        assert_served(&agent, pod);
        eventually("its TCP is served", || is_served_over_tcp(&agent, pod));
        agent.await_basis(&pod.veth, "permit");
    }
    let refused = Client::new(&denied).with_timeout(millis(500));
    eventually("its check fails", || refused.lookup(&shop_fqdn("web")) == "no reply");
    agent.await_basis(&denied.veth, "denied");

    // kube-router: the address is on the node, where another server also listens on every address.
    node.nft("proxy", "");
    let _on_node = ScriptedServer::start(node, 53);
    node.run(&format!("ipvsadm -A -u {DNS}:53 -s rr"));
    for backend in &cluster.backends {
        node.run(&format!("ipvsadm -a -u {DNS}:53 -r {}:53 -m", backend.address));
    }
    node.ip(&format!("link add kube-dummy-if type dummy\naddress add {DNS}/32 dev kube-dummy-if"));
    let late = node.add_pod();
    cluster.api.apply(&objects::pod("late", &late));
    agent.await_basis("late", "permit");
    agent.await_lookup(&["record"], &Client::new(&late), &shop_fqdn("web"), WEB);
    assert!(!agent.log().contains("another node cache"));
    node.sysctl("ipv4/vs/conntrack", "1");
    node.nft(
        "proxy_source",
        "chain out {\ntype nat hook postrouting priority 100\nip saddr 10.96.0.10 masquerade\n}",
    );
    agent.await_lookup(&["node", "record"], &Client::new(node), &shop_fqdn("web"), WEB);
    node.ip("link delete kube-dummy-if");

    let _balancer = balance_in_socket(&cluster.backends);
    let glibc = StubResolver::build(Libc::Glibc);
    for pod in [&*late, &pods[0], node] {
        eventually("the backends' addresses are served", || {
            agent.lookup_and_count(&["record"], &Client::new(pod), &shop_fqdn("web")).1 == 1
        });
        assert_ne!(Client::new(pod).socket.peer_addr().unwrap().ip(), DNS);
        set_black_hole(&cluster.backends[0], true);
        (0..10).for_each(|_| assert_resolves(&Client::new(pod), &new_name()));
        pod.write("etc/resolv.conf", format!("nameserver {DNS}\n"));
        assert_eq!(glibc.addresses(pod, &shop_fqdn("web")), WEB);
        eventually("its TCP is served", || is_served_over_tcp(&agent, pod));
        set_black_hole(&cluster.backends[0], false);
    }
    assert_inert_when_killed(agent, &pods.each_ref());
}
