//! Which `resolv.conf` gives a pod the search shortcut.

use std::hash::RandomState;

use reflex_core::{
    model::Pod,
    search_list::{NoShortcut, SearchContext, SearchList},
};

use crate::builders::{name, rules_with};

const USUAL: &str = "search shop.svc.cluster.local svc.cluster.local cluster.local corp.test\n\
                     nameserver 10.96.0.10\noptions ndots:5\n";

fn read(hasher: &RandomState, files: &[&str]) -> Result<SearchList, NoShortcut> {
    let (domain, served) = (name("cluster.local"), ["10.96.0.10".parse().unwrap()]);
    let files = Vec::from_iter(files.iter().map(ToString::to_string));
    SearchList::of(&files, &SearchContext { domain: &domain, served: &served, hasher })
}

#[test]
fn files_that_every_resolver_reads_alike_give_one_list() {
    let hasher = RandomState::new();
    let usual = read(&hasher, &[USUAL]).unwrap();
    for text in [
        format!("# café\n; more\n\n{}", USUAL.trim_end()),
        USUAL.replace("corp.test", "Corp.Test. "),
        USUAL.replace("ndots:5", "single-request-reopen\tndots:5 edns0"),
    ] {
        assert_eq!(read(&hasher, &[USUAL, &text]).as_ref(), Ok(&usual), "{text}");
    }
    for other in [USUAL.replace(":5", ":2"), USUAL.replace(" corp.test", "")] {
        assert_ne!(read(&hasher, &[&other]).unwrap().id, usual.id);
        assert_eq!(read(&hasher, &[USUAL, &other]), Err(NoShortcut::FilesDiffer));
    }
}

#[test]
fn any_other_file_gives_none() {
    use NoShortcut::{OtherSearch, OtherServer, UnusualFile};
    let many = |count, len| String::from_iter((0..count).map(|at| format!(" {at:x<len$}.test")));
    for (text, expected) in [
        (USUAL.replace('\n', "\r\n"), UnusualFile),
        (format!("\u{feff}{USUAL}"), UnusualFile),
        (format!(" {USUAL}"), UnusualFile),
        (USUAL.replace(" corp", " #corp"), UnusualFile),
        (USUAL.replace(" corp", " . corp"), UnusualFile),
        (format!("{USUAL}search example\n"), UnusualFile),
        (format!("{USUAL}domain example\n"), UnusualFile),
        (USUAL.replace(" corp.test", &many(10, 1)), UnusualFile),
        (USUAL.replace(" corp.test", &many(4, 50)), UnusualFile),
        (format!("{USUAL}nameserver 192.0.2.1\n"), OtherServer),
        (USUAL.replace("nameserver 10.96.0.10", ""), OtherServer),
        (USUAL.replace("shop.svc.cluster.local ", ""), OtherSearch),
    ] {
        assert_eq!(read(&RandomState::new(), &[&text]), Err(expected), "{text}");
    }
}

#[test]
fn a_rule_that_may_answer_any_first_step_rules_the_shortcut_out() {
    let pod = Pod { has_plain_resolver: true, ..Pod::default() };
    let obstacle = |pod, plugins| {
        NoShortcut::in_objects(Some(pod), &rules_with(plugins), &name("cluster.local"))
    };
    assert_eq!(obstacle(&pod, "cache 30"), None);
    for plugins in ["template ANY AAAA {\nrcode NOERROR\n}", "autopath @kubernetes"] {
        assert_eq!(obstacle(&pod, plugins), Some(NoShortcut::ClusterDnsRule), "{plugins}");
    }
    assert_eq!(obstacle(&Pod::default(), ""), Some(NoShortcut::OwnResolver));
}
