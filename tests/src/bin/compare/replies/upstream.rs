//! An upstream whose reply is described by the first label of the name: `KIND-TTL-...`.

use std::{
    collections::HashMap,
    net::IpAddr,
    time::{Duration, Instant},
};

use hickory_proto::{
    op::{Message, ResponseCode},
    rr::{
        Name, RData, Record,
        RecordType::{self, A, MX, SRV, TXT},
        rdata,
    },
};
use reflex_lab::scripted::{ReceivedQuery, answer, answer_as_internet, reply_to};

/// Each with the one type that it has records of.
pub const KINDS: &[(&str, RecordType)] = &[
    ("three", A),
    // It takes turns between two addresses.
    ("turns", A),
    // These two change after `CHANGES_AFTER`: one gets a new address, and one comes to exist.
    ("moves", A),
    ("appears", TXT),
    ("absent", A),
    ("failing", A),
    ("signed", A),
    // Behind a CNAME in mixed case. The second just fits in 512 bytes.
    ("alias", A),
    ("tight", A),
    ("large", A),
    ("mail", MX),
    ("services", SRV),
];
const CHANGES_AFTER: Duration = Duration::from_millis(1100);

fn name(text: &str) -> Name {
    Name::from_ascii(text).unwrap()
}

fn addresses(hosts: impl IntoIterator<Item = u8>) -> Vec<RData> {
    hosts.into_iter().map(|host| IpAddr::from([198, 19, 0, host]).into()).collect()
}

pub fn script(started_at: Instant) -> impl FnMut(&ReceivedQuery) -> Vec<Message> {
    let mut turns = HashMap::<String, u8>::new();
    move |received| {
        let mut parts = received.name.split(['-', '.']);
        let kind = parts.next().and_then(|word| KINDS.iter().find(|(kind, _)| *kind == word));
        let (Some(&(kind, own_type)), Some(Ok(ttl))) = (kind, parts.next().map(str::parse)) else {
            return answer_as_internet(received);
        };
        let query = &received.query;
        let has_changed = started_at.elapsed() >= CHANGES_AFTER;
        let turn = turns.entry(received.name.clone()).or_default();
        *turn ^= 1;
        let mut reply = match kind {
            "failing" => reply_to(query, ResponseCode::ServFail),
            "absent" => answer(query, ResponseCode::NXDomain, &[], ttl),
            "appears" if !has_changed => answer(query, ResponseCode::NXDomain, &[], ttl),
            _ if query.queries[0].query_type != own_type => {
                answer(query, ResponseCode::NoError, &[], ttl)
            }
            "moves" => with_records(query, kind, ttl, has_changed.into()),
            _ => with_records(query, kind, ttl, *turn),
        };
        let wants_ad = query.metadata.authentic_data
            || query.edns.as_ref().is_some_and(|edns| edns.flags().dnssec_ok);
        reply.metadata.authentic_data = kind == "signed" && wants_ad;
        reply.edns.clone_from(&query.edns);
        if !received.is_tcp && reply.to_vec().unwrap().len() > query.max_payload().into() {
            reply = reply.truncate();
        }
        vec![reply]
    }
}

/// `host` is the address of a kind that has only one.
fn with_records(query: &Message, kind: &str, ttl: u32, host: u8) -> Message {
    let mut reply = reply_to(query, ResponseCode::NoError);
    let mut owner = query.queries[0].name.clone();
    if ["alias", "tight"].contains(&kind) {
        let target = name("Edge.Of-A-Long-Name.CDN.Example.");
        let alias = RData::CNAME(rdata::CNAME(target.clone()));
        reply.answers.push(Record::from_rdata(
            std::mem::replace(&mut owner, target),
            ttl + 7,
            alias,
        ));
    }
    let servers = || (1..=3).map(|number| (number, name(&format!("Host{number}.Mail.example."))));
    let data = match kind {
        "three" | "alias" => addresses([3, 1, 2]),
        "tight" => addresses(1..=25),
        "large" => addresses(1..=110),
        "appears" => vec![RData::TXT("Published".to_owned().try_into().unwrap())],
        "mail" => servers().map(|(_, host)| RData::MX(rdata::MX::new(10, host))).collect(),
        "services" => {
            let glue = servers().zip(addresses(1..=3));
            reply
                .additionals
                .extend(glue.map(|((_, host), data)| Record::from_rdata(host, ttl, data)));
            servers().map(|(port, host)| RData::SRV(rdata::SRV::new(0, 1, port, host))).collect()
        }
        "turns" | "moves" => addresses([host]),
        _ => addresses([1]),
    };
    reply.answers.extend(data.into_iter().map(|data| Record::from_rdata(owner.clone(), ttl, data)));
    reply
}
