//! Which cached replies an operator's flush covers.

use std::collections::HashSet;

use hickory_proto::rr::RecordType;

use super::cache::Cache;
use crate::{
    routes::{Action, Arrival, RouteTable},
    wire::{Answer, Name, Question},
};

#[derive(Clone)]
pub struct FlushedNames {
    pub name: Name,
    /// Whether the names below it are meant too.
    pub is_zone: bool,
}

impl FlushedNames {
    fn contains(&self, name: &Name) -> bool {
        name.within(&self.name).is_some_and(|front| self.is_zone || front.is_empty())
    }

    /// Whether a reply holds one of the names' records behind a CNAME.
    fn is_target_in(&self, question: &Question, answer: &Answer) -> bool {
        // Decoding every reply would hold queries up, and nearly all lack the name's first label.
        let label = self.name.labels().next().unwrap_or(".");
        let mut parts = answer.body().windows(label.len());
        let has_label = question.name.as_str().contains(label)
            || parts.any(|part| part.eq_ignore_ascii_case(label.as_bytes()));
        let reply = has_label.then(|| answer.unpack(question)).flatten();
        reply.is_some_and(|reply| reply.alias_targets().any(|target| self.contains(&target)))
    }
}

/// What a flush has dropped from a cache.
pub struct Dropped {
    pub count: usize,
    asked: FlushedNames,
    /// The targets of the ExternalNames that were asked for, and the names that were dropped for
    /// their CNAMEs.
    related: HashSet<Name>,
}

impl Dropped {
    pub(super) fn from(cache: &mut Cache, asked: &FlushedNames, routes: &RouteTable) -> Self {
        // An ExternalName's reply is cached under its target.
        let target =
            |name| match routes.decide(&Question::new(name, RecordType::A), Arrival::Direct).action
            {
                Action::Forward(forward) => Some(forward.question.name),
                _ => None,
            };
        let external = routes.zone().external_names().filter(|name| asked.contains(name));
        let mut related = HashSet::from_iter(external.filter_map(target));
        let count = cache.remove_if(|question, answer| {
            let name = &question.name;
            let is_named = asked.contains(name) || related.contains(name);
            let is_alias = !is_named && answer.is_some_and(|it| asked.is_target_in(question, it));
            related.extend(is_alias.then(|| name.clone()));
            is_named || is_alias
        });
        Self { count, asked: asked.clone(), related }
    }

    pub(super) fn covers(&self, name: &Name) -> bool {
        self.asked.contains(name) || self.related.contains(name)
    }

    /// Whether the kernel's reply for a name has to go too. One that was built with the cluster's
    /// zone may be an ExternalName's, and nothing says for which target.
    pub fn may_cover(&self, name: &Name, uses_zone: bool) -> bool {
        uses_zone || self.covers(name)
    }
}
