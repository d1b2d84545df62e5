//! The datapath's switches, and the backends that it steers to.

use std::{collections::BTreeMap, net::SocketAddr, time::Duration};

use dns_common::{
    limits::{NANOS_PER_SECOND, STEERED_BACKENDS},
    maps::{Address, Backends, Silence, backends_index},
};
use reflex_core::wire::Name;

use crate::{
    clock::monotonic_ns,
    error::Error,
    miss_zones::MissZones,
    plain::{Array, HashMap, Plain},
    programs::Programs,
    state::SharedState,
};

pub struct SteeringResult {
    pub backend: SocketAddr,
    pub has_replied: bool,
    /// For how long it has left a query unanswered, and sent nothing else.
    pub silence: Option<Duration>,
}

pub struct Controls {
    miss_zones: MissZones,
    state: SharedState,
    /// Each with its count of replies when that was last read.
    backends: Vec<(SocketAddr, u64)>,
    /// Which half of `reflex_backends` is in use.
    bank: u8,
    backends_map: Array<Backends>,
    silence_map: HashMap<Address, Silence>,
}

impl Controls {
    pub(crate) fn new(programs: &mut Programs, state: SharedState) -> Result<Self, Error> {
        Ok(Self {
            miss_zones: MissZones::new(programs)?,
            state,
            backends: Vec::new(),
            bank: 0,
            backends_map: programs.map("reflex_backends")?,
            silence_map: programs.map("reflex_silence")?,
        })
    }

    /// `misses` is one of `MISSES_*`. `zones` has the `ZONE_*` bits of the zones whose misses are
    /// treated differently.
    pub fn set_steering(&mut self, misses: u8, zones: BTreeMap<Name, u8>) -> Result<(), Error> {
        self.miss_zones.set(zones)?;
        self.state.edit(|state| state.misses = misses)
    }

    /// Zero is no limit.
    pub fn set_nic_rate(&self, queries_per_second: u32) -> Result<(), Error> {
        let interval = (NANOS_PER_SECOND as u32).checked_div(queries_per_second).unwrap_or(0);
        self.state.edit(|state| state.nic_interval_ns = interval)
    }

    pub fn set_observing(&self, only_observes: bool) -> Result<(), Error> {
        self.state.edit(|state| state.only_observes = only_observes.into())
    }

    pub fn is_observing(&self) -> bool {
        self.state.get().only_observes != 0
    }

    pub fn set_tracing(&self, traces: bool) -> Result<(), Error> {
        self.state.edit(|state| state.traces = traces.into())
    }

    /// The kernel has room for one port and a few backends of each family, so it gets the first.
    pub fn set_backends(&mut self, backends: &[SocketAddr]) -> Result<(), Error> {
        let port = backends.first().map(SocketAddr::port);
        let bank = self.bank ^ 1;
        let mut written = Vec::new();
        for is_ipv6 in [false, true] {
            let is_suitable = |backend: &&SocketAddr| {
                backend.is_ipv6() == is_ipv6 && Some(backend.port()) == port
            };
            let suitable = backends.iter().filter(is_suitable).take(STEERED_BACKENDS);
            let mut list = Backends::default();
            for (slot, backend) in list.addresses.iter_mut().zip(suitable) {
                *slot = backend.ip().into();
                list.count += 1;
                written.push((*backend, 0));
            }
            self.backends_map.set(backends_index(bank, is_ipv6), Plain(list), 0)?;
        }
        self.state.edit(|state| {
            state.backend_bank = bank;
            state.backend_port = port.unwrap_or(state.backend_port);
        })?;
        self.bank = bank;
        for (old, _) in std::mem::replace(&mut self.backends, written) {
            let _ = self.silence_map.remove(&Plain(old.ip().into()));
        }
        for (backend, _) in &self.backends {
            self.silence_map.insert(Plain(backend.ip().into()), Plain(Silence::default()), 0)?;
        }
        Ok(())
    }

    /// What has become of the queries steered to each backend since the last call. A silence that
    /// is shorter than `at_least` is left for a later one.
    pub fn take_steering_results(&mut self, at_least: Duration) -> Vec<SteeringResult> {
        let now_ns = monotonic_ns();
        let take = |(backend, known_replies): &mut (SocketAddr, u64)| {
            let key = Plain(backend.ip().into());
            let Plain(Silence { since_ns, replies }) = self.silence_map.get(&key, 0).ok()?;
            let has_replied = std::mem::replace(known_replies, replies) != replies;
            let silence = Some(Duration::from_nanos(now_ns.saturating_sub(since_ns)))
                .filter(|&silence| since_ns != 0 && silence >= at_least);
            if silence.is_some() {
                self.silence_map.insert(key, Plain(Silence { since_ns: 0, replies }), 0).ok()?;
            }
            Some(SteeringResult { backend: *backend, has_replied, silence })
        };
        self.backends.iter_mut().filter_map(take).collect()
    }
}
