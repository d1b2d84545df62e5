//! The objects that are known, and what each event changes.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

pub use super::feed::Feed;
use super::objects::{Key, Labels, Object, Pod};

#[derive(Debug)]
pub enum Event {
    /// Everything that there is.
    Listed(Vec<Object>),
    Put(Object),
    Deleted(Object),
}

/// At least one side is set, and they differ.
#[derive(Clone, Debug, PartialEq)]
pub struct Change {
    pub old: Option<Object>,
    pub new: Option<Object>,
}

#[derive(Default)]
pub struct Store {
    feeds: BTreeMap<Feed, HashMap<Key, Object>>,
}

impl Store {
    /// Returns only real differences, so that a relist disturbs no name that stayed as it was.
    pub fn apply(&mut self, feed: Feed, event: Event) -> Vec<Change> {
        let known = self.feeds.entry(feed).or_default();
        let put = |known: &mut HashMap<_, _>, new: Object| {
            let is_same = known.get(new.key()) == Some(&new);
            (!is_same).then(|| Change {
                old: known.insert(new.key().clone(), new.clone()),
                new: Some(new),
            })
        };
        let gone = |old| Change { old: Some(old), new: None };
        match event {
            Event::Put(object) => Vec::from_iter(put(known, object)),
            Event::Deleted(object) => Vec::from_iter(known.remove(object.key()).map(gone)),
            Event::Listed(objects) => {
                let listed =
                    std::collections::HashSet::<&Key>::from_iter(objects.iter().map(Object::key));
                let removed = known.extract_if(|key, _| !listed.contains(key));
                let mut changes = Vec::from_iter(removed.map(|(_, old)| gone(old)));
                changes.extend(objects.into_iter().filter_map(|object| put(known, object)));
                changes
            }
        }
    }

    /// What the feed held is unknown now, which is not the same as absent.
    pub fn forget(&mut self, feed: Feed) {
        self.feeds.remove(&feed);
    }

    pub fn pods(&self, feed: Feed) -> impl Iterator<Item = &Arc<Pod>> {
        self.objects(feed).filter_map(|it| if let Object::Pod(pod) = it { Some(pod) } else { None })
    }

    pub fn namespace_labels(&self, name: &str) -> Option<&Labels> {
        let Object::Namespace(namespace) = self.get(Feed::Namespaces, &Key::new("", name))? else {
            return None;
        };
        Some(&namespace.labels)
    }

    pub fn config_map(&self, feed: Feed, key: &Key) -> Option<&BTreeMap<String, String>> {
        if let Object::ConfigMap(map) = self.get(feed, key)? { Some(&map.data) } else { None }
    }

    pub fn has_listed(&self, feed: Feed) -> bool {
        self.feeds.contains_key(&feed)
    }

    pub fn get(&self, feed: Feed, key: &Key) -> Option<&Object> {
        self.feeds.get(&feed)?.get(key)
    }

    pub fn objects(&self, feed: Feed) -> impl Iterator<Item = &Object> {
        self.feeds.get(&feed).into_iter().flat_map(HashMap::values)
    }

    pub fn contents(&self) -> BTreeMap<Feed, Vec<Object>> {
        self.feeds.iter().map(|(feed, known)| (*feed, known.values().cloned().collect())).collect()
    }
}
