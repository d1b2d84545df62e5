//! Cuts an object down to what can affect DNS, or to a stand-in.

use std::sync::Arc;

use super::{
    network_policy::{NumberOrName, PolicyPort, PolicyRule, PolicySpec},
    objects::{Object, Omission, StandIn},
    size::Heap,
    watch_kind::WatchKind,
};

/// A policy's stand-in keeps its selector only up to this size.
const MAX_SELECTOR_BYTES: usize = 1024;
/// Nearly all rules are for TCP, so only those for these ports are kept.
const USUAL_DNS_PORTS: [u16; 3] = [53, 1053, 5353];

impl Object {
    /// Drops the parts that nothing reads. Returns a stand-in if the rest is too large to store.
    pub fn reduced(mut self, kind: WatchKind) -> Self {
        match &mut self {
            Self::Slice(slice) if kind == WatchKind::Slices => {
                let endpoints = &mut Arc::make_mut(slice).endpoints;
                for endpoint in endpoints {
                    (endpoint.node, endpoint.hints) = (None, None);
                }
            }
            Self::Policy(policy) => {
                let spec = &mut Arc::make_mut(policy).spec;
                for rules in [&mut spec.egress, &mut spec.ingress].into_iter().flatten() {
                    rules.retain(may_allow_dns);
                }
                // A clone has no spare capacity in any of its lists.
                *spec = spec.clone();
            }
            _ => {}
        }
        if self.bytes() > kind.max_object_bytes() {
            self.stand_in(kind, Omission::TooLarge)
        } else {
            self
        }
    }

    /// Rules only allow, so a policy that is read without some of them is never bypassed.
    pub(super) fn without_ingress_rules(mut self) -> Self {
        if let Self::Policy(policy) = &mut self {
            Arc::make_mut(policy).spec.ingress = None;
        }
        self
    }

    pub fn stand_in(&self, kind: WatchKind, cause: Omission) -> Self {
        let mut stand_in = StandIn::new(kind, self.key().clone(), cause);
        match self {
            Self::Slice(slice) => stand_in.service = Some(slice.service.clone()),
            Self::Policy(policy) => stand_in.policy = Some(without_rules(&policy.spec).into()),
            Self::StandIn(_) | Self::Other(_) => return self.clone(),
            _ => {}
        }
        Self::StandIn(stand_in.into())
    }
}

fn may_allow_dns(rule: &PolicyRule) -> bool {
    let is_for_dns = |port: &PolicyPort| match &port.port {
        _ if !port.is_tcp() => port.is_udp(),
        Some(NumberOrName::Name(name)) => name.contains("dns"),
        _ => USUAL_DNS_PORTS.into_iter().any(|number| port.has_number(number)),
    };
    rule.ports().is_empty() || rule.ports().iter().any(is_for_dns)
}

/// A selector that is left out selects every pod.
fn without_rules(spec: &PolicySpec) -> PolicySpec {
    let selector = spec.pod_selector.as_ref().filter(|own| own.heap() <= MAX_SELECTOR_BYTES);
    let directions = ["Ingress", "Egress"].into_iter().filter(|direction| spec.isolates(direction));
    PolicySpec {
        pod_selector: selector.cloned(),
        policy_types: Some(directions.map(str::to_owned).collect()),
        ..PolicySpec::default()
    }
}
