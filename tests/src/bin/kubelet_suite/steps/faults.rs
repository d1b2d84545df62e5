//! A firewall rule on the node, and a cluster DNS that stops.

use std::time::Instant;

use crate::{
    cluster::{CLIENT, Cluster, OPTED_OUT, PERMIT, is_right},
    load::without_failed_lookup,
    wait::wait_at_most,
    workloads::{self, WEB, WEB_ADDRESS},
};

/// Runs a script on the node when it is dropped, so that a step that fails leaves no fault behind.
pub struct Repair<'a>(pub &'a Cluster, pub &'a str);

impl Drop for Repair<'_> {
    fn drop(&mut self) {
        self.0.node.succeeds(self.1);
    }
}

/// No API object tells of the rule, so only a check can find it. The rule is for the client, which
/// in a whole run is past the frequent checks of a new pod.
pub fn a_rule_on_the_node_denies_one_pod(cluster: &Cluster) {
    cluster.install("");
    cluster.api.apply(&[workloads::pod("neighbour", workloads::idle_spec())]);
    cluster.await_served("neighbour");
    let address = cluster.await_pod(CLIENT);
    cluster.await_served(CLIENT);

    let repair = Repair(cluster, "nft delete table ip firewall");
    cluster.node.run(&format!(
        "nft 'table ip firewall {{ chain forward {{ type filter hook forward priority 0; \
         ip saddr {address} meta l4proto {{ tcp, udp }} th dport 53 drop; }}; }}'"
    ));
    let took =
        wait_at_most(PERMIT, "the pod gets no reply", || cluster.lookup(CLIENT, WEB).is_empty());
    println!("  the last lookup with a reply began {} s after the rule", took.as_secs());
    for name in [WEB, &cluster.new_outside_name(), WEB] {
        assert_eq!(cluster.lookup(CLIENT, name), "", "the denied pod resolves {name}");
    }
    assert_eq!(cluster.basis(CLIENT), "denied");
    cluster.await_served("neighbour");

    drop(repair);
    println!(
        "  the last one not served began {} s after the rule went",
        cluster.await_served(CLIENT).as_secs()
    );
    cluster.api.run("kubectl delete pod/neighbour --timeout=5m");
}

pub fn coredns_freezes(cluster: &Cluster) {
    cluster.install("");
    cluster.await_served(CLIENT);
    let thaw = Repair(cluster, "kill -CONT $(pidof coredns)");
    without_failed_lookup(cluster, || {
        cluster.node.run("kill -STOP $(pidof coredns | cut -d ' ' -f 1)");
        let names = Vec::from_iter((0..20).map(|_| cluster.new_outside_name())).join(" ");
        let lines = cluster.api.exec(CLIENT, &format!("echo {names} | lookups"));
        let right = lines.lines().filter(|line| is_right(line)).count();
        assert_eq!(right, 20, "with one of two backends frozen:\n{lines}");
    });

    cluster.node.run("kill -STOP $(pidof coredns)");
    let frozen = Instant::now();
    assert_eq!(cluster.lookup(OPTED_OUT, WEB), "", "the ordinary path still works");
    // No check can pass now, and the permit must outlast that.
    while frozen.elapsed() < PERMIT + PERMIT / 3 {
        let found = cluster.lookup(CLIENT, WEB);
        assert_eq!(found, WEB_ADDRESS, "{:?} after all backends froze", frozen.elapsed());
        std::thread::sleep(reflex_lab::millis(1000));
    }
    drop(thaw);
    cluster.await_ordinary_path();
    cluster.await_served(CLIENT);
}
