//! A pod's search list, if every resolver in the pod would go through it in the same way.

use std::{
    hash::{BuildHasher, RandomState},
    net::IpAddr,
};

use dns_common::shortcut::{MAX_SUFFIX_LABELS, MIN_LABELS};
use hickory_proto::rr::RecordType;
use strum::{IntoStaticStr, VariantArray};

use crate::{
    model::Pod,
    resolv_conf::ResolvConf,
    rules::{DnsRules, Exemptions},
    wire::Name,
};

/// musl ignores a longer line.
const MAX_LINE: usize = 254;
/// This bounds the questions that one query can cause.
const MAX_DOMAINS: usize = 12;
/// glibc before 2.26 reads only this many.
const DOMAINS_IN_OLD_GLIBC: usize = 6;

/// Why a pod does not have the search shortcut although it is turned on.
#[derive(Clone, Copy, Debug, PartialEq, IntoStaticStr, VariantArray)]
#[strum(serialize_all = "snake_case")]
pub enum NoShortcut {
    MissesSteered,
    ClusterDnsRule,
    OwnResolver,
    Unread,
    FilesDiffer,
    UnusualFile,
    OtherServer,
    OtherSearch,
}

impl NoShortcut {
    pub fn meaning(self) -> &'static str {
        match self {
            Self::MissesSteered => "--misses steer keeps its queries from the agent",
            Self::ClusterDnsRule => "a rule of cluster DNS may answer any step of its search list",
            Self::OwnResolver => "a container or a proxy in it may resolve names in its own way",
            Self::Unread => "the agent cannot read its resolv.conf through --proc-dir",
            Self::FilesDiffer => "its containers have different search lists or options",
            Self::UnusualFile => "resolvers may read its resolv.conf in different ways",
            Self::OtherServer => "its resolv.conf names a server that is not cluster DNS",
            Self::OtherSearch => "its search list does not begin with a namespace's domain",
        }
    }

    /// What stands in the way that the cluster's objects show. Manifests have no `pod`.
    pub fn in_objects(pod: Option<&Pod>, rules: &DnsRules, domain: &Name) -> Option<Self> {
        let spares_addresses = |it: Exemptions| !it.types.into_iter().any(RecordType::is_ip_addr);
        if !Exemptions::of(rules, domain, [].iter()).is_some_and(spares_addresses) {
            return Some(Self::ClusterDnsRule);
        }
        pod.is_some_and(|pod| !pod.has_plain_resolver).then_some(Self::OwnResolver)
    }
}

#[derive(Debug, PartialEq, Eq)]
pub struct SearchList {
    /// Equal lists have the same, and it is never zero.
    pub id: u64,
    pub domains: Vec<Name>,
    pub ndots: usize,
}

/// What a pod's `resolv.conf` is judged by.
pub struct SearchContext<'a> {
    pub domain: &'a Name,
    /// The addresses of cluster DNS.
    pub served: &'a [IpAddr],
    /// Its key is secret, so that no pod can give its list the ID of another.
    pub hasher: &'a RandomState,
}

impl SearchList {
    /// Takes the `resolv.conf` of each of a pod's containers.
    pub fn of(files: &[String], context: &SearchContext) -> Result<Self, NoShortcut> {
        let mut lists = files.iter().map(|text| Self::parse(text, context));
        let first = lists.next().ok_or(NoShortcut::Unread)??;
        match lists.all(|other| other.as_ref() == Ok(&first)) {
            true => Ok(first),
            false => Err(NoShortcut::FilesDiffer),
        }
    }

    fn parse(text: &str, context: &SearchContext) -> Result<Self, NoShortcut> {
        let ResolvConf { servers, search, ndots, warnings } = ResolvConf::parse(text, |_| None);
        if !(is_plain(text) && warnings.is_empty() && search.len() <= MAX_DOMAINS) {
            return Err(NoShortcut::UnusualFile);
        }
        if servers.is_empty() || !servers.iter().all(|it| context.served.contains(&it.ip())) {
            return Err(NoShortcut::OtherServer);
        }
        let is_namespace = |first: &Name| {
            first.labels().count() <= MAX_SUFFIX_LABELS
                && context.domain.under("svc") == Some(first.parent())
        };
        if !search.first().is_some_and(is_namespace) {
            return Err(NoShortcut::OtherSearch);
        }
        let ndots = ndots.unwrap_or(1);
        Ok(Self { id: context.hasher.hash_one((&search, ndots)) | 1, domains: search, ndots })
    }

    /// Every name that a resolver would try, beginning with `first`. `None` unless `first` can only be
    /// the first step of a search, and all resolvers would take the same steps.
    pub fn steps(&self, first: &Name) -> Option<Vec<Name>> {
        let (own, later) = self.domains.split_first()?;
        let relative = first.within(own)?;
        let is_later_step =
            |domain| first.within(domain).is_some_and(|it| it.len() < relative.len());
        if !(MIN_LABELS..=self.ndots).contains(&relative.matches('.').count())
            || later.iter().any(is_later_step)
        {
            return None;
        }
        let root = Name::default();
        let relative = relative.strip_suffix('.')?;
        self.domains.iter().chain([&root]).map(|domain| domain.under(relative)).collect()
    }

    /// Whether every resolver takes the step at this position of `steps`.
    pub fn is_taken_by_all(&self, step: usize) -> bool {
        !(DOMAINS_IN_OLD_GLIBC..self.domains.len()).contains(&step)
    }
}

/// Whether the file is in the form that the kubelet writes. Resolvers differ over much else, such as
/// a carriage return, an indented line or a comment behind a domain.
fn is_plain(text: &str) -> bool {
    let is_domain = |word: &str| word.parse::<Name>().is_ok_and(|name| !name.is_root());
    let is_plain_line = |line: &str| {
        let mut words = line.split([' ', '\t']);
        line.len() <= MAX_LINE
            && line.bytes().all(|byte| byte.is_ascii_graphic() || b" \t".contains(&byte))
            && match words.next() {
                Some("search") => words.all(|word| word.is_empty() || is_domain(word)),
                Some("nameserver" | "options") => true,
                _ => line.is_empty(),
            }
    };
    let mut lines = text.split('\n').filter(|line| !line.starts_with(['#', ';']));
    lines.clone().filter(|line| line.starts_with("search")).count() <= 1 && lines.all(is_plain_line)
}
