//! Situations in which a DNS cache on the node easily does more harm than good.

use reflex_lab::{millis, stub::Libc};

use crate::scenario::{
    BackendFault::{Paused, Silent},
    ClientKind::{self, Once, OneSocket, Retrying},
    DnssecBit, Fault, Load, NODE, Names, Scenario, Shape,
};

/// Each fault has its first and last millisecond.
fn scenario(name: &str, shape: Shape, loads: &[Load], faults: &[(Fault, u64, u64)]) -> Scenario {
    let timed = |&(fault, from, to): &(Fault, u64, u64)| (fault, millis(from)..millis(to));
    Scenario {
        seed: None,
        name: name.to_owned(),
        shape,
        loads: loads.to_vec(),
        faults: faults.iter().map(timed).collect(),
        allows_no_failure: true,
        allows_no_stall: false,
        baseline_seconds: None,
        max_slow_queries: None,
    }
}

pub fn all() -> Vec<Scenario> {
    let usual = Shape::default;
    let limited = |capacity| Shape { capacity: Some(capacity), ..usual() };
    let large = || Shape { endpoints: 5000, ..usual() };
    let new_names = |rate, seconds| Load::new(0, Once, Names::New, rate, seconds);
    let others = [new_names(50, 4).after(500)];
    let pauses = [0, 1].map(|backend| (Fault::Backend(backend, Paused), 3000, 4000));
    let slow_names = Load { count: 8, ..Load::new(0, Once, Names::Slow(1200), 10, 0) };
    let absent_names = Load::new(1, Once, Names::AbsentEndpoints, 1000, 5);
    let com = |from, names, rate| Load::new(from, Once, names, rate, 5);
    let flood = Load::new(1, OneSocket, Names::SilentZone, 20_000, 5);
    let over_tcp = Load::new(2, Once, Names::New, 10, 4).after(500).over_tcp();
    let of_node = Load::new(NODE, Once, Names::New, 10, 4).after(500);
    let slow_burst = |from| Load::burst(from, Once, Names::Slow(1000), 300);
    vec![
        scenario("busy-backends", limited(100), &[new_names(140, 12)], &pauses),
        Scenario {
            max_slow_queries: Some(12),
            ..scenario("slow-domain", usual(), &[slow_names], &[])
        },
        scenario("rollout", large(), &others, &[(Fault::Rollout, 0, 5000)]),
        scenario("absent-endpoints", large(), &[others[0], absent_names], &[]),
        scenario("many-ports", usual(), &others, &[(Fault::ManyPorts, 1000, 5000)]),
        scenario(
            "cpu-limit",
            usual(),
            &[Load { count: 2500, ..new_names(1000, 0) }.after(100), over_tcp, of_node],
            &[(Fault::AgentThrottled(10), 0, 8000)],
        ),
        scenario(
            "dead-com",
            usual(),
            &[
                com(0, Names::DeadCom, 20),
                com(0, Names::HealthyCom, 20),
                com(1, Names::HealthyCom, 20),
            ],
            &[],
        ),
        // These are more connections than the agent takes from one pod.
        scenario("slow-burst", usual(), &[slow_burst(0), slow_burst(1).over_tcp()], &[]),
        scenario("no-port", usual(), &[others[0], over_tcp], &[(Fault::NoFreePort, 0, 5000)]),
        scenario(
            "no-descriptor",
            usual(),
            &[others[0], over_tcp, of_node, of_node.over_tcp()],
            &[(Fault::NoDescriptors, 0, 5000)],
        ),
        Scenario {
            baseline_seconds: Some(3),
            ..scenario(
                "no-etcd",
                usual(),
                &[Load::new(0, Once, Names::NewService, 5, 29)],
                &[(Fault::ApiWithoutEtcd, 0, 29_000), (Fault::NewService, 500, 29_000)],
            )
        },
        scenario("flood", limited(2000), &[others[0], over_tcp, of_node, flood], &[]),
        dead_backend(),
        memory(),
    ]
}

/// Every kind of client at once, since each would wait for the same 3 s.
fn dead_backend() -> Scenario {
    let [glibc, musl] = [Libc::Glibc, Libc::Musl].map(ClientKind::Libc);
    let load = |from, client, names| Load::new(from, client, names, 10, 2).after(200);
    let loads = [
        Load::new(0, glibc, Names::New, 50, 2).after(200),
        Load::new(0, musl, Names::New, 50, 2).after(200),
        load(1, glibc, Names::New).over_tcp(),
        Load::new(1, glibc, Names::Searched, 40, 2).after(700),
        Load::new(1, musl, Names::Searched, 40, 2).after(700),
        load(2, glibc, Names::WideService),
        load(2, Once, Names::WideOutside),
        Load { bit: Some(DnssecBit::Do), ..load(1, Once, Names::New) },
        load(NODE, glibc, Names::New),
        load(NODE, musl, Names::New),
        load(NODE, Once, Names::New).over_tcp(),
    ];
    let faults = [(Fault::Backend(0, Silent), 0, 3000)];
    let shape = Shape { has_search_shortcut: true, ..Shape::default() };
    Scenario { allows_no_stall: true, ..scenario("dead-backend", shape, &loads, &faults) }
}

/// The largest cluster that the bound on memory holds for, with everything full at once.
fn memory() -> Scenario {
    let shape = Shape { services: 10_000, endpoints: 5000, ..Shape::default() };
    let loads = [
        Load::new(0, Retrying, Names::Services, 50, 12),
        Load::new(1, OneSocket, Names::DeadCom, 500, 5).after(6000),
        Load::new(2, OneSocket, Names::SilentZone, 10_000, 5).after(6000),
    ];
    let faults = [
        (Fault::LargePolicies, 0, 12_000),
        (Fault::AgentTerminated, 3000, 3100),
        (Fault::UnfinishedRequests, 6000, 12_000),
    ];
    scenario("memory", shape, &loads, &faults)
}
