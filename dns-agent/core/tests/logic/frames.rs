//! Seeded mutations of queries and replies, through all that reads them.

use std::net::IpAddr;

use hickory_proto::{
    op::{Message, OpCode},
    rr::{Name, RData, Record, RecordType, rdata},
};
use rand::{RngExt, SeedableRng, rngs::StdRng};
use reflex_core::wire::{
    Answer, Query, Question, Sections,
    frame::{self, Datagram, FrameAddress},
};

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
    let mut random = StdRng::seed_from_u64(1);
    let mut accepted = 0;
    for sockets in [["10.0.0.1:9", "10.0.0.2:53"], ["[fd00::1]:9", "[fd00::2]:53"]] {
        let [from, to] =
            sockets.map(|socket| FrameAddress { mac: [2; 6], socket: socket.parse().unwrap() });
        let good =
            frame::build(from, to, 64, &question().to_message(7, true).to_vec().unwrap()).unwrap();
        for _ in 0..50_000 {
            let Some(datagram) = Datagram::parse(&mutated(&good, &mut random)) else { continue };
            let Ok(query) = Query::parse(&datagram.payload) else { continue };
            let message =
                Answer::pack(&query.question, Sections::default()).render(&query, 512, None, 0);
            let reply = Datagram::parse(&datagram.reply(&message).unwrap()).unwrap();
            let [asked, replied] =
                [&datagram, &reply].map(|sent| Message::from_vec(&sent.payload).unwrap());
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
    let mut random = StdRng::seed_from_u64(2);
    let mut good = Message::response(7, OpCode::Query);
    let target = Name::from_ascii("cdn.Example.com.").unwrap();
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
    let good = good.to_vec().unwrap();
    let query = Query::parse(&question().to_message(7, true).to_vec().unwrap().into()).unwrap();
    let mut accepted = 0;
    for rotation in 0..50_000 {
        let Ok(reply) = Message::from_vec(&mutated(&good, &mut random)) else { continue };
        let answer = Answer::pack(&question(), reply.clone().into());
        let limit = random.random_range(44..400);
        let bytes = answer.render(&query, limit, Some(9), rotation);
        let relayed = Message::from_vec(&bytes).unwrap_or_else(|error| panic!("{error}: {reply}"));
        assert!(
            bytes.len() <= limit
                && relayed
                    .all_sections()
                    .all(|record| record.ttl == 9 && reply.all_sections().any(|own| own == record)),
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
