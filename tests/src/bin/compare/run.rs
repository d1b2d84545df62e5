//! Runs a scenario once, without the agent or with it.

use std::{
    sync::{Mutex, OnceLock},
    thread::{self, sleep},
    time::{Duration, Instant},
};

use nix::sys::signal::Signal;
use reflex_lab::{agent::Agent, millis, stub::StubResolver};

use crate::{
    clients::{self, Lookup},
    faults::{Stage, sleep_until},
    scenario::{Fault, Scenario},
    world::World,
};

/// What the kernel charges for a socket with its file, rounded up.
const DESCRIPTOR_BYTES: u64 = 3 << 10;
const MEMORY_INTERVAL: Duration = Duration::from_millis(500);

pub struct Run {
    /// For each load.
    pub lookups: Vec<Vec<Lookup>>,
    pub started_at: Instant,
    pub length: Duration,
    pub backend_packets: usize,
    pub slow_queries: usize,
    pub service_created_at: Option<Instant>,
    pub peak_memory: u64,
    pub log: String,
}

pub fn run(scenario: &Scenario, world: &World, stubs: &[StubResolver], has_agent: bool) -> Run {
    let stage = Stage {
        world,
        agent: Mutex::new(has_agent.then(|| Agent::start(&world.node, &world.agent_flags()))),
        tag: if has_agent { "b" } else { "a" },
        service_created_at: OnceLock::new(),
    };
    let mut keeper = AgentKeeper { stage: &stage, peak_memory: 0, log: String::new() };
    let started_at = Instant::now();
    let lookups = thread::scope(|scope| {
        let stage = &stage;
        let faults = Vec::from_iter(scenario.faults.iter().map(|(fault, time)| {
            scope.spawn(move || {
                sleep_until(started_at + time.start);
                stage.inject(*fault, started_at + time.end);
            })
        }));
        let loads = Vec::from_iter(scenario.loads.iter().enumerate().map(|(stream, load)| {
            scope.spawn(move || {
                sleep_until(started_at + load.starts_after);
                clients::send(stage, stubs, stream, load)
            })
        }));
        let is_over = || {
            loads.iter().all(|load| load.is_finished())
                && faults.iter().all(|fault| fault.is_finished())
        };
        if has_agent {
            keeper.keep(scenario, started_at, is_over);
        }
        Vec::from_iter(loads.into_iter().map(|load| load.join().unwrap()))
    });
    let length = started_at.elapsed();
    let backend_packets = world.backend_packets();
    keeper.measure_memory();
    keeper.end(Signal::SIGKILL);
    stage.clean_up();
    Run {
        lookups,
        started_at,
        length,
        backend_packets,
        slow_queries: world.internet.lock().unwrap().slow_queries,
        service_created_at: stage.service_created_at.get().copied(),
        peak_memory: keeper.peak_memory,
        log: keeper.log,
    }
}

/// Ends and restarts the agent as the scenario says. A process dies with the thread that has started
/// it, so this cannot be left to the threads of the faults.
struct AgentKeeper<'a> {
    stage: &'a Stage<'a>,
    peak_memory: u64,
    log: String,
}

impl AgentKeeper<'_> {
    fn keep(&mut self, scenario: &Scenario, started_at: Instant, is_over: impl Fn() -> bool) {
        let mut endings = Vec::from_iter(scenario.faults.iter().filter_map(|(fault, time)| {
            let signal = match fault {
                Fault::AgentKilled => Signal::SIGKILL,
                Fault::AgentTerminated => Signal::SIGTERM,
                _ => return None,
            };
            Some((signal, time.clone()))
        }));
        let world = self.stage.world;
        let mut measured_at = started_at;
        while !is_over() {
            if let Some(at) =
                endings.iter().position(|(_, time)| started_at.elapsed() >= time.start)
            {
                let (signal, time) = endings.remove(at);
                self.measure_memory();
                self.end(signal);
                sleep_until(started_at + time.end);
                let agent = Agent::launch(&world.node, &world.agent_flags());
                // A signal must not come before the agent can handle it.
                *self.stage.agent.lock().unwrap() = Some(agent.wait_until_ok("/healthz"));
            }
            if measured_at.elapsed() >= MEMORY_INTERVAL {
                self.measure_memory();
                measured_at = Instant::now();
            }
            sleep(millis(10));
        }
    }

    /// The peak of its own memory, with its maps and sockets as they are now.
    fn measure_memory(&mut self) {
        if let Some(agent) = &mut *self.stage.agent.lock().unwrap() {
            agent.assert_running();
            let in_kernel =
                agent.maps().values().sum::<u64>() + agent.descriptors() as u64 * DESCRIPTOR_BYTES;
            self.peak_memory = self.peak_memory.max((agent.memory("VmHWM") << 10) + in_kernel);
        }
    }

    fn end(&mut self, signal: Signal) {
        let Some(mut agent) = self.stage.agent.lock().unwrap().take() else { return };
        agent.signal(signal);
        agent.signal(Signal::SIGCONT);
        assert!(agent.wait().success() || signal == Signal::SIGKILL, "the agent has failed");
        self.log += &agent.log();
    }
}
