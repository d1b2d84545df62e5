//! Which queries the datapath takes for the first of a search.

use std::sync::Arc;

use dns_common::{
    limits::PUNT_BURST,
    verdict::{Hook, Outcome},
};
use hickory_proto::rr::RecordType::{self, A, AAAA, SRV};
use reflex_core::{routes::Freshness, search_list::SearchList};
use reflex_lab::{
    client::{query, shop_fqdn},
    eventually,
};

use crate::harness::{Family, Harness, IFINDEX};

fn harness() -> Harness {
    let mut harness = Harness::new();
    let domains = ["shop.svc.cluster.local", "svc.cluster.local"].map(|it| it.parse().unwrap());
    let list = Arc::new(SearchList { id: 1, domains: domains.into(), ndots: 5 });
    harness.datapath.search.set([(IFINDEX, list)].into()).unwrap();
    eventually("the shortcut starts", || is_first_step(&mut harness, "www.example", A));
    harness
}

fn is_first_step(harness: &mut Harness, name: &str, qtype: RecordType) -> bool {
    harness.run(Hook::Pod, &Family::V4.query(&query(&shop_fqdn(name), qtype))).may_shortcut
}

#[test]
fn only_an_address_query_for_two_labels_to_ndots_below_no_service_may_get_a_shortcut() {
    let mut harness = harness();
    for (name, qtype, expected) in [
        ("WWW.example", AAAA, true),
        ("a.b.c.d.example", A, true),
        ("a.b.c.d.e.example", A, false),
        ("example", A, false),
        ("www.web", A, false),
        ("www.example", SRV, false),
    ] {
        assert_eq!(is_first_step(&mut harness, name, qtype), expected, "{name} {qtype}");
    }
    let frame = |name: &str| Family::V6.query(&query(name, A));
    let [own, other] =
        ["shop", "bank"].map(|it| frame(&format!("www.example.{it}.svc.cluster.local")));
    assert!(harness.run(Hook::Pod, &own).may_shortcut);
    for (hook, frame) in [(Hook::Pod, &other), (Hook::NicTc, &own), (Hook::NicXdp, &own)] {
        assert_eq!(harness.run(hook, frame).outcome, Some(Outcome::AnswerProof));
    }
    harness.set_freshness(Freshness::Stale);
    assert!(!is_first_step(&mut harness, "www.example", A));
}

#[test]
fn a_name_that_ends_in_the_namespace_suspends_the_shortcut_for_its_later_steps() {
    for ending in ["shop", "shop.svc", "shop.svc.cluster.local"] {
        let mut harness = harness();
        is_first_step(&mut harness, &format!("www.example.shopping{}", &ending[4..]), A);
        assert!(is_first_step(&mut harness, "www.example", A));
        // The pod's queries pass meanwhile, and the next step may still come here.
        harness.datapath.lease.end().unwrap();
        is_first_step(&mut harness, &format!("www.example.{ending}"), AAAA);
        harness.datapath.lease.renew(crate::harness::LONG_LEASE).unwrap();
        assert!(!is_first_step(&mut harness, "www.example", A), "{ending}");
        assert!((0..4).any(|at| is_first_step(&mut harness, &format!("{at}pi.example"), A)));
    }
}

#[test]
fn a_pod_that_nears_its_budget_of_punts_gets_denials_from_the_kernel_again() {
    let mut harness = harness();
    let [miss, first_step] = ["cold.example".to_owned(), shop_fqdn("www.example")]
        .map(|it| Family::V4.query(&query(&it, A)));
    eventually("the pod is near its budget", || {
        (0..PUNT_BURST).for_each(|_| _ = harness.execute("reflex_pod", &miss));
        let denied = harness.execute("reflex_pod", &first_step).unwrap().1;
        while harness.datapath.punts.next().is_some() {}
        denied != first_step
    });
}
