//! The snapshot on disk. Every format that was ever written has a fixture, and must still open.

use std::{
    fs,
    path::Path,
    time::{Duration, SystemTime},
};

use reflex_cluster::snapshot::{self, Amendment, DecodeError, Error, Snapshot};
use reflex_core::model::{Key, Object, Policy, Store, StoreLimits, WatchKind};
use serde_json::Value;

const VERSION_1: &[u8] = include_bytes!("fixtures/snapshot-1.jsonl");
const VERSION_2: &[u8] = include_bytes!("fixtures/snapshot-2.jsonl");
const VERSION_3: &[u8] = include_bytes!("fixtures/snapshot-3.jsonl");
const VERSION_4: &[u8] = include_bytes!("fixtures/snapshot-4.jsonl");
const VERSION_5: &[u8] = include_bytes!("fixtures/snapshot-5.jsonl");
const VERSION_6: &[u8] = include_bytes!("fixtures/snapshot-6.jsonl");
const VERSION_7: &[u8] = include_bytes!("fixtures/snapshot-7.jsonl");
const VERSION_8: &[u8] = include_bytes!("fixtures/snapshot-8.jsonl");

fn hours_after(snapshot: &Snapshot, hours: u64) -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::from_secs(snapshot.live_at + hours * 3600)
}

fn load(folder: &Path, now: SystemTime) -> Result<Option<Snapshot>, Error> {
    let restored = snapshot::restore(folder, now, Store::default())?;
    Ok(restored.map(|(store, summary)| Snapshot {
        live_at: summary.live_at,
        endpoints: summary.endpoints,
        objects: store.contents(),
    }))
}

/// With its objects in the order of a store.
fn sorted(mut snapshot: Snapshot) -> Snapshot {
    snapshot.objects.values_mut().for_each(|list| list.sort_by_key(|object| object.key().clone()));
    snapshot
}

#[test]
fn format_1_opens_whole() {
    let snapshot = Snapshot::decode(VERSION_1).unwrap();
    assert_eq!(Vec::from_iter(snapshot.objects.values().map(Vec::len)), [1, 3, 1, 1, 1]);
    let body = |bytes: &[u8]| {
        serde_json::from_slice(bytes.splitn(2, |&byte| byte == b'\n').nth(1).unwrap()).unwrap()
    };
    assert!(is_part_of(&body(VERSION_1), &body(&snapshot.encode().unwrap())));
}

fn is_part_of(old: &Value, new: &Value) -> bool {
    match (old, new) {
        (Value::Object(old), _) => old.iter().all(|(key, value)| is_part_of(value, &new[key])),
        (Value::Array(old), Value::Array(new)) => {
            old.len() == new.len() && old.iter().zip(new).all(|(old, new)| is_part_of(old, new))
        }
        _ => old == new,
    }
}

#[test]
fn formats_2_and_4_to_7_open_whole() {
    let body = |bytes: &[u8]| bytes.splitn(2, |&byte| byte == b'\n').nth(1).unwrap().to_vec();
    for file in [VERSION_2, VERSION_4, VERSION_5, VERSION_6, VERSION_7] {
        assert_eq!(body(&Snapshot::decode(file).unwrap().encode().unwrap()), body(file));
    }
}

/// It deletes the Service `gone` and changes `web`, and then adds `new`.
#[test]
fn format_3_opens_whole_and_a_cut_amendment_counts_as_unwritten() {
    let summary = |bytes: &[u8]| {
        let snapshot = Snapshot::decode(bytes).ok()?;
        let service = |object: &Object| match object {
            Object::Service(service) => {
                format!("{} {}", service.key.name, service.cluster_ips()[0])
            }
            other => panic!("{other:?}"),
        };
        Some((
            snapshot.live_at,
            Vec::from_iter(snapshot.objects[&WatchKind::Services].iter().map(service)).join(", "),
        ))
    };
    let mut states =
        Vec::from_iter((0..=VERSION_3.len()).filter_map(|len| summary(&VERSION_3[..len])));
    states.dedup();
    let expected = [
        (1, "gone 10.96.0.1, web 10.96.0.2"),
        (2, "web 10.96.0.3"),
        (3, "web 10.96.0.3, new 10.96.0.4"),
    ];
    assert_eq!(states, expected.map(|(at, services)| (at, services.to_owned())));
}

#[test]
fn format_8_opens_whole() {
    assert_eq!(Snapshot::decode(VERSION_8).unwrap().encode().unwrap(), VERSION_8);
}

#[test]
fn a_pod_from_before_format_6_is_taken_to_control_its_network() {
    let controls_network = |file| {
        let snapshot = Snapshot::decode(file).unwrap();
        let mut objects = snapshot.objects.into_values().flatten();
        objects.find_map(
            |own| if let Object::Pod(pod) = own { Some(pod.controls_network) } else { None },
        )
    };
    assert_eq!([VERSION_5, VERSION_6].map(controls_network), [Some(true), Some(false)]);
}

/// An earlier release has saved whole policies, of any size.
#[test]
fn the_limits_of_the_store_apply_to_what_is_restored() {
    let folder = tempfile::tempdir().unwrap();
    let spec = format!(r#"{{"policyTypes": ["Egress"], "egress": [{}]}}"#, ["{}"; 9000].join(","));
    let policy =
        Policy { key: Key::new("shop", "huge"), spec: serde_json::from_str(&spec).unwrap() };
    let mut snapshot = Snapshot::decode(VERSION_2).unwrap();
    snapshot.objects.insert(WatchKind::Policies, vec![Object::Policy(policy.into())]);
    snapshot.save(folder.path()).unwrap();
    let empty = Store::with_limits(StoreLimits::default());
    let restored = snapshot::restore(folder.path(), hours_after(&snapshot, 0), empty);
    let policies = &restored.unwrap().unwrap().0.contents()[&WatchKind::Policies];
    assert!(matches!(policies[..], [Object::StandIn(_)]));
}

#[test]
fn an_amendment_is_read_back() {
    let folder = tempfile::tempdir().unwrap();
    let mut snapshot = Snapshot::decode(VERSION_2).unwrap();
    snapshot.save(folder.path()).unwrap();
    let services = snapshot.objects.get_mut(&WatchKind::Services).unwrap();
    let gone = services.remove(0);
    let moved = services.pop().unwrap();
    services.push(moved.clone());
    let changes = vec![
        (WatchKind::Services, None, gone.key().clone()),
        (WatchKind::Services, Some(moved.clone()), moved.key().clone()),
    ];
    Amendment { live_at: snapshot.live_at, changes }.append(folder.path()).unwrap();
    assert_eq!(load(folder.path(), hours_after(&snapshot, 0)).unwrap(), Some(sorted(snapshot)));
}

#[test]
fn a_saved_snapshot_loads_for_a_day() {
    let folder = tempfile::tempdir().unwrap();
    let snapshot = Snapshot::decode(VERSION_1).unwrap();
    let load_after = |hours| load(folder.path(), hours_after(&snapshot, hours));
    assert_eq!(load_after(0).unwrap(), None);
    fs::write(folder.path().join("snapshot.jsonl.new"), VERSION_1.repeat(2)).unwrap();
    snapshot.save(folder.path()).unwrap();
    assert_eq!(load_after(23).unwrap(), Some(sorted(snapshot.clone())));
    assert!(matches!(load_after(25), Err(Error::TooOld)));
}

#[test]
fn no_cut_and_no_flipped_bit_yields_other_objects() {
    let good = Snapshot::decode(VERSION_1).unwrap();
    for at in 0..VERSION_1.len() - 1 {
        assert!(Snapshot::decode(&VERSION_1[..at]).is_err());
        let mut flipped = VERSION_1.to_vec();
        flipped[at] ^= 1 << (at % 8);
        assert!(Snapshot::decode(&flipped).ok().is_none_or(|read| read == good));
    }
}

#[test]
fn a_newer_snapshot_is_set_aside_untouched() {
    let folder = tempfile::tempdir().unwrap();
    let newer = b"{\"version\": 9, \"codec\": \"other\"}\n\xff\x00";
    fs::write(folder.path().join("snapshot.jsonl"), newer).unwrap();
    let Err(Error::SetAside(aside, DecodeError::Newer(9))) = load(folder.path(), SystemTime::now())
    else {
        panic!("it was read")
    };
    assert_eq!(fs::read(aside).unwrap(), newer);
    assert_eq!(load(folder.path(), SystemTime::now()).unwrap(), None);
}
