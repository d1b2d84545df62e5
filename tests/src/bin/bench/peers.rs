//! What Reflex is measured against: the reflector, and DNS servers on the node.

use std::net::IpAddr;

use aya::{
    Ebpf,
    programs::{SchedClassifier, TcAttachType, Xdp, XdpMode},
};
use reflex_lab::{
    client::Client,
    eventually, millis,
    node::{DNS, Node, Pod},
    process::Process,
};

/// A pod whose queries an eBPF program sends straight back. No server can be faster, so the tables
/// call it "the floor".
pub struct Reflector {
    pub pod: Pod,
    _object: Ebpf,
}

impl Reflector {
    pub fn object() -> Ebpf {
        Ebpf::load(aya::include_bytes_aligned!("../../../bpf/reflector.o")).unwrap()
    }

    pub fn at_tc(node: &Node) -> Self {
        let pod = node.add_pod();
        let mut object = Self::object();
        let program: &mut SchedClassifier =
            object.program_mut("reflector").unwrap().try_into().unwrap();
        program.load().unwrap();
        node.enter(|| program.attach(&pod.veth, TcAttachType::Ingress)).unwrap();
        Self { pod, _object: object }
    }

    pub fn inside(node: &Node) -> Self {
        let pod = node.add_subinterface_pod("macvlan");
        let mut object = Self::object();
        let program: &mut SchedClassifier =
            object.program_mut("reflector_inside").unwrap().try_into().unwrap();
        program.load().unwrap();
        pod.enter(|| program.attach("eth0", TcAttachType::Egress)).unwrap();
        Self { pod, _object: object }
    }

    pub fn at_xdp(node: &Node) -> Self {
        let pod = node.add_pod();
        let mut object = Self::object();
        pod.run("ethtool -K eth0 gro on");
        let program: &mut Xdp = object.program_mut("reflector_xdp").unwrap().try_into().unwrap();
        program.load().unwrap();
        node.enter(|| program.attach(&pod.veth, XdpMode::Driver)).unwrap();
        Self { pod, _object: object }
    }
}

pub struct Server {
    pub title: String,
    pub address: IpAddr,
    pub process: Process,
}

/// Runs servers as NodeLocal DNSCache is run: at a link-local address that conntrack ignores.
pub struct NodeLocal<'a> {
    pub node: &'a Node,
    /// The names to serve, with their addresses. The first is used to check that a server is up.
    pub zone: &'a [(String, IpAddr)],
}

impl NodeLocal<'_> {
    fn start(
        &self,
        title: &str,
        host: u8,
        command: &str,
        config: impl Fn(IpAddr) -> String,
    ) -> Server {
        let node = self.node;
        let address = add_local_address(node, host);
        let file = node.write(&format!("{host}.conf"), config(address));
        let line = command.replace("FILE", &file.to_string_lossy());
        let words = Vec::from_iter(line.split(' '));
        let mut process = Process::start(node.command(words[0]).args(&words[1..]));
        let client = Client::connect(node, (address, 53)).with_timeout(millis(200));
        let (name, wanted) = &self.zone[0];
        eventually(&format!("{title} answers"), || {
            process.assert_running();
            client.lookup(name) == wanted.to_string()
        });
        Server { title: title.to_owned(), address, process }
    }

    /// The version of each, as it prints it.
    pub fn versions(&self) -> String {
        let first_line = |line| self.node.run(line).lines().next().unwrap().to_owned();
        let number = |line: String| {
            let mut words = line.split([' ', '-']);
            words.find(|word| word.starts_with(char::is_numeric)).unwrap().to_owned()
        };
        let [coredns, dnsmasq, unbound, knot] =
            ["coredns -version", "dnsmasq --version", "unbound -V", "knotd -V"]
                .map(|line| number(first_line(line)));
        format!("CoreDNS {coredns}, dnsmasq {dnsmasq}, Unbound {unbound}, Knot DNS {knot}")
    }

    pub fn coredns(&self) -> Server {
        self.coredns_with("")
    }

    pub fn coredns_with(&self, plugins: &str) -> Server {
        self.start("CoreDNS as a node cache", 10, "coredns -conf FILE", |address| {
            let forward = format!("forward . {DNS} {{\nforce_tcp\n}}");
            format!(".:53 {{\nbind {address}\ncache 600\n{forward}\n{plugins}\n}}\n")
        })
    }

    pub fn dnsmasq(&self) -> Server {
        self.start("dnsmasq", 11, "dnsmasq --no-daemon --conf-file=FILE", |address| {
            let fixed = "no-resolv\nno-hosts\nbind-interfaces\ncache-size=10000";
            format!("{fixed}\nlisten-address={address}\nserver={DNS}\n")
        })
    }

    /// Starts Unbound with a thread and a socket for each core, and no validator.
    pub fn unbound(&self) -> Server {
        self.start("Unbound", 12, "unbound -d -p -c FILE", |address| {
            format!(
                "server:\ninterface: {address}\naccess-control: 10.0.0.0/8 allow\naccess-control: \
                 169.254.0.0/16 allow\nusername: \"\"\nchroot: \"\"\nuse-syslog: no\ndirectory: \
                 \"/\"\nmodule-config: iterator\nnum-threads: {}\nso-reuseport: \
                 yes\nmsg-cache-size: 50m\nrrset-cache-size: 100m\nforward-zone:\nname: \
                 .\nforward-addr: {DNS}\n",
                cores()
            )
        })
    }

    /// Starts Knot DNS as an authoritative server with a zone file.
    pub fn knot(&self) -> Server {
        let records = self.zone.iter().map(|(name, address)| format!("{name} 5 A {address}\n"));
        let apex = "@ 5 SOA ns.dns hostmaster 1 7200 1800 86400 5\n@ 5 NS ns.example.\n";
        let file = self.node.write("knot/zone", apex.to_owned() + &String::from_iter(records));
        let folder = file.parent().unwrap().display();
        self.start("Knot DNS", 13, "knotd -c FILE", |address| {
            format!(
                "server:\n  listen: {address}@53\n  rundir: {folder}\n  udp-workers: \
                 {}\ndatabase:\n  storage: {folder}\nzone:\n  - domain: cluster.local\n    file: \
                 {}\n",
                cores(),
                file.display()
            )
        })
    }
}

/// Gives the node a link-local address that conntrack ignores.
pub fn add_local_address(node: &Node, host: u8) -> IpAddr {
    let address = IpAddr::from([169, 254, 20, host]);
    let untracked = |hook, end| {
        format!(
            "chain {hook} {{\ntype filter hook {hook} priority raw\nip {end} 169.254.20.0/24 \
             notrack\n}}\n"
        )
    };
    node.nft("local", &(untracked("prerouting", "daddr") + &untracked("output", "saddr")));
    node.ip(&format!("address replace {address}/32 dev lo"));
    address
}

fn cores() -> usize {
    std::thread::available_parallelism().unwrap().get()
}
