//! Pairing queries with their replies, and what a trial makes of them.

use std::time::{Duration, Instant, SystemTime};

use dns_common::verdict::{AnyHook, Outcome};
use hickory_proto::{
    op::{Message, MessageType},
    rr::{Record, rdata},
};
use reflex_core::{
    hooks::{AttachedHook, HookStatus, NamedNamespace, PodSide, TrustedClients},
    routes::{RouteSettings, RouteTable},
    traces::{PacketKind, Pairing, Passed, REPLY_TIMEOUT, TracedPacket},
    trial::{Comparison, KernelUpdate, Shadow},
};

use crate::builders::{added, deleted, question, route_table, service};

const LINK: u32 = 7;
const QUERY: PacketKind = PacketKind::Query(Outcome::PassObservedMiss);
const REPLY: PacketKind = PacketKind::Reply { is_over_tcp: false, is_inside_pod: false };

fn query(id: u16, asked: &str) -> Vec<u8> {
    question(asked).to_message(id, false).to_vec().unwrap()
}

fn reply(id: u16, asked: &str, ttl: u32) -> Vec<u8> {
    let mut message = Message::from_vec(&query(id, asked)).unwrap();
    message.metadata.message_type = MessageType::Response;
    let address = rdata::A::new(192, 0, 2, 1);
    let name = message.queries[0].name.clone();
    message.add_answer(Record::from_rdata(name, ttl, hickory_proto::rr::RData::A(address)));
    message.to_vec().unwrap()
}

/// One pod's hook, and the queries that have come out of the pairing.
struct Hook {
    pairing: Pairing,
    status: HookStatus,
    now: Instant,
    done: Vec<Passed>,
}

impl Hook {
    fn new(has_veth_to_itself: bool) -> Self {
        let trusted = TrustedClients::Pod {
            namespace: None,
            key: None,
            addresses: Vec::new(),
            may_steer: has_veth_to_itself,
            no_check: None,
        };
        let hook = AttachedHook {
            interface: "veth".into(),
            mtu: 1500,
            hook: AnyHook::Pod,
            trusted,
            pod_side: None,
        };
        let status = HookStatus { interfaces: [(LINK, hook)].into(), ..HookStatus::default() };
        Self { pairing: Pairing::default(), status, now: Instant::now(), done: Vec::new() }
    }

    fn see(&mut self, kind: PacketKind, payload: Vec<u8>) {
        self.see_with("10.96.0.10:53", kind, payload);
    }

    fn see_with(&mut self, server: &str, kind: PacketKind, payload: Vec<u8>) {
        let packet = TracedPacket {
            kind,
            link: LINK,
            hook: AnyHook::Pod,
            client: "10.244.0.2:40000".parse().unwrap(),
            server: server.parse().unwrap(),
            at: self.now,
            time: SystemTime::UNIX_EPOCH,
            took: Duration::ZERO,
            len: payload.len(),
            payload: payload.into(),
        };
        self.pairing.take(&packet, &self.status, &mut |query| self.done.push(query));
    }

    fn pass(&mut self, time: Duration) {
        self.now += time;
        self.pairing.expire(&self.status, self.now, &mut |query| self.done.push(query));
    }

    /// Each query that has come out since the last call, with what became of it.
    fn outcomes(&mut self) -> Vec<String> {
        let describe = |Passed { event, .. }| match event.rcode {
            Some(_) => format!("{} after {:?}", event.question, event.duration),
            None if event.is_unanswered => format!("{} unanswered", event.question),
            None => format!("{} unknown", event.question),
        };
        self.done.drain(..).map(describe).collect()
    }

    fn exchange(&mut self, asked: &str, ttl: u32) -> Passed {
        self.see(QUERY, query(1, asked));
        self.see(REPLY, reply(1, asked, ttl));
        self.done.pop().unwrap()
    }
}

#[test]
fn a_reply_ends_the_last_attempt_at_its_own_question() {
    let mut hook = Hook::new(true);
    hook.see(QUERY, query(1, "a.example"));
    hook.pass(Duration::from_secs(5));
    hook.see(QUERY, query(1, "a.example"));
    hook.see(QUERY, query(1, "a.example AAAA"));
    hook.pass(Duration::from_millis(3));
    hook.see(REPLY, reply(2, "a.example", 30));
    hook.see(REPLY, reply(1, "a.example", 30));
    assert_eq!(hook.outcomes(), ["a.example. A after 3ms"]);
    hook.pass(REPLY_TIMEOUT);
    assert_eq!(hook.outcomes(), ["a.example. A unanswered", "a.example. AAAA unanswered"]);
}

#[test]
fn one_query_to_two_servers_gets_each_servers_own_reply() {
    const OTHER: &str = "192.0.2.53:53";
    let mut hook = Hook::new(true);
    hook.see(QUERY, query(1, "a.example"));
    hook.see_with(OTHER, PacketKind::Query(Outcome::PassNotServed), query(1, "a.example"));
    hook.see(REPLY, reply(1, "a.example", 30));
    hook.see(REPLY, reply(1, "a.example", 30));
    hook.see_with(OTHER, REPLY, reply(1, "a.example", 30));
    let ends = |it: &Passed| format!("{} {}", it.event.destination, it.event.server.unwrap());
    assert_eq!(
        Vec::from_iter(hook.done.iter().map(ends)),
        ["10.96.0.10 10.96.0.10:53", "192.0.2.53 192.0.2.53:53"]
    );
}

#[test]
fn a_reply_that_two_hooks_see_ends_one_attempt_and_names_the_backend() {
    let mut hook = Hook::new(true);
    let namespace = NamedNamespace { path: std::path::Path::new("pod").into(), inode: 1 };
    hook.status.interfaces.get_mut(&LINK).unwrap().pod_side =
        Some(PodSide { namespace, index: 2, name: "eth0".into() });
    for _ in 0..2 {
        hook.see(PacketKind::Query(Outcome::SteerMiss), query(1, "a.example"));
    }
    hook.see_with("10.244.0.9:53", REPLY, reply(1, "a.example", 30));
    hook.see(
        PacketKind::Reply { is_over_tcp: false, is_inside_pod: true },
        reply(1, "a.example", 30),
    );
    assert_eq!(hook.done[0].event.server.unwrap().to_string(), "10.244.0.9:53");
    hook.pass(REPLY_TIMEOUT);
    assert_eq!(hook.outcomes(), ["a.example. A after 0ns", "a.example. A unanswered"]);
}

#[test]
fn a_missing_reply_is_unknown_unless_it_would_have_been_seen() {
    for (has_veth_to_itself, has_seen_one, has_lost_traces, outcome) in [
        (true, true, false, "unanswered"),
        (false, true, false, "unknown"),
        (true, false, false, "unknown"),
        (true, true, true, "unknown"),
    ] {
        let mut hook = Hook::new(has_veth_to_itself);
        if has_seen_one {
            hook.exchange("first.example", 30);
        }
        hook.see(QUERY, query(2, "a.example"));
        if has_lost_traces {
            hook.pairing.note_loss(hook.now);
        }
        hook.pass(REPLY_TIMEOUT);
        assert_eq!(hook.outcomes(), [format!("a.example. A {outcome}")]);
    }
}

#[test]
fn a_flood_without_replies_is_reported_early_and_not_kept() {
    let mut hook = Hook::new(true);
    (0..20_000).for_each(|id| hook.see(QUERY, query(id, "a.example")));
    assert_eq!(hook.outcomes(), vec!["a.example. A unknown"; 20_000 - 16_384]);
}

#[test]
fn tcp_is_read_however_a_client_frames_its_writes_and_a_retransmission_is_not_a_query() {
    let framed = |message: Vec<u8>| [(message.len() as u16).to_be_bytes().into(), message].concat();
    let mut hook = Hook::new(true);
    let pipelined = [framed(query(1, "a.example")), framed(query(2, "b.example"))].concat();
    let mut length = framed(query(3, "c.example"));
    let message = length.split_off(2);
    for payload in [pipelined.clone(), pipelined, length, message, vec![0xff; 900]] {
        hook.see(PacketKind::Segment, payload);
    }
    let replies = [framed(reply(3, "c.example", 30)), framed(reply(1, "a.example", 30))].concat();
    hook.see(PacketKind::Reply { is_over_tcp: true, is_inside_pod: false }, replies);
    hook.pass(REPLY_TIMEOUT);
    assert_eq!(
        hook.outcomes(),
        ["c.example. A after 0ns", "a.example. A after 0ns", "b.example. A unknown"]
    );
}

#[test]
fn a_trial_refreshes_a_hot_reply_only_as_far_as_a_server_would() {
    let routes = route_table(RouteSettings::default(), &[]);
    // A cache counts its TTLs down, and would have little left to give.
    for (second_ttl, is_extended) in [(30, true), (20, false)] {
        let (mut hook, mut shadow) = (Hook::new(true), Shadow::default());
        let (first, update) = shadow.judge(&hook.exchange("a.example", 30), &routes);
        assert!(first.comparison == Comparison::Forwarded && update.is_none());
        hook.pass(Duration::from_secs(10));
        let (second, update) = shadow.judge(&hook.exchange("a.example", second_ttl), &routes);
        assert!(
            second.comparison == Comparison::Same && matches!(update, Some(KernelUpdate::Hot(_)))
        );
        hook.pass(Duration::from_millis(19_500));
        assert_eq!(
            shadow.refresh(&question("a.example"), &routes, hook.now).is_some(),
            is_extended
        );
    }
}

#[test]
fn a_trial_does_not_judge_what_the_agent_would_relay() {
    let routes = route_table(RouteSettings::default(), &[service("shop/web", "10.96.0.20")]);
    let (mut hook, asked) = (Hook::new(true), "web.shop.svc.cluster.local");
    let mut chaos = query(1, asked);
    *chaos.last_mut().unwrap() = 3;
    for (message, comparison) in
        [(query(1, asked), Comparison::Differs), (chaos, Comparison::Forwarded)]
    {
        hook.see(PacketKind::Segment, message);
        hook.see(PacketKind::Reply { is_over_tcp: true, is_inside_pod: false }, reply(1, asked, 5));
        assert_eq!(
            Shadow::default().judge(&hook.done.pop().unwrap(), &routes).0.comparison,
            comparison
        );
    }
}

#[test]
fn a_difference_just_after_a_change_is_put_down_to_a_cache() {
    const WEB: &str = "web.shop.svc.cluster.local";
    let web = service("shop/web", "10.96.0.20");
    let mut routes = route_table(RouteSettings::default(), &[]);
    let (mut hook, mut shadow) = (Hook::new(true), Shadow::default());
    for change in [added(web.clone()), deleted(web)] {
        let scopes = routes.apply(change);
        shadow.note_changes(&scopes, &routes, hook.now);
        let mut compare = |hook: &mut Hook, routes: &RouteTable| {
            shadow.judge(&hook.exchange(WEB, 5), routes).0.comparison
        };
        assert_eq!(compare(&mut hook, &routes), Comparison::DiffersCached);
        hook.pass(Duration::from_secs(46));
        assert_eq!(compare(&mut hook, &routes), Comparison::Differs);
    }
}
