//! The pods behind the DNS Service, and the ways in which they fail.

use std::{net::IpAddr, path::Path};

use hickory_proto::op::ResponseCode;

use crate::{
    client::Client,
    eventually, millis,
    namespace::Namespace,
    node::Pod,
    process::Process,
    scripted::{Scripted, address_of, internet, reply_to},
};

const FAULTY_PORT: u16 = 5300;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    None,
    /// Drops everything.
    Silent,
    /// ICMP says that the port is closed.
    Closed,
    /// Answers REFUSED.
    Refusing,
    /// Takes a second over each answer.
    Slow,
}

/// Drops every packet to and from a namespace, or stops doing so.
pub fn black_hole(namespace: &Namespace, is_on: bool) {
    let chain = |hook| {
        format!(
            "chain {hook} {{\ntype filter hook {hook} priority 0\nmeta l4proto {{ udp, tcp }} \
             drop\n}}\n"
        )
    };
    namespace.nft("fault", &if is_on { chain("input") + &chain("output") } else { String::new() });
}

/// Makes the server on port 53 of a pod fail.
pub struct Saboteur {
    pod: Namespace,
    stand_in: Scripted,
}

impl Saboteur {
    pub fn new(pod: &Pod) -> Self {
        Self { pod: (**pod).clone(), stand_in: Scripted::start(pod, FAULTY_PORT) }
    }

    pub fn cause(&self, fault: Fault) {
        self.stand_in.delay(millis(if fault == Fault::Slow { 1000 } else { 0 }));
        self.stand_in.script(move |seen| {
            if fault == Fault::Slow {
                internet(seen)
            } else {
                vec![reply_to(&seen.query, ResponseCode::Refused)]
            }
        });
        let chain = match fault {
            Fault::None | Fault::Silent => return black_hole(&self.pod, fault == Fault::Silent),
            Fault::Closed => "type filter hook input priority 0\nudp dport 53 reject".to_owned(),
            Fault::Refusing | Fault::Slow => format!(
                "type nat hook prerouting priority -100\nudp dport 53 redirect to :{FAULTY_PORT}"
            ),
        };
        self.pod.nft("fault", &format!("chain fault {{\n{chain}\n}}"));
    }
}

/// CoreDNS with the cluster's zone, if there is an API server, and `upstream` for the rest.
pub fn coredns(pod: &Pod, kubeconfig: Option<&Path>, upstream: IpAddr, plugins: &str) -> Process {
    let zone = kubeconfig.map(|path| {
        format!(
            "kubernetes cluster.local in-addr.arpa ip6.arpa {{\nkubeconfig {} lab\nfallthrough \
             in-addr.arpa ip6.arpa\n}}",
            path.display()
        )
    });
    let corefile = pod.write(
        "Corefile",
        format!(".:53 {{\n{}\nforward . {upstream}\n{plugins}\n}}\n", zone.unwrap_or_default()),
    );
    Process::start(pod.command("coredns").arg("-conf").arg(corefile))
}

/// Waits until the server in a pod resolves outside names.
pub fn await_service(pod: &Pod, process: &mut Process) {
    let client = Client::of(pod, pod.port(53)).waiting(millis(200));
    eventually("the backend answers", || {
        process.assert_running();
        client.lookup("ready.example") == address_of("ready.example").to_string()
    });
}

/// A forwarder with dnsmasq's usual 150 slots.
pub fn dnsmasq(namespace: &Namespace, address: IpAddr, upstream: IpAddr) -> Process {
    let flags = format!(
        "--no-daemon --conf-file=/dev/null --no-resolv --no-hosts --bind-interfaces \
         --listen-address={address} --server={upstream}"
    );
    let process = Process::start(namespace.command("dnsmasq").args(flags.split(' ')));
    process.await_log("using nameserver");
    process
}
