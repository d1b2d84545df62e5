//! The Internet, and a queue in front of a backend. Both can be slow, which CoreDNS cannot be told.

use std::{
    cell::RefCell,
    collections::{HashMap, HashSet},
    net::{IpAddr, SocketAddr, UdpSocket},
    sync::{Arc, Mutex, Weak},
    thread,
    time::{Duration, Instant},
};

use hickory_proto::{
    op::{Message, ResponseCode},
    rr::RecordType,
};
use nix::sys::socket::{setsockopt, sockopt::RcvBufForce};
use reflex_lab::{
    millis,
    node::Pod,
    scripted::{address_of, answer, reply_to},
};
use tokio::{runtime::Builder, time::timeout};

use crate::scenario::BackendFault;

const QUEUE_PORT: u16 = 5300;
const TTL: u32 = 3;
const POLL: Duration = Duration::from_millis(200);

/// Runs a server on a thread inside the pod, with a runtime of its own.
fn spawn_server<F: Future>(
    pod: &Pod,
    socket: UdpSocket,
    serve: impl FnOnce(Arc<tokio::net::UdpSocket>) -> F + Send + 'static,
) {
    socket.set_nonblocking(true).unwrap();
    let run = move || {
        let runtime = Builder::new_current_thread().enable_all().build().unwrap();
        runtime.block_on(async { _ = serve(Arc::new(socket.try_into().unwrap())).await });
    };
    pod.enter(|| drop(thread::spawn(run)));
}

/// The next datagram, or `None` once the server's handle has been dropped.
async fn receive<T>(
    socket: &tokio::net::UdpSocket,
    state: &Weak<T>,
) -> Option<(Vec<u8>, SocketAddr, Arc<T>)> {
    let mut buffer = [0; 1500];
    loop {
        let received = timeout(POLL, socket.recv_from(&mut buffer)).await;
        let state = state.upgrade()?;
        if let Ok(Ok((len, source))) = received {
            return Some((buffer[..len].to_vec(), source, state));
        }
    }
}

#[derive(Default)]
pub struct Internet {
    pub is_silent: bool,
    pub loss_percent: u8,
    pub slow_queries: usize,
    lost: HashSet<String>,
}

impl Internet {
    /// A name whose first label begins with `dead` is never answered. One whose second label is
    /// `ms300` takes 300 ms. Every name has one IPv4 address.
    pub fn start(pod: &Pod) -> Arc<Mutex<Self>> {
        let handle = Arc::<Mutex<Self>>::default();
        let state = Arc::downgrade(&handle);
        let socket = pod.enter(|| UdpSocket::bind("0.0.0.0:53")).unwrap();
        setsockopt(&socket, RcvBufForce, &(8 << 20)).unwrap();
        spawn_server(pod, socket, async move |socket| {
            while let Some((query, source, state)) = receive(&socket, &state).await {
                let Some((reply, delay)) = state.lock().unwrap().reply(&query) else { continue };
                send_after(&socket, reply, source, delay);
            }
        });
        handle
    }

    fn reply(&mut self, query: &[u8]) -> Option<(Vec<u8>, Duration)> {
        let query = Message::from_vec(query).ok()?;
        let question = query.queries.first()?;
        let name = question.name.to_ascii().to_lowercase();
        let delay = name.split('.').nth(1).and_then(|label| label.strip_prefix("ms")?.parse().ok());
        self.slow_queries += usize::from(delay.is_some());
        let address = address_of(&name);
        // The name decides, so that both runs lose the same packets.
        let IpAddr::V4(hash) = address else { unreachable!() };
        let is_lost = hash.to_bits() % 100 < self.loss_percent.into();
        if self.is_silent || name.starts_with("dead") || is_lost && self.lost.insert(name.clone()) {
            return None;
        }
        let code = match name.ends_with(".local.") {
            true => ResponseCode::NXDomain,
            false => ResponseCode::NoError,
        };
        let has_address = code == ResponseCode::NoError && question.query_type == RecordType::A;
        let reply = answer(&query, code, has_address.then_some(address).as_slice(), TTL);
        Some((reply.to_vec().ok()?, millis(delay.unwrap_or(0))))
    }

    pub fn reset(&mut self) {
        *self = Self::default();
    }
}

/// The fault that a backend's queue has now, if any.
pub type QueueFault = Arc<Mutex<Option<BackendFault>>>;

/// Takes the pod's UDP queries in order, and passes them on to its CoreDNS. Those that wait do so in
/// a socket's buffer of the usual size.
pub fn start_queue(pod: &Pod, capacity: Option<u32>) -> QueueFault {
    let handle = QueueFault::default();
    let state = Arc::downgrade(&handle);
    let socket = pod.enter(|| UdpSocket::bind(("::", QUEUE_PORT))).unwrap();
    let redirect = format!("udp dport 53 redirect to :{QUEUE_PORT}");
    pod.nft(
        "relay",
        &format!("chain relay {{\ntype nat hook prerouting priority -100\n{redirect}\n}}"),
    );
    let service_time = capacity.map_or(Duration::ZERO, |rate| Duration::from_secs(1) / rate);
    let inner = pod.enter(|| UdpSocket::bind("127.0.0.1:0")).unwrap();
    setsockopt(&inner, RcvBufForce, &(8 << 20)).unwrap();
    inner.set_nonblocking(true).unwrap();
    spawn_server(pod, socket, async move |outer| {
        let inner = tokio::net::UdpSocket::from_std(inner).unwrap();
        // For each ID that CoreDNS was sent, the client and its own ID.
        let clients = RefCell::new(HashMap::<[u8; 2], (SocketAddr, [u8; 2])>::new());
        let pass_queries = async {
            let mut free_at = Instant::now();
            for id in (0..=u16::MAX).cycle().map(u16::to_be_bytes) {
                let Some((mut query, client, state)) = receive(&outer, &state).await else { break };
                let fault = || *state.lock().unwrap();
                while fault() == Some(BackendFault::Paused) {
                    tokio::time::sleep(millis(1)).await;
                }
                if fault() == Some(BackendFault::Refusing) {
                    let refusal =
                        reply_to(&Message::from_vec(&query).unwrap(), ResponseCode::Refused);
                    send_after(&outer, refusal.to_vec().unwrap(), client, Duration::ZERO);
                } else {
                    clients.borrow_mut().insert(id, (client, replace_id(&mut query, id)));
                    let _ = inner.send_to(&query, "127.0.0.1:53").await;
                }
                // Timers are coarse, so it may make up for a little lost time.
                free_at = free_at.max(Instant::now() - millis(5)) + service_time;
                if free_at > Instant::now() {
                    tokio::time::sleep_until(free_at.into()).await;
                }
            }
        };
        let pass_replies = async {
            while let Some((mut reply, _, state)) = receive(&inner, &state).await {
                let asker = clients.borrow_mut().remove(&reply[..2]);
                let Some((client, id)) = asker else { continue };
                replace_id(&mut reply, id);
                let delay = match *state.lock().unwrap() {
                    Some(BackendFault::Slow(delay)) => delay,
                    _ => 0,
                };
                send_after(&outer, reply, client, millis(delay));
            }
        };
        tokio::join!(pass_queries, pass_replies)
    });
    handle
}

fn replace_id(message: &mut [u8], id: [u8; 2]) -> [u8; 2] {
    std::mem::replace(message.first_chunk_mut().unwrap(), id)
}

fn send_after(
    socket: &Arc<tokio::net::UdpSocket>,
    reply: Vec<u8>,
    to: SocketAddr,
    delay: Duration,
) {
    let socket = socket.clone();
    tokio::spawn(async move {
        if !delay.is_zero() {
            tokio::time::sleep(delay).await;
        }
        socket.send_to(&reply, to).await
    });
}
