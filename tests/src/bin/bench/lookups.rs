//! Whole lookups through `getaddrinfo`, with a search list of four domains.

use std::{fs, net::IpAddr, thread, time::Duration};

use reflex_lab::{
    backend::{await_backend, run_corefile},
    millis,
    node::{DNS, Node, Pod},
    objects,
    process::Process,
    scripted::address_of,
    stub::{Libc, StubResolver, generate_names},
};

use crate::{
    meter::{MedianRange, TURNS, percentiles},
    relay::Relay,
    timing_cluster::{CACHE, TimingCluster},
};

const LOOKUPS_IN_TURN: usize = 200;
const AUTOPATH: &str = "10.96.0.11";

/// A pod, and whether its names have a final dot.
type Contender<'a> = (&'a str, &'a Pod, bool);

pub fn run(bench: &TimingCluster) {
    let cluster = &bench.cluster;
    let with_shortcut = cluster.node.add_pod();
    let (with_autopath, _backends) = start_autopath(bench);
    for pod in [&bench.plain, &cluster.pod, &with_shortcut] {
        pod.search_corp_too();
    }
    let object = objects::pod("shortcut", &with_shortcut);
    cluster.api.apply(&objects::with_search_shortcut(object, "true"));
    bench.agent.await_metric("search_shortcut_pods", &["on"], 1);
    thread::sleep(millis(1000));

    let searching = [
        ("CoreDNS", &bench.plain, false),
        ("CoreDNS with autopath", &with_autopath, false),
        ("Reflex", &cluster.pod, false),
        ("Reflex with the search shortcut", &with_shortcut, false),
        ("Reflex, with a final dot", &cluster.pod, true),
    ];
    let relay =
        Relay::start(&cluster.node, cluster.backends.iter().map(|it| it.port(53)).collect());
    let with_relay = add_client_of(&cluster.node, &relay.address.to_string());
    let node_cache = bench.node_local().coredns();
    let with_node_cache = add_client_of(&cluster.node, &node_cache.address.to_string());
    let absolute = [
        ("CoreDNS", &bench.plain, true),
        ("CoreDNS as a node cache", &with_node_cache, true),
        ("Reflex", &cluster.pod, true),
        ("a bare relay", &with_relay, true),
    ];
    let hot = || vec!["api.payments.example.".to_owned(); LOOKUPS_IN_TURN];
    let cold = || generate_names(LOOKUPS_IN_TURN);
    for libc in [Libc::Glibc, Libc::Musl] {
        let stub = StubResolver::build(libc);
        let measure = |what: &str, contenders: &[Contender], names: &dyn Fn() -> Vec<String>| {
            println!("\ngetaddrinfo of {what}, with {libc:?}");
            bench.report_kernel_share(|| compare(&stub, bench.rounds, contenders, names));
        };
        measure("a hot outside name", &searching, &hot);
        measure("a name never seen", &searching[..4], &cold);
        measure("a name never seen, with a final dot", &absolute, &cold);
    }
    cluster.api.delete(&objects::pod("shortcut", &with_shortcut));
}

fn add_client_of(node: &Node, server: &str) -> Pod {
    let pod = node.add_pod();
    let file = pod.search_corp_too();
    fs::write(&file, fs::read_to_string(&file).unwrap().replace(&DNS.to_string(), server)).unwrap();
    pod
}

/// Returns a client pod, and two backends that are behind an address of their own.
fn start_autopath(bench: &TimingCluster) -> (Pod, [(Process, Pod); 2]) {
    let node = &bench.cluster.node;
    let client = add_client_of(node, AUTOPATH);
    let file = client.root.join("etc/resolv.conf");
    let text = bench.cluster.corefile(&format!("{CACHE}\nautopath {}", file.display()));
    let backends = [(); 2].map(|()| {
        let pod = node.add_pod();
        let mut coredns = run_corefile(&pod, &text);
        await_backend(&pod, &mut coredns);
        (coredns, pod)
    });
    let [one, other]: [IpAddr; 2] = backends.each_ref().map(|(_, pod)| pod.address);
    let choice = format!("numgen random mod 2 map {{ 0 : {one}, 1 : {other} }}");
    let rule = format!("ip daddr {AUTOPATH} dnat ip to {choice}");
    node.nft(
        "autopath",
        &format!("chain nat {{\ntype nat hook prerouting priority -100\n{rule}\n}}"),
    );
    (client, backends)
}

/// Prints a table. The ratios are to the first contender and to the last.
fn compare(
    stub: &StubResolver,
    rounds: usize,
    contenders: &[Contender],
    names: &dyn Fn() -> Vec<String>,
) {
    let turn = |&(_, pod, is_absolute): &Contender| {
        let mut names = names();
        names.iter_mut().filter(|_| !is_absolute).for_each(|name| _ = name.pop());
        let lookups = stub.look_up_serially(pod, &names);
        assert!(lookups.iter().all(|lookup| lookup.addresses == [address_of(&lookup.name)]));
        lookups.into_iter().map(|lookup| lookup.took)
    };
    let round = |_| {
        let mut times = vec![Vec::<Duration>::new(); contenders.len()];
        for at in (0..contenders.len()).cycle().take(TURNS * contenders.len()) {
            times[at].extend(turn(&contenders[at]));
        }
        let in_micros = |all| percentiles(all).map(|time| time.as_secs_f64() * 1e6);
        Vec::from_iter(times.into_iter().map(in_micros))
    };
    let rounds = Vec::from_iter((0..rounds).map(round));
    println!(
        "  {:<36}{:>20}{:>10}{:>22}{:>22}",
        "", "median µs", "p99 µs", "× the first", "× the last"
    );
    for (at, (title, ..)) in contenders.iter().enumerate() {
        let [median, tail] = [0, 1].map(|it| MedianRange::of(rounds.iter().map(|all| all[at][it])));
        let [first, last] = [0, contenders.len() - 1].map(|other| {
            format!("{:.3}", MedianRange::of(rounds.iter().map(|all| all[at][0] / all[other][0])))
        });
        println!(
            "  {title:<36}{:>20}{:>10.0}{first:>22}{last:>22}",
            format!("{median:.0}"),
            tail.median
        );
    }
}
