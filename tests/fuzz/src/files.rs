//! Targets for files and ConfigMaps.

use std::collections::HashSet;

use hickory_proto::rr::RecordType;
use reflex_cluster::{raw, snapshot::Snapshot};
use reflex_core::{
    corefile::{Corefile, Mounts},
    dns_service::{self, DnsService},
    model::{ConfigData, Object, Store, StoreEvent, StoreLimits, WatchKind},
    policy::{Policies, Verdicts},
    resolv_conf::{PodResolver, ResolvConf},
    routes::{Arrival, Freshness, RouteSettings, RouteTable},
    rules::{DnsRules, Exemptions},
    wire::Question,
    zone::{WatchedEndpoints, ZoneSettings},
};

/// The input is a Corefile, and after a NUL a file that it may import or name in `hosts`. The kernel
/// may deny names only if every rule is understood, and no message holds a control character.
pub fn corefile(input: &[u8]) -> bool {
    let text = String::from_utf8_lossy(input);
    let (text, other) = text.split_once('\0').unwrap_or((&text, ""));
    let main = ConfigData::from([("Corefile".into(), text.into()), ("other".into(), other.into())]);
    let custom = ConfigData::new();
    let mounts = Mounts::usual(&main, Some(&custom));
    let rules = DnsRules::from_corefile(&mounts, None, None);
    let is_parsed = Corefile::parse(text, &mounts, None).is_ok();
    assert!(rules.deferral.is_some() || is_parsed && rules.domain.is_some());
    let deferral = rules.deferral.as_ref().map(ToString::to_string);
    let summaries = rules.summaries.iter().flat_map(|it| [&*it.source, &it.covers]);
    for message in summaries.chain(deferral.as_deref()) {
        assert!(!message.contains(char::is_control), "{message:?}");
    }
    let usual = ZoneSettings::default();
    let zone =
        ZoneSettings { domain: rules.domain.clone().unwrap_or(usual.domain.clone()), ..usual };
    let absent = Question::new(zone.domain.under("gone.default.svc").unwrap(), RecordType::A);
    let mut routes = RouteTable::new(zone.clone(), RouteSettings::default());
    routes.set_rules(rules.into(), zone);
    let is_exempt = |Exemptions { types, zones, prefixes }| {
        types.contains(&absent.qtype)
            || zones.iter().any(|zone| absent.name.within(zone).is_some())
            || prefixes.iter().any(|prefix| absent.name.as_str().starts_with(prefix))
    };
    assert!(routes.exemptions().is_none_or(is_exempt) || routes.zone_answer(&absent).is_some());
    is_parsed
}

/// There are at most three servers, all different, and no warning holds a control character.
pub fn resolv_conf(input: &[u8]) -> bool {
    let text = String::from_utf8_lossy(input);
    let (text, of_systemd) = text.split_once('\0').unwrap_or((&text, ""));
    let parse = |text| ResolvConf::parse(text, |interface| (interface == "eth0").then_some(2));
    let mut conf = parse(text);
    assert!(conf.servers.len() <= 3);
    assert!(!conf.warnings.concat().contains(char::is_control), "{:?}", conf.warnings);
    let had_servers = !conf.servers.is_empty();
    conf.bypass_stub(|| Some(parse(of_systemd)));
    assert_eq!(HashSet::<_>::from_iter(&conf.servers).len(), conf.servers.len());
    assert_eq!(!conf.servers.is_empty(), had_servers);
    let name = "www.example".parse().unwrap();
    assert!(PodResolver::usual("shop", &name, Some(&conf)).search_order(&name).contains(&name));
    had_servers
}

/// The input is tried as a whole file, and then with each line as a body under a valid header, since
/// a fuzzer cannot guess checksums. What opens can be saved again, and can be served from.
pub fn snapshot(input: &[u8]) -> bool {
    let mut with_headers = Vec::new();
    for body in input.split(|&byte| byte == b'\n').map(<[u8]>::trim_ascii) {
        let header = format!("{{\"version\":4,\"checksum\":{}}}\n", crc32fast::hash(body));
        with_headers.extend([header.as_bytes(), body, b"\n"].concat());
    }
    let Ok(snapshot) = Snapshot::decode(input).or_else(|_| Snapshot::decode(&with_headers)) else {
        return false;
    };
    assert_eq!(Snapshot::decode(&snapshot.encode().unwrap()).unwrap(), snapshot);
    let limits = StoreLimits { dns_namespaces: vec!["kube-system".into()], ..Default::default() };
    let mut store = Store::with_limits(limits);
    let mut routes = RouteTable::new(ZoneSettings::default(), RouteSettings::default());
    routes.set_freshness(Freshness::Live);
    let mut scopes = Vec::new();
    for (kind, objects) in snapshot.objects {
        for change in store.apply(kind, StoreEvent::Listed(objects)) {
            scopes.extend(kind.is_zone_input().then(|| routes.apply(change)).into_iter().flatten());
        }
    }
    for question in scopes.iter().flat_map(|scope| routes.zone().preloaded_questions(scope)) {
        routes.decide(&question, Arrival::Hook);
    }
    let dns = DnsService::find(&store, &dns_service::usual_names(), "node-1");
    let policies = Policies::new(&store, &dns, true);
    store.pods(WatchKind::Pods).for_each(|pod| _ = policies.check(pod));
    Verdicts::default().updated(&policies);
    true
}

/// The input is read as each of the other engines' kinds. Whatever is kept can be saved and restored.
pub fn policy(input: &[u8]) -> bool {
    let kinds = WatchKind::all().filter(|kind| matches!(kind, WatchKind::Foreign(_)));
    let objects = kinds.filter_map(|kind| Some((kind, vec![raw::read(kind, input)?.0])));
    let snapshot =
        Snapshot { live_at: 0, endpoints: WatchedEndpoints::None, objects: objects.collect() };
    assert_eq!(Snapshot::decode(&snapshot.encode().unwrap()).unwrap(), snapshot);
    snapshot.objects.values().flatten().any(|object| matches!(object, Object::Foreign(_)))
}
