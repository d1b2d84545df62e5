//! Lets the kernel answer NXDOMAIN for cluster names that do not exist.
//!
//! With `ndots:5` most queries are for such names, and there are too many of them to store. So the
//! kernel holds the opposite: an index of the Services and namespaces that do exist, and one
//! NXDOMAIN record for the whole zone. It denies a name if the Service or namespace above it is not
//! in the index. That is only correct while the index is complete. So a name is indexed before its
//! records are written, and the NXDOMAIN record is removed for as long as any name does not fit.
//! Metrics call such an answer a `proof`.

use std::{collections::BTreeSet, ops::Bound};

use dns_common::{
    hash::name_hash,
    record::{PROOF_POINTERS, PROOF_TYPE, SERVICE_DEPTH},
    wire::{HEADER_LEN, POINTER, is_deniable},
};
use hickory_proto::rr::RecordType;

use super::{
    encoding::{Expiry, KernelRecord, SizeClass},
    maps::RecordMaps,
};
use crate::{
    wire::{Answer, Name, Question},
    zone::{Scope, Zone},
};

#[derive(Debug, thiserror::Error)]
#[error(
    "the kernel has no room for {name}, so the agent takes over denials. Raise --max-records: \
     {cause}"
)]
pub struct IndexFull {
    name: Name,
    cause: String,
}

pub struct DenialIndex {
    seed: u64,
    /// The names in the kernel's map.
    names: BTreeSet<Scope>,
    /// Names that exist and did not fit.
    missing: BTreeSet<Scope>,
    /// The NXDOMAIN record, if the rules allow denials.
    denial: Option<KernelRecord>,
    is_enabled: bool,
    /// Set when a name that did not fit has turned denials off.
    pub overflow: Option<IndexFull>,
}

impl DenialIndex {
    pub fn new(seed: u64) -> Self {
        Self {
            seed,
            names: BTreeSet::new(),
            missing: BTreeSet::new(),
            denial: None,
            is_enabled: false,
            overflow: None,
        }
    }

    pub fn entries(&self) -> usize {
        self.names.len()
    }

    /// The next name in order, whether it fitted or not.
    pub fn name_after(&self, last: &Scope) -> Option<&Scope> {
        let later = (Bound::Excluded(last), Bound::Unbounded);
        let sets = [&self.names, &self.missing].into_iter();
        sets.filter_map(|names| names.range::<Scope, _>(later).next()).min()
    }

    /// Turns denials off. Given a zone, `try_enable` may turn them on again.
    pub fn reset(&mut self, zone: Option<&Zone>, maps: &mut impl RecordMaps) {
        self.disable(maps);
        self.denial = zone.and_then(|zone| self.encode_denial(zone));
        for name in zone.into_iter().flat_map(Zone::fixed_names) {
            self.insert(&name, maps);
        }
    }

    /// `None` if the record does not have the layout that the datapath expects. It moves three
    /// compression pointers at fixed offsets, so that they point at the zone's name in each query.
    fn encode_denial(&self, zone: &Zone) -> Option<KernelRecord> {
        let question = Question::new(zone.domain().clone(), RecordType::A);
        let answer = Answer::pack(&question, zone.no_such_name());
        let pointer = (POINTER | HEADER_LEN as u16).to_be_bytes();
        let has_pointers =
            PROOF_POINTERS.iter().all(|&at| answer.body().get(at..at + 2) == Some(&pointer));
        KernelRecord::new(self.seed, zone.domain(), PROOF_TYPE, &answer, Expiry::default())
            .filter(|denial| has_pointers && denial.size == SizeClass::Small)
    }

    fn disable(&mut self, maps: &mut impl RecordMaps) {
        if let Some(denial) = self.denial.as_ref().filter(|_| self.is_enabled) {
            maps.remove_record(denial.key, denial.size);
        }
        self.is_enabled = false;
    }

    /// Turns denials on if the index is complete, or can now be completed.
    pub fn try_enable(&mut self, maps: &mut impl RecordMaps) {
        while let Some(scope) = self.missing.first().cloned() {
            self.insert(&scope, maps);
            if self.missing.contains(&scope) {
                return;
            }
        }
        if let Some(denial) = self.denial.as_ref().filter(|_| !self.is_enabled) {
            self.is_enabled = maps.insert_record(denial).is_ok();
        }
    }

    fn hash(&self, name: &Name) -> u64 {
        name_hash(self.seed, name.as_str().as_bytes())
    }

    pub fn insert(&mut self, scope: &Scope, maps: &mut impl RecordMaps) {
        if self.names.contains(scope) {
            return;
        }
        match maps.insert_name(self.hash(scope)) {
            Ok(_) => {
                self.names.insert(scope.clone());
                self.missing.remove(scope);
            }
            Err(error) => {
                self.missing.insert(scope.clone());
                if self.is_enabled {
                    self.overflow =
                        Some(IndexFull { name: scope.clone(), cause: error.to_string() });
                }
                self.disable(maps);
            }
        }
    }

    pub fn remove(&mut self, scope: &Scope, maps: &mut impl RecordMaps) {
        self.missing.remove(scope);
        if self.names.remove(scope) {
            maps.remove_name(self.hash(scope));
            // The room is used at once, so that `try_enable` never has many names to insert.
            if let Some(waiting) = self.missing.first().cloned() {
                self.insert(&waiting, maps);
            }
        }
    }

    /// Whether the datapath would deny a question that the zone denies.
    pub fn denies(&self, question: &Question, domain: &Name, maps: &impl RecordMaps) -> bool {
        let Some(front) = question.name.within(domain) else { return false };
        let labels = Vec::from_iter(front.split_terminator('.'));
        let depth = if labels.last() == Some(&"svc") { SERVICE_DEPTH } else { 1 };
        let ancestor = question.name.ancestor(labels.len().saturating_sub(depth));
        self.is_enabled
            && is_deniable(question.qtype.into())
            && !maps.has_name(self.hash(&ancestor))
    }
}
