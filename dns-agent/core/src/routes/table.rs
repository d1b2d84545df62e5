//! The route table, with the zone that it answers from.

use std::{
    collections::BTreeSet,
    net::IpAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use dns_common::wire::flag;
use hickory_proto::{
    op::ResponseCode,
    rr::{RData, Record, rdata},
};

use super::{
    decision::{Action, Arrival, Decision, Forward, LocalAnswer, Reason},
    inputs::{CacheSettings, ClusterDns, RouteInputs, RouteSettings},
    route::{Route, RouteServers},
    rows::{self, Handling, Row},
    trust::{Freshness, ZoneTrust},
};
use crate::{
    corefile::Stage,
    model::Change,
    rules::{DnsRules, Exemptions},
    upstream::Upstream,
    wire::{Answer, Name, Question, Sections},
    zone::{AnswerLimit, Certainty, Found, Scope, Zone, ZoneLookup, ZoneSettings},
};

/// The kubelet takes up to 90 s to write an edited ConfigMap, and `reload` up to 45 s to read it.
const RELOAD_TIME: Duration = Duration::from_secs(180);

const DENIED_ZONE_TTL: u32 = 30;

/// Lets whoever keeps copies of answers notice that they are out of date.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Revision {
    /// Counts changes to the rules or the zone's settings. Any answer may differ after one.
    pub rules: u64,
    /// Counts changes to who is asked. Any forwarded reply may differ after one.
    pub routes: u64,
}

pub struct RouteTable {
    zone: Zone,
    inputs: RouteInputs,
    freshness: Freshness,
    is_disputed: bool,
    /// When CoreDNS will have loaded the last edit of its Corefile.
    reloaded_by: Option<Instant>,
    rows: Vec<Row>,
    revision: Revision,
}

impl RouteTable {
    pub fn new(zone: ZoneSettings, settings: RouteSettings) -> Self {
        let inputs = RouteInputs { settings, ..RouteInputs::default() };
        Self {
            rows: rows::build(&inputs, &zone.domain, Freshness::Empty),
            zone: Zone::new(zone),
            inputs,
            freshness: Freshness::Empty,
            is_disputed: false,
            reloaded_by: None,
            revision: Revision::default(),
        }
    }

    /// Returns the scopes whose answers may now differ.
    pub fn apply(&mut self, change: Change) -> BTreeSet<Scope> {
        self.zone.apply(change)
    }

    /// Any answer may differ afterwards, which `revision` shows.
    pub fn set_rules(&mut self, rules: Arc<DnsRules>, zone: ZoneSettings) {
        self.zone.reconfigure(zone);
        self.inputs.rules = rules;
        self.revision.rules += 1;
        self.revision.routes += 1;
        self.rebuild_rows();
    }

    /// Returns whether cluster DNS may have lost what it had cached.
    pub fn set_cluster_dns(&mut self, cluster_dns: ClusterDns) -> bool {
        let has_restarted = cluster_dns.has_restarted_since(&self.inputs.cluster_dns);
        self.revision.routes += u64::from(has_restarted);
        self.inputs.cluster_dns = cluster_dns;
        self.rebuild_rows();
        has_restarted
    }

    pub fn set_upstreams(&mut self, servers: Vec<Upstream>) {
        self.inputs.upstreams = servers;
        self.revision.routes += 1;
        self.rebuild_rows();
    }

    pub fn set_freshness(&mut self, freshness: Freshness) {
        self.freshness = freshness;
        self.rebuild_rows();
    }

    pub fn set_disputed(&mut self, is_disputed: bool) {
        self.is_disputed = is_disputed;
    }

    /// Until the reload ends, CoreDNS may still be running the previous Corefile.
    pub fn begin_reload(&mut self, now: Instant) {
        self.reloaded_by = Some(now + RELOAD_TIME);
    }

    pub fn end_reload_if_due(&mut self, now: Instant) {
        self.reloaded_by.take_if(|at| *at <= now);
    }

    fn rebuild_rows(&mut self) {
        let rows = rows::build(&self.inputs, self.zone.domain(), self.freshness);
        self.revision.routes += u64::from(rows != self.rows);
        self.rows = rows;
    }

    pub fn zone(&self) -> &Zone {
        &self.zone
    }

    pub fn rules(&self) -> &DnsRules {
        &self.inputs.rules
    }

    pub(super) fn settings(&self) -> &RouteSettings {
        &self.inputs.settings
    }

    pub fn cache_settings(&self) -> CacheSettings {
        self.inputs.settings.cache
    }

    /// If so, outside names must not be sent to cluster DNS, in plain text, when those fail.
    pub fn has_encrypted_upstreams(&self) -> bool {
        self.inputs.upstreams.iter().any(Upstream::is_encrypted)
    }

    pub fn has_upstream_on_node(&self, node_addresses: &BTreeSet<IpAddr>) -> bool {
        let mut addresses = self.inputs.upstreams.iter().map(|server| server.address.ip());
        addresses.any(|address| address.is_loopback() || node_addresses.contains(&address))
    }

    pub fn cluster_dns(&self) -> &ClusterDns {
        &self.inputs.cluster_dns
    }

    pub fn freshness(&self) -> Freshness {
        self.freshness
    }

    pub fn is_disputed(&self) -> bool {
        self.is_disputed
    }

    pub(super) fn is_reloading(&self) -> bool {
        self.reloaded_by.is_some()
    }

    pub fn revision(&self) -> Revision {
        self.revision
    }

    pub fn routes(&self) -> Vec<RouteServers> {
        self.inputs.routes(self.zone.domain())
    }

    /// Whether the zone may answer. The agent and the kernel both follow this.
    pub fn trust(&self) -> ZoneTrust {
        match (&self.rules().deferral, self.freshness) {
            (Some(deferral), _) => ZoneTrust::Deferred(deferral.clone()),
            _ if self.is_disputed => ZoneTrust::Disputed,
            (None, Freshness::Live) => ZoneTrust::Trusted,
            (None, freshness) => ZoneTrust::NotLive(freshness),
        }
    }

    pub fn decide(&self, question: &Question, arrival: Arrival) -> Decision {
        let is_only_dns = *self.cluster_dns() == ClusterDns::ReflexOnly;
        let limit = if is_only_dns { AnswerLimit::AgentInPart } else { AnswerLimit::Agent };
        let decision = self.decide_under(&self.trust(), question, limit);
        let needs_client = matches!(&decision.action,
            Action::Forward(Forward { route: Route::ClusterDns, question, .. })
                if arrival == Arrival::Hook && self.needs_client(question));
        match needs_client {
            true => Decision { action: Action::OrdinaryPath, reason: Reason::ClientRule },
            false => decision,
        }
    }

    /// Whether cluster DNS has to get this question from the client itself.
    pub fn needs_client(&self, question: &Question) -> bool {
        self.rules().needs_client(question, self.zone.domain())
    }

    /// Whether `--stub-zone` or `--nxdomain` keeps this question from cluster DNS.
    pub fn is_private(&self, question: &Question) -> bool {
        self.matching_rows(question).next().is_some_and(|row| row.reason.flag().is_some())
    }

    /// Where the rule of cluster DNS is written that leaves this question to it, if one does.
    pub fn rule_for(&self, question: &Question) -> Option<&str> {
        let is_outside = || self.zone.lookup_up_to(question, AnswerLimit::Kernel).is_none();
        let later = || self.rules().rule_at(Stage::AfterZone, question).filter(|_| is_outside());
        self.rules().rule_at(Stage::BeforeZone, question).or_else(later)
    }

    /// The answer that the zone gives by itself whenever it is trusted, unless it is far too large
    /// for the kernel. The kernel holds these answers even while the zone is not trusted, and one
    /// flag there says whether they may be served.
    pub fn zone_answer(&self, question: &Question) -> Option<LocalAnswer> {
        match self.decide_under(&ZoneTrust::Trusted, question, AnswerLimit::Kernel) {
            Decision { action: Action::Answer(local), reason: Reason::InZone } => Some(local),
            _ => None,
        }
    }

    fn matching_rows(&self, question: &Question) -> impl Iterator<Item = &Row> {
        self.rows.iter().filter(move |row| row.condition.holds(question, self.rules()))
    }

    fn decide_under(&self, trust: &ZoneTrust, question: &Question, limit: AnswerLimit) -> Decision {
        let decide = |row: &Row| {
            let action = match &row.handling {
                Handling::ConsultZone => return self.consult_zone(trust, question, limit),
                Handling::Deny(zone) => Action::Deny(Answer::pack(question, denial(zone)).into()),
                Handling::Forward(route) => forward(route.clone(), question, Vec::new()),
            };
            Some(Decision { action, reason: row.reason.clone() })
        };
        self.matching_rows(question).find_map(decide).expect("the last row matches all")
    }

    /// `None` if the name is not the zone's.
    fn consult_zone(
        &self,
        trust: &ZoneTrust,
        question: &Question,
        limit: AnswerLimit,
    ) -> Option<Decision> {
        let ZoneLookup { found, certainty, scopes } = self.look_up(question, limit)?;
        let objection = match (trust, certainty) {
            (ZoneTrust::Trusted, Certainty::TooLarge) => Some(Reason::TooLarge),
            (ZoneTrust::Trusted, Certainty::Omitted) => Some(Reason::ObjectOmitted),
            (ZoneTrust::Trusted, Certainty::Sure) => None,
            (ZoneTrust::Trusted, Certainty::Partial) => Some(Reason::PartialRecords),
            (ZoneTrust::Trusted, Certainty::Guess) => Some(Reason::DependsOnClusterDns),
            (ZoneTrust::Trusted, Certainty::Unordered) => Some(Reason::OrderedByClusterDns),
            // With no cluster DNS to ask, following an old alias is the only way to an address.
            (ZoneTrust::NotLive(Freshness::Stale), _)
                if matches!(found, Found::Alias { .. }) && !self.cluster_dns().is_ready() =>
            {
                None
            }
            _ => Some(Reason::Untrusted(trust.clone())),
        };
        Some(match (objection, found) {
            // Only `AgentInPart` leaves records here. Having no scopes keeps them out of the kernel.
            (Some(Reason::TooLarge), Found::Reply(part)) if !part.answers.is_empty() => {
                let local =
                    LocalAnswer { answer: self.zone.pack(question, part), scopes: Vec::new() };
                Decision { action: Action::Answer(local), reason: Reason::TooLarge }
            }
            (Some(reason), _) => {
                Decision { action: forward(Route::ClusterDns, question, scopes), reason }
            }
            (None, Found::Reply(reply)) => {
                let local = LocalAnswer { answer: self.zone.pack(question, reply), scopes };
                Decision { action: Action::Answer(local), reason: Reason::InZone }
            }
            (None, Found::Alias { chain, target }) => Decision {
                action: self.follow_alias(question, chain, target.clone(), scopes),
                reason: Reason::AliasOf(target),
            },
        })
    }

    /// The target is outside the zone, so it is either forwarded or denied by a flag.
    fn follow_alias(
        &self,
        question: &Question,
        aliases: Vec<Record>,
        target: Name,
        scopes: Vec<Scope>,
    ) -> Action {
        let of_target = Question { name: target, ..question.clone() };
        if let Action::Forward(forward) = self.decide(&of_target, Arrival::Direct).action {
            let rotates = self.rotates(&question.name) || self.rotates(&of_target.name);
            return Action::Forward(Forward { aliases, scopes, rotates, ..forward });
        }
        let answer = Answer::pack(question, Sections::behind_aliases(aliases, None)).into();
        Action::Answer(LocalAnswer { answer, scopes })
    }

    fn look_up(&self, question: &Question, limit: AnswerLimit) -> Option<ZoneLookup> {
        let mut lookup = self.zone.lookup_up_to(question, limit)?;
        let is_absent =
            matches!(&lookup.found, Found::Reply(reply) if reply.rcode() == ResponseCode::NXDomain);
        if is_absent && self.rules().falls_through(&question.name) {
            lookup.certainty = lookup.certainty.min(Certainty::Guess);
        }
        Some(lookup)
    }

    /// What the zone can say when cluster DNS was asked and gave no answer.
    pub fn last_known_answer(&self, question: &Question) -> Option<Sections> {
        let is_usable =
            matches!(self.trust(), ZoneTrust::Trusted | ZoneTrust::NotLive(Freshness::Stale));
        let first_row = self.matching_rows(question).next()?;
        if !is_usable || first_row.handling != Handling::ConsultZone {
            return None;
        }
        let ZoneLookup { found, certainty, .. } =
            self.look_up(question, AnswerLimit::AgentInPart)?;
        let reply = match found {
            Found::Reply(reply) => reply,
            Found::Alias { chain, .. } => Sections::behind_aliases(chain, None),
        };
        let is_good_enough = match certainty {
            Certainty::Sure | Certainty::Unordered => true,
            Certainty::TooLarge | Certainty::Omitted => !reply.answers.is_empty(),
            Certainty::Partial if !reply.answers.is_empty() => true,
            Certainty::Partial | Certainty::Guess => {
                !self.cluster_dns().is_ready() && self.zone.sees_all_endpoints()
            }
        };
        is_good_enough.then_some(reply)
    }

    /// The absent names that may exist elsewhere. The kernel may deny the others, unless this is
    /// `None`.
    pub fn exemptions(&self) -> Option<Exemptions> {
        let stub_zones = self.inputs.settings.stub_zones.iter().map(|(zone, _)| zone);
        let exemptions = Exemptions::of(self.rules(), self.zone.domain(), stub_zones);
        exemptions.filter(|_| self.zone.knows_all_names())
    }

    /// Whether a query for this route may take the ordinary path if forwarding fails.
    pub fn allows_hand_back(&self, route: &Route) -> bool {
        self.cluster_dns().is_ready() && route.stub_zone().is_none()
    }
}

fn forward(route: Route, question: &Question, scopes: Vec<Scope>) -> Action {
    let question = question.clone();
    Action::Forward(Forward { route, question, aliases: Vec::new(), scopes, rotates: false })
}

fn denial(zone: &Name) -> Sections {
    let owner = zone.to_wire();
    let soa = rdata::SOA::new(owner.clone(), owner.clone(), 1, 7200, 1800, 86400, DENIED_ZONE_TTL);
    Sections {
        flags: flag::AUTHORITATIVE | flag::RECURSION_AVAILABLE | u16::from(ResponseCode::NXDomain),
        authorities: vec![Record::from_rdata(owner, DENIED_ZONE_TTL, RData::SOA(soa))],
        ..Sections::default()
    }
}
