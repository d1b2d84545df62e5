//! A queue in front of a backend's CoreDNS.

use std::{
    cell::RefCell,
    collections::HashMap,
    net::{SocketAddr, UdpSocket},
    sync::{Arc, Mutex, Weak},
    time::{Duration, Instant},
};

use hickory_proto::op::{Message, ResponseCode};
use nix::sys::socket::{setsockopt, sockopt::RcvBufForce};
use reflex_lab::{millis, node::Pod, scripted::reply_to};
use tokio::time::{sleep, sleep_until};

use super::sockets::{listen_on, receive, send_after, spawn_server, spawn_tcp_server};
use crate::{framing, scenario::BackendFault};

pub const QUEUE_PORT: u16 = 5300;
const COREDNS: &str = "127.0.0.1:53";

pub struct Queue {
    fault: Mutex<Option<BackendFault>>,
    service_time: Duration,
    free_at: Mutex<Instant>,
}

impl Queue {
    /// Takes the pod's queries in order, and passes them on to its CoreDNS. Datagrams that wait do so
    /// in a socket's buffer of the usual size.
    pub fn start(pod: &Pod, capacity: Option<u32>) -> Arc<Self> {
        let handle = Arc::new(Self {
            fault: Mutex::default(),
            service_time: capacity.map_or(Duration::ZERO, |rate| Duration::from_secs(1) / rate),
            free_at: Mutex::new(Instant::now()),
        });
        let queue = Arc::downgrade(&handle);
        let socket = pod.enter(|| UdpSocket::bind(("::", QUEUE_PORT))).unwrap();
        let listener = listen_on(pod, QUEUE_PORT);
        let redirect = format!("meta l4proto {{ udp, tcp }} th dport 53 redirect to :{QUEUE_PORT}");
        pod.nft(
            "relay",
            &format!("chain relay {{\ntype nat hook prerouting priority -100\n{redirect}\n}}"),
        );
        spawn_server(pod, socket, async move |outer| {
            let for_tcp = queue.clone();
            spawn_tcp_server(listener, move |query| relay_over_tcp(for_tcp.clone(), query));
            relay_datagrams(&outer, &queue).await;
        });
        handle
    }

    pub fn set_fault(&self, fault: Option<BackendFault>) {
        *self.fault.lock().unwrap() = fault;
    }

    fn fault(&self) -> Option<BackendFault> {
        *self.fault.lock().unwrap()
    }

    /// Waits until the backend has time for one more query. Both transports share its capacity.
    async fn await_turn(&self) {
        while self.fault() == Some(BackendFault::Paused) {
            sleep(millis(1)).await;
        }
        let turn = {
            let mut free_at = self.free_at.lock().unwrap();
            // Timers are coarse, so it may make up for a little lost time.
            let turn = (*free_at).max(Instant::now() - millis(5));
            *free_at = turn + self.service_time;
            turn
        };
        if turn > Instant::now() {
            sleep_until(turn.into()).await;
        }
    }

    /// `None` unless the backend refuses queries.
    fn refusal(&self, query: &[u8]) -> Option<Vec<u8>> {
        (self.fault() == Some(BackendFault::Refusing)).then(|| {
            reply_to(&Message::from_vec(query).unwrap(), ResponseCode::Refused).to_vec().unwrap()
        })
    }

    fn reply_delay(&self) -> Duration {
        match self.fault() {
            Some(BackendFault::Slow(delay)) => millis(delay),
            _ => Duration::ZERO,
        }
    }
}

async fn relay_datagrams(outer: &Arc<tokio::net::UdpSocket>, queue: &Weak<Queue>) {
    let inner = tokio::net::UdpSocket::bind("127.0.0.1:0").await.unwrap();
    setsockopt(&inner, RcvBufForce, &(8 << 20)).unwrap();
    // For each ID that CoreDNS was sent, the client and its own ID.
    let clients = RefCell::new(HashMap::<[u8; 2], (SocketAddr, [u8; 2])>::new());
    let pass_queries = async {
        for id in (0..=u16::MAX).cycle().map(u16::to_be_bytes) {
            let Some((mut query, client, queue)) = receive(outer, queue).await else { break };
            queue.await_turn().await;
            if let Some(refusal) = queue.refusal(&query) {
                send_after(outer, refusal, client, Duration::ZERO);
            } else {
                clients.borrow_mut().insert(id, (client, replace_id(&mut query, id)));
                let _ = inner.send_to(&query, COREDNS).await;
            }
        }
    };
    let pass_replies = async {
        while let Some((mut reply, _, queue)) = receive(&inner, queue).await {
            let asker = clients.borrow_mut().remove(&reply[..2]);
            let Some((client, id)) = asker else { continue };
            replace_id(&mut reply, id);
            send_after(outer, reply, client, queue.reply_delay());
        }
    };
    tokio::join!(pass_queries, pass_replies);
}

async fn relay_over_tcp(queue: Weak<Queue>, query: Vec<u8>) -> Option<Vec<u8>> {
    let queue = queue.upgrade()?;
    queue.await_turn().await;
    if let Some(refusal) = queue.refusal(&query) {
        return Some(refusal);
    }
    let reply = framing::exchange(COREDNS, &query).await?;
    let delay = queue.reply_delay();
    if !delay.is_zero() {
        sleep(delay).await;
    }
    Some(reply)
}

fn replace_id(message: &mut [u8], id: [u8; 2]) -> [u8; 2] {
    std::mem::replace(message.first_chunk_mut().unwrap(), id)
}
