//! Measures what the hooks cost traffic that is not DNS.

use aya::programs::{SchedClassifier, TestRun, TestRunOptions, TestRunResult, Xdp};
use etherparse::PacketBuilder;
use reflex_kernel::Datapath;
use reflex_lab::{
    cluster::ManifestCluster, eventually, node::Pod, process::Process, text::contains_whole,
};
use serde_json::Value;

use crate::{meter::MedianRange, peers::Reflector};

fn frames() -> [Vec<u8>; 3] {
    let link = || PacketBuilder::ethernet2([2; 6], [4; 6]);
    let v4 = || link().ipv4([10, 0, 0, 1], [10, 0, 0, 2], 64);
    let payload = [0; 1000];
    let [mut tcp, mut tcp6, mut udp] = Default::default();
    v4().tcp(40000, 443, 1, 1000).write(&mut tcp, &payload).unwrap();
    link()
        .ipv6([0xfd; 16], [0xfc; 16], 64)
        .tcp(40000, 443, 1, 1000)
        .write(&mut tcp6, &payload)
        .unwrap();
    v4().udp(40000, 443).write(&mut udp, &payload).unwrap();
    [tcp, tcp6, udp]
}

/// These frames pass unchanged, so a repeat sees what the first run saw.
fn time_program(
    program: &impl for<'a> TestRun<Opts<'a> = TestRunOptions<'a>, Result = TestRunResult>,
    frame: &[u8],
) -> f64 {
    let options = TestRunOptions { data_in: Some(frame), repeat: 1 << 20, ..Default::default() };
    program.test_run(options).unwrap().duration.as_nanos() as f64
}

fn print_cost<P>(name: &str, program: &P, empty: &P, rounds: usize)
where
    P: for<'a> TestRun<Opts<'a> = TestRunOptions<'a>, Result = TestRunResult>,
{
    let beyond = |frame: &[u8]| time_program(program, frame) - time_program(empty, frame);
    let [tcp, tcp6, udp] =
        frames().map(|frame| MedianRange::of((0..rounds).map(|_| beyond(&frame))));
    println!(
        "  {name:<18}{tcp:.0}, {tcp6:.0}, {udp:.0}, beyond {:.0}",
        time_program(empty, &frames()[0])
    );
}

fn measure_programs(rounds: usize) {
    let mut datapath = Datapath::load(1, Default::default()).unwrap();
    let mut object = Reflector::object();
    println!(
        "\nNanoseconds for TCP, TCP over IPv6, and UDP to another port, beyond an empty program's"
    );
    let empty: &mut SchedClassifier = object.program_mut("nothing").unwrap().try_into().unwrap();
    empty.load().unwrap();
    for name in [
        "reflex_pod",
        "reflex_pod_out",
        "reflex_inside",
        "reflex_inside_in",
        "reflex_node",
        "reflex_node_in",
        "reflex_nic_tc",
        "reflex_nic_out",
    ] {
        print_cost(name, datapath.programs.tc(name).unwrap(), empty, rounds);
    }
    let empty: &mut Xdp = object.program_mut("nothing_xdp").unwrap().try_into().unwrap();
    empty.load().unwrap();
    print_cost("reflex_nic", datapath.programs.xdp().unwrap(), empty, rounds);
}

pub fn run(rounds: usize) {
    let cluster = ManifestCluster::default();
    measure_programs(rounds);
    let plain = cluster.node.add_pod();
    let sink = cluster.node.add_pod();
    let _agent = cluster.start_agent(&format!("--nic none --interface {}", cluster.pod.veth));
    let _server = Process::start(sink.command("iperf3").arg("--server"));
    eventually("iperf3 listens", || contains_whole(&sink.run("ss -ltn"), ":5201"));
    let rate = |pod: &Pod| {
        let output = pod.run(&format!("iperf3 --client {} --time 1 --json", sink.address));
        let report: Value = serde_json::from_str(&output).unwrap();
        report["end"]["sum_received"]["bits_per_second"].as_f64().unwrap() / 1e9
    };
    // Alternate the order, so that neither pod always goes first.
    let rounds =
        Vec::from_iter((0..rounds).map(|_| [&plain, &cluster.pod, &cluster.pod, &plain].map(rate)));
    let [plain, hooked] = [0, 1]
        .map(|at| MedianRange::of(rounds.iter().flat_map(|round| [round[at], round[3 - at]])));
    println!(
        "\niperf3 in Gb/s\n  through a plain veth {plain:.1}, through a hooked one {hooked:.1}"
    );
}
