//! Seeded mutations of queries and replies, through all that reads them.

use std::net::IpAddr;

use dns_agent::wire::{
    Answer, Query, Question, Sections,
    frame::{self, Datagram, Endpoint},
};
use hickory_proto::{
    op::{Message, OpCode},
    rr::{Name, RData, Record, RecordType, rdata},
};
use rand::{RngExt, SeedableRng, rngs::StdRng};

fn question() -> Question {
    Question::new("www.example.com".parse().unwrap(), RecordType::A)
}

fn mutated(bytes: &[u8], random: &mut StdRng) -> Vec<u8> {
    let mut bytes = bytes[..if random.random_ratio(1, 8) {
        random.random_range(1..bytes.len())
    } else {
        bytes.len()
    }]
        .to_vec();
    for _ in 0..random.random_range(0..4) {
        let at = random.random_range(0..bytes.len());
        bytes[at] = if random.random() {
            random.random()
        } else {
            bytes[at] ^ 1 << random.random_range(0..8)
        };
    }
    bytes
}

#[test]
fn whatever_frame_is_accepted_gets_a_reply_to_its_own_question() {
    let (mut random, mut accepted) = (StdRng::seed_from_u64(1), 0);
    for sockets in [["10.0.0.1:9", "10.0.0.2:53"], ["[fd00::1]:9", "[fd00::2]:53"]] {
        let [from, to] =
            sockets.map(|socket| Endpoint { mac: [2; 6], socket: socket.parse().unwrap() });
        let good =
            frame::build(from, to, 64, &question().to_message(7, true).to_vec().unwrap()).unwrap();
        for _ in 0..50_000 {
            let Some(datagram) = Datagram::parse(&mutated(&good, &mut random)) else { continue };
            let Ok(query) = Query::parse(&datagram.payload) else { continue };
            let message =
                Answer::pack(&query.question, Sections::default()).render(&query, 512, None, 0);
            let reply = Datagram::parse(&datagram.reply(&message).unwrap()).unwrap();
            let [asked, replied] =
                [&datagram, &reply].map(|it| Message::from_vec(&it.payload).unwrap());
            assert_eq!(
                (reply.to, reply.from, replied.metadata.id, replied.queries),
                (datagram.from, datagram.to, asked.metadata.id, asked.queries)
            );
            accepted += 1;
        }
    }
    assert!(accepted > 10_000);
}

#[test]
fn whatever_reply_is_accepted_keeps_its_records_in_any_rotation_and_at_any_size() {
    let (mut random, mut good, target) = (
        StdRng::seed_from_u64(2),
        Message::response(7, OpCode::Query),
        Name::from_ascii("cdn.Example.com.").unwrap(),
    );
    good.add_query(question().to_wire());
    good.add_answer(Record::from_rdata(
        question().name.to_wire(),
        60,
        RData::CNAME(rdata::CNAME(target.clone())),
    ));
    good.add_answers((1..=4).map(|host| {
        Record::from_rdata(target.clone(), 30, IpAddr::from([192, 0, 2, host]).into())
    }));
    good.add_authority(Record::from_rdata(
        target.base_name(),
        60,
        RData::NS(rdata::NS(target.clone())),
    ));
    good.add_additional(Record::from_rdata(
        target.clone(),
        60,
        RData::SRV(rdata::SRV::new(1, 2, 3, target)),
    ));
    let (good, query) = (
        good.to_vec().unwrap(),
        Query::parse(&question().to_message(7, true).to_vec().unwrap().into()).unwrap(),
    );
    let mut accepted = 0;
    for turn in 0..50_000 {
        let Ok(reply) = Message::from_vec(&mutated(&good, &mut random)) else { continue };
        let (answer, limit) =
            (Answer::pack(&question(), reply.clone().into()), random.random_range(44..400));
        let bytes = answer.render(&query, limit, Some(9), turn);
        let relayed = Message::from_vec(&bytes).unwrap_or_else(|error| panic!("{error}: {reply}"));
        assert!(
            bytes.len() <= limit
                && relayed
                    .all_sections()
                    .all(|it| it.ttl == 9 && reply.all_sections().any(|own| own == it)),
            "{reply}{relayed}"
        );
        assert!(
            relayed.metadata.truncation
                || relayed.all_sections().count() == reply.all_sections().count()
        );
        accepted += 1;
    }
    assert!(accepted > 10_000);
}
