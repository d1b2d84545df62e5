//! The zone's slices, indexed so that an edit costs what its slice does, and a lookup what it finds.

use std::{
    collections::{BTreeSet, HashMap},
    hash::{BuildHasher, RandomState},
    net::IpAddr,
    sync::Arc,
};

use crate::model::{Change, Endpoint, Key, Object, Slice};

/// What a slice holds. One with addresses of both families is in two groups.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Group {
    StandIn,
    Fqdn,
    Ipv4,
    Ipv6,
    Empty,
    /// It has an endpoint without a hostname, and is in another group too.
    Unnamed,
}

impl Group {
    pub fn of(address: IpAddr) -> Self {
        if address.is_ipv4() { Self::Ipv4 } else { Self::Ipv6 }
    }
}

/// An endpoint that was found by its label or its address.
pub struct Listing<'a> {
    pub service: &'a str,
    pub slice: &'a Slice,
    pub endpoint: &'a Endpoint,
}

/// The indexes hold hashes in place of names, to be small. The hasher has a secret key, so no tenant
/// can make two collide. A Service is named as in `Zone`.
#[derive(Default)]
pub struct EndpointIndex {
    hasher: RandomState,
    /// Each slice or stand-in with its Service, by the hash of its key.
    slices: HashMap<u64, (Arc<str>, Object)>,
    /// The hash of a Service, and a slice of it.
    by_service: BTreeSet<(u64, Group, u64)>,
    /// The short hash of an address, or of a Service and a label; a slice; a position in that.
    by_endpoint: BTreeSet<(u32, u64, u32)>,
}

impl EndpointIndex {
    pub fn insert(&mut self, service: Arc<str>, object: Object) {
        self.remove(object.key());
        let id = self.hasher.hash_one(object.key());
        self.edit(id, &service, &object, true);
        self.slices.insert(id, (service, object));
    }

    pub fn remove(&mut self, key: &Key) {
        let id = self.hasher.hash_one(key);
        if let Some((service, object)) = self.slices.remove(&id) {
            self.edit(id, &service, &object, false);
        }
    }

    fn edit(&mut self, id: u64, service: &str, object: &Object, is_present: bool) {
        let (endpoints, group) = match object {
            Object::Slice(slice) if slice.is_fqdn => (&slice.endpoints[..], Some(Group::Fqdn)),
            Object::Slice(slice) => {
                (&slice.endpoints[..], slice.endpoints.is_empty().then_some(Group::Empty))
            }
            _ => (&[][..], Some(Group::StandIn)),
        };
        let families = endpoints.iter().map(|endpoint| Group::of(endpoint.address));
        let unnamed = endpoints.iter().any(|it| it.hostname.is_none()).then_some(Group::Unnamed);
        for group in BTreeSet::from_iter(families.chain(group).chain(unnamed)) {
            let entry = (self.hasher.hash_one(service), group, id);
            set_membership(&mut self.by_service, entry, is_present);
        }
        for (position, endpoint) in (0..).zip(endpoints) {
            let label = endpoint.label().to_ascii_lowercase();
            for hash in [self.hash_label(service, &label), self.hash_address(endpoint.address)] {
                set_membership(&mut self.by_endpoint, (hash, id, position), is_present);
            }
        }
    }

    fn hash_label(&self, service: &str, label: &str) -> u32 {
        self.hasher.hash_one((service, label)) as u32
    }

    fn hash_address(&self, address: IpAddr) -> u32 {
        self.hasher.hash_one(address) as u32
    }

    /// A Service's slices and stand-ins in the groups from `first` to `last`.
    fn in_groups(&self, service: &str, first: Group, last: Group) -> impl Iterator<Item = &Object> {
        let hash = self.hasher.hash_one(service);
        let entries = self.by_service.range((hash, first, 0)..=(hash, last, u64::MAX));
        entries.map(|(.., id)| &self.slices[id].1)
    }

    pub fn of_service(&self, service: &str) -> impl Iterator<Item = &Object> {
        self.in_groups(service, Group::StandIn, Group::Empty)
    }

    /// All that an endpoint's name depends on in the slices that do not list it: whether each group
    /// has no slice, one, or more.
    pub fn outline(&self, service: &str) -> [usize; 6] {
        use Group::{Empty, Fqdn, Ipv4, Ipv6, StandIn, Unnamed};
        let count = |group, most| self.in_groups(service, group, group).take(most).count();
        [(StandIn, 1), (Fqdn, 1), (Ipv4, 2), (Ipv6, 2), (Empty, 1), (Unnamed, 1)]
            .map(|(group, most)| count(group, most))
    }

    pub fn has(&self, service: &str, group: Group) -> bool {
        self.in_groups(service, group, group).next().is_some()
    }

    pub fn slices(&self, service: &str, group: Group) -> impl Iterator<Item = &Slice> {
        self.in_groups(service, group, group).filter_map(as_slice)
    }

    pub fn with_label(&self, service: &str, label: &str) -> impl Iterator<Item = Listing<'_>> {
        let candidates = self.with_hash(self.hash_label(service, label));
        candidates.filter(move |found| found.service == service && found.endpoint.has_label(label))
    }

    pub fn with_address(&self, address: IpAddr) -> impl Iterator<Item = Listing<'_>> {
        let candidates = self.with_hash(self.hash_address(address));
        candidates.filter(move |found| found.endpoint.address == address)
    }

    fn with_hash(&self, hash: u32) -> impl Iterator<Item = Listing<'_>> {
        let entries = self.by_endpoint.range((hash, 0, 0)..=(hash, u64::MAX, u32::MAX));
        entries.filter_map(|(_, id, position)| {
            let (service, object) = &self.slices[id];
            let slice = as_slice(object)?;
            Some(Listing { service, slice, endpoint: &slice.endpoints[*position as usize] })
        })
    }
}

/// The labels of the endpoints whose records a change to a slice may alter.
pub fn changed_labels(change: &Change) -> Vec<String> {
    let [old, new] = [&change.old, &change.new].map(|side| side.as_ref().and_then(as_slice));
    let is_alike = old.zip(new).is_some_and(|(old, new)| {
        (&old.service, &old.ports, old.is_fqdn) == (&new.service, &new.ports, new.is_fqdn)
    });
    let mut by_label = HashMap::<String, [Vec<&Endpoint>; 2]>::new();
    for (side, slice) in [old, new].into_iter().enumerate() {
        for endpoint in slice.iter().flat_map(|slice| &slice.endpoints) {
            by_label.entry(endpoint.label().to_ascii_lowercase()).or_default()[side].push(endpoint);
        }
    }
    by_label.retain(|_, [old, new]| !is_alike || old != new);
    by_label.into_keys().collect()
}

fn as_slice(object: &Object) -> Option<&Slice> {
    if let Object::Slice(slice) = object { Some(slice) } else { None }
}

fn set_membership<T: Ord>(set: &mut BTreeSet<T>, entry: T, is_member: bool) {
    if is_member {
        set.insert(entry);
    } else {
        set.remove(&entry);
    }
}
