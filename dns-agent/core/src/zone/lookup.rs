//! What the zone says about a question, and how far that can be trusted.
//!
//! Whether a name exists is decided once, whatever the type. Where CoreDNS does otherwise, or its
//! versions or settings differ, the result is not `Sure` and cluster DNS is asked.

use std::{collections::BTreeSet, net::IpAddr};

use hickory_proto::rr::{RData, Record, RecordType, rdata};

use super::{
    certainty::Certainty,
    contents::spelled_address,
    endpoints::Listing,
    index::{Scope, Zone},
    records::ServiceAddress,
    settings::PodNames,
    targets::{AnswerLimit, Targets},
};
use crate::{
    model::{Object, Service, ServiceKind, WatchKind},
    wire::{Name, Question, Sections},
};

/// CoreDNS follows at least this many aliases, and how many more depends on its version.
const MAX_ALIASES: usize = 7;
const SPECIFICATION: &str = "1.1.0";
const SPECIFICATION_TTL: u32 = 28800;

#[derive(Clone, Debug, PartialEq)]
pub enum Found {
    Reply(Sections),
    /// A chain of CNAMEs that leaves the zone.
    Alias {
        chain: Vec<Record>,
        target: Name,
    },
}

#[derive(Clone, Debug, PartialEq)]
pub struct ZoneLookup {
    pub found: Found,
    pub certainty: Certainty,
    /// What the result depends on, the question's own scope first. If this is empty, no change would
    /// invalidate the result, so it must not be stored in the kernel.
    pub scopes: Vec<Scope>,
}

/// What there is at a name.
enum Contents<'a> {
    Absent,
    /// Only names below it have records.
    Empty,
    Apex,
    Version,
    Targets(Vec<ServiceAddress<'a>>),
    Alias(Name),
    Pod(IpAddr),
}

struct Located<'a> {
    contents: Contents<'a>,
    certainty: Certainty,
    scope: Option<Scope>,
    /// The name is directly below a Service that is stored, which is `scope`.
    is_of_endpoint: bool,
}

impl<'a> Located<'a> {
    fn new(contents: Contents<'a>, certainty: Certainty, scope: Option<Scope>) -> Self {
        Self { contents, certainty, scope, is_of_endpoint: false }
    }
}

impl Zone {
    /// `None` for an outside name.
    pub fn lookup(&self, question: &Question) -> Option<ZoneLookup> {
        self.lookup_up_to(question, AnswerLimit::Agent)
    }

    pub fn lookup_up_to(&self, question: &Question, limit: AnswerLimit) -> Option<ZoneLookup> {
        if question.name.is_reverse() {
            return self.lookup_reverse(question, limit);
        }
        let mut name = question.name.clone();
        let mut chain = Vec::new();
        let mut scopes = Vec::new();
        let mut certainty = Certainty::Sure;
        let found = loop {
            let Some(located) = self.locate(&name, question.qtype, limit) else {
                break (!chain.is_empty()).then_some(Found::Alias { chain, target: name })?;
            };
            certainty = certainty
                .min(located.certainty)
                .min(certainty_of(&located.contents, question.qtype));
            match located.scope.as_ref().filter(|_| located.is_of_endpoint) {
                Some(service) => {
                    scopes.extend([name.clone()].into_iter().chain(service.under("*")))
                }
                None => scopes.extend(located.scope.clone()),
            }
            match located.contents {
                Contents::Alias(target) if question.qtype.is_ip_addr() => {
                    chain.push(self.record(&name, RData::CNAME(rdata::CNAME(target.to_wire()))));
                    let is_loop = chain.iter().any(|link| Name::from(&link.name) == target);
                    if is_loop || chain.len() > MAX_ALIASES {
                        certainty = if is_loop { certainty } else { Certainty::Guess };
                        break Found::Reply(self.no_data());
                    }
                    name = target;
                }
                _ => break Found::Reply(self.reply(&name, question.qtype, located, chain)),
            }
        };
        Some(ZoneLookup { found, certainty, scopes })
    }

    fn reply(&self, name: &Name, qtype: RecordType, at: Located, chain: Vec<Record>) -> Sections {
        let (answers, additionals) = match (at.contents, qtype, at.scope) {
            (Contents::Absent, _, _) if chain.is_empty() && qtype != RecordType::SOA => {
                return self.no_such_name();
            }
            (Contents::Apex, RecordType::SOA, _) => (vec![self.soa.clone()], Vec::new()),
            (Contents::Version, RecordType::TXT, _) => {
                let text = RData::TXT(SPECIFICATION.to_owned().try_into().expect("it is short"));
                let ttl = SPECIFICATION_TTL.min(self.settings.other_ttls().max);
                (vec![Record::from_rdata(name.to_wire(), ttl, text)], Vec::new())
            }
            (Contents::Alias(target), RecordType::CNAME, _) => {
                (vec![self.record(name, RData::CNAME(rdata::CNAME(target.to_wire())))], Vec::new())
            }
            (Contents::Targets(targets), RecordType::A | RecordType::AAAA, _) => {
                (self.addresses(name, qtype, &targets), Vec::new())
            }
            (Contents::Pod(address), RecordType::A | RecordType::AAAA, _) => (
                self.addresses(
                    name,
                    qtype,
                    &[ServiceAddress { address, endpoint: None, port: None }],
                ),
                Vec::new(),
            ),
            (Contents::Targets(targets), RecordType::SRV, Some(service)) => {
                self.service_records(name, &service, &targets)
            }
            _ => Default::default(),
        };
        if answers.is_empty() {
            return self.no_data();
        }
        self.positive([chain, answers].concat(), additionals)
    }

    fn lookup_reverse(&self, question: &Question, limit: AnswerLimit) -> Option<ZoneLookup> {
        let name = Some(&question.name).filter(|_| question.qtype == RecordType::PTR)?;
        let address = spelled_address(name)?;
        let (targets, certainty, scopes) = match self.cluster_ips.get(&address) {
            Some(service) => {
                let certainty = self.certainty_of_exposure(service);
                (BTreeSet::from([self.scope(service)?]), certainty, vec![name.clone()])
            }
            // Any slice may come to list the address, so this result has no scope.
            None => {
                let (names, certainty) = self.endpoint_names(address, limit)?;
                (names, certainty, Vec::new())
            }
        };
        let ttl = self.settings.other_ttls().pointer;
        let pointers = targets.iter().map(|target| {
            Record::from_rdata(name.to_wire(), ttl, RData::PTR(rdata::PTR(target.to_wire())))
        });
        Some(ZoneLookup {
            found: Found::Reply(self.positive(pointers.collect(), Vec::new())),
            certainty,
            scopes,
        })
    }

    /// The names of the endpoints that have an address. `None` if there are none.
    fn endpoint_names(
        &self,
        address: IpAddr,
        limit: AnswerLimit,
    ) -> Option<(BTreeSet<Name>, Certainty)> {
        let mut listings = self.endpoints.with_address(address);
        let first = Vec::from_iter(listings.by_ref().take(limit.records(RecordType::PTR)));
        let certainty = match listings.next() {
            Some(_) if limit != AnswerLimit::AgentInPart => {
                return Some((BTreeSet::new(), Certainty::TooLarge));
            }
            Some(_) => Certainty::TooLarge,
            None if self.sees_all_endpoints() && self.stand_ins == 0 => Certainty::Sure,
            None => Certainty::Partial,
        };
        let exposure = &self.settings.options.exposure;
        let is_in_doubt = |found: &Listing| {
            exposure.hides_endpoints
                || exposure.renames_endpoints && found.endpoint.hostname.is_none()
                || self.certainty_of_exposure(found.service) != Certainty::Sure
        };
        let certainty =
            if first.iter().any(is_in_doubt) { certainty.min(Certainty::Guess) } else { certainty };
        let of_services = first.iter().filter(|found| self.services.contains_key(found.service));
        let names = BTreeSet::from_iter(
            of_services
                .filter_map(|found| self.scope(found.service)?.under(&found.endpoint.label())),
        );
        (!names.is_empty() || certainty == Certainty::TooLarge).then_some((names, certainty))
    }

    fn locate(&self, name: &Name, qtype: RecordType, limit: AnswerLimit) -> Option<Located<'_>> {
        let front = name.within(self.domain())?;
        let labels = Vec::from_iter(front.split_terminator('.'));
        let fixed = |contents, certainty| Located::new(contents, certainty, None);
        Some(match labels[..] {
            [] => fixed(Contents::Apex, Certainty::Sure),
            ["ns", "dns", ..] | [.., "dns"] => fixed(Contents::Absent, Certainty::Guess),
            ["dns-version"] => fixed(Contents::Version, Certainty::Sure),
            [.., "pod"] => self.locate_pod(&labels),
            ["svc"] => fixed(Contents::Empty, Certainty::Sure),
            [namespace, "svc"] => {
                let (contents, certainty) = match self.namespaces.contains_key(front) {
                    true => (Contents::Empty, self.certainty_of_exposure(front)),
                    false => self.absent(&[WatchKind::Namespaces, WatchKind::Services], namespace),
                };
                Located::new(contents, certainty, Some(name.clone()))
            }
            [ref below @ .., _, namespace, "svc"] => {
                let scope = name.ancestor(below.len());
                let stored = scope.within(self.domain())?;
                let service = self.services.get(stored);
                let is_of_endpoint =
                    below.len() == 1 && matches!(service, Some(Object::Service(_)));
                let (contents, certainty) = match service {
                    Some(Object::Service(service)) => {
                        let (contents, own) = self.locate_in(service, stored, below, qtype, limit);
                        (
                            contents,
                            own.min(self.certainty_of_options(service, stored, below, qtype)),
                        )
                    }
                    Some(_) => (Contents::Absent, Certainty::Omitted),
                    None => self.absent(&[WatchKind::Services], namespace),
                };
                Located { contents, certainty, scope: Some(scope), is_of_endpoint }
            }
            _ => fixed(Contents::Absent, Certainty::Sure),
        })
    }

    /// For a name that only an object of these kinds would create.
    fn absent(&self, kinds: &[WatchKind], namespace: &str) -> (Contents<'static>, Certainty) {
        let may_exist = kinds.iter().any(|&kind| self.has_gap(kind, namespace));
        (Contents::Absent, if may_exist { Certainty::Omitted } else { Certainty::Sure })
    }

    fn locate_pod(&self, labels: &[&str]) -> Located<'static> {
        let fixed = |contents, certainty| Located::new(contents, certainty, None);
        match (labels, self.settings.pod_names) {
            ([_, _, _], PodNames::Disabled) => fixed(Contents::Absent, Certainty::Sure),
            (&[dashed, namespace, _], PodNames::Insecure) => {
                let address = dashed
                    .replace('-', ".")
                    .parse()
                    .or_else(|_| dashed.replace('-', ":").parse::<IpAddr>());
                let scope = self.domain().under(&format!("{namespace}.svc"));
                let has_namespace = scope.as_ref().is_some_and(|scope| self.is_present(scope))
                    && !self.settings.options.exposure.may_hide(namespace);
                match address
                    .ok()
                    .filter(|address| has_namespace && address.to_canonical() == *address)
                {
                    Some(address) => Located::new(Contents::Pod(address), Certainty::Sure, scope),
                    None => fixed(Contents::Absent, Certainty::Guess),
                }
            }
            ([_] | [_, _], _) => fixed(Contents::Empty, Certainty::Guess),
            _ => fixed(Contents::Absent, Certainty::Guess),
        }
    }

    fn locate_in<'a>(
        &'a self,
        service: &'a Service,
        stored: &str,
        below: &[&str],
        qtype: RecordType,
        limit: AnswerLimit,
    ) -> (Contents<'a>, Certainty) {
        let (endpoint, port) = match *below {
            [] => (None, None),
            [endpoint] => (Some(endpoint), None),
            [port, protocol] => (None, Some((port, protocol))),
            // The option `zonal` of CoreDNS's `kubernetes` plugin gives these a meaning.
            [_, .., "pin" | "prefer", "_zone"] => return (Contents::Absent, Certainty::Guess),
            _ => return (Contents::Absent, Certainty::Sure),
        };
        // A lone underscore matches any port or protocol in some versions only.
        let mut certainty = if below.contains(&"_") { Certainty::Guess } else { Certainty::Sure };
        let mut targets = Targets::new(qtype, port, limit);
        match &service.kind {
            ServiceKind::ExternalName(_) if !below.is_empty() => {}
            ServiceKind::ExternalName(target) => {
                return match target.parse() {
                    Ok(name) if target.parse::<IpAddr>().is_err() => {
                        (Contents::Alias(name), Certainty::Sure)
                    }
                    _ => (Contents::Absent, Certainty::Guess),
                };
            }
            ServiceKind::ClusterIp(addresses) if addresses.is_empty() => {
                certainty = Certainty::Guess
            }
            ServiceKind::ClusterIp(addresses) if endpoint.is_none() => {
                targets.add_cluster_ips(addresses, &service.ports);
            }
            ServiceKind::ClusterIp(_) | ServiceKind::Headless { .. } => {
                certainty = certainty.min(self.certainty_of_endpoints(service, stored));
                match endpoint {
                    Some(label) => targets.add_labelled(&self.endpoints, stored, label),
                    None => targets.add_all(&self.endpoints, stored),
                }
            }
        }
        if qtype.is_ip_addr() && targets.found.len() > 1 && !self.knows_order(stored, qtype) {
            certainty = certainty.min(Certainty::Unordered);
        }
        if targets.is_incomplete {
            certainty = certainty.min(Certainty::TooLarge);
            targets.found.retain(|_| limit == AnswerLimit::AgentInPart);
        }
        (if targets.exist { Contents::Targets(targets.found) } else { Contents::Absent }, certainty)
    }
}

/// How sure it is that CoreDNS treats this type at this kind of name in the regular way.
fn certainty_of(contents: &Contents, qtype: RecordType) -> Certainty {
    use RecordType::{A, AAAA, ANY, CNAME, NS, SOA, TXT};
    match (contents, qtype) {
        (_, ANY) | (Contents::Apex, NS) => Certainty::Guess,
        // Each backend has a serial of its own.
        (Contents::Apex, SOA) => Certainty::Partial,
        (Contents::Version, TXT) | (Contents::Alias(_), A | AAAA | CNAME) | (_, SOA) => {
            Certainty::Sure
        }
        (Contents::Pod(_), A | AAAA) => Certainty::Sure,
        (Contents::Version | Contents::Alias(_) | Contents::Pod(_), _) => Certainty::Guess,
        (Contents::Absent | Contents::Empty | Contents::Apex, TXT) => Certainty::Guess,
        _ => Certainty::Sure,
    }
}
