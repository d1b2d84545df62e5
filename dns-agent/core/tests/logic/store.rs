//! Lists, and what the store leaves out to stay within its limits.

use std::collections::BTreeMap;

use rand::{RngExt, SeedableRng, rngs::StdRng};
use reflex_core::model::{
    Change, Key, Object, Omission, Store, StoreEvent, StoreLimits,
    WatchKind::{self, Services, Slices},
};

use crate::builders::{added, deleted, headless, key, numbered_slice, service};

/// The reserve of slices, and all that the kinds share.
const MAX_SLICE_BYTES: usize = 10 << 20;

fn store() -> Store {
    store_with(false)
}

fn store_with(has_all_slices: bool) -> Store {
    let dns_namespaces = vec!["kube-system".into()];
    let limits = StoreLimits { max_services: 20_000, dns_namespaces, has_all_slices };
    let mut store = Store::with_limits(limits);
    WatchKind::all().for_each(|kind| _ = store.apply(kind, StoreEvent::Listed(Vec::new())));
    store
}

fn put_all(store: &mut Store, kind: WatchKind, objects: impl IntoIterator<Item = Object>) {
    objects.into_iter().for_each(|object| _ = store.apply(kind, StoreEvent::Put(object)));
}

fn omission(object: Option<&Object>) -> Option<Omission> {
    if let Object::StandIn(stand_in) = object.unwrap() { Some(stand_in.cause) } else { None }
}

fn large_slices(namespace: &str, count: u16) -> Vec<Object> {
    Vec::from_iter((0..count).map(|own| numbered_slice(&format!("{namespace}/s{own}"), 0, 1000, 1)))
}

#[test]
fn a_list_counts_only_at_its_end_and_an_abandoned_one_deletes_nothing() {
    let [a, b, c] = ["a", "b", "c"].map(|name| service(&format!("shop/{name}"), "10.96.0.1"));
    let mut store = Store::default();
    let mut apply = |event| (store.apply(Services, event), store.objects(Services).count());
    assert_eq!(apply(StoreEvent::ListBegan), (vec![], 0));
    assert_eq!(apply(StoreEvent::ListItem(a.clone())), (vec![added(a.clone())], 0));
    assert_eq!(apply(StoreEvent::ListItem(b.clone())), (vec![added(b.clone())], 0));
    assert_eq!(apply(StoreEvent::ListEnded), (vec![], 2));

    apply(StoreEvent::ListBegan);
    assert_eq!(apply(StoreEvent::ListItem(b.clone())), (vec![], 2));
    assert_eq!(apply(StoreEvent::ListBegan), (vec![], 2));
    assert_eq!(apply(StoreEvent::ListItem(a)), (vec![], 2));
    assert_eq!(apply(StoreEvent::ListItem(c.clone())), (vec![added(c)], 3));
    assert_eq!(apply(StoreEvent::ListEnded), (vec![deleted(b)], 2));
}

#[test]
fn an_object_that_is_too_large_has_a_stand_in_until_it_shrinks() {
    let mut store = store();
    for (ports, expected) in [(3000, None), (10_000, Some(Omission::TooLarge)), (1, None)] {
        put_all(&mut store, Services, [headless("shop/wide", ports)]);
        assert_eq!(omission(store.get(Services, &key("shop/wide"))), expected);
    }
}

#[test]
fn the_slices_of_ten_thousand_services_fit_when_all_are_watched() {
    let mut store = store_with(true);
    let slice = |own| numbered_slice(&format!("n{}/s{own}", own % 100), 0, 12, 1);
    put_all(&mut store, Slices, (0..10_000).map(slice));
    assert!(store.bytes(Slices) > 2 * MAX_SLICE_BYTES);
    assert_eq!(store.objects(Slices).filter(|own| omission(Some(own)).is_none()).count(), 10_000);
}

#[test]
fn the_namespace_that_takes_the_most_loses_first_whoever_came_first() {
    let [greedy, modest, system] = [("greedy", 100), ("modest", 5), ("kube-system", 40)]
        .map(|(own, count)| large_slices(own, count));
    for order in [[&greedy, &modest, &system], [&system, &modest, &greedy]] {
        let mut store = store();
        put_all(&mut store, Slices, order.into_iter().flatten().cloned());
        assert!(store.bytes(Slices) <= MAX_SLICE_BYTES);
        let omitted = |namespace| {
            store.objects_in(Slices, namespace).filter(|own| omission(Some(own)).is_some()).count()
        };
        assert!(omitted("greedy") > 50 && store.objects_in(Slices, "greedy").count() == 100);
        assert_eq!(["modest", "kube-system"].map(omitted), [0, 0]);
        put_all(&mut store, Services, [headless("modest/wide", 3000)]);
        assert_eq!(omission(store.get(Services, &key("modest/wide"))), None);
    }
}

#[test]
fn a_few_large_services_do_not_push_out_many_usual_ones() {
    let mut store = store();
    put_all(&mut store, Slices, large_slices("greedy", 100));
    put_all(&mut store, Services, (0..9950).map(|own| headless(&format!("shop/s{own}"), 1)));
    put_all(&mut store, Services, (0..50).map(|own| headless(&format!("greedy/s{own}"), 3000)));
    assert!(store.objects_in(Services, "shop").all(|own| omission(Some(own)).is_none()));
    assert!(store.objects_in(Services, "greedy").any(|own| omission(Some(own)).is_some()));
}

#[test]
fn a_new_list_changes_nothing_while_the_store_is_full_and_is_wanted_once_it_has_room() {
    let mut store = store();
    let mut slices = large_slices("greedy", 100);
    store.apply(Slices, StoreEvent::Listed(slices.clone()));
    assert_eq!(store.apply(Slices, StoreEvent::Listed(slices.clone())), []);
    assert_eq!(store.kinds_worth_listing().count(), 0);

    for stored in slices.extract_if(.., |own| own.key().name.as_str() < "s5") {
        store.apply(Slices, StoreEvent::Deleted(stored));
    }
    assert_eq!(Vec::from_iter(store.kinds_worth_listing()), [Slices]);
    store.apply(Slices, StoreEvent::Listed(slices));
    assert!(store.objects(Slices).all(|own| omission(Some(own)).is_none()));
    assert_eq!(store.kinds_worth_listing().count(), 0);
}

#[test]
fn countless_small_objects_leave_one_stand_in_for_many() {
    let tiny = |name: String| numbered_slice(&name, 0, 0, 0);
    let mut store = store();
    put_all(&mut store, Slices, [tiny("modest/own".into())]);
    put_all(&mut store, Slices, (0..30_000).map(|own| tiny(format!("greedy/s{own}"))));
    assert!(store.bytes(Slices) <= MAX_SLICE_BYTES);
    assert_eq!(omission(store.get(Slices, &key("greedy/"))), Some(Omission::NoRoom));
    assert_eq!(omission(store.get(Slices, &key("modest/own-0"))), None);
    assert_eq!(store.get(Slices, &Key::default()), None);

    put_all(&mut store, Slices, (0..30_000).map(|own| tiny(format!("n{own}/s"))));
    assert!(store.bytes(Slices) <= MAX_SLICE_BYTES && store.get(Slices, &Key::default()).is_some());
    store.apply(Slices, StoreEvent::Listed(vec![tiny("greedy/s1".into())]));
    assert_eq!(store.objects(Slices).count(), 1);
}

#[test]
fn room_grows_with_the_number_of_services_up_to_a_limit() {
    let mut store = store();
    let numbered = |own| service(&format!("shop/s{own}"), "10.96.0.1");
    put_all(&mut store, Services, (0..40_000).map(numbered));
    assert!(store.objects(Services).all(|own| omission(Some(own)).is_none()));
    put_all(&mut store, Services, (40_000..100_000).map(numbered));
    assert!(store.bytes(Services) <= (16 << 20) + 10_000 * 2048);
    assert!(store.get(Services, &key("shop/")).is_some());
}

/// The zone sees only the changes, and must never take an object that was left out for deleted.
#[test]
fn after_any_events_the_changes_add_up_to_the_store_and_every_object_is_accounted_for() {
    let kind = WatchKind::ServerSlices;
    for seed in 0..4 {
        let mut random = StdRng::seed_from_u64(seed);
        let mut store = store();
        put_all(&mut store, Slices, large_slices("other", 100));
        let mut cluster = BTreeMap::new();
        let mut copy = BTreeMap::new();
        let mut has_had_gap = false;
        for _ in 0..3000 {
            let name = format!("n{}/s{}", random.random_range(0..5), random.random_range(0..400));
            let slice = numbered_slice(&name, 0, [0, 1, 5, 200][random.random_range(0..4)], 1);
            let event = match random.random_range(0..500) {
                0 => StoreEvent::Listed(cluster.values().cloned().collect()),
                1..100 => {
                    cluster.remove(slice.key());
                    StoreEvent::Deleted(slice)
                }
                _ => {
                    cluster.insert(slice.key().clone(), slice.clone());
                    StoreEvent::Put(slice)
                }
            };
            for Change { old, new } in store.apply(kind, event) {
                let own = old.as_ref().or(new.as_ref()).unwrap().key().clone();
                assert_eq!(copy.remove(&own), old, "seed {seed}");
                let has_gap = copy.contains_key(&Key::new(&own.namespace, ""));
                assert!(new.is_some() || has_gap || !cluster.contains_key(&own), "seed {seed}");
                has_had_gap |= has_gap;
                copy.extend(new.map(|object| (own, object)));
            }
        }
        assert!(has_had_gap && copy.values().eq(store.objects(kind)), "seed {seed}");
        for (own, object) in &cluster {
            match copy.get(own) {
                Some(stored) => assert!(stored == object || omission(Some(stored)).is_some()),
                None => assert!(copy.contains_key(&Key::new(&own.namespace, "")), "seed {seed}"),
            }
        }
        assert!(copy.keys().all(|own| own.name.is_empty() || cluster.contains_key(own)));
    }
}
