//! Works out from the mirror's objects what may be served to whom, and announces what has changed.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::SocketAddr,
};

use clap::ValueEnum;
use dns_common::wire::PORT;
use tracing::{info, warn};

use super::{Mirror, Pass};
use crate::{
    cli::{Misses, Mode},
    cluster::{
        dns_service::{self, DnsService},
        feed::{Feed, Learnt},
        objects::{Key, Pod},
        policy::{Doubt, Policies},
        rules::{Data, Mounts, Reach, Rules},
    },
    kernel::hooks::Wanted,
    resolver::Server,
    server::{engine::Command, is_own},
    sources::Sources,
};

/// What was last announced.
#[derive(Default)]
pub struct Published {
    dns: Option<DnsService>,
    /// The DNS Service leads to this agent, so its other endpoints are agents too, and know no more.
    is_the_only_dns: bool,
    /// The ConfigMaps that the rules came from, each with whether it is forbidden.
    inputs: Option<[(bool, Option<Data>); 3]>,
    rules: Option<Rules>,
    switch: Option<Option<String>>,
}

impl Mirror {
    pub async fn publish(&mut self) {
        let dns = DnsService::find(&self.store, &self.run.dns_services(), &self.run.node());
        let service = dns.key.clone().unwrap_or_else(|| self.run.dns_services().remove(0));
        let corefile =
            self.run.corefile.clone().unwrap_or_else(|| dns_service::corefile_of(&service));
        let groups = || {
            BTreeSet::from_iter(self.store.objects(Feed::ApiGroups).map(|it| it.key().name.clone()))
        };
        let learnt = Learnt {
            api_endpoints: dns_service::api_endpoints(&self.store),
            corefile: self.store.has_listed(Feed::Services).then(|| corefile.clone()),
            dns_pods: dns.selector.clone().map(|selector| (service.namespace, selector)),
            api_groups: self.store.has_listed(Feed::ApiGroups).then(groups),
        };
        self.learnt.send_if_modified(|old| std::mem::replace(old, learnt.clone()) != learnt);
        self.publish_backends(&dns).await;
        self.publish_rules(&corefile).await;
        self.publish_mode().await;
        self.publish_hooks(&dns);
    }

    async fn publish_backends(&mut self, dns: &DnsService) {
        let old = self.published.dns.replace(dns.clone());
        if old.as_ref() == Some(dns) {
            return;
        }
        if let Some(key) =
            dns.key.as_ref().filter(|_| old.is_none_or(|old| old.addresses != dns.addresses))
        {
            info!("serving {:?}, the addresses of {key}", dns.addresses);
        }
        let is_other = |server: &Server| !is_own(server.address, &self.run.listen);
        let addresses =
            if dns.addresses.is_empty() { &self.run.cluster_dns } else { &dns.addresses };
        let service = addresses
            .iter()
            .map(|&address| SocketAddr::new(address, PORT).into())
            .filter(is_other)
            .collect();
        let is_the_only_dns = !dns.endpoints.iter().all(is_other);
        let (endpoints, service) =
            if is_the_only_dns { Default::default() } else { (dns.endpoints.clone(), service) };
        if std::mem::replace(&mut self.published.is_the_only_dns, is_the_only_dns)
            != is_the_only_dns
        {
            self.published.inputs = None;
        }
        self.tell(Command::Backends { endpoints, service }).await;
    }

    async fn publish_rules(&mut self, corefile: &Key) {
        let feeds = [Feed::Corefile, Feed::CustomRules, Feed::KubeDns];
        let old = self.published.rules.clone();
        let rules = if self.knows_the_rules() {
            let read = |feed: Feed| {
                (
                    self.is_barred(feed),
                    self.store.config_map(feed, &feed.config_map(corefile)).cloned(),
                )
            };
            let inputs = feeds.map(read);
            if self.published.inputs.replace(inputs.clone()).as_ref() == Some(&inputs) {
                return;
            }
            self.read_rules(corefile, old.as_ref())
        } else {
            old.clone().unwrap_or_default()
        };
        if old.as_ref() == Some(&rules) {
            return;
        }
        match &rules.reach {
            Reach::Own if rules.domain.is_some() => info!("following the Corefile in {corefile}"),
            Reach::Own => {}
            Reach::Ask(why) | Reach::Unread(why) => {
                warn!("{corefile}: {why}. So cluster DNS is asked for every name")
            }
            Reach::StepAside(why) => warn!(
                "{corefile}: {why}. So every query goes on to cluster DNS, under the pod's own \
                 address"
            ),
        }
        self.published.rules = Some(rules.clone());
        let (zone, steers_misses) = (self.run.zone(&rules), self.run.misses == Misses::Steer);
        self.tell(Command::Rules { rules: rules.into(), zone, steers_misses }).await;
    }

    fn read_rules(&self, corefile: &Key, old: Option<&Rules>) -> Rules {
        let data = |feed: Feed| self.store.config_map(feed, &feed.config_map(corefile));
        let (empty, is_cluster_dns_there) = (Data::new(), !self.published.is_the_only_dns);
        let custom =
            data(Feed::CustomRules).or(self.store.has_listed(Feed::CustomRules).then_some(&empty));
        let rules =
            match (data(Feed::Corefile).filter(|_| is_cluster_dns_there), data(Feed::KubeDns)) {
                (Some(own), _) => {
                    Rules::from_corefile(&Mounts { own, custom }, self.run.cluster_domain.as_ref())
                }
                (None, _)
                    if is_cluster_dns_there
                        && (self.is_barred(Feed::Corefile) || self.is_barred(Feed::KubeDns)) =>
                {
                    Rules::unread("the agent may not read the ConfigMaps of cluster DNS")
                }
                (None, Some(data)) => {
                    let (rules, mistake) = Rules::from_kube_dns(
                        data,
                        old.filter(|old| old.domain.is_none() && old.ttl.is_some()),
                    );
                    if let Some(mistake) = mistake {
                        warn!(
                            "{}: {}; keeping its last good settings until that is fixed",
                            Feed::KubeDns.config_map(corefile),
                            mistake.escape_debug()
                        );
                    }
                    rules
                }
                (None, None) => Rules::default(),
            };
        old.into_iter().fold(rules, Rules::succeeding)
    }

    async fn publish_mode(&mut self) {
        let (key, flag) = (&self.run.config_map, self.run.mode);
        let word = self
            .store
            .config_map(Feed::Switch, key)
            .and_then(|data| data.get("mode"))
            .map(|it| it.trim().to_owned());
        if self.published.switch.replace(word.clone()).as_ref() == Some(&word) {
            return;
        }
        let mode = match word.as_deref() {
            None | Some("") => flag,
            // YAML 1.1 reads a bare `off` as a boolean.
            Some("false") => Mode::Off,
            // Whoever mistypes this wants Reflex out of the way, as a rule.
            Some(word) => Mode::from_str(word, true).unwrap_or_else(|_| {
                warn!(
                    "{key}: the mode {word:?} is unknown, so queries are only observed. Write \
                     serve, observe or off"
                );
                Mode::Observe
            }),
        };
        if self.outputs.standing.borrow().mode != mode {
            info!("the mode is {}", mode.label());
            self.outputs.standing.send_modify(|standing| standing.mode = mode);
        }
        for &other in Mode::value_variants() {
            let gauge = self.outputs.metrics.mode.get_or_create(&[("mode", other.label())]);
            gauge.set((other == mode).into());
        }
        self.tell(Command::Observe(mode != Mode::Serve)).await;
    }

    fn report_pods(&self, pods: BTreeMap<Key, Option<Pass>>) {
        let count = |reason| pods.values().filter(|it| **it == Some(reason)).count() as i64;
        let metrics = &self.outputs.metrics;
        for reason in Pass::DECIDED {
            metrics.passed_pods.get_or_create(&[("reason", reason.label())]).set(count(reason));
        }
        metrics.node_pods.set(pods.len() as i64 - count(Pass::NoAddress));
        self.outputs.standing.send_modify(|standing| {
            for (pod, pass) in
                pods.iter().filter(|(pod, pass)| standing.pods.get(pod) != Some(pass))
            {
                match pass {
                    None | Some(Pass::NoAddress | Pass::Policy(Doubt::Unread)) => {}
                    Some(reason) => {
                        info!("the pod {pod} takes the ordinary path: {}", reason.label())
                    }
                }
            }
            (standing.pods, standing.knows_pods) = (pods, self.run.manifests.is_none());
        });
    }

    fn publish_hooks(&mut self, dns: &DnsService) {
        let policies = Policies::new(&self.store, dns, self.run.assume_dns_allowed);
        let is_informed = self.knows_the_rules() && self.is_settled(Feed::Switch);
        let mut pods = Vec::from_iter(self.store.pods(Feed::Pods).cloned());
        pods.sort_by(|one, other| one.key.cmp(&other.key));
        let judge = |pod: &Pod| match policies.check(pod) {
            _ if pod.addresses.is_empty() => Some(Pass::NoAddress),
            _ if pod.has_opted_out => Some(Pass::OptedOut),
            Ok(()) if is_informed => None,
            result => Some(Pass::Policy(result.err().unwrap_or(Doubt::Unread))),
        };
        let judged = BTreeMap::from_iter(pods.iter().map(|pod| (pod.key.clone(), judge(pod))));
        let passed = pods.iter().filter(|pod| judged[&pod.key].is_some());
        let passed = passed.map(|pod| pod.uid.clone()).collect();
        self.report_pods(judged);
        let serves_hosts = is_informed || self.run.assume_dns_allowed;
        let allowed = if serves_hosts { self.run.allowed_on_nics() } else { Vec::new() };
        let wanted = Wanted {
            is_off: self.outputs.standing.borrow().mode == Mode::Off,
            pods: self.run.manifests.is_none().then_some(pods),
            passed,
            served: dns
                .addresses
                .iter()
                .chain(&self.run.cluster_dns)
                .chain(&dns.external_addresses)
                .copied()
                .collect(),
            backends: dns.endpoints.iter().map(|it| it.address.ip()).collect(),
            serves_backends: self.run.serve_backends,
            sources: Sources::of(&allowed).and(&policies.admitted_sources()),
            generation: self.outputs.wanted.borrow().generation,
        };
        self.outputs
            .wanted
            .send_if_modified(|old| std::mem::replace(old, wanted.clone()) != wanted);
    }
}
