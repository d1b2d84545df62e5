//! Whether a client may use TCP. A policy may allow only UDP, so TCP has checks of its own.

use std::{
    collections::{BTreeMap, HashSet},
    time::Instant,
};

use dns_common::maps::PERMIT_ASSUMED;

use super::{
    basis::{Basis, PodAddress},
    table::Permits,
};
use crate::policy::PodVerdict;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum TcpStanding {
    /// Cluster DNS has answered a connection from it.
    Permitted,
    /// The fallback rule serves it.
    Assumed,
    Checking,
    /// Its check cannot be sent yet.
    Delayed,
    NotServed,
}

pub struct TcpPermits {
    pub checks: Permits,
    asked: HashSet<PodAddress>,
}

impl TcpPermits {
    pub fn new(seed: u64, now: Instant) -> Self {
        Self { checks: Permits::lazy(seed, now), asked: HashSet::new() }
    }

    pub fn set_pods(&mut self, pods: &BTreeMap<PodAddress, PodVerdict>, now: Instant) {
        let for_tcp = |(&own, &verdict): (_, &PodVerdict)| {
            let has_foreign_policy = verdict.has_foreign_policy || verdict.needs_tcp_permit;
            (own, PodVerdict { has_foreign_policy, ..verdict })
        };
        self.checks.set_pods(&pods.iter().map(for_tcp).collect(), now);
        self.asked.retain(|own| pods.contains_key(own));
    }

    /// The client has opened a connection or used one. Starts the checks that it lacks.
    pub fn note_use(&mut self, own: PodAddress, udp: &mut Permits, now: Instant) {
        let Some(basis) = self.checks.basis(own) else { return };
        self.asked.insert(own);
        if self.checks.awaits_check(own) {
            self.checks.hurry(own, now);
        }
        if basis != Basis::Permit && udp.awaits_check(own) {
            udp.hurry(own, now);
        }
    }

    pub fn poll(&mut self, now: Instant) {
        self.checks.poll(|own| self.asked.remove(&own), now);
    }

    /// These checks compare a client's TCP with its own UDP. If both are silent, only the checks of
    /// UDP can tell a denial from an outage.
    pub fn standing(&self, own: PodAddress, udp: &Permits) -> TcpStanding {
        let of = |permits: &Permits| match permits.entry(own) {
            Some(permit) if permit.state >= PERMIT_ASSUMED => TcpStanding::Assumed,
            _ if !permits.awaits_check(own) => TcpStanding::NotServed,
            _ if permits.is_checking(own) => TcpStanding::Checking,
            _ => TcpStanding::Delayed,
        };
        match of(&self.checks) {
            TcpStanding::Assumed if self.checks.basis(own) == Some(Basis::Permit) => {
                TcpStanding::Permitted
            }
            TcpStanding::Assumed => of(udp),
            other => other,
        }
    }
}
