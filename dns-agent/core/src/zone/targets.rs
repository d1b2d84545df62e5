//! Collects the addresses and ports behind one name, in a bounded number of steps.

use std::{net::IpAddr, ops::ControlFlow};

use hickory_proto::rr::RecordType;

use super::{
    endpoints::{EndpointIndex, Group},
    records::ServiceAddress,
};
use crate::model::{Endpoint, Port};

/// The most ports and endpoints that one lookup looks at.
const MAX_STEPS: usize = 8192;

/// How large an answer a lookup builds. A larger one is `Certainty::TooLarge`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum AnswerLimit {
    /// About what a record of the kernel holds. A larger answer is left empty.
    Kernel,
    /// What the agent builds without delaying other queries. A larger answer is left empty.
    Agent,
    /// As `Agent`, but a larger answer keeps the records that are within the limit.
    AgentInPart,
}

impl AnswerLimit {
    /// Records that hold a name take more room and time than addresses.
    pub(super) fn records(self, qtype: RecordType) -> usize {
        match (self, qtype.is_ip_addr()) {
            (Self::Kernel, true) => 80,
            (Self::Kernel, false) => 32,
            (_, true) => 1000,
            (_, false) => 250,
        }
    }
}

pub struct Targets<'a, 'q> {
    /// Only those that the type of the question needs.
    pub found: Vec<ServiceAddress<'a>>,
    /// Whether the name has any, for whatever type.
    pub exist: bool,
    /// Set if the search stopped at a limit.
    pub is_incomplete: bool,
    qtype: RecordType,
    /// The labels that name a port and its protocol.
    port: Option<(&'q str, &'q str)>,
    most: usize,
    steps: usize,
}

impl<'a, 'q> Targets<'a, 'q> {
    pub fn new(qtype: RecordType, port: Option<(&'q str, &'q str)>, limit: AnswerLimit) -> Self {
        let most = limit.records(qtype);
        Self { found: Vec::new(), exist: false, is_incomplete: false, qtype, port, most, steps: 0 }
    }

    pub fn add_cluster_ips(&mut self, addresses: &[IpAddr], ports: &[Port]) {
        let _ = self.add(ports, addresses.iter().map(|&address| (address, None)), None);
    }

    pub fn add_labelled(&mut self, index: &'a EndpointIndex, service: &str, label: &str) {
        let _ = index.with_label(service, label).try_for_each(|found| {
            self.add(&found.slice.ports, [(found.endpoint.address, Some(found.endpoint))], None)
        });
    }

    pub fn add_all(&mut self, index: &'a EndpointIndex, service: &str) {
        let families = match self.qtype {
            RecordType::AAAA => [Group::Ipv6, Group::Ipv4],
            _ => [Group::Ipv4, Group::Ipv6],
        };
        let _ = families.into_iter().try_for_each(|family| {
            index.slices(service, family).try_for_each(|slice| {
                let endpoints = slice.endpoints.iter().map(|ready| (ready.address, Some(ready)));
                self.add(&slice.ports, endpoints, Some(family))
            })
        });
    }

    /// With `family`, other addresses are skipped, and the question's own family must come first.
    fn add(
        &mut self,
        ports: &[Port],
        addresses: impl IntoIterator<Item = (IpAddr, Option<&'a Endpoint>)>,
        family: Option<Group>,
    ) -> ControlFlow<()> {
        let numbers = self.port_numbers(ports)?;
        for (address, endpoint) in addresses.into_iter().take_while(|_| !numbers.is_empty()) {
            self.step()?;
            if family.is_some_and(|family| family != Group::of(address)) {
                continue;
            }
            self.exist = true;
            match (self.qtype, address) {
                (RecordType::SRV, _)
                | (RecordType::A, IpAddr::V4(_))
                | (RecordType::AAAA, IpAddr::V6(_)) => {}
                (RecordType::A | RecordType::AAAA, _) if family.is_none() => continue,
                // It only matters that the name exists.
                _ => return ControlFlow::Break(()),
            }
            for &port in &numbers {
                self.stop_if(self.found.len() == self.most)?;
                self.found.push(ServiceAddress { address, endpoint, port });
            }
        }
        ControlFlow::Continue(())
    }

    /// The ports that the name selects. Only SRV needs more than one.
    fn port_numbers(&mut self, ports: &[Port]) -> ControlFlow<(), Vec<Option<u16>>> {
        self.step()?;
        if ports.is_empty() && self.port.is_none() {
            return ControlFlow::Continue(vec![None]);
        }
        let enough = if self.qtype == RecordType::SRV { self.most + 1 } else { 1 };
        let mut numbers = Vec::new();
        for offered in ports {
            self.step()?;
            if self.port.is_none_or(|wanted| matches(offered, wanted)) {
                numbers.push(Some(offered.number));
            }
            if numbers.len() == enough {
                break;
            }
        }
        ControlFlow::Continue(numbers)
    }

    fn step(&mut self) -> ControlFlow<()> {
        self.steps += 1;
        self.stop_if(self.steps > MAX_STEPS)
    }

    fn stop_if(&mut self, is_at_limit: bool) -> ControlFlow<()> {
        self.is_incomplete |= is_at_limit;
        if is_at_limit { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    }
}

fn matches(port: &Port, (name, protocol): (&str, &str)) -> bool {
    let is = |label: &str, value: &str| {
        label == "_" || label.strip_prefix('_').unwrap_or(label) == value
    };
    is(name, &port.name) && is(protocol, &port.protocol)
}
