//! A plain client, with a new socket for each lookup.

use std::time::{Duration, Instant};

use hickory_proto::{op::Message, rr::RecordType};
use reflex_lab::{
    client::{ReplyExt, query, with_edns},
    node::DNS,
};
use tokio::{net::UdpSocket, runtime::Builder, task::JoinSet, time::timeout};

use super::lookup::{Lookup, is_conclusive};
use crate::{
    framing,
    scenario::{DnssecBit, Load, Transport},
};

#[derive(Clone, Copy)]
pub struct PlainClient {
    pub load: Load,
    pub attempts: usize,
    /// For each attempt, including the TCP that follows a truncated reply.
    pub patience: Duration,
}

impl PlainClient {
    /// Runs in the namespace of the calling thread.
    pub fn look_up_all(self, lookups: Vec<Lookup>) -> Vec<Lookup> {
        Builder::new_current_thread().enable_all().build().unwrap().block_on(async {
            let mut tasks = JoinSet::new();
            for lookup in lookups {
                if lookup.started_at > Instant::now() {
                    tokio::time::sleep_until(lookup.started_at.into()).await;
                }
                tasks.spawn(self.look_up(lookup));
            }
            tasks.join_all().await
        })
    }

    fn query(self, name: &str) -> Message {
        let mut query = query(name, RecordType::A);
        query.metadata.checking_disabled = self.load.bit == Some(DnssecBit::Cd);
        if self.load.bit == Some(DnssecBit::Do) {
            // With more room, the wide names would not be truncated.
            query = with_edns(query, 512);
            query.edns.as_mut().unwrap().set_dnssec_ok(true);
        }
        query
    }

    /// Like libc, it repeats the same query, from the same UDP socket, and at once after an error.
    async fn look_up(self, mut lookup: Lookup) -> Lookup {
        let query = self.query(&lookup.name);
        let mut socket = None;
        lookup.started_at = Instant::now();
        for _ in 0..self.attempts {
            if let Ok(Some(reply)) = timeout(self.patience, self.ask(&mut socket, &query)).await
                && is_conclusive(&reply.code())
            {
                lookup.answer = Some(reply.summary());
                break;
            }
        }
        lookup.took = Some(lookup.started_at.elapsed());
        lookup
    }

    async fn ask(self, socket: &mut Option<UdpSocket>, query: &Message) -> Option<Message> {
        if self.load.transport == Transport::Udp {
            if socket.is_none() {
                *socket = open_socket().await;
            }
            let reply = ask_over_udp(socket.as_ref()?, query).await?;
            if !reply.metadata.truncation {
                return Some(reply);
            }
        }
        let reply = parse(&framing::exchange((DNS, 53), &query.to_vec().unwrap()).await?);
        assert_eq!(reply.metadata.id, query.metadata.id, "the ID of a reply over TCP");
        Some(reply)
    }
}

/// `None` on a node that has no free port.
async fn open_socket() -> Option<UdpSocket> {
    let socket = UdpSocket::bind("0.0.0.0:0").await.ok()?;
    socket.connect((DNS, 53)).await.unwrap();
    Some(socket)
}

/// Like libc, it skips a reply with another ID: a late one, for a socket that had this port before.
async fn ask_over_udp(socket: &UdpSocket, query: &Message) -> Option<Message> {
    let _ = socket.send(&query.to_vec().unwrap()).await;
    loop {
        let mut reply = Vec::with_capacity(512);
        socket.recv_buf(&mut reply).await.ok()?;
        let reply = parse(&reply);
        if reply.metadata.id == query.metadata.id {
            return Some(reply);
        }
    }
}

fn parse(reply: &[u8]) -> Message {
    Message::from_vec(reply).expect("the reply is well formed")
}
