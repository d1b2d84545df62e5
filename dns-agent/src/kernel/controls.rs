//! The maps that say what the datapath may do: the lease, the served addresses and the backends.

use std::{net::SocketAddr, time::Duration};

use dns_common::{
    limits::{NANOS_PER_SECOND, STEERED_BACKENDS},
    maps::{Address, Backends, MISSES_PUNT, MISSES_STEER, State, backends_index},
};
use nix::time::{ClockId, clock_gettime};

use super::{
    Error, Programs, Sentinel,
    plain::{Array, HashMap, Plain},
};
use crate::wire::Name;

/// After the lease, the backends that the agent last knew are still the best guess for this long.
const STEER_GRACE: Duration = Duration::from_secs(30);

/// The datapath's clock.
pub fn monotonic_ns() -> u64 {
    clock_gettime(ClockId::CLOCK_MONOTONIC).map_or(0, |time| Duration::from(time).as_nanos() as u64)
}

pub struct Controls {
    state: State,
    state_map: Array<State>,
    backends: Vec<SocketAddr>,
    backends_map: Array<Backends>,
    silence_map: HashMap<Address, u64>,
}

impl Controls {
    pub(super) fn new(programs: &mut Programs, seed: u64) -> Result<Self, Error> {
        Ok(Self {
            state: State { seed, ..State::default() },
            state_map: programs.map("reflex_state")?,
            backends: Vec::new(),
            backends_map: programs.map("reflex_backends")?,
            silence_map: programs.map("reflex_silence")?,
        })
    }

    fn edit(&mut self, edit: impl FnOnce(&mut State)) -> Result<(), Error> {
        edit(&mut self.state);
        Ok(self.state_map.set(0, Plain(self.state), 0)?)
    }

    pub fn configure(&mut self, zone: &Name, steers_misses: bool) -> Result<(), Error> {
        self.edit(|state| {
            state.zone_labels = zone.labels().count() as u8;
            state.misses = if steers_misses { MISSES_STEER } else { MISSES_PUNT };
        })
    }

    /// Zero is no limit.
    pub fn limit_nics(&mut self, queries_per_second: u32) -> Result<(), Error> {
        self.edit(|state| {
            state.nic_interval_ns =
                (NANOS_PER_SECOND as u32).checked_div(queries_per_second).unwrap_or(0)
        })
    }

    pub fn set_observing(&mut self, only_observes: bool) -> Result<(), Error> {
        self.edit(|state| state.only_observes = only_observes.into())
    }

    pub fn steers_misses(&self) -> bool {
        self.state.misses == MISSES_STEER
    }

    pub fn set_tracing(&mut self, traces: bool) -> Result<(), Error> {
        if self.state.traces == u16::from(traces) {
            return Ok(());
        }
        self.edit(|state| state.traces = traces.into())
    }

    /// Once the sentinel closes, misses pass.
    pub fn watch_for(&mut self, sentinel: &Sentinel) -> Result<(), Error> {
        self.edit(|state| state.sentinel_port = sentinel.port)
    }

    /// Lets the kernel answer and punt for this long.
    pub fn renew_lease(&mut self, length: Duration) -> Result<(), Error> {
        let lease_ns = monotonic_ns() + length.as_nanos() as u64;
        self.edit(|state| {
            (state.lease_ns, state.steer_ns) = (lease_ns, lease_ns + STEER_GRACE.as_nanos() as u64)
        })
    }

    /// From now on every query passes.
    pub fn end_lease(&mut self) -> Result<(), Error> {
        self.edit(|state| (state.lease_ns, state.steer_ns) = (0, 0))
    }

    pub fn is_zone_live(&self) -> bool {
        self.state.zone_live != 0
    }

    pub fn set_zone_live(&mut self, is_live: bool) -> Result<(), Error> {
        self.edit(|state| state.zone_live = is_live.into())
    }

    /// The kernel has room for one port and a few backends of each family. The first are taken.
    pub fn set_backends(&mut self, backends: &[SocketAddr]) -> Result<(), Error> {
        let port = backends.first().map_or(self.state.backend_port, SocketAddr::port);
        let (bank, mut taken) = (self.state.backend_bank ^ 1, Vec::new());
        for is_ipv6 in [false, true] {
            let mut list = Backends::default();
            let suitable =
                backends.iter().filter(|it| it.is_ipv6() == is_ipv6 && it.port() == port);
            for (slot, backend) in list.addresses.iter_mut().zip(suitable.take(STEERED_BACKENDS)) {
                (*slot, list.count) = (backend.ip().into(), list.count + 1);
                taken.push(*backend);
            }
            self.backends_map.set(backends_index(bank, is_ipv6), Plain(list), 0)?;
        }
        self.edit(|state| (state.backend_bank, state.backend_port) = (bank, port))?;
        for gone in std::mem::replace(&mut self.backends, taken) {
            let _ = self.silence_map.remove(&Plain(gone.ip().into()));
        }
        for backend in &self.backends {
            self.silence_map.insert(Plain(backend.ip().into()), Plain(0), 0)?;
        }
        Ok(())
    }

    /// The backends that have owed a steered query a reply for `at_least`, and for how long.
    pub fn take_silent(&mut self, at_least: Duration) -> Vec<(SocketAddr, Duration)> {
        let now_ns = monotonic_ns();
        let take = |backend: &SocketAddr| {
            let key = Plain(backend.ip().into());
            let Plain(since_ns) =
                self.silence_map.get(&key, 0).ok().filter(|since| since.0 != 0)?;
            let silence = Some(Duration::from_nanos(now_ns.saturating_sub(since_ns)))
                .filter(|it| *it >= at_least)?;
            self.silence_map.insert(key, Plain(0), 0).ok()?;
            Some((*backend, silence))
        };
        self.backends.iter().filter_map(take).collect()
    }
}
