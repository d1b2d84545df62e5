//! Reflex against real CoreDNS, on a seeded random cluster.
//!
//! The differences that are allowed here are listed in docs/records.md.

use std::net::{IpAddr, Ipv6Addr};

use hickory_proto::{
    op::Message,
    rr::{
        Name, RData, Record,
        RecordType::{self, A, AAAA, CNAME, HTTPS, MX, NS, PTR, SOA, SRV, TXT},
    },
};
use rand::{RngExt, SeedableRng, rngs::StdRng, seq::IndexedRandom};
use reflex_lab::{
    cases,
    client::{Client, ReplyExt, query, shop_fqdn, with_edns},
    cluster::Cluster,
    eventually, objects,
};
use serde_json::{Value, json};

const TYPES: [RecordType; 10] = [A, AAAA, SRV, PTR, CNAME, TXT, MX, HTTPS, SOA, NS];
const NAMESPACES: [&str; 3] = ["shop", "bank", "a"];

#[derive(Default)]
struct RandomCluster {
    objects: Vec<Value>,
    services: Vec<String>,
    names: Vec<String>,
}

impl RandomCluster {
    fn add_service(&mut self, number: u8, random: &mut StdRng) {
        let namespace = NAMESPACES.choose(random).unwrap();
        let key = format!("{namespace}/s{number}");
        let name = format!("s{number}.{namespace}.svc.cluster.local");
        let ports = [
            json!({"name": "http", "port": 80, "protocol": "TCP"}),
            json!({"name": "log", "port": 514, "protocol": "UDP"}),
            json!({"name": "", "port": 7, "protocol": "TCP"}),
        ];
        let ports = json!(ports[[0..1, 0..2, 2..3].choose(random).unwrap().clone()]);
        let v4 = format!("10.96.1.{number}");
        let v6 = format!("fd00:96::1{number:02}");
        let mut service = match random.random_range(0..8) {
            0 => objects::service(&key, &[&v4]),
            1 => objects::service(&key, &[&v6]),
            2 => objects::service(&key, &[&v4, &v6]),
            3..6 => objects::headless(&key),
            _ => {
                let others =
                    ["alias.example", "missing.example", "gone.shop.svc.cluster.local", &name]
                        .map(str::to_owned);
                let targets = if random.random() && !self.services.is_empty() {
                    &self.services[..]
                } else {
                    &others
                };
                self.objects.push(objects::external_name(&key, targets.choose(random).unwrap()));
                self.names.push(name.clone());
                return self.services.push(name);
            }
        };
        service["spec"]["ports"] = ports.clone();
        let families: [fn(u8, u8) -> IpAddr; 2] = [
            |a, b| [10, 245, a, b].into(),
            |a, b| Ipv6Addr::new(0xfd00, 9, 0, 0, 0, 0, a.into(), b.into()).into(),
        ];
        for address_of in &families[..random.random_range(1..=2)] {
            let hosts = (1..=random.random_range(1..5)).map(|host| {
                (*["", "", "one", "two"].choose(random).unwrap(), address_of(number, host))
            });
            let endpoints = Vec::from_iter(hosts);
            let mut slice = objects::slice(&key, &endpoints);
            slice["ports"] = if random.random_ratio(1, 6) { json!([]) } else { ports.clone() };
            for endpoint in slice["endpoints"].as_array_mut().unwrap() {
                endpoint["conditions"]["ready"] =
                    json!([Some(true), Some(true), Some(false), None].choose(random));
            }
            self.objects.push(if service["spec"]["clusterIP"] == "None" {
                slice
            } else {
                objects::without_headless_label(slice)
            });
            self.names
                .push(format!("{}.{name}", endpoints[0].1.to_string().replace(['.', ':'], "-")));
            self.names.push(Name::from(endpoints[0].1).to_ascii());
        }
        self.names.extend(
            [v4, v6].map(|address| Name::from(address.parse::<IpAddr>().unwrap()).to_ascii()),
        );
        let fronts = [
            "",
            "one.",
            "three.",
            "_http._tcp.",
            "_log._udp.",
            "_http._udp.",
            "http.tcp.",
            "_tcp.",
            "a.b.c.",
        ];
        self.names.extend(fronts.map(|front| format!("{front}{name}")));
        self.objects.push(service);
        self.services.push(name);
    }

    /// Adds objects that no controller writes, but that the API server accepts from anyone who may
    /// create a Service.
    fn add_edge_cases(&mut self) {
        let mut service = objects::headless("odd");
        service["spec"]["selector"] = json!(null);
        let mut slice = objects::slice("odd", &[("one", [10, 245, 0, 2].into())]);
        let ports = [("high", 70_000), ("low", -7), ("zero", 0)];
        slice["ports"] = ports.map(|(name, port)| json!({"name": name, "port": port})).into();
        let mut stray = objects::slice("stray", &[("two", [10, 245, 0, 3].into())]);
        stray["metadata"]["labels"]["kubernetes.io/service-name"] = json!("ODD");
        let mut bare = objects::slice("bare", &[("", [10, 245, 0, 4].into())]);
        bare["ports"][0]["port"] = json!(-1);
        let mut padded = objects::service("padded", &["10.96.2.1"]);
        padded["spec"]["externalIPs"] =
            json!(["192.000.002.0001", "fd00::00001", "::ffff:192.0.02.2"]);
        self.objects.extend([service, slice, stray, objects::headless("bare"), bare, padded]);
        let names = ["odd", "one.odd", "two.odd", "_high._tcp.odd", "bare", "padded"];
        self.names.extend(names.map(shop_fqdn));
    }
}

/// A reply without what may differ: the order of records, the serial, and the TTLs of outside data.
fn normalize_reply(reply: &Message) -> String {
    let is_from_outside = reply.all_sections().any(|record| {
        record.to_string().contains("example. ")
            || record.data.to_string().ends_with("example.")
            || record.name.is_root()
    });
    let section = |records: &[Record]| {
        let mut records = records.to_vec();
        for record in &mut records {
            if is_from_outside {
                record.ttl = 0;
            }
            if let RData::SOA(soa) = &mut record.data {
                soa.serial = 0;
            }
        }
        cases::to_zone_text(&records)
    };
    let header = &reply.metadata;
    let edns = reply.edns.as_ref().map(|edns| edns.max_payload());
    let flags = [
        header.authoritative,
        header.recursion_desired,
        header.recursion_available,
        header.truncation,
    ];
    format!(
        "{:?} {flags:?} {edns:?} {:?}",
        reply.code(),
        [&reply.answers, &reply.authorities, &reply.additionals].map(|records| section(records))
    )
}

#[test]
fn it_agrees_with_coredns_cold_and_hot() {
    let cluster = Cluster::start("");
    let mut random = StdRng::seed_from_u64(1);
    let mut generated = RandomCluster::default();
    (1..=80).for_each(|number| generated.add_service(number, &mut random));
    generated.add_edge_cases();
    let fronts = [
        "",
        "svc.",
        "pod.",
        "shop.svc.",
        "empty.svc.",
        "none.svc.",
        "x.none.svc.",
        "x.empty.svc.",
        "x.",
        "example.com.",
        "example.com.shop.svc.",
        "dns-version.",
        "dns.",
        "1-2-3-4.shop.pod.",
    ];
    generated.names.extend(fronts.map(|front| format!("{front}cluster.local")));
    cluster.api.apply_all(&["bank", "a", "empty"].map(objects::namespace));
    cluster.api.apply_all(&generated.objects);
    cluster.api.apply_all(&[
        objects::headless("last"),
        objects::slice("last", &[("", [10, 245, 0, 1].into())]),
    ]);
    let peers = cluster
        .backends
        .each_ref()
        .map(|backend| Client::connect(&cluster.upstream, backend.port(53)));
    eventually("CoreDNS has caught up", || {
        peers.iter().all(|peer| peer.lookup("last.shop.svc.cluster.local") == "10.245.0.1")
    });

    let mut differences = Vec::new();
    let mut compared = 0;
    for endpoints in ["headless", "all"] {
        let agent = cluster.start_agent(&format!("--endpoints {endpoints}"));
        let client = Client::new(&cluster.pod);
        for (name, qtype) in
            generated.names.iter().flat_map(|name| TYPES.map(|qtype| (name, qtype)))
        {
            if (name.as_str(), qtype) == ("cluster.local", NS) {
                continue;
            }
            let query = with_edns(query(name, qtype), 1232);
            let expected = normalize_reply(&peers[0].exchange(&query).unwrap());
            let mut actual =
                Vec::from([(); 3].map(|()| normalize_reply(&client.exchange(&query).unwrap())));
            actual.retain(|actual| *actual != expected);
            differences.extend(
                actual.first().map(|actual| {
                    format!("{name} {qtype}\n  CoreDNS {expected}\n  Reflex  {actual}")
                }),
            );
            compared += 3;
        }
        assert!(
            agent.queries(&["record"]) > 1000
                && agent.queries(&["hot"]) > 100
                && agent.queries(&["proof"]) > 50
        );
        agent.terminate();
    }
    assert!(
        differences.is_empty(),
        "{} of {compared} differ:\n{}",
        differences.len(),
        differences[..differences.len().min(400)].join("\n")
    );
}
