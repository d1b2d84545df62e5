//! The upstream of cluster DNS.

use std::{
    collections::HashSet,
    net::{IpAddr, Ipv6Addr, UdpSocket},
    sync::{Arc, Mutex, Weak},
    time::Duration,
};

use hickory_proto::{
    op::{Message, ResponseCode},
    rr::RecordType,
};
use nix::sys::socket::{setsockopt, sockopt::RcvBufForce};
use reflex_lab::{
    millis,
    node::Pod,
    scripted::{address_of, answer},
};

use super::sockets::{listen_on, receive, send_after, spawn_server, spawn_tcp_server};
use crate::scenario::{Transport, wide_addresses};

const TTL: u32 = 3;

#[derive(Default)]
pub struct Internet {
    pub is_silent: bool,
    pub loss_percent: u8,
    pub slow_queries: usize,
    lost: HashSet<String>,
}

/// Only names whose second label is `dual` or `inner` have one.
pub fn ipv6_address_of(name: &str) -> Option<IpAddr> {
    let IpAddr::V4(v4) = address_of(name) else { unreachable!() };
    let address = Ipv6Addr::from_bits(0x2001_0db8 << 96 | u128::from(v4.to_bits()));
    matches!(name.split('.').nth(1), Some("dual" | "inner")).then_some(address.into())
}

impl Internet {
    /// A name whose first label begins with `dead` is never answered. One whose second label is
    /// `ms300` takes 300 ms. Every name has one IPv4 address, or 40 if that label is `wide`. Under `test`,
    /// only those exist whose second label is `inner`.
    pub fn start(pod: &Pod) -> Arc<Mutex<Self>> {
        let handle = Arc::<Mutex<Self>>::default();
        let state = Arc::downgrade(&handle);
        let socket = pod.enter(|| UdpSocket::bind("0.0.0.0:53")).unwrap();
        setsockopt(&socket, RcvBufForce, &(8 << 20)).unwrap();
        let listener = listen_on(pod, 53);
        spawn_server(pod, socket, async move |socket| {
            let for_tcp = state.clone();
            spawn_tcp_server(listener, move |query| reply_over_tcp(for_tcp.clone(), query));
            while let Some((query, source, state)) = receive(&socket, &state).await {
                if let Some((reply, delay)) = state.lock().unwrap().reply(&query, Transport::Udp) {
                    send_after(&socket, reply, source, delay);
                }
            }
        });
        handle
    }

    fn reply(&mut self, query: &[u8], transport: Transport) -> Option<(Vec<u8>, Duration)> {
        let query = Message::from_vec(query).ok()?;
        let question = query.queries.first()?;
        let name = question.name.to_ascii().to_lowercase();
        let second_label = name.split('.').nth(1);
        let delay = second_label.and_then(|label| label.strip_prefix("ms")?.parse().ok());
        self.slow_queries += usize::from(delay.is_some());
        let address = address_of(&name);
        // The name decides, so that both runs lose the same packets. TCP repairs a loss itself.
        let IpAddr::V4(hash) = address else { unreachable!() };
        let is_lost =
            transport == Transport::Udp && hash.to_bits() % 100 < self.loss_percent.into();
        if self.is_silent || name.starts_with("dead") || is_lost && self.lost.insert(name.clone()) {
            return None;
        }
        let code = match name.ends_with(".local.")
            || name.ends_with(".test.") && second_label != Some("inner")
        {
            true => ResponseCode::NXDomain,
            false => ResponseCode::NoError,
        };
        let has_address = code == ResponseCode::NoError && question.query_type == RecordType::A;
        let addresses = match (has_address, second_label) {
            (false, _)
                if code == ResponseCode::NoError && question.query_type == RecordType::AAAA =>
            {
                Vec::from_iter(ipv6_address_of(&name))
            }
            (false, _) => Vec::new(),
            (true, Some("wide")) => wide_addresses(),
            (true, _) => vec![address],
        };
        let mut reply = answer(&query, code, &addresses, TTL);
        if transport == Transport::Udp && reply.to_vec().ok()?.len() > query.max_payload().into() {
            reply = reply.truncate();
        }
        Some((reply.to_vec().ok()?, millis(delay.unwrap_or(0))))
    }

    pub fn reset(&mut self) {
        *self = Self::default();
    }
}

async fn reply_over_tcp(state: Weak<Mutex<Internet>>, query: Vec<u8>) -> Option<Vec<u8>> {
    let (reply, delay) = state.upgrade()?.lock().unwrap().reply(&query, Transport::Tcp)?;
    if !delay.is_zero() {
        tokio::time::sleep(delay).await;
    }
    Some(reply)
}
