//! The Corefiles and kube-dns ConfigMaps of real clusters, and who answers what under each.

use std::{fs, sync::Arc};

use reflex_core::{
    corefile::Mounts,
    model::ConfigData,
    routes::{Action, Arrival, Forward, Route, RouteSettings},
    rules::{Deferral, DnsRules},
    zone::ZoneSettings,
};

use crate::builders::{data, fixture, fixture_path, question, route_table, server, service};

fn text(name: &str) -> String {
    fixture(&format!("corefile/{name}.Corefile"))
}

fn read(text: &str) -> DnsRules {
    let main = data(&[("Corefile", text), ("NodeHosts", "192.168.50.1 node-1 # a comment\n")]);
    DnsRules::from_corefile(&Mounts { main: &main, custom: Some(&ConfigData::new()) }, None)
}

/// Checks cases of `who name [type]`, with `Z` for the zone, on an agent that has an upstream.
#[track_caller]
fn check(label: &str, rules: &DnsRules, cases: &str) {
    let objects = [
        service("shop/web", "10.96.0.20"),
        service("legacy/app", "10.97.0.21"),
        service("staging/web", "10.96.0.22"),
    ];
    let usual = ZoneSettings::default();
    let domain = rules.domain.clone().unwrap_or(usual.domain.clone());
    let zone = ZoneSettings { domain: domain.clone(), pod_names: rules.pod_names, ..usual };
    let mut routes = route_table(RouteSettings::default(), &objects);
    routes.set_rules(Arc::new(rules.clone()), zone);
    routes.set_upstreams(vec![server(2)]);
    for case in cases.split(", ").filter(|case| !case.is_empty()) {
        let (expected, asked) = case.split_once(' ').unwrap();
        let asked = question(&asked.replace('Z', domain.as_str()));
        let who = match routes.decide(&asked, Arrival::Direct).action {
            Action::Forward(Forward { route: Route::ClusterDns, .. }) => "ask",
            Action::Forward(_) => "upstream",
            _ => "own",
        };
        assert_eq!(who, expected, "{label}: {case}");
    }
}

const USUAL: &str = "own web.shop.svc.Z, own gone.shop.svc.Z, own 10-1-2-3.shop.pod.Z, own \
                     20.0.96.10.in-addr.arpa PTR, ask 9.9.9.10.in-addr.arpa PTR, ask \
                     10-1-2-3.web.shop.svc.Z, ask Z SOA, ask Z NS, ask ns.dns.Z, upstream \
                     www.example.org";

#[test]
fn each_file_that_allows_the_usual_adds_only_its_own_names() {
    for (file, zone, ttl, has_proof, more) in [
        ("kubeadm", "cluster.local.", 30, true, ""),
        (
            "minikube",
            "cluster.local.",
            30,
            true,
            "ask host.laptop.example MX, ask 1.77.168.192.in-addr.arpa PTR",
        ),
        ("eks", "cluster.local.", 5, true, ""),
        (
            "aks",
            "cluster.local.",
            30,
            true,
            "ask a.b.c.d.vm.cloud.example, ask a.unused.cloud.example, upstream a.cloud.example",
        ),
        ("k3s", "cluster.local.", 5, true, "ask node-1, upstream node-2"),
        ("rke2", "cluster.local.", 30, true, ""),
        ("openshift", "cluster.local.", 5, true, "ask hostname.bind TXT"),
        ("kubespray", "cluster.local.", 5, true, ""),
        (
            "rewrite-into-zone",
            "cluster.local.",
            30,
            true,
            "ask login.example.com, ask a.shop.example.com, upstream www.example.com",
        ),
        (
            "rewrite-regex",
            "cluster.local.",
            30,
            false,
            "ask web.staging.svc.Z, ask web.apps.example.com, ask web.apps.example.com.shop.svc.Z",
        ),
        ("template-in-zone", "cluster.local.", 30, false, "ask pr-7.preview.svc.Z"),
        (
            "template-no-aaaa",
            "cluster.local.",
            30,
            false,
            "ask web.shop.svc.Z AAAA, ask gone.Z AAAA, ask a.example AAAA, ask a.example ANY",
        ),
        (
            "stub-zone",
            "cluster.local.",
            30,
            false,
            "ask a.corp.example, ask app.legacy.svc.Z, upstream notcorp.example",
        ),
        (
            "custom-domain",
            "k8s.corp.example.",
            30,
            true,
            "upstream web.shop.svc.cluster.local, upstream a.corp.example",
        ),
        ("syntax", "cluster.local.", 15, true, "own old.shop.svc.Z"),
    ] {
        let rules = read(&text(file));
        assert_eq!(
            (&rules.deferral, rules.domain.as_ref().unwrap().as_str(), rules.ttl),
            (&None, zone, Some(ttl)),
            "{file}"
        );
        assert_eq!(rules.allows_denial(&zone.parse().unwrap()), has_proof, "{file}");
        assert_eq!(
            (rules.forbids_caching, rules.max_reply),
            (file == "kubeadm", (file == "openshift").then_some(1232))
        );
        check(file, &rules, &format!("{USUAL}, {more}"));
    }
}

#[test]
fn each_file_that_allows_less_defers_the_rest() {
    for file in ["acl", "autopath", "dns64", "view"] {
        assert!(read(&text(file)).reads_client(), "{file}");
    }
    for file in ["kubernetes-options", "env-zone"] {
        check(file, &read(&text(file)), "ask web.shop.svc.Z, ask gone.shop.svc.Z, ask a.example");
    }
    let rules = read(&text("fallthrough-all"));
    assert!(!rules.allows_denial(&"cluster.local".parse().unwrap()));
    check(
        "fallthrough-all",
        &rules,
        "own web.shop.svc.Z, ask gone.shop.svc.Z, ask a.b.c.web.shop.svc.Z",
    );
    let rules = read(&text("zone-from-block"));
    assert_eq!((rules.domain.as_ref().unwrap().as_str(), rules.ttl), ("east.example.", Some(5)));
    check(
        "zone-from-block",
        &rules,
        "own web.shop.svc.Z, own 20.0.96.10.in-addr.arpa PTR, ask 21.0.97.10.in-addr.arpa PTR, \
         upstream a.cluster.local",
    );

    let main = data(&[("Corefile", &text("env-zone"))]);
    let with_zone = |zone: &str| {
        DnsRules::from_corefile(&Mounts { main: &main, custom: None }, Some(&zone.parse().unwrap()))
    };
    check("env-zone", &with_zone("cluster.local"), USUAL);
}

#[test]
fn imports_and_host_files_count_and_so_does_their_absence() {
    let with = |file, custom: Option<&[(&str, &str)]>| {
        DnsRules::from_corefile(
            &Mounts {
                main: &data(&[("Corefile", &text(file))]),
                custom: custom.map(data).as_ref(),
            },
            None,
        )
    };
    assert!(
        with("aks", None).reads_client()
            && with("aks", Some(&[("a.server", "a.example {\n acl {\n block\n }\n}")]))
                .reads_client()
    );
    let main = data(&[("Corefile", "import /opt/acl.conf\nimport extra\n"), ("extra", "hosts {")]);
    assert!(
        DnsRules::from_corefile(&Mounts { main: &main, custom: None }, None).reads_client(),
        "a syntax error does not hide an earlier import that cannot be read"
    );
    let custom = [
        ("a.override", "rewrite name prefix old. new."),
        ("b.server", "corp.example:53 {\nforward . 10.0.0.1\n}"),
        ("c.txt", "acl"),
    ];
    check(
        "aks",
        &with("aks", Some(&custom)),
        "own web.shop.svc.Z, ask old.shop.svc.Z, ask a.corp.example, upstream a.example",
    );
    check("k3s without NodeHosts", &with("k3s", Some(&[])), "ask web.shop.svc.Z, ask a.example");
}

#[test]
fn whatever_else_may_touch_the_zone_defers_it_with_its_line() {
    let stock = text("eks");
    for (from, to, expected) in [
        (
            "    loop\n",
            "    made-up\n",
            "line 14: \"made-up\" is a plugin that Reflex does not know",
        ),
        ("    loop\n", "    rewrite name regex (?P<a b\n", "line 14: \"rewrite\""),
        ("    loop\n", "    {$MORE}\n", "line 14"),
        ("    loop\n", "    log \"never\n", "line 14: this quote is never closed"),
        ("    loop\n", "    }\n}\n", "line 15: this brace closes nothing"),
        ("    loop\n", "    kubernetes other.example\n", "appears a second time"),
        ("    loop\n", "    import Corefile\n", "the imports never end"),
        (
            "pods insecure",
            "noendpoints",
            "line 8: \"noendpoints\" changes which names the zone has",
        ),
        (".:53 {", "cluster.local {\nforward . 10.0.0.1\n}\n.:53 {", "takes the cluster's zone"),
    ] {
        let rules = read(&stock.replace(from, to));
        assert!(
            matches!(&rules.deferral, Some(Deferral::Unsupported(why) | Deferral::Unreadable(why)) if why.contains(expected)),
            "{to}: {:?}",
            rules.deferral
        );
        check(to, &rules, "ask web.shop.svc.Z, ask gone.Z, ask a.example");
    }
    check(
        "hosts",
        &read(&stock.replace("    loop\n", "hosts {\n10.0.0.1 a.example\n}\n")),
        "ask web.shop.svc.Z, ask b.example",
    );
    assert!(
        read("}").following(&read(&text("acl"))).reads_client(),
        "CoreDNS goes on with the last good file"
    );
}

#[test]
fn no_cut_of_any_file_panics_or_owns_more_than_the_whole_unless_it_is_well_formed() {
    for entry in fs::read_dir(fixture_path("corefile")).unwrap() {
        let whole = fs::read_to_string(entry.unwrap().path()).unwrap();
        for end in (0..whole.len()).filter(|&end| whole.is_char_boundary(end)) {
            let cut = &whole[..end];
            let is_closed = cut
                .lines()
                .rfind(|line| line.starts_with('}') || line.trim_end().ends_with('{'))
                .is_some_and(|line| line.starts_with('}'));
            assert!(is_closed || read(cut).deferral.is_some(), "{cut}");
        }
    }
}

#[test]
fn each_kube_dns_config_map_gives_its_servers() {
    let read = |name: &str, last: Option<&DnsRules>| {
        let manifest: serde_json::Value =
            serde_saphyr::from_str(&fixture(&format!("kube-dns/{name}.yaml"))).unwrap();
        let settings: Option<ConfigData> =
            serde_json::from_value(manifest["data"].clone()).unwrap();
        DnsRules::from_kube_dns(&settings.unwrap_or_default(), last)
    };
    for (name, expected) in [
        (
            "stub-domains",
            "50.10.in-addr.arpa. 10.50.0.2:53; corp.example. 10.50.0.2:53 10.50.0.3:53; \
             lab.corp.example. 10.51.0.2:53; .",
        ),
        ("upstreams", ". 192.0.2.53:53 198.51.100.53:53"),
        ("ports", "registry.example. 10.52.0.2:8600 10.52.0.3:53; . 192.0.2.53:5353"),
        (
            "ipv6",
            "corp.example. [2001:db8::53]:53 [2001:db8::54]:5353; . [2001:db8:1::1:53]:53 \
             192.0.2.53:53",
        ),
        ("empty", "."),
        ("empty-values", "."),
    ] {
        let (rules, mistake) = read(name, None);
        let zones = rules
            .stub_zones
            .clone()
            .into_iter()
            .chain([(Default::default(), rules.upstreams.clone())]);
        let shown = zones.map(|(zone, servers)| {
            servers.iter().fold(zone.to_string(), |text, server| format!("{text} {server}"))
        });
        assert_eq!(
            (Vec::from_iter(shown).join("; ").as_str(), rules.ttl, mistake),
            (expected, Some(30), None)
        );
    }
    let good = read("stub-domains", None).0;
    check(
        "stub-domains",
        &good,
        "own web.shop.svc.Z, ask a.lab.corp.example, upstream notcorp.example",
    );
    for name in ["malformed-json", "wrong-type"] {
        let (kept, mistake) = read(name, Some(&good));
        assert!(kept == good && mistake.unwrap().starts_with("stubDomains"));
        check(name, &read(name, None).0, "own web.shop.svc.Z, own gone.Z, ask a.example");
    }
}
