//! The search shortcut gives applications the addresses that the long way does.

use std::{fs, net::IpAddr, thread};

use hickory_proto::{
    op::{Message, ResponseCode},
    rr::RecordType,
};
use reflex_lab::{
    agent::{Agent, run_command},
    client::{Client, ReplyExt, shop_fqdn},
    cluster::{Cluster, WEB},
    eventually, millis,
    node::Pod,
    objects,
    scripted::{ReceivedQuery, TTL, address_of, answer, answer_as_internet},
    searching_clients::SearchingClient,
    stub::{Libc, StubResolver},
};
use serde_json::json;

use crate::checks::{assert_contains, new_name};

const IPV6: [u16; 8] = [0x2001, 0xdb8, 0, 0, 0, 0, 0, 1];

/// Beside the usual names, the first label decides what a name has. With a label `inner`, it exists under
/// `corp.test` too.
fn script(received: &ReceivedQuery) -> Vec<Message> {
    let (name, query) = (received.name.as_str(), &received.query);
    let (is_a, is_corp) =
        (query.queries[0].query_type == RecordType::A, name.ends_with(".corp.test."));
    let own: IpAddr = if is_a { address_of(name) } else { IPV6.into() };
    let (code, addresses) = match name.split('.').next().unwrap() {
        "fails" if is_corp => (ResponseCode::ServFail, None),
        "empty" if is_corp => (ResponseCode::NoError, None),
        "uneven" if is_corp && !is_a => (ResponseCode::NoError, Some(own)),
        _ if is_corp && !name.contains(".inner.") => (ResponseCode::NXDomain, None),
        "both" => (ResponseCode::NoError, Some(own)),
        "six" => (ResponseCode::NoError, (!is_a).then_some(own)),
        "broken" if !is_a => (ResponseCode::NXDomain, None),
        _ if is_corp => (ResponseCode::NoError, is_a.then_some(own)),
        _ => return answer_as_internet(received),
    };
    vec![answer(query, code, addresses.as_slice(), TTL)]
}

fn start(flags: &str) -> (Cluster, Agent) {
    let cluster = Cluster::start("cache 30");
    cluster.api.apply(&objects::corefile(&cluster.corefile("cache 30")));
    cluster.internet.set_script(script);
    cluster.pod.search_corp_too();
    let agent = cluster.start_agent(flags);
    (cluster, agent)
}

/// Whether the first step for a name gets the name's address.
fn has_shortcut(pod: &Pod) -> bool {
    let name = new_name();
    Client::new(pod).lookup(&shop_fqdn(&name)) == address_of(&name).to_string()
}

fn await_shortcut(pod: &Pod) {
    eventually("the pod has the shortcut", || has_shortcut(pod));
}

/// How many queries a lookup takes, and its addresses.
fn count_queries(agent: &Agent, stub: &StubResolver, pod: &Pod, name: &str) -> (u64, String) {
    let count = || agent.queries(&["tc", "answer"]) + agent.queries(&["tc", "punt"]);
    let before = count();
    let addresses = stub.addresses(pod, name);
    (count() - before, addresses)
}

#[test]
fn every_resolver_gets_what_it_gets_from_cluster_dns() {
    let (cluster, agent) = start("--search-shortcut");
    let plain = cluster.node.add_pod();
    plain.search_corp_too();
    let endpoints = [("db-0", [10, 200, 0, 1].into()), ("db-1", [10, 200, 0, 2].into())];
    cluster.api.apply_all(&[objects::namespace("bank")]);
    cluster.api.apply_all(&[
        objects::service("bank/ledger", &["10.96.0.30", "fd00:96::30"]),
        objects::external_name("bank/partner", "www.example"),
        objects::headless("db"),
        objects::slice("db", &endpoints),
    ]);
    for backend in &cluster.backends {
        let client = Client::connect(&plain, backend.port(53));
        eventually("CoreDNS knows db", || client.lookup(&shop_fqdn("db-1.db")) == "10.200.0.2");
    }
    await_shortcut(&cluster.pod);
    let names = "www.example both.example six.example alias.example many-3.example many-40.example \
                 www.inner.example both.inner.example six.inner.example missing.example \
                 fails.example empty.example uneven.example broken.example a.b.c.d.e.example example \
                 web web.shop web.shop.svc web.shop.svc.cluster.local ledger.bank partner.bank \
                 bank.svc db.shop db-0.db db-1.db.shop db-9.db WWW.Example www.example.shop \
                 www.example.shop.svc both.example.shop.svc.cluster.local.example";
    let names = Vec::from_iter(names.split(' ').map(str::to_owned));
    for (at, client) in SearchingClient::all().into_iter().enumerate() {
        for wants_canonical in [false, true] {
            let expected = client.look_up(&plain, &names, wants_canonical);
            assert_eq!(expected[0].addresses, [address_of(&names[0])]);
            // The first time round the agent answers, and later the kernel.
            for _ in 0..if client.title == "glibc" { 3 } else { 1 } {
                let found = client.look_up(&cluster.pod, &names, wants_canonical);
                for ((name, found), expected) in names.iter().zip(found).zip(&expected) {
                    assert_eq!(found.addresses, expected.addresses, "{name}, {}", client.title);
                    // Go gives the target of the first CNAME, and c-ares the name as it was written.
                    if !["Go", "c-ares"].contains(&client.title) {
                        let [ours, theirs] = [&found, expected]
                            .map(|it| it.canonical_name.as_deref().map(str::to_lowercase));
                        assert_eq!(ours, theirs, "{name}, {}", client.title);
                    }
                }
            }
        }
        // The shortcut is what it has been getting. The name is not random, because the names that end
        // in `shop` have suspended the shortcut for all others with the same hash.
        let new = format!("fresh{at}.example");
        let taken = || agent.metric("search_shortcuts_total", &["taken"]);
        let before = taken();
        let found = client.look_up(&cluster.pod, std::slice::from_ref(&new), false);
        assert_eq!(found[0].addresses, [address_of(&new)], "{}", client.title);
        assert_eq!(taken() - before, 2, "{}", client.title);
    }
}

#[test]
fn a_lookup_takes_two_queries_and_a_name_that_comes_earlier_wins_at_once() {
    let (cluster, agent) = start("--search-shortcut");
    let (pod, stub) = (&cluster.pod, StubResolver::build(Libc::Glibc));
    await_shortcut(pod);
    let outside = address_of("api.example").to_string();
    let warm_up = || {
        eventually("the kernel has the shortcut", || {
            let before = agent.queries(&["hot"]);
            let found = count_queries(&agent, &stub, pod, "api.example");
            found == (2, outside.clone()) && agent.queries(&["hot"]) == before + 2
        })
    };
    assert_eq!(count_queries(&agent, &stub, pod, "api.example"), (2, outside.clone()));
    warm_up();
    let dump = run_command(&cluster.node, "dump").expect_success();
    assert!(
        dump.lines().any(|it| it.contains("api.example.shop.") && it.contains("shortcut")),
        "{dump}"
    );
    let explained = run_command(&cluster.node, "explain api.example --pod shop/client");
    assert_contains(&explained.expect_success(), &["The pod has the search shortcut."]);
    assert!(Client::new(pod).ask(&shop_fqdn("api.example"), RecordType::A).answers[0].ttl <= 5);

    // A Service in the namespace `example` is the second step, and an endpoint of `example` the first.
    cluster.api.apply(&objects::namespace("example"));
    let endpoint = [("api", [10, 200, 0, 7].into())];
    for (objects, name, address) in [
        (
            vec![objects::service("example/api", &["10.96.0.31"])],
            "api.example.svc.cluster.local.",
            "10.96.0.31",
        ),
        (
            vec![objects::headless("example"), objects::slice("example", &endpoint)],
            "api.example.shop.svc.cluster.local.",
            "10.200.0.7",
        ),
    ] {
        cluster.api.apply_all(&objects);
        agent.await_lookup(&["record"], &Client::new(pod), name, address);
        assert_eq!(stub.addresses(pod, "api.example"), address);
        objects.iter().for_each(|object| cluster.api.delete(object));
        warm_up();
    }

    run_command(&cluster.node, "flush api.example").expect_success();
    assert!(!run_command(&cluster.node, "dump").expect_success().contains("shortcut"));
}

#[test]
fn an_outside_name_that_comes_earlier_wins_when_its_denial_expires() {
    let (cluster, agent) = start("--search-shortcut --max-cache-ttl 2");
    let (pod, stub) = (&cluster.pod, StubResolver::build(Libc::Musl));
    let deny_briefly = |received: &ReceivedQuery| match received.name.ends_with(".corp.test.") {
        true => vec![answer(&received.query, ResponseCode::NXDomain, &[], 2)],
        false => script(received),
    };
    cluster.internet.set_script(deny_briefly);
    await_shortcut(pod);
    let [name, earlier] = ["a.inner.example", "a.inner.example.corp.test."];
    let is_hot =
        || stub.addresses(pod, name) == address_of(name).to_string() && agent.queries(&["hot"]) > 0;
    eventually("the kernel has the shortcut", is_hot);
    cluster.internet.set_script(script);
    let address = address_of(earlier).to_string();
    eventually("the earlier name resolves", || {
        let is_there = stub.addresses(pod, earlier) == address;
        assert!(!is_there || stub.addresses(pod, name) == address);
        is_there
    });
}

#[test]
fn a_later_step_is_never_taken_for_the_first_of_another_name() {
    let (cluster, _agent) = start("--search-shortcut");
    let (pod, stub) = (&cluster.pod, StubResolver::build(Libc::Glibc));
    await_shortcut(pod);
    for (at, ending) in ["shop", "shop.svc"].into_iter().enumerate() {
        let name = format!("{at}x.example");
        (0..3).for_each(|_| assert_eq!(stub.addresses(pod, &name), address_of(&name).to_string()));
        assert_eq!(stub.addresses(pod, &format!("{name}.{ending}")), "");
    }
    // A Service that is missing stays missing, although the name `example` has an address.
    assert_eq!(stub.addresses(pod, "example."), address_of("example").to_string());
    for name in ["example.shop", "example.shop.svc.cluster.local", &shop_fqdn("example")] {
        assert_eq!(stub.addresses(pod, name), "", "{name}");
    }
}

#[test]
fn each_pod_has_the_list_in_its_own_file_and_its_annotation_overrides_the_flag() {
    let (cluster, mut agent) = start("");
    let add_pod = |name: &str, annotation: &str, edit: &dyn Fn(&mut serde_json::Value)| {
        let pod = cluster.node.add_pod();
        let mut object = objects::with_search_shortcut(objects::pod(name, &pod), annotation);
        edit(&mut object);
        cluster.api.apply(&object);
        pod
    };
    let [asking, refusing] = [("asking", "true"), ("refusing", "false")]
        .map(|(name, value)| add_pod(name, value, &|_| {}));
    let overriding = add_pod("overriding", "true", &|pod| {
        pod["spec"]["containers"][0]["env"] = json!([{"name": "LOCALDOMAIN", "value": "example"}]);
    });
    await_shortcut(&asking);
    assert!(![&cluster.pod, &refusing, &overriding].into_iter().any(has_shortcut));
    assert_eq!(agent.metric("search_shortcut_pods", &["own_resolver"]), 1);

    agent.stop();
    let agent = cluster.start_agent("--search-shortcut");
    [&cluster.pod, &asking].into_iter().for_each(await_shortcut);
    assert!(!has_shortcut(&refusing));
    // Only one of them searches `corp.test`, and neither gets the other's reply from the kernel.
    let first_step =
        |pod: &Pod| Client::new(pod).ask(&shop_fqdn("a.inner.example"), RecordType::A).addresses();
    let [inner, outer] = ["a.inner.example.corp.test", "a.inner.example"].map(address_of);
    for _ in 0..4 {
        assert_eq!(
            [&cluster.pod, &asking, &refusing].map(first_step),
            [vec![inner], vec![outer], vec![]]
        );
    }

    let file = asking.search_corp_too();
    eventually("the edit counts", || first_step(&asking) == [inner]);
    let text = fs::read_to_string(&file).unwrap();
    for (edited, state) in [
        (format!("{text}nameserver 192.0.2.1\n"), "other_server"),
        (text.replace('\n', "\r\n"), "unusual_file"),
        (text.replace("search shop", "search corp.test shop"), "other_search"),
    ] {
        fs::write(&file, edited).unwrap();
        agent.await_metric("search_shortcut_pods", &[state], 1);
        eventually("the pod takes the long way", || !has_shortcut(&asking));
    }
    // Opening a pipe would block the agent for every pod.
    fs::remove_file(&file).unwrap();
    nix::unistd::mkfifo(&file, nix::sys::stat::Mode::S_IRWXU).unwrap();
    agent.await_metric("search_shortcut_pods", &["unread"], 1);
    let explained = run_command(&cluster.node, "explain web --pod shop/asking").expect_success();
    assert_contains(
        &explained,
        &["no search shortcut, because the agent cannot read its resolv.conf"],
    );
    assert!(has_shortcut(&cluster.pod));
}

#[test]
fn a_slow_step_costs_no_more_time_than_on_the_long_way() {
    let (cluster, agent) = start("--search-shortcut");
    let (pod, stub) = (&cluster.pod, StubResolver::build(Libc::Glibc));
    await_shortcut(pod);
    cluster.internet.set_delay(millis(700));
    let both = format!("{} {}", address_of("both.example"), IpAddr::from(IPV6));
    assert_eq!(count_queries(&agent, &stub, pod, "both.example"), (10, both));
    assert_eq!(stub.addresses(pod, "web"), WEB);
    thread::sleep(millis(100));
    // The pod's own queries have joined the agent's, so each step has waited for one reply at most.
    let asked = cluster.internet.received("both.example.");
    let first = cluster.internet.received("both.example.corp.test.")[0].at;
    assert!(asked[0].at < first + millis(700), "the steps were taken in turn");
}

#[test]
fn a_server_that_drops_aaaa_costs_glibc_no_second_timeout() {
    let (cluster, agent) = start("--search-shortcut");
    let (pod, stub) = (&cluster.pod, StubResolver::build(Libc::Glibc));
    await_shortcut(pod);
    cluster.internet.set_script(|received| {
        let is_aaaa = received.query.queries[0].query_type == RecordType::AAAA;
        if is_aaaa && received.name == "www.example." { Vec::new() } else { script(received) }
    });
    let first_step = || Client::new(pod).ask(&shop_fqdn("www.example"), RecordType::A).addresses();
    assert_eq!(first_step(), [address_of("www.example")]);
    // The first timeout makes glibc repeat both queries. A second would come at a later step.
    let (queries, addresses) = count_queries(&agent, &stub, pod, "www.example");
    assert_eq!(addresses, address_of("www.example").to_string());
    assert!(queries <= 4, "{queries}");
}
