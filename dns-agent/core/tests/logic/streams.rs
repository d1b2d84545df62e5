//! The agent's end of TCP, against a client that is scripted segment by segment.

use std::time::{Duration, Instant};

use dns_common::limits::STREAM_WINDOW;
use etherparse::{PacketBuilder, SlicedPacket, TcpHeader, TcpOptionElement, TransportSlice};
use rand::{RngExt, SeedableRng, rngs::StdRng, seq::IndexedRandom};
use reflex_core::{
    forwarder::Origin,
    streams::{NoRoom, Segment, StreamEffect, StreamId, Streams},
};

const LINK: u32 = 7;

fn frame(is_ipv6: bool, header: TcpHeader, payload: &[u8]) -> Vec<u8> {
    let link = PacketBuilder::ethernet2([2, 0, 0, 0, 0, 2], [2, 0, 0, 0, 0, 1]);
    let ip = match is_ipv6 {
        true => link.ipv6([0xfd; 16], [0xfc; 16], 64),
        false => link.ipv4([10, 1, 0, 5], [10, 96, 0, 10], 64),
    };
    let mut frame = Vec::new();
    ip.tcp_header(header).write(&mut frame, payload).unwrap();
    frame
}

fn syn(port: u16) -> TcpHeader {
    let mut header = TcpHeader::new(port, 53, 999, u16::MAX);
    header.syn = true;
    header.set_options(&[TcpOptionElement::MaximumSegmentSize(1460)]).unwrap();
    header
}

struct Client {
    streams: Streams,
    now: Instant,
    /// The next sequence number in each direction.
    sent: u32,
    received: u32,
}

impl Client {
    fn connect() -> Self {
        let mut client =
            Self { streams: Streams::new(1), now: Instant::now(), sent: 1000, received: 0 };
        assert_eq!(client.open(40000, Origin::Node), Ok(true));
        assert!(client.poll()[0].0.syn);
        client.write(&[]);
        client
    }

    fn open(&mut self, port: u16, origin: Origin) -> Result<bool, NoRoom> {
        let syn = Segment::parse(&frame(false, syn(port), &[])).unwrap();
        self.streams.accept(LINK, &syn, origin, 1500, self.now)
    }

    fn header(&self) -> TcpHeader {
        let mut header = TcpHeader::new(40000, 53, self.sent, u16::MAX);
        (header.ack, header.acknowledgment_number) = (true, self.received);
        header
    }

    /// Returns the queries that the agent reads then.
    fn write(&mut self, payload: &[u8]) -> Vec<StreamId> {
        let segment = Segment::parse(&frame(false, self.header(), payload)).unwrap();
        self.sent += payload.len() as u32;
        self.streams.receive(LINK, &segment, self.now);
        Vec::from_iter(std::iter::from_fn(|| self.streams.next_query(self.now)).map(|it| it.0))
    }

    fn answer(&mut self, id: StreamId, len: usize) {
        self.streams.reply(id, &vec![1; len], self.now);
    }

    /// The agent's segments, each with the length of its data.
    fn poll(&mut self) -> Vec<(TcpHeader, usize)> {
        let mut segments = Vec::new();
        self.streams.poll(self.now, |effect| {
            let StreamEffect::Send { frame, .. } = effect else { return };
            let packet = SlicedPacket::from_ethernet(&frame).unwrap();
            let Some(TransportSlice::Tcp(tcp)) = packet.transport else { panic!("it is not TCP") };
            let len = tcp.payload().len() as u32 + u32::from(tcp.syn() || tcp.fin());
            self.received = tcp.sequence_number().wrapping_add(len);
            segments.push((tcp.to_header(), tcp.payload().len()));
        });
        segments
    }

    fn acks(&mut self) -> Vec<u32> {
        self.poll().iter().map(|(header, _)| header.acknowledgment_number).collect()
    }

    fn wait(&mut self, millis: u64) -> Vec<(TcpHeader, usize)> {
        self.now += Duration::from_millis(millis);
        self.poll()
    }
}

const QUERY: [u8; 5] = [0, 3, 1, 2, 3];

#[test]
fn a_query_is_acknowledged_only_with_its_reply_unless_its_client_pipelines() {
    let mut client = Client::connect();
    assert!(client.write(&QUERY[..2]).is_empty());
    assert_eq!(client.acks(), [client.sent], "Nagle's algorithm waits for this");
    let ids = client.write(&[&QUERY[2..], &QUERY].concat());
    assert_eq!((ids.len(), client.acks()), (2, vec![]));
    client.answer(ids[0], 10);
    assert_eq!(client.acks(), [client.sent - 1]);
    client.answer(ids[1], 10);
    assert_eq!(client.acks(), [client.sent]);

    client.write(&QUERY);
    assert!(client.poll().is_empty());
    client.write(&QUERY);
    assert_eq!(client.acks(), [client.sent]);
}

#[test]
fn a_client_that_does_not_read_is_not_read_from_and_is_reset_in_the_end() {
    let mut client = Client::connect();
    let ids = client.write(&QUERY.repeat(100));
    assert_eq!(ids.len(), 32);
    ids.into_iter().for_each(|id| client.answer(id, 1000));
    assert!(client.streams.next_query(client.now).is_none());
    client.poll();
    assert!(client.wait(8000).last().unwrap().0.rst);
    assert_eq!((client.streams.count(), client.streams.wakes_at()), (0, None));
}

#[test]
fn a_connection_that_has_to_end_gets_its_replies_first() {
    let mut client = Client::connect();
    client.streams.wind_down(|_| true, client.now);
    assert!(client.wait(400).is_empty(), "its first query may be on the way");
    let ids = client.write(&QUERY);
    assert!(client.wait(3000).is_empty());
    client.answer(ids[0], 10);
    let last = client.poll();
    assert_eq!((last.iter().map(|it| it.1).sum::<usize>(), last.last().unwrap().0.fin), (12, true));
}

#[test]
fn a_connection_that_a_backend_has_answered_first_is_left_alone() {
    let mut client = Client::connect();
    assert_eq!(client.open(40000, Origin::Node), Ok(true), "a new SYN replaces the connection");
    assert_eq!(client.open(40000, Origin::Node), Ok(false));
    client.poll();
    client.received = client.received.wrapping_add(12345);
    client.write(&QUERY);
    assert_eq!((client.poll().len(), client.streams.count()), (0, 0));
}

#[test]
fn no_client_holds_more_connections_than_are_free() {
    let mut client = Client::connect();
    let mut open = |pod: u16| {
        let ports = pod * 1000..pod * 1000 + 600;
        ports.filter(|&port| client.open(port, Origin::Pod(pod.into())).is_ok()).count()
    };
    assert_eq!([1, 2, 3].map(&mut open), [256, 128, 64]);
    client.poll();
    (0..3).for_each(|_| drop(client.wait(8000)));
    assert_eq!(client.streams.count(), 0);
}

#[test]
fn a_client_with_many_queries_is_read_in_turn_with_the_others() {
    let mut client = Client::connect();
    for port in 1..=21 {
        let origin = Origin::Pod((port / 21).into());
        client.open(port, origin).unwrap();
        client.poll();
        let header = TcpHeader { source_port: port, ..client.header() };
        let segment = Segment::parse(&frame(false, header, &QUERY.repeat(30))).unwrap();
        client.streams.receive(LINK, &segment, client.now);
    }
    let ports = std::iter::from_fn(|| client.streams.next_query(client.now));
    let ports = Vec::from_iter(ports.map(|(_, route, _)| route.client.port()));
    assert_eq!(ports.len(), 21 * 30);
    assert!(ports[..20].contains(&21));
}

/// The FIN puts the window's start beyond its end, until the agent next sends.
#[test]
fn a_far_segment_after_a_full_window_is_ignored() {
    for offset in -3..=3 {
        let mut client = Client::connect();
        let last = TcpHeader { fin: true, ..client.header() };
        let end = client.sent + STREAM_WINDOW as u32 + 1;
        let sequence_number = (end + (1 << 31)).wrapping_add_signed(offset);
        let far = TcpHeader { sequence_number, ..client.header() };
        for frame in [frame(false, last, &[0xff; STREAM_WINDOW]), frame(false, far, &[])] {
            client.streams.receive(LINK, &Segment::parse(&frame).unwrap(), client.now);
        }
        assert_eq!(client.acks().last(), Some(&end));
    }
}

#[test]
fn a_connection_may_carry_any_number_of_bytes() {
    let mut client = Client::connect();
    let query = [&1000_u16.to_be_bytes()[..], &[1; 1000]].concat();
    for _ in 0..3000 {
        let ids = client.write(&query);
        client.answer(ids[0], 10);
        assert_eq!(client.acks().last(), Some(&client.sent));
    }
}

fn odd_header(client: &Client, random: &mut StdRng) -> TcpHeader {
    let mut near = |number: u32| match random.random_range(0..12) {
        0 => random.random(),
        1 => number.wrapping_add(1 << 31).wrapping_add_signed(random.random_range(-2000..2000)),
        2 => number.wrapping_add_signed(random.random_range(-9000..9000)),
        5 => number.wrapping_add(1 << 31).wrapping_add_signed(random.random_range(-3..4)),
        3 | 4 => number.wrapping_add_signed(random.random_range(-3..4)),
        _ => number,
    };
    let mut header = client.header();
    (header.sequence_number, header.acknowledgment_number) =
        (near(client.sent), near(client.received));
    [header.syn, header.fin, header.rst] = [(); 3].map(|()| random.random_ratio(1, 25));
    header.ack = random.random_ratio(9, 10) && !header.syn;
    header.window_size = *[0, 1, 500, u16::MAX, random.random()].choose(random).unwrap();
    let options = [
        TcpOptionElement::MaximumSegmentSize(*[0, 1, 50, 1460, u16::MAX].choose(random).unwrap()),
        TcpOptionElement::WindowScale(random.random_range(0..20)),
        TcpOptionElement::SelectiveAcknowledgementPermitted,
        TcpOptionElement::Timestamp(random.random(), random.random()),
    ];
    header.set_options(&options[..random.random_range(0..=options.len())]).unwrap();
    header
}

/// A pod with `NET_RAW` can send any segment, and a panic would end the agent.
#[test]
fn any_segments_leave_no_connection_behind() {
    const SEEDS: u64 = 2000;
    let mut queries = 0;
    for seed in 0..SEEDS {
        let mut random = StdRng::seed_from_u64(seed);
        let mut client = Client::connect();
        let mut unanswered = Vec::new();
        for _ in 0..60 {
            let header = odd_header(&client, &mut random);
            let len = *[0, 0, 5, 10, 200, STREAM_WINDOW, 1900].choose(&mut random).unwrap();
            let payload = Vec::from_iter(QUERY.into_iter().cycle().take(len));
            let mut frame = frame(random.random_ratio(1, 30), header.clone(), &payload);
            if random.random_ratio(1, 10) {
                let at = random.random_range(0..frame.len().min(80));
                frame[at] = *[0, 1, 0xff, random.random()].choose(&mut random).unwrap();
            }
            let Some(segment) = Segment::parse(&frame) else { continue };
            assert_eq!(segment.hand_back().len(), frame.len());
            if segment.is_syn {
                client.streams.accept(LINK, &segment, Origin::Node, 1500, client.now).unwrap();
            } else {
                client.streams.receive(LINK, &segment, client.now);
            }
            // The agent reads a batch of segments before it does anything else.
            if random.random_ratio(1, 4) {
                client.sent = client.sent.wrapping_add(len as u32);
                continue;
            }
            while let Some((id, ..)) = client.streams.next_query(client.now) {
                unanswered.push(id);
                queries += 1;
            }
            for id in unanswered.split_off(random.random_range(0..=unanswered.len())) {
                client.answer(id, *[20, 600, 9000].choose(&mut random).unwrap());
            }
            let pause = *[0, 0, 0, 1, 50, 1100].choose(&mut random).unwrap();
            if let Some((last, _)) = client.wait(pause).last() {
                client.sent = last.acknowledgment_number;
            }
        }
        unanswered.into_iter().for_each(|id| client.answer(id, 20));
        client.poll();
        for _ in 0..100 {
            let Some(at) = client.streams.wakes_at() else { break };
            client.now = client.now.max(at);
            client.poll();
            while let Some((id, ..)) = client.streams.next_query(client.now) {
                client.streams.end_query(id, false, client.now);
            }
            client.poll();
        }
        assert_eq!(client.streams.count(), 0, "seed {seed}");
    }
    assert!(queries > 10 * SEEDS, "{queries}");
}
