//! `dns-agent flush`

use hickory_proto::op::ResponseCode;
use reflex_lab::{
    agent,
    client::{Client, shop_fqdn},
    cluster::{ManifestCluster, WEB},
    objects,
    scripted::{address_of, reply_to},
};

use crate::checks::{assert_contains, parse_json_lines};

#[test]
fn flush_drops_the_replies_of_a_name_a_zone_or_all_and_no_others() {
    let cluster = ManifestCluster::default();
    cluster.write_manifest("alias", &[objects::external_name("db", "db.example")]);
    let agent = cluster.start_agent("");
    let client = Client::new(&cluster.pod);
    let flush = |words: &str| agent::run_command(&cluster.node, &format!("flush {words}"));
    let db = shop_fqdn("db");
    let names =
        ["a.example.", "b.a.example.", "ba.example.", "alias.example.", "missing.example.", &db];
    let asked = || {
        names.map(|name| {
            let name = if name == db { "db.example." } else { name };
            cluster
                .servers
                .iter()
                .flat_map(|it| it.received(name))
                .filter(|it| it.name == name)
                .count()
        })
    };
    // It leaves each name in both caches, and says which ones the backends were asked for.
    let asked_again = || {
        let before = asked();
        for name in names {
            let answer = client.lookup(name);
            agent.await_lookup(&["hot"], &client, name, &answer);
        }
        let counts = names.into_iter().zip(asked().into_iter().zip(before));
        Vec::from_iter(counts.filter(|(_, (now, before))| now > before).map(|(name, _)| name))
    };
    assert_eq!(asked_again(), names);
    for (words, dropped) in [
        ("A.Example", &names[..1]),
        ("--zone a.example.", &names[..2]),
        // `alias.example` is a CNAME for this one, and `db` for the next.
        ("many-3.example", &names[3..4]),
        ("db.example", &names[5..]),
        (&db, &names[5..]),
        ("--zone shop.svc.cluster.local", &names[5..]),
        ("other.example", &[]),
        ("", &names),
    ] {
        let report =
            parse_json_lines(&flush(&format!("--json {words}")).expect_success()).remove(0);
        assert_eq!(report["agent"], dropped.len(), "{words}");
        assert!(report["kernel"].as_u64() >= Some(dropped.len() as u64), "{words}: {report}");
        assert_eq!(asked_again(), dropped, "{words}");
    }

    // What has been flushed is not served stale either, and the zone's own records stay.
    assert_contains(&flush("a.example").expect_success(), &["1 from the agent"]);
    for server in &cluster.servers {
        server.set_script(|received| vec![reply_to(&received.query, ResponseCode::ServFail)]);
    }
    assert_eq!(client.lookup("a.example"), "SERVFAIL");
    assert_eq!(client.lookup("ba.example"), address_of("ba.example").to_string());
    flush("").expect_success();
    assert_eq!(
        agent.lookup_and_count(&["record"], &client, &shop_fqdn("web")),
        (WEB.to_owned(), 1)
    );
    assert_contains(&flush("*.example").expect_failure(), &["--zone ZONE"]);
    assert_contains(&flush("a..b").expect_failure(), &["is not a domain name"]);
}
