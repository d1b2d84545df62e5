//! Builds the zone's records in the form that CoreDNS gives them.

use std::{borrow::Cow, collections::HashSet, net::IpAddr, sync::Arc};

use dns_common::wire::flag;
use hickory_proto::{
    op::ResponseCode,
    rr::{RData, Record, RecordType, rdata},
};

use super::{index::Zone, options::Order};
use crate::{
    model::Endpoint,
    wire::{Answer, Name, Question, Sections},
};

/// An address and port at which a Service is offered.
pub struct ServiceAddress<'a> {
    pub address: IpAddr,
    /// `None` for a cluster IP.
    pub endpoint: Option<&'a Endpoint>,
    pub port: Option<u16>,
}

impl Endpoint {
    /// The label in front of the Service's name.
    pub(super) fn label(&self) -> Cow<'_, str> {
        self.hostname.as_deref().map(Cow::from).unwrap_or_else(|| {
            let dashed = self.address.to_string().replace(['.', ':'], "-");
            if dashed.ends_with('-') { dashed + "0" } else { dashed }.into()
        })
    }

    pub(super) fn has_label(&self, label: &str) -> bool {
        self.label().eq_ignore_ascii_case(label)
    }
}

impl Zone {
    pub(super) fn record(&self, name: &Name, data: RData) -> Record {
        Record::from_rdata(name.to_wire(), self.settings.ttl, data)
    }

    /// Encodes what `lookup` has found.
    pub fn pack(&self, question: &Question, reply: Sections) -> Arc<Answer> {
        let name = &question.name;
        let is_denial = reply.rcode() == ResponseCode::NXDomain;
        let rotates = self.settings.options.order != Order::Fixed;
        let pack = || Arc::new(Answer::pack(question, reply).with_rotation(rotates));
        // Only denials under `svc` are shared. Elsewhere in the zone,
        // the SOA's names might be compressed against more of the question.
        let is_under_svc = name.is_plain()
            && name.within(self.domain()).is_some_and(|front| front.ends_with(".svc."));
        if is_denial && is_under_svc {
            self.denials[name.as_str().len()].get_or_init(pack).clone()
        } else {
            pack()
        }
    }

    fn flags(&self) -> u16 {
        self.settings.options.flags.apply(flag::AUTHORITATIVE)
    }

    pub(super) fn positive(&self, answers: Vec<Record>, additionals: Vec<Record>) -> Sections {
        Sections { flags: self.flags(), answers, additionals, ..Sections::default() }
    }

    pub fn no_data(&self) -> Sections {
        Sections { flags: self.flags(), authorities: vec![self.soa.clone()], ..Sections::default() }
    }

    pub fn no_such_name(&self) -> Sections {
        Sections { flags: self.flags() | u16::from(ResponseCode::NXDomain), ..self.no_data() }
    }

    pub(super) fn addresses(
        &self,
        name: &Name,
        qtype: RecordType,
        targets: &[ServiceAddress],
    ) -> Vec<Record> {
        let owner = name.to_wire();
        let mut seen = HashSet::new();
        let addresses = targets.iter().map(|target| target.address);
        addresses
            .filter(|&address| {
                address.is_ipv4() == (qtype == RecordType::A) && seen.insert(address)
            })
            .map(|address| Record::from_rdata(owner.clone(), self.settings.ttl, address.into()))
            .collect()
    }

    /// SRV records, and the addresses of the names in them.
    pub(super) fn service_records(
        &self,
        name: &Name,
        service: &Name,
        targets: &[ServiceAddress],
    ) -> (Vec<Record>, Vec<Record>) {
        let weight = (100 / targets.len().max(1)).max(1) as u16;
        let mut records = Vec::new();
        let mut glue = Vec::new();
        let mut seen_ports = HashSet::new();
        let mut seen_addresses = HashSet::new();
        for target in targets {
            let host = target
                .endpoint
                .map_or(Some(service.clone()), |endpoint| service.under(&endpoint.label()));
            let (Some(host), Some(port)) = (host, target.port) else { continue };
            if seen_ports.insert((host.clone(), port)) {
                let srv = rdata::SRV::new(0, weight, port, host.to_wire());
                records.push(self.record(name, RData::SRV(srv)));
            }
            if seen_addresses.insert((host.clone(), target.address)) {
                glue.push(self.record(&host, target.address.into()));
            }
        }
        (records, glue)
    }
}
