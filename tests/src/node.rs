//! A node, its pods and one other host.
//!
//! ```text
//! host 192.168.50.2 ── eth0 ─ node ─┬─ veth ── routed pods, 10.244.0.N
//!                                   └─ cni0 ── bridged pods, 10.244.1.N
//! ```

use std::{
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket},
    ops::Deref,
    os::fd::AsRawFd,
    path::PathBuf,
    sync::atomic::{AtomicU8, Ordering},
};

use crate::{namespace::Namespace, sandbox::Sandbox};

pub const DNS: IpAddr = IpAddr::V4(Ipv4Addr::new(10, 96, 0, 10));
pub const DNS6: IpAddr = IpAddr::V6(Ipv6Addr::new(0xfd00, 0x96, 0, 0, 0, 0, 0, 0xa));
/// The node's own address, as routed pods see it.
pub const GATEWAY: IpAddr = IpAddr::V4(Ipv4Addr::new(10, 244, 0, 1));
pub const NAME: &str = "node-1";
const RESOLV_CONF: &str = "nameserver 10.96.0.10\nsearch shop.svc.cluster.local svc.cluster.local \
                           cluster.local\noptions ndots:5\n";

pub struct Node {
    namespace: Namespace,
    /// Another machine, which reaches the DNS Service through the node's NIC.
    pub host: Namespace,
    last_pod: AtomicU8,
}

pub struct Pod {
    namespace: Namespace,
    sandbox: Sandbox,
    /// The name of the node's end of the pod's veth, or of whatever else it hangs on.
    pub veth: String,
    pub address: IpAddr,
    pub address6: IpAddr,
}

impl Deref for Node {
    type Target = Namespace;

    fn deref(&self) -> &Namespace {
        &self.namespace
    }
}

impl Deref for Pod {
    type Target = Namespace;

    fn deref(&self) -> &Namespace {
        &self.namespace
    }
}

impl Pod {
    pub fn port(&self, port: u16) -> SocketAddr {
        SocketAddr::new(self.address, port)
    }

    /// Gives it the `resolv.conf` of a pod in `shop`, on a node whose own search domain is `corp.test`.
    pub fn search_corp_too(&self) -> PathBuf {
        let text = RESOLV_CONF.replace("local\noptions", "local corp.test\noptions");
        self.write("etc/resolv.conf", text)
    }

    /// Makes it look as if a process of the Pod with this UID ran in it.
    pub fn run_as(&self, uid: &str) {
        self.sandbox.add_process(uid);
    }
}

impl Default for Node {
    fn default() -> Self {
        let namespace = Namespace::default();
        let host = Namespace::default();
        namespace.sysctl("ipv4/ip_forward", "1");
        namespace.sysctl("ipv6/conf/all/forwarding", "1");
        namespace.ip(&format!(
            "link add eth0 type veth peer name eth0 netns {}
             address add 192.168.50.1/24 dev eth0
             address add fd50::1/64 dev eth0
             link set eth0 up
             route add default via 192.168.50.2
             route add default via fd50::2
             address add {GATEWAY}/32 dev lo
             link add cni0 address 02:00:00:00:01:01 type bridge
             address add 10.244.1.1/24 dev cni0
             address add fd00:244:1::1/64 dev cni0
             link set cni0 up",
            host.path()
        ));
        host.ip("address add 192.168.50.2/24 dev eth0
                 address add fd50::2/64 dev eth0
                 link set eth0 up
                 route add 10.0.0.0/8 via 192.168.50.1
                 route add fd00::/16 via fd50::1");
        host.write("etc/resolv.conf", RESOLV_CONF);
        enable_gro(&host);
        Self { namespace, host, last_pod: AtomicU8::new(1) }
    }
}

fn put_on_subnet(pod: Pod, subnet: u8) -> Pod {
    let Pod { address, address6, .. } = &pod;
    pod.ip(&format!(
        "address add {address}/24 dev eth0
         address add {address6}/64 dev eth0
         route add default via 10.244.{subnet}.1
         route add default via fd00:244:{subnet}::1"
    ));
    pod
}

/// A veth delivers `XDP_TX` frames only to a peer that polls, which it does with GRO on.
fn enable_gro(host: &Namespace) {
    const ETHTOOL_SGRO: u32 = 0x2c;
    let socket = host.enter(|| UdpSocket::bind("127.0.0.1:0")).unwrap();
    let mut setting = [ETHTOOL_SGRO, 1];
    let mut ifr_name = [0; libc::IFNAMSIZ];
    ifr_name[..4].copy_from_slice(&b"eth0".map(|byte| byte as libc::c_char));
    let mut request = libc::ifreq {
        ifr_name,
        ifr_ifru: libc::__c_anonymous_ifr_ifru { ifru_data: setting.as_mut_ptr().cast() },
    };
    // SAFETY: the request, and the `ethtool_value` that it points at, outlive the call.
    let status =
        unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCETHTOOL as _, &raw mut request) };
    assert_eq!(status, 0, "cannot turn GRO on");
}

impl Node {
    fn next_number(&self) -> u8 {
        self.last_pod.fetch_add(1, Ordering::Relaxed) + 1
    }

    /// Adds a pod that is wired as Calico does it, with a route to each pod.
    pub fn add_pod(&self) -> Pod {
        self.add_numbered_pod(self.next_number())
    }

    pub fn add_numbered_pod(&self, number: u8) -> Pod {
        self.route_to(self.connect_pod("veth", 0, number))
    }

    /// Adds a routed pod on netkit, as Cilium wires it. That needs Linux 6.7.
    pub fn add_netkit_pod(&self) -> Pod {
        self.route_to(self.connect_pod("netkit", 0, self.next_number()))
    }

    /// Adds a pod on a `macvlan` or `ipvlan` device, whose gateway is another on the node.
    pub fn add_subinterface_pod(&self, kind: &str) -> Pod {
        let (subnet, mode) = if kind == "macvlan" { (8, "bridge") } else { (9, "l2") };
        let (parent, device) = (format!("{kind}0"), format!("type {kind} mode {mode}"));
        if !self.run("ip link show").contains(&parent) {
            self.ip(&format!(
                "link add {parent} up type veth peer name {parent}-end
                 link set {parent}-end up
                 link add {parent}-gw link {parent} up {device}
                 address add 10.244.{subnet}.1/24 dev {parent}-gw
                 address add fd00:244:{subnet}::1/64 dev {parent}-gw"
            ));
        }
        let pod = self.new_pod(parent.clone(), subnet, self.next_number());
        // Some kernels refuse a name that the node has too.
        self.ip(&format!("link add new link {parent} netns {} {device}", pod.path()));
        pod.ip("link set new name eth0 up");
        put_on_subnet(pod, subnet)
    }

    fn route_to(&self, pod: Pod) -> Pod {
        let Pod { veth, address, address6, .. } = &pod;
        self.ip(&format!(
            "address add {GATEWAY}/32 dev {veth}
             address add fe80::1/64 dev {veth}
             link set {veth} up
             route add {address} dev {veth}
             route add {address6} dev {veth}"
        ));
        pod.ip(&format!(
            "address add {address}/32 dev eth0
             address add {address6}/128 dev eth0
             route add default via {GATEWAY} dev eth0 onlink
             route add default via fe80::1 dev eth0"
        ));
        pod
    }

    /// Adds a pod that is wired as Flannel does it, on a bridge.
    pub fn add_bridged_pod(&self) -> Pod {
        let pod = self.add_unplugged_pod(1);
        self.ip(&format!("link set {} master cni0 up", pod.veth));
        pod
    }

    /// Adds a pod in 10.244.`subnet`.0/24, whose veth has yet to be put on a bridge.
    pub fn add_unplugged_pod(&self, subnet: u8) -> Pod {
        put_on_subnet(self.connect_pod("veth", subnet, self.next_number()), subnet)
    }

    fn connect_pod(&self, kind: &str, subnet: u8, number: u8) -> Pod {
        let pod = self.new_pod(format!("{kind}{number}"), subnet, number);
        self.ip(&format!("link add {} type {kind} peer name eth0 netns {}", pod.veth, pod.path()));
        pod.ip("link set eth0 up");
        pod
    }

    fn new_pod(&self, veth: String, subnet: u8, number: u8) -> Pod {
        let namespace = Namespace::default();
        namespace.write("etc/resolv.conf", RESOLV_CONF);
        let address6 =
            Ipv6Addr::new(0xfd00, 0x244, subnet.into(), 0, 0, 0, 0, number.into()).into();
        let sandbox = Sandbox::new(self, &namespace);
        Pod { namespace, sandbox, veth, address: [10, 244, subnet, number].into(), address6 }
    }

    /// Adds a pod that is wired by a real CNI plugin, `bridge` or `ptp`, in 10.244.`subnet`.0/24.
    pub fn add_cni_pod(&self, plugin: &str, subnet: u8) -> Pod {
        let folder = ["/opt/cni/bin", "/usr/lib/cni"]
            .into_iter()
            .find(|folder| std::path::Path::new(folder).join(plugin).exists());
        let folder =
            folder.expect("containernetworking-plugins is missing: `cargo xtask test` installs it");
        let Pod { namespace, sandbox, .. } = self.new_pod(String::new(), subnet, 0);
        let ranges = serde_json::json!([[{"subnet": format!("10.244.{subnet}.0/24")}], [{"subnet": format!("fd00:244:{subnet}::/64")}]]);
        let config = serde_json::json!({
            "cniVersion": "1.0.0", "name": plugin, "type": plugin, "bridge": format!("br{subnet}"), "isGateway": true,
            "ipam": {"type": "host-local", "dataDir": self.root.join("ipam"), "ranges": ranges, "routes": [{"dst": "0.0.0.0/0"}, {"dst": "::/0"}]},
        });
        let variables = format!(
            "CNI_COMMAND=ADD CNI_CONTAINERID=c{} CNI_NETNS={} CNI_IFNAME=eth0 CNI_PATH={folder}",
            self.next_number(),
            namespace.path()
        );
        let result: serde_json::Value = serde_json::from_str(
            &self.run_with(&format!("env {variables} {folder}/{plugin}"), &config.to_string()),
        )
        .unwrap();
        let [address, address6] = [0, 1].map(|at| {
            result["ips"][at]["address"]
                .as_str()
                .unwrap()
                .split('/')
                .next()
                .unwrap()
                .parse()
                .unwrap()
        });
        let mut names = result["interfaces"]
            .as_array()
            .unwrap()
            .iter()
            .filter_map(|interface| interface["name"].as_str());
        Pod {
            namespace,
            sandbox,
            veth: names.find(|name| name.starts_with("veth")).unwrap().to_owned(),
            address,
            address6,
        }
    }

    pub fn remove_pod(&self, pod: Pod) {
        self.ip(&format!("link delete {}", pod.veth));
    }

    /// Installs DNAT rules like kube-proxy's: each new flow to the DNS Service goes to a random
    /// backend.
    pub fn proxy_dns_to(&self, backends: &[&Pod], port: u16) {
        let rule = |family, service, address_of: fn(&Pod) -> IpAddr| {
            let choices = Vec::from_iter(
                (0..).zip(backends).map(|(at, pod)| format!("{at} : {} . {port}", address_of(pod))),
            );
            let choice =
                format!("numgen random mod {} map {{ {} }}", choices.len(), choices.join(", "));
            format!(
                "{family} daddr {service} meta l4proto {{ udp, tcp }} th dport 53 dnat {family} \
                 addr . port to {choice}\n"
            )
        };
        let rules = rule("ip", DNS, |pod| pod.address) + &rule("ip6", DNS6, |pod| pod.address6);
        let chain =
            |hook| format!("chain {hook} {{\ntype nat hook {hook} priority -100\n{rules}}}\n");
        self.nft("proxy", &(chain("prerouting") + &chain("output")));
    }

    /// The UDP flows from `source` that conntrack knows, less those that a test has marked.
    pub fn count_tracked_flows(&self, source: IpAddr) -> usize {
        self.run(&format!("conntrack -L -p udp -s {source} --mark 0")).lines().count()
    }
}
