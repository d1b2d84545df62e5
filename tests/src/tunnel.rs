//! Backends that the node reaches through a tunnel, as it would those of another node.

use std::{
    fs::File,
    io::{Read, Write},
    os::fd::AsRawFd,
    thread,
};

use crate::{
    namespace::Namespace,
    node::{GATEWAY, Node, Pod},
};

/// Adds a pod behind a tunnel of this kind: `vxlan`, `tun` or `ipip`. The last has no IPv6.
pub fn add_tunnelled_pod(node: &Node, kind: &str) -> Pod {
    let mut pod = node.add_pod();
    let underlay = pod.address;
    let name = if kind == "ipip" { "tunl0".to_owned() } else { format!("{kind}-{}", pod.veth) };
    let number = pod.veth.trim_start_matches("veth");
    let [inner, inner6] = [format!("10.245.{number}"), format!("fd00:245:{number}:")];
    match kind {
        "tun" => join(&open_tun(node, &name), &open_tun(&pod, &name)),
        "vxlan" => {
            let device = format!("link add {name} type vxlan id {number} dstport 4789 remote");
            node.ip(&format!("{device} {underlay}"));
            pod.ip(&format!("{device} {GATEWAY}"));
        }
        // This loads the module, which gives every namespace a `tunl0`.
        _ => node.ip(&format!("link add unused type ipip remote {underlay}")),
    }
    for (namespace, host) in [(&**node, 1), (&*pod, 2)] {
        namespace.ip(&format!(
            "link set {name} up
             address add {inner}.{host}/24 dev {name}
             address add {inner6}:{host}/64 dev {name}"
        ));
    }
    if kind == "ipip" {
        // As with Calico, only the route names the far end.
        node.ip(&format!("route add {inner}.2 via {underlay} dev {name} onlink src {inner}.1"));
        pod.ip(&format!("route add {inner}.1 via {GATEWAY} dev {name} onlink"));
    }
    pod.address = format!("{inner}.2").parse().unwrap();
    pod.address6 = format!("{inner6}:2").parse().unwrap();
    pod
}

fn open_tun(namespace: &Namespace, name: &str) -> File {
    let open = || File::options().read(true).write(true).open("/dev/net/tun");
    let file = namespace.enter(open).expect("/dev/net/tun is missing");
    let mut ifr_name = [0; libc::IFNAMSIZ];
    ifr_name.iter_mut().zip(name.bytes()).for_each(|(to, byte)| *to = byte as libc::c_char);
    let ifru_flags = (libc::IFF_TUN | libc::IFF_NO_PI) as libc::c_short;
    let mut request =
        libc::ifreq { ifr_name, ifr_ifru: libc::__c_anonymous_ifr_ifru { ifru_flags } };
    // SAFETY: the request outlives the call.
    let status = unsafe { libc::ioctl(file.as_raw_fd(), libc::TUNSETIFF, &raw mut request) };
    assert_eq!(status, 0, "cannot make {name}");
    file
}

/// Copies packets each way, until the process ends.
fn join(one: &File, other: &File) {
    for (from, to) in [(one, other), (other, one)] {
        let (mut from, mut to) = (from.try_clone().unwrap(), to.try_clone().unwrap());
        thread::spawn(move || {
            let mut packet = [0; 2048];
            while let Ok(len) = from.read(&mut packet) {
                let _ = to.write(&packet[..len]);
            }
        });
    }
}
