//! Hot Service names from every contender, by the benchmark's own client and by `dnsperf`.

use std::path::Path;

use reflex_lab::{client::Client, namespace::Namespace, node::DNS};

use crate::{
    chart,
    generator::Generator,
    meter::{BATCH, MedianRange, compare},
    peers::Reflector,
    services::SERVICES,
    timing_cluster::TimingCluster,
};

pub fn run(bench: &TimingCluster, chart: Option<&Path>) {
    let node = &bench.cluster.node;
    let local = bench.node_local();
    let servers = [local.knot(), local.unbound(), local.dnsmasq(), local.coredns()];
    let xdp_reflector = Reflector::at_xdp(node);
    let mut paths = Vec::<(&str, &Namespace, _)>::from([
        ("the floor at tc", &*bench.reflector.pod, DNS),
        ("Reflex at tc", &bench.cluster.pod, DNS),
        ("the floor at XDP", &xdp_reflector.pod, DNS),
        ("Reflex at XDP", &node.host, DNS),
    ]);
    paths.extend(
        servers.iter().map(|server| (server.title.as_str(), &*bench.plain, server.address)),
    );
    paths.push(("CoreDNS behind the Service", &bench.plain, DNS));

    let contenders = paths.iter().map(|&(title, from, to)| {
        let generator = Generator::new([Client::connect(from, (to, 53))], &bench.hot);
        (title, if title.contains("floor") { generator.reflected() } else { generator })
    });
    let title = format!("{SERVICES} hot Service names. {}", local.versions());
    let rows = bench.report_kernel_share(|| compare(&title, bench.rounds, contenders.collect()));
    if let Some(path) = chart {
        std::fs::write(path, chart::draw(&rows))
            .unwrap_or_else(|error| panic!("cannot write {}: {error}", path.display()));
    }

    measure_inside(bench);

    let names = String::from_iter(bench.zone.iter().map(|(name, _)| format!("{name} A\n")));
    let file = node.write("dnsperf.txt", names);
    let dnsperf = |&(_, from, to): &(&str, &Namespace, _)| {
        let output = from.run(&format!("dnsperf -s {to} -d {} -l 1 -q {BATCH}", file.display()));
        assert!(output.contains("NOERROR") && !output.contains("NXDOMAIN"), "{output}");
        ["Queries per second:", "Queries lost:"].map(|label| {
            let rest = output.split_once(label).unwrap().1;
            rest.split_whitespace().next().unwrap().parse::<f64>().unwrap()
        })
    };
    let rounds =
        Vec::from_iter((0..bench.rounds).map(|_| Vec::from_iter(paths.iter().map(dnsperf))));
    println!("\nThe same by dnsperf, in thousands of answers a second");
    for (at, (title, ..)) in paths.iter().enumerate() {
        let rate = MedianRange::of(rounds.iter().map(|round| round[at][0] / 1e3));
        println!(
            "  {title:<40}{rate:.0}, {} lost",
            rounds.iter().map(|round| round[at][1]).sum::<f64>()
        );
    }
}

fn measure_inside(bench: &TimingCluster) {
    let (reflector, pod) = (Reflector::inside(&bench.cluster.node), bench.add_served_macvlan_pod());
    let asking = |pod: &Namespace| Generator::new([Client::new(pod)], &bench.hot);
    let contenders = vec![
        ("the floor inside a pod", asking(&reflector.pod).reflected()),
        ("Reflex inside a pod", asking(&pod)),
        ("the floor at tc", asking(&bench.reflector.pod).reflected()),
    ];
    let title = "The same names, from a pod on macvlan";
    bench.report_kernel_share(|| compare(title, bench.rounds, contenders));
}
