//! The datapath's switches, and the backends that it steers to.

use std::{net::SocketAddr, time::Duration};

use dns_common::{
    limits::{NANOS_PER_SECOND, STEERED_BACKENDS},
    maps::{Address, Backends, MISSES_PUNT, MISSES_STEER, backends_index},
};

use crate::{
    clock::monotonic_ns,
    error::Error,
    plain::{Array, HashMap, Plain},
    private_zones::PrivateZones,
    programs::Programs,
    state::SharedState,
};

pub struct Controls {
    pub private_zones: PrivateZones,
    state: SharedState,
    backends: Vec<SocketAddr>,
    /// Which half of `reflex_backends` is in use.
    bank: u8,
    backends_map: Array<Backends>,
    /// For each backend, since when a steered query has waited for its reply, or zero.
    silence_map: HashMap<Address, u64>,
}

impl Controls {
    pub(crate) fn new(programs: &mut Programs, state: SharedState) -> Result<Self, Error> {
        Ok(Self {
            private_zones: PrivateZones::new(programs)?,
            state,
            backends: Vec::new(),
            bank: 0,
            backends_map: programs.map("reflex_backends")?,
            silence_map: programs.map("reflex_silence")?,
        })
    }

    pub fn set_steering(&self, steers_misses: bool) -> Result<(), Error> {
        let misses = if steers_misses { MISSES_STEER } else { MISSES_PUNT };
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
                written.push(*backend);
            }
            self.backends_map.set(backends_index(bank, is_ipv6), Plain(list), 0)?;
        }
        self.state.edit(|state| {
            state.backend_bank = bank;
            state.backend_port = port.unwrap_or(state.backend_port);
        })?;
        self.bank = bank;
        for old in std::mem::replace(&mut self.backends, written) {
            let _ = self.silence_map.remove(&Plain(old.ip().into()));
        }
        for backend in &self.backends {
            self.silence_map.insert(Plain(backend.ip().into()), Plain(0), 0)?;
        }
        Ok(())
    }

    /// The backends that have left a steered query unanswered for `at_least`, each with that time.
    pub fn take_silent(&mut self, at_least: Duration) -> Vec<(SocketAddr, Duration)> {
        let now_ns = monotonic_ns();
        let take = |backend: &SocketAddr| {
            let key = Plain(backend.ip().into());
            let Plain(since_ns) = self.silence_map.get(&key, 0).ok()?;
            let silence = Duration::from_nanos(now_ns.saturating_sub(since_ns));
            if since_ns == 0 || silence < at_least {
                return None;
            }
            self.silence_map.insert(key, Plain(0), 0).ok()?;
            Some((*backend, silence))
        };
        self.backends.iter().filter_map(take).collect()
    }
}
