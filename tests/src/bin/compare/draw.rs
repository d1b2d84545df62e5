//! Draws a scenario from a seed.

use rand::{RngExt, SeedableRng, rngs::StdRng, seq::IndexedRandom};
use reflex_lab::{millis, stub::Libc};

use crate::scenario::{
    AgentMode, BackendFault, CLIENT_PODS, ClientKind, DENIED_POD, DnssecBit, Fault, Load, NODE,
    Names, Policy, Scenario, Shape, Transport, Wiring,
};

const SECONDS: u32 = 7;

pub struct Draw(pub StdRng);

pub fn scenario(seed: u64) -> Scenario {
    let mut draw = Draw(StdRng::seed_from_u64(seed));
    let shape = draw.shape();
    let name = format!("--seed {seed}");
    let mut scenario = Scenario { name, seed: Some(seed), shape, ..Scenario::default() };
    for _ in 0..draw.one_of(&[1, 1, 2, 2, 3, 4]) {
        let fault = draw.fault(&scenario.shape);
        let from = draw.0.random_range(0..4000);
        let length = draw.one_of(&[200, 1000, 3000, 7000]);
        if !scenario.has(|other| share_a_mechanism(fault, other)) {
            scenario.faults.push((fault, millis(from)..millis(from + length)));
        }
    }
    // An agent that is killed or frozen loses the few queries that it holds, as a router would.
    let must_retry = scenario.has(|fault| matches!(fault, Fault::AgentKilled | Fault::AgentFrozen));
    for _ in 0..draw.0.random_range(2..=4) {
        scenario.loads.push(draw.load(must_retry));
    }
    if scenario.has(|fault| fault == Fault::NewService) {
        scenario.loads.push(Load::new(0, ClientKind::Retrying, Names::NewService, 10, SECONDS));
    }
    let wirings = [Wiring::Routed, Wiring::Bridged, Wiring::Macvlan];
    scenario.shape.wirings = [(); CLIENT_PODS].map(|()| draw.one_of(&wirings));
    scenario.shape.policy = draw.policy();
    if scenario.shape.policy == Policy::DeniesOnePod {
        scenario.shape.policy = draw.one_of(&[Policy::DeniesOnePod, Policy::DeniesTcpOfOnePod]);
        let load = Load::new(DENIED_POD, plain_client(must_retry), Names::Services, 5, 2);
        scenario.loads.extend([load, load.over_tcp()]);
    }
    let pod = draw.0.random_range(0..CLIENT_PODS);
    for from in [pod, NODE] {
        scenario.loads.push(draw.load_by_transport(from, must_retry, scenario.shape.policy));
    }
    scenario.shape.has_search_shortcut = draw.0.random();
    for libc in [Libc::Glibc, Libc::Musl].into_iter().filter(|_| scenario.shape.has_search_shortcut)
    {
        let from = draw.0.random_range(0..CLIENT_PODS);
        scenario.loads.push(Load::new(from, ClientKind::Libc(libc), Names::Searched, 20, SECONDS));
    }
    scenario
}

fn plain_client(must_retry: bool) -> ClientKind {
    if must_retry { ClientKind::Retrying } else { ClientKind::Once }
}

/// The end of one such fault would also end the other.
fn share_a_mechanism(one: Fault, other: Fault) -> bool {
    use Fault::{AgentFrozen, AgentThrottled, Backend};
    match (one, other) {
        (Backend(one, _), Backend(other, _)) => one == other,
        (AgentFrozen | AgentThrottled(_), AgentFrozen | AgentThrottled(_)) => true,
        _ => std::mem::discriminant(&one) == std::mem::discriminant(&other),
    }
}

impl Draw {
    pub fn one_of<T: Copy>(&mut self, choices: &[T]) -> T {
        *choices.choose(&mut self.0).unwrap()
    }

    fn shape(&mut self) -> Shape {
        use AgentMode::{Default, OwnUpstream, Steering};
        Shape {
            backends: self.one_of(&[1, 2, 2, 2, 3]),
            capacity: self.one_of(&[None, None, None, Some(200), Some(1000)]),
            has_cache: self.0.random(),
            services: self.one_of(&[10, 100, 500]),
            endpoints: self.one_of(&[100, 1000, 5000]),
            agent: self.one_of(&[Default, Default, Default, Default, OwnUpstream, Steering]),
            ..Shape::default()
        }
    }

    fn policy(&mut self) -> Policy {
        use Policy::{AllowsByForeignKind, DeniesNode, DeniesOnePod, EncryptsPods, None};
        self.one_of(&[None, None, DeniesOnePod, AllowsByForeignKind, DeniesNode, EncryptsPods])
    }

    fn fault(&mut self, shape: &Shape) -> Fault {
        use BackendFault::{Closed, NoUpstream, Paused, Refusing, Silent, Slow};
        use Fault::*;
        let slow = Slow(self.one_of(&[30, 300, 1500]));
        let of_backend = self.one_of(&[Silent, Closed, Refusing, Paused, slow, NoUpstream]);
        let throttled = AgentThrottled(self.one_of(&[3, 10, 50]));
        let lossy = UpstreamLossy(self.one_of(&[5, 30]));
        match self.0.random_range(0..10) {
            0..3 => Backend(self.0.random_range(0..shape.backends), of_backend),
            3 => self.one_of(&[UpstreamSilent, lossy]),
            4 => self.one_of(&[ApiUnreachable, ApiPaused, ApiWithoutEtcd]),
            5 | 6 => self.one_of(&[Rollout, ManyPorts, LargePolicies, NewService]),
            7 | 8 => {
                self.one_of(&[throttled, throttled, AgentFrozen, AgentKilled, AgentTerminated])
            }
            _ => self.one_of(&[NoDescriptors, UnfinishedRequests, NoFreePort, NodeFirewall]),
        }
    }

    /// A steady load with any transport, and perhaps a bit for DNSSEC.
    fn load_by_transport(&mut self, from: usize, must_retry: bool, policy: Policy) -> Load {
        use Names::*;
        let slow = Slow(self.one_of(&[100, 1200]));
        let small = self.one_of(&[New, New, Popular, slow, Services, Endpoints]);
        let wide = self.one_of(&[WideService, WideOutside]);
        let (udp, tcp) = (Transport::Udp, Transport::Tcp);
        let (transport, names) =
            self.one_of(&[(udp, small), (udp, small), (udp, wide), (tcp, small), (tcp, small)]);
        let plain = self.one_of(&[plain_client(must_retry), ClientKind::Retrying]);
        let bit = self.one_of(&[None, None, Some(DnssecBit::Do), Some(DnssecBit::Cd)]);
        let rate = self.one_of(&[5, 20, 100]);
        let load = Load { transport, bit, ..Load::new(from, plain, names, rate, SECONDS) };
        // A libc that is denied would only make the run longer, with each step of its search list.
        if policy.denies(&load) || self.0.random_ratio(2, 3) {
            return load;
        }
        // Before 1.2.4, musl has no TCP.
        let can_be_musl = transport == udp && names == small;
        let libc = if can_be_musl { self.one_of(&[Libc::Glibc, Libc::Musl]) } else { Libc::Glibc };
        Load { transport, ..Load::new(from, ClientKind::Libc(libc), names, rate.min(20), SECONDS) }
    }

    fn load(&mut self, must_retry: bool) -> Load {
        use ClientKind::{Once, OneSocket, Retrying};
        use Names::*;
        let from = self.0.random_range(0..=CLIENT_PODS);
        let plain = if must_retry { Retrying } else { self.one_of(&[Once, Retrying]) };
        let libc = ClientKind::Libc(self.one_of(&[Libc::Glibc, Libc::Musl]));
        let slow = Slow(self.one_of(&[100, 1200, 1800]));
        let answered = self.one_of(&[New, New, Popular, slow, HealthyCom, Services, Endpoints]);
        let rate = self.one_of(&[5, 20, 100, 300]);
        match self.0.random_range(0..12) {
            0..3 => Load::new(from, libc, answered, rate.min(40), SECONDS),
            3..8 => Load::new(from, plain, answered, rate, SECONDS),
            8 => Load::new(
                from,
                plain,
                self.one_of(&[AbsentServices, AbsentEndpoints]),
                rate,
                SECONDS,
            ),
            9 => Load::new(from, plain, self.one_of(&[DeadCom, SilentZone]), rate, SECONDS),
            10 => {
                let burst = Load::burst(from, plain, answered, self.one_of(&[100, 300, 1000]));
                burst.after(self.0.random_range(0..5000))
            }
            _ => {
                Load::new(from, OneSocket, SilentZone, self.one_of(&[2000, 20_000]), 3).after(1000)
            }
        }
    }
}
