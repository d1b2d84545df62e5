//! The Corefiles and kube-dns ConfigMaps of real clusters, and who answers what under each.

use std::{fs, sync::Arc};

use reflex_core::{
    corefile::Mounts,
    model::ConfigData,
    routes::{Action, Arrival, Forward, Route, RouteSettings},
    rules::{Deferral, DnsRules, Exemptions},
};

use crate::builders::{
    data, external_name, fixture, fixture_path, headless, numbered_slice, question, route_table,
    rules_of, server, service, slice, zone_under,
};

fn text(name: &str) -> String {
    fixture(&format!("corefile/{name}.Corefile"))
}

/// Checks cases of `who name [type]`, with `Z` for the zone, on an agent that has an upstream.
#[track_caller]
fn check(label: &str, rules: &DnsRules, cases: &str) {
    let objects = [
        service("shop/web", "10.96.0.20"),
        service("legacy/app", "10.97.0.21"),
        service("staging/web", "10.96.0.22"),
        external_name("shop/pay", "pay.example"),
        headless("shop/db", 1),
        numbered_slice("shop/db", 0, 2, 1),
        headless("shop/big", 1),
        numbered_slice("shop/big", 1, 2, 1),
        numbered_slice("shop/big", 2, 2, 1),
        headless("shop/bare", 1),
        slice("shop/bare", &["10.9.0.1"]),
    ];
    let zone = zone_under(rules);
    let domain = zone.domain.clone();
    let mut routes = route_table(RouteSettings::default(), &objects);
    routes.set_rules(Arc::new(rules.clone()), zone);
    routes.set_upstreams(vec![server(2)]);
    for case in cases.split(", ").filter(|case| !case.is_empty()) {
        let (expected, asked) = case.split_once(' ').unwrap();
        let asked = question(&asked.replace('Z', domain.as_str()));
        let who = match routes.decide(&asked, Arrival::Hook).action {
            Action::Forward(Forward { route: Route::ClusterDns, .. }) => "ask",
            Action::Forward(_) => "upstream",
            Action::OrdinaryPath => "client",
            _ => "own",
        };
        assert_eq!(who, expected, "{label}: {case}");
    }
}

fn allows_denial(rules: &DnsRules) -> bool {
    Exemptions::of(rules, rules.domain.as_ref().unwrap(), [].iter()).is_some()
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
        ("template-in-zone", "cluster.local.", 30, true, "ask pr-7.preview.svc.Z"),
        (
            "template-no-aaaa",
            "cluster.local.",
            30,
            true,
            "ask web.shop.svc.Z AAAA, ask gone.Z AAAA, ask a.example AAAA, ask a.example ANY",
        ),
        (
            "stub-zone",
            "cluster.local.",
            30,
            true,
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
        let rules = rules_of(&text(file));
        assert_eq!(
            (&rules.deferral, rules.domain.as_ref().unwrap().as_str(), rules.ttl),
            (&None, zone, Some(ttl)),
            "{file}"
        );
        assert_eq!(allows_denial(&rules), has_proof, "{file}");
        assert_eq!(rules.least_max_reply(), (file == "openshift").then_some(1232));
        check(file, &rules, &format!("{USUAL}, {more}"));
    }
}

#[test]
fn each_file_that_allows_less_defers_the_rest() {
    for (file, cases) in [
        ("acl", "client a.billing.svc.Z, own web.shop.svc.Z, upstream a.example"),
        ("autopath", "client web.shop.svc.Z, client gone.shop.svc.Z, upstream a.example"),
        ("dns64", "client web.shop.svc.Z AAAA, client pay.shop.svc.Z AAAA, own web.shop.svc.Z"),
        ("view", "client web.shop.svc.Z, client a.example"),
        (
            "kubernetes-options",
            "ask web.shop.svc.Z, ask app.legacy.svc.Z, ask legacy.svc.Z, own db.shop.svc.Z, own gone.shop.svc.Z",
        ),
        ("env-zone", "ask web.shop.svc.Z, ask gone.shop.svc.Z, ask a.example"),
    ] {
        check(file, &rules_of(&text(file)), cases);
    }
    let rules = rules_of(&text("fallthrough-all"));
    assert!(!allows_denial(&rules));
    check(
        "fallthrough-all",
        &rules,
        "own web.shop.svc.Z, ask gone.shop.svc.Z, ask a.b.c.web.shop.svc.Z",
    );
    let rules = rules_of(&text("zone-from-block"));
    assert_eq!((rules.domain.as_ref().unwrap().as_str(), rules.ttl), ("east.example.", Some(5)));
    check(
        "zone-from-block",
        &rules,
        "own web.shop.svc.Z, own 20.0.96.10.in-addr.arpa PTR, ask 21.0.97.10.in-addr.arpa PTR, \
         upstream a.cluster.local",
    );

    let main = data(&[("Corefile", &text("env-zone"))]);
    let with_zone = |zone: &str| {
        DnsRules::from_corefile(&Mounts::usual(&main, None), Some(&zone.parse().unwrap()), None)
    };
    check("env-zone", &with_zone("cluster.local"), USUAL);
}

#[test]
fn a_rule_defers_only_what_it_can_match() {
    const KEPT: &str = "own web.shop.svc.Z, own gone.shop.svc.Z";
    let stock = text("eks");
    let option = "pods insecure";
    for (from, to, cases) in [
        (
            option,
            "endpoint_pod_names",
            "own db.shop.svc.Z SRV, own pod-1.db.shop.svc.Z, own bare.shop.svc.Z, ask bare.shop.svc.Z SRV, ask x.bare.shop.svc.Z",
        ),
        (option, "noendpoints", "ask db.shop.svc.Z, own web.shop.svc.Z SRV"),
        (option, "namespaces shop", "ask web.staging.svc.Z, ask 22.0.96.10.in-addr.arpa PTR"),
        (
            option,
            "fallthrough staging.svc.cluster.local",
            "ask gone.staging.svc.Z, own web.staging.svc.Z AAAA",
        ),
        (option, "zonal", "ask a.b.pin._zone.db.shop.svc.Z"),
        (
            "forward . /etc/resolv.conf",
            "forward . ::1 {\nexcept cluster.local in-addr.arpa a.test\n}",
            "ask a.test, own 20.0.96.10.in-addr.arpa PTR, upstream b.test",
        ),
        ("loadbalance", "", "own db.shop.svc.Z, ask big.shop.svc.Z, upstream pay.shop.svc.Z"),
        (
            "loadbalance",
            "loadbalance weighted file",
            "ask db.shop.svc.Z, own bare.shop.svc.Z, ask a.test, upstream a.test MX",
        ),
        ("loop", "file db.any", "ask a.test"),
        ("loop", "whoami", "client a.test"),
        ("loop", "rewrite cname exact pay.example b.test", "ask pay.shop.svc.Z CNAME, ask a.test"),
        ("loop", "rewrite type AAAA A", "client web.shop.svc.Z AAAA, upstream a.test"),
        ("loop", "rewrite name a.test b.secret\nacl secret {\nblock\n}", "client a.test"),
        ("loop", "acl example {\nblock\n}", "client pay.shop.svc.Z, upstream a.test"),
        ("loop", "header {\nresponse set ra\n}", "ask pay.shop.svc.Z"),
        (
            ".:53 {",
            "a.test {\nmade-up\ntemplate ANY AAAA .\n}\n.:53 {",
            "ask a.test, own web.shop.svc.Z AAAA",
        ),
        (
            ".:53 {",
            ".:53 {\nmade-up\n}\ncluster.local:53 {",
            "ask a.test, ask 20.0.96.10.in-addr.arpa PTR",
        ),
        (".:53 {", ".:5353 {\nacl {\nblock\n}\n}\n.:53 {", "upstream a.test"),
        (
            ".:53 {",
            "far.local {\nkubernetes {\nkubeconfig far\n}\n}\n.:53 {",
            "ask web.shop.svc.far.local",
        ),
    ] {
        let rules = rules_of(&stock.replace(from, to));
        check(to, &rules, &format!("{KEPT}, {cases}"));
        assert!(allows_denial(&rules), "{to}");
    }
}

#[test]
fn each_rule_that_defers_is_listed_with_its_line_and_what_it_covers() {
    let listed = |file| {
        let summaries = rules_of(&text(file)).summaries.into_iter();
        Vec::from_iter(
            summaries.map(|it| format!("{} | {} | {}", it.source, it.covers, it.needs_client)),
        )
    };
    assert_eq!(listed("kubeadm"), [""; 0]);
    assert_eq!(
        listed("acl"),
        [
            "Corefile line 8: acl billing.svc.cluster.local | every name in billing.svc.cluster.local. | true"
        ]
    );
    assert_eq!(
        listed("template-no-aaaa"),
        ["Corefile line 8: template ANY AAAA | AAAA, ANY of every name in its block | false"]
    );
    assert_eq!(listed("kubernetes-options").len(), 4);
}

#[test]
fn the_zone_has_the_ttls_and_flags_that_its_block_gives() {
    let plugins = "cache 20 {\ndenial 100 7\ndisable success\n}\nheader {\nresponse set ra\n}";
    let rules = rules_of(&text("kubeadm").replace("cache 30 {", &format!("{plugins}\nlog {{")));
    let mut routes = route_table(RouteSettings::default(), &[service("shop/web", "10.96.0.20")]);
    let zone = zone_under(&rules);
    routes.set_rules(rules.into(), zone);
    for (asked, ttl, end) in
        [("web.shop.svc.cluster.local", 20, ".20"), ("a.cluster.local", 7, " 30")]
    {
        let asked = question(asked);
        let reply = routes.zone_answer(&asked).unwrap().answer.unpack(&asked).unwrap();
        let record = reply.answers.iter().chain(&reply.authorities).next().unwrap();
        assert_eq!((record.ttl, reply.flags & 0x0480), (ttl, 0x0480));
        assert!(record.data.to_string().ends_with(end), "{record}");
    }
}

#[test]
fn a_cache_changes_the_ttl_of_a_reverse_name_only_if_it_sees_that_name() {
    for (own, zones, of_address, of_pointer) in [
        (2, "", 5, 5),
        (2, "cluster.local", 5, 2),
        (60, "cluster.local", 30, 60),
        (60, "in-addr.arpa", 60, 30),
        (2, "cluster.local 172.in-addr.arpa", 5, 2),
    ] {
        let zone = format!("kubernetes cluster.local in-addr.arpa {{\nttl {own}\n}}");
        let rules = rules_of(&format!(".:53 {{\n{zone}\ncache 30 {zones}\n}}"));
        let mut routes =
            route_table(RouteSettings::default(), &[service("shop/web", "10.96.0.20")]);
        let zone = zone_under(&rules);
        routes.set_rules(rules.into(), zone);
        let ttls = ["web.shop.svc.cluster.local", "20.0.96.10.in-addr.arpa PTR"].map(|asked| {
            let asked = question(asked);
            routes.zone_answer(&asked).unwrap().answer.unpack(&asked).unwrap().answers[0].ttl
        });
        assert_eq!(ttls, [of_address, of_pointer], "ttl {own}, cache 30 {zones}");
    }
}

#[test]
fn imports_and_host_files_count_and_so_does_their_absence() {
    let with = |file, custom: Option<&[(&str, &str)]>| {
        DnsRules::from_corefile(
            &Mounts::usual(&data(&[("Corefile", &text(file))]), custom.map(data).as_ref()),
            None,
            None,
        )
    };
    assert!(with("aks", None).all_need_client());
    let with_acl = with("aks", Some(&[("a.server", "a.example {\n acl {\n block\n }\n}")]));
    check("aks", &with_acl, "client x.a.example, own web.shop.svc.Z, upstream b.example");
    let main = data(&[("Corefile", "import /opt/acl.conf\nimport extra\n"), ("extra", "hosts {")]);
    assert!(
        DnsRules::from_corefile(&Mounts::usual(&main, None), None, None).all_need_client(),
        "a syntax error does not hide an earlier import that cannot be read"
    );
    let nested = [("a.override", "import *.rules"), ("b.rules", "rewrite name prefix old. new.")];
    check("aks", &with("aks", Some(&nested)), "ask old.shop.svc.Z, own web.shop.svc.Z");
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
        ("    loop\n", "    {$MORE}\n", "line 14"),
        ("    loop\n", "    log \"never\n", "line 14: this quote is never closed"),
        ("    loop\n", "    }\n}\n", "line 15: this brace closes nothing"),
        ("    loop\n", "    import Corefile\n", "the imports never end"),
        ("pods insecure", "made-up", "line 8: \"made-up\" is an option that Reflex cannot follow"),
        (
            ".:53 {",
            "cluster.local {\nforward . 10.0.0.1\n}\n.:53 {",
            "has no zone that its block receives",
        ),
    ] {
        let rules = rules_of(&stock.replace(from, to)).following(&rules_of(&stock));
        assert!(
            matches!(&rules.deferral, Some(Deferral::Unsupported(why) | Deferral::Unreadable(why)) if why.contains(expected)),
            "{to}: {:?}",
            rules.deferral
        );
        check(to, &rules, "ask web.shop.svc.Z, ask gone.Z, ask a.example");
    }
    check(
        "hosts",
        &rules_of(&stock.replace("    loop\n", "hosts {\n10.0.0.1 a.example\n}\n")),
        "ask web.shop.svc.Z, ask b.example",
    );
    assert!(
        rules_of("}").following(&rules_of(&text("view"))).all_need_client(),
        "CoreDNS goes on with the last good file"
    );
    assert!(rules_of("}").all_need_client(), "the last good file may have any rule");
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
            assert!(is_closed || rules_of(cut).deferral.is_some(), "{cut}");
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
        "own web.shop.svc.Z, ask a.lab.corp.example, upstream notcorp.example, own bare.shop.svc.Z, ask bare.shop.svc.Z SRV, ask 10-9-0-1.bare.shop.svc.Z, own pod-1.db.shop.svc.Z",
    );
    for name in ["malformed-json", "wrong-type"] {
        let (kept, mistake) = read(name, Some(&good));
        assert!(kept == good && mistake.unwrap().starts_with("stubDomains"));
        check(name, &read(name, None).0, "own web.shop.svc.Z, own gone.Z, ask a.example");
    }
}
