//! Queries that the kernel hands to the agent.

use hickory_proto::rr::RecordType;
use reflex_lab::{
    client::{Client, query},
    scripted::address_of,
};

use crate::{
    generator::{Case, FRESH, Generator},
    meter::compare,
    stage::{SERVICES, Stage, service_name},
};

/// The agent answers faster than one interface may punt.
const PODS: usize = 4;
/// As many as the kernel holds.
const HOT_REPLIES: usize = 8192;

pub fn run(stage: &mut Stage) {
    let pods = [(); PODS].map(|()| stage.served_pod());
    let asking = |cases: &[Case]| Generator::new(pods.iter().map(|pod| Client::new(pod)), cases);
    let outside = |label: &str, count| {
        let case = |number| {
            let name = format!("www.{label}-{number}.example");
            Case::new(&query(&name, RecordType::A), &[address_of(&name)])
        };
        Vec::from_iter((0..count).map(case))
    };
    // With the kernel's room for hot replies taken, further ones stay in the agent's cache.
    asking(&outside("filler", HOT_REPLIES)).warm_up();
    let mut cached = asking(&outside("cached", SERVICES));
    cached.warm_up();

    // A name below a Service that exists is beyond the kernel's proof.
    let below = |number| query(&format!("{FRESH}.a.b.{}", service_name(number)), RecordType::A);
    let denied = Vec::from_iter((0..SERVICES).map(|number| Case::new(&below(number), &[])));
    let knot = stage.node_local().knot();
    let contenders = vec![
        ("Knot DNS, an address", stage.asking(knot.address, &stage.hot)),
        ("Knot DNS, a denial", stage.asking(knot.address, &denied)),
        ("the agent, an address from its cache", cached),
        ("the agent, a denial from its zone", asking(&denied)),
    ];
    stage.share("punted", &["punt"], || {
        compare("A miss that the agent answers itself", stage.rounds, contenders)
    });

    let cold = query(&format!("many-1.{FRESH}.example"), RecordType::A);
    let cold = [Case::new(&cold, &[[198, 19, 0, 1].into()])];
    let direct = |stage: &Stage| {
        let backends =
            stage.cluster.backends.iter().map(|backend| Client::of(&stage.plain, backend.port(53)));
        ("CoreDNS, asked directly", Generator::new(backends, &cold))
    };
    let contenders = vec![direct(stage), ("Reflex", asking(&cold))];
    stage.share("punted", &["punt"], || {
        compare("A name that no cache has seen", stage.rounds, contenders)
    });

    stage.agent.stop();
    stage.agent = stage.cluster.agent("--misses steer");
    let contenders = vec![direct(stage), ("Reflex", asking(&cold))];
    stage.share("steered", &["steer"], || {
        compare("The same with --misses steer", stage.rounds, contenders)
    });
}
