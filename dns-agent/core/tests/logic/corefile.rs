//! The typed Corefile: what each rule can match, and the cache's settings.

use std::time::Duration;

use hickory_proto::rr::RecordType::{AAAA, AXFR};
use reflex_core::{
    corefile::{CacheConfig, Clients, Corefile, Matcher, Mounts, Names, PluginConfig, TtlLimits},
    rules::Deferral,
};

use crate::builders::{corefile_with, data, fixture, name, question, rules_with};

fn parse(text: &str) -> Corefile {
    Corefile::parse(text, &Mounts { main: &data(&[]), custom: None }, None).unwrap()
}

fn config_of(plugin: &str) -> PluginConfig {
    parse(&format!("example.org {{\n{plugin}\n}}")).blocks.remove(0).plugins.remove(0).config
}

fn matchers_of(plugin: &str) -> Vec<Matcher> {
    match config_of(plugin) {
        PluginConfig::Rule(matchers) => matchers,
        other => panic!("{plugin}: {other:?}"),
    }
}

#[test]
fn server_blocks_keep_their_zones_and_plugins() {
    let corefile =
        parse("a.example:53, 10.0.0.0/12 {\nlog\n}\ntls://b.example {\nforward . ::1\n}");
    let [plain, encrypted] = &corefile.blocks[..] else { panic!("{corefile:?}") };
    let zones =
        plain.zones.as_ref().unwrap().iter().map(|zone| (zone.name.as_str(), zone.is_exact));
    assert_eq!(Vec::from_iter(zones), [("a.example.", true), ("10.in-addr.arpa.", false)]);
    assert_eq!((plain.is_plain_dns, &plain.plugins[0].config), (true, &PluginConfig::Passive));
    assert!(!encrypted.is_plain_dns);
    assert_eq!(encrypted.zones.as_ref().unwrap()[0].name, name("b.example"));
    assert_eq!(encrypted.plugins[0].line.to_string(), "Corefile line 5: forward . ::1");
}

#[test]
fn each_rule_says_which_names_and_types_it_can_match() {
    for (plugin, covered, not_covered) in [
        ("rewrite name old.example new.example", "old.example MX", "a.old.example"),
        ("rewrite name suffix le.org x.org", "a.example.org", "a.other.org"),
        ("rewrite stop type AAAA A", "a.test AAAA", "a.test A"),
        ("template IN AAAA", "a.example.org AAAA", "a.example.org A"),
        ("template IN AAAA", "a.example.org ANY", "a.test AAAA"),
        ("template IN ANY . {\nmatch ^pr-\nfallthrough\n}", "pr-7.test TXT", "web.test"),
        ("hosts {\n192.0.2.7 a.test\nfallthrough\n}", "7.2.0.192.in-addr.arpa PTR", "b.test"),
        ("hosts {\n192.0.2.7 a.test\n}", "b.example.org", "b.test"),
        ("file db.test a.test", "x.a.test", "x.example.org"),
        ("dns64", "a.example.org AAAA", "a.example.org A"),
    ] {
        let matchers = matchers_of(plugin);
        let covers = |text| matchers.iter().any(|matcher| matcher.covers(&question(text)));
        assert_eq!((covers(covered), covers(not_covered)), (true, false), "{plugin}");
    }
}

#[test]
fn each_rule_says_which_clients_it_can_match() {
    let networks = |texts: &[&str]| {
        Clients::Networks(texts.iter().map(|text| text.parse().unwrap()).collect())
    };
    let matcher = |zone, types: &[_], clients| Matcher {
        names: Names::Zone(name(zone)),
        types: types.to_vec(),
        clients,
    };
    assert_eq!(
        matchers_of("acl a.test {\nallow net 10.1.0.0/16 fd00::1 type AAAA\nblock type AXFR\n}"),
        [
            matcher("a.test", &[AAAA], networks(&["10.1.0.0/16", "fd00::1/128"])),
            matcher("a.test", &[AXFR], networks(&["0.0.0.0/0", "::/0"])),
        ]
    );
    for plugin in [
        "acl {\nblock net {$OFFICE}\n}",
        "view a {\nexpr true\n}",
        "rewrite edns0 subnet set 24 56",
    ] {
        assert_eq!(
            matchers_of(plugin),
            [matcher("example.org", &[], Clients::Unknown)],
            "{plugin}"
        );
    }
    assert_eq!(
        matchers_of("template IN AAAA me.test {\nanswer \"{{ .Name }} IN AAAA {{ .Remote }}\"\n}"),
        [matcher("me.test", &[AAAA], Clients::Unknown)]
    );
    assert_eq!(matchers_of("any")[0].clients, Clients::Ignored);
}

#[test]
fn the_cache_has_its_settings_or_the_defaults_of_coredns() {
    let usual = CacheConfig {
        zones: vec![name("example.org")],
        success: TtlLimits { min: 5, max: 3600 },
        denial: Some(TtlLimits { min: 5, max: 1800 }),
        no_success_in: Vec::new(),
        no_denial_in: Vec::new(),
        servfail: Some(Duration::from_secs(5)),
        serve_stale: Some(Duration::ZERO),
        keeps_ttl: false,
    };
    assert_eq!(config_of("cache"), PluginConfig::Cache(usual.clone()));
    let set = CacheConfig {
        zones: vec![name("a.test")],
        success: TtlLimits { min: 5, max: 30 },
        denial: Some(TtlLimits { min: 1, max: 10 }),
        no_success_in: vec![name("b.a.test")],
        no_denial_in: vec![name("example.org")],
        servfail: Some(Duration::ZERO),
        serve_stale: Some(Duration::from_secs(5400)),
        keeps_ttl: true,
    };
    let plugin = "cache 30 a.test {\ndenial 9984 10 1\ndisable success b.a.test\ndisable denial\n\
                  servfail 0s\nserve_stale 1h30m verify\nkeepttl\nprefetch 10\n}";
    assert_eq!(config_of(plugin), PluginConfig::Cache(set));
    assert_eq!(
        config_of("cache {\ndenial 9984 {$TTL}\nserve_stale {$STALE}\n}"),
        PluginConfig::Cache(CacheConfig { denial: None, serve_stale: None, ..usual })
    );
}

#[test]
fn all_that_follows_an_unknown_plugin_is_read_too() {
    let plugins =
        "made-up\nbufsize 900\ncache 3 {\ndisable denial\n}\nrewrite name a.test b.test\nodd";
    let configs = parse(&corefile_with(plugins))
        .blocks
        .remove(0)
        .plugins
        .into_iter()
        .map(|plugin| plugin.config);
    use PluginConfig::{BufSize, Cache, Forward, Kubernetes, Rule, Unsupported};
    assert!(matches!(
        Vec::from_iter(configs)[..],
        [
            Kubernetes(_),
            Unsupported(_),
            BufSize(900),
            Cache(_),
            Rule(_),
            Unsupported(_),
            Forward { .. }
        ]
    ));

    let rules = rules_with(plugins);
    let first_problem = "Corefile line 3: \"made-up\" is a plugin that Reflex does not know";
    assert_eq!(rules.deferral, Some(Deferral::Unsupported(first_problem.into())));
    assert_eq!((rules.max_reply, rules.ttl, rules.forbids_caching), (Some(900), Some(3), true));
    assert_eq!(
        rules.rule_for(&question("a.test"), &name("cluster.local")),
        Some("Corefile line 8: rewrite name a.test b.test")
    );
}

#[test]
fn all_that_follows_an_unreadable_import_is_read_too() {
    let corefile = parse(&fixture("corefile/aks.Corefile"));
    assert_eq!(corefile.unread_imports.len(), 2);
    let mut plugins = corefile.blocks.iter().flat_map(|block| &block.plugins);
    assert!(plugins.any(|plugin| plugin.line.name == "template"));
}

#[test]
fn imports_that_multiply_the_file_are_refused() {
    let large = format!("(a) {{\nlog {}\n}}\n", "x".repeat(100_000));
    let text = large + ". {\n" + &"import a\n".repeat(50_000) + "}";
    let error =
        Corefile::parse(&text, &Mounts { main: &data(&[]), custom: None }, None).unwrap_err();
    assert!(error.to_string().ends_with("the imports never end"), "{error}");
}
