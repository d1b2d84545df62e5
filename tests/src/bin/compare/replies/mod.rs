//! Compares whole replies over time, under a Corefile that the seed draws.
//!
//! Two pods ask the same questions side by side, and the agent serves only one of them. Each has
//! outside names of its own, so that neither fills CoreDNS's cache for the other.

mod draw;
mod judge;
mod upstream;

use std::time::{Duration, Instant};

use hickory_proto::op::Message;
use rand::{SeedableRng, rngs::StdRng};
use reflex_lab::{
    agent::Agent,
    backend::{await_backend, is_coredns_current, run_corefile},
    client::{Client, shop_fqdn},
    eventually, millis, objects,
    scripted::ScriptedServer,
};
use serde_json::Value;

use self::{draw::Case, judge::Sample};
use crate::{
    draw::Draw,
    faults::sleep_until,
    world::{World, endpoint_address},
};

const CASES: usize = 60;
const ROUNDS: u32 = 40;
const ROUND: Duration = Duration::from_millis(150);

/// Returns the differences that docs/records.md does not list.
pub fn compare(seed: u64, world: &mut World) -> Vec<String> {
    let mut draw = Draw(StdRng::seed_from_u64(!seed));
    world.backends.iter_mut().for_each(|backend| backend.coredns = None);
    let [backend, internet, unserved] = [(); 3].map(|()| world.node.add_pod());
    let server = ScriptedServer::start(&internet, 53);
    let corefile = draw.corefile(is_coredns_current(&world.node));
    println!("  {}", corefile.split_whitespace().collect::<Vec<_>>().join(" "));
    let corefile = corefile
        .replace("KUBECONFIG", &format!("kubeconfig {} lab", world.admin_kubeconfig().display()))
        .replace("UPSTREAM", &internet.address.to_string());

    // Backends' caches expire at different times, so there is only one.
    world.api.apply_all(&objects::dns_service(&[&backend], 53));
    world.api.apply_all(&services());
    world.api.apply(&objects::corefile(&corefile));
    world.node.proxy_dns_to(&[&backend], 53);
    // kube-proxy does this too. A client that got the port of an earlier flow would otherwise stay
    // pinned to a backend that has gone.
    world.node.run("conntrack -F");
    let mut coredns = run_corefile(&backend, &corefile);
    await_backend(&backend, &mut coredns);
    (0..world.api.servers.len()).for_each(|index| world.api.await_server(index));
    let agent = Agent::start(&world.node, &world.agent_flags_for(&internet));
    let clients = [&*unserved, world.client(0)].map(Client::new);
    let clients = clients.map(|client| client.with_timeout(millis(2000)));
    eventually("CoreDNS is in sync", || clients[0].lookup(&shop_fqdn("sync")) == "NXDOMAIN");

    let cases = draw.cases(CASES);
    let started_at = Instant::now();
    server.set_script(upstream::script(started_at));
    let mut samples = vec![[Vec::new(), Vec::new()]; cases.len()];
    for round in 0..ROUNDS {
        sleep_until(started_at + ROUND * round);
        for (case, samples) in cases.iter().zip(&mut samples) {
            for (side, client) in clients.iter().enumerate() {
                let reply = exchange(client, case, side);
                samples[side].push(Sample { at: started_at.elapsed(), reply });
            }
        }
    }
    let [in_kernel, by_agent] = ["answer", "punt"].map(|verdict| agent.queries(&[verdict]));
    let count = cases.len() as u32 * ROUNDS;
    println!("  {count} replies compared: {in_kernel} of the kernel's, {by_agent} of the agent's");
    let problems = cases.iter().zip(&samples).filter_map(|(case, [without, with])| {
        let found = judge::difference(case, world.shape.agent, without, with);
        found.map(|what| format!("{case:?}: {what}"))
    });
    let unused = (in_kernel + by_agent + agent.queries(&["steer"]) == 0)
        .then(|| "the agent has served no query".to_owned());
    problems.chain(unused).collect()
}

/// The reply may be about another question, as after `rewrite` in old versions.
fn exchange(client: &Client, case: &Case, side: usize) -> Option<Message> {
    let query = case.query(side);
    if case.is_tcp {
        return Some(client.exchange_over_tcp(&query));
    }
    client.send(&query);
    std::iter::from_fn(|| client.receive()).find(|reply| reply.metadata.id == query.metadata.id)
}

/// `few` has three endpoints without hostnames, and `wide` has 120.
fn services() -> Vec<Value> {
    let few = [7, 300, 9].map(|number| ("", endpoint_address(number)));
    let names = Vec::from_iter((0..120).map(|number| format!("w{number}")));
    let wide = (names.iter().zip(1000..)).map(|(name, number)| (&**name, endpoint_address(number)));
    vec![
        objects::headless("few"),
        objects::slice("few", &few),
        objects::headless("wide"),
        objects::slice("wide", &Vec::from_iter(wide)),
        objects::external_name("pay", "three-60.example"),
        objects::external_name("fleet", "three-60.fleet.test"),
    ]
}
