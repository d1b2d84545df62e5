//! What the kernel needs to deny a name: the list of those that exist, and the denial itself.

use std::{collections::HashSet, io::ErrorKind::AlreadyExists};

use aya::maps::MapError;
use dns_common::{
    hash::name_hash,
    record::{PROOF_POINTERS, PROOF_TYPE, SERVICE_DEPTH},
    wire::{HEADER_LEN, POINTER, is_deniable},
};
use hickory_proto::rr::RecordType;
use tracing::warn;

use super::shelves::Shelves;
use crate::{
    cluster::zone::{Scope, Zone},
    kernel::{
        Error, Programs,
        capacity::PRESENT,
        plain::{HashMap, Plain},
        record::{Encoded, Expiry, Shelf},
    },
    wire::{Answer, Name, Question},
};

const ONLY_IF_NEW: u64 = 1;

pub struct Proof {
    seed: u64,
    present: HashMap<u64, u8>,
    /// Names that exist and could not be listed. While there are any, nothing is denied.
    unlisted: HashSet<Scope>,
    denial: Option<Encoded>,
    is_in_force: bool,
    pub listed: usize,
}

impl Proof {
    pub fn new(programs: &mut Programs, seed: u64) -> Result<Self, Error> {
        let present = programs.map(PRESENT)?;
        Ok(Self {
            seed,
            present,
            unlisted: HashSet::new(),
            denial: None,
            is_in_force: false,
            listed: 0,
        })
    }

    /// Without a zone, nothing is denied. With one, `resume` puts its denial in force.
    pub fn configure(&mut self, zone: Option<&Zone>, shelves: &mut Shelves) {
        if let Some(old) = self.denial.take() {
            shelves.remove(old.key, old.shelf);
            self.is_in_force = false;
        }
        let Some(zone) = zone else { return };
        zone.fixed_names().for_each(|name| self.list(&name, shelves));
        let answer =
            Answer::pack(&Question::new(zone.domain().clone(), RecordType::A), zone.no_such_name());
        let to_the_zone = (POINTER | HEADER_LEN as u16).to_be_bytes();
        if PROOF_POINTERS.iter().all(|&at| answer.body().get(at..at + 2) == Some(&to_the_zone)) {
            self.denial =
                Encoded::new(self.seed, zone.domain(), PROOF_TYPE, &answer, Expiry::default())
                    .filter(|denial| denial.shelf == Shelf::Small);
        }
    }

    fn key(&self, scope: &Scope) -> Plain<u64> {
        Plain(name_hash(self.seed, scope.as_str().as_bytes()))
    }

    pub fn list(&mut self, scope: &Scope, shelves: &mut Shelves) {
        let error = match self.present.insert(self.key(scope), Plain(1), ONLY_IF_NEW) {
            Err(MapError::SyscallError(error)) if error.io_error.kind() == AlreadyExists => {
                self.unlisted.remove(scope);
                return;
            }
            Err(error) => error,
            Ok(()) => {
                self.listed += 1;
                self.unlisted.remove(scope);
                return;
            }
        };
        self.unlisted.insert(scope.clone());
        if let Some(denial) = self.denial.as_ref().filter(|_| self.is_in_force) {
            warn!(
                "the kernel has no room for {scope}, so the agent takes over denials. Raise \
                 --max-records: {}",
                Error::from(error)
            );
            shelves.remove(denial.key, denial.shelf);
            self.is_in_force = false;
        }
    }

    pub fn unlist(&mut self, scope: &Scope) {
        self.unlisted.remove(scope);
        self.listed -= usize::from(self.present.remove(&self.key(scope)).is_ok());
    }

    /// Whether the datapath would deny a question that the zone denies.
    pub fn denies(&self, question: &Question, domain: &Name) -> bool {
        let Some(front) = question.name.within(domain) else { return false };
        let labels = Vec::from_iter(front.split_terminator('.'));
        let depth = if labels.last() == Some(&"svc") { SERVICE_DEPTH } else { 1 };
        let witness = question.name.ancestor(labels.len().saturating_sub(depth));
        self.is_in_force
            && is_deniable(question.qtype.into())
            && self.present.get(&self.key(&witness), 0).is_err()
    }

    /// Puts the denial in force if the list is, or can now be made, complete.
    pub fn resume(&mut self, shelves: &mut Shelves) {
        while let Some(scope) = self.unlisted.iter().next().cloned() {
            self.list(&scope, shelves);
            if self.unlisted.contains(&scope) {
                return;
            }
        }
        if let Some(denial) = self.denial.as_ref().filter(|_| !self.is_in_force) {
            self.is_in_force = shelves.put(denial).is_ok();
        }
    }
}
