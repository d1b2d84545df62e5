//! A DNS server whose replies a test scripts. It stands in for the Internet and for faulty
//! backends.

use std::{
    hash::{DefaultHasher, Hash, Hasher},
    net::{IpAddr, SocketAddr, TcpListener, UdpSocket},
    sync::{Arc, Mutex, Weak},
    thread,
    time::{Duration, Instant},
};

use hickory_proto::{
    op::{Message, OpCode, ResponseCode},
    rr::{Name, RData, Record, RecordType, rdata},
};

use crate::{
    client::{read_framed, write_framed},
    millis,
    namespace::Namespace,
};

pub const TTL: u32 = 60;

#[derive(Clone, Debug)]
pub struct ReceivedQuery {
    pub name: String,
    pub source: SocketAddr,
    pub is_tcp: bool,
    pub at: Instant,
    pub query: Message,
}

type Script = Box<dyn FnMut(&ReceivedQuery) -> Vec<Message> + Send>;

struct ServerState {
    script: Script,
    delay: Duration,
    received: Vec<ReceivedQuery>,
}

/// A server on UDP and TCP that records each query. Its threads end soon after it is dropped.
pub struct ScriptedServer(Arc<Mutex<ServerState>>);

/// The address that `answer_as_internet` gives a name.
pub fn address_of(name: &str) -> IpAddr {
    let mut hasher = DefaultHasher::new();
    name.trim_end_matches('.').to_lowercase().hash(&mut hasher);
    let [high, low, ..] = hasher.finish().to_le_bytes();
    [198, 18, high, low].into()
}

pub fn reply_to(query: &Message, code: ResponseCode) -> Message {
    let mut reply = Message::error_msg(query.metadata.id, OpCode::Query, code);
    reply.metadata.recursion_desired = query.metadata.recursion_desired;
    reply.metadata.checking_disabled = query.metadata.checking_disabled;
    reply.metadata.recursion_available = true;
    reply.queries = query.queries.clone();
    reply
}

/// Builds a reply with these addresses. Without any, it is a negative reply with an SOA.
pub fn answer(query: &Message, code: ResponseCode, addresses: &[IpAddr], ttl: u32) -> Message {
    let mut reply = reply_to(query, code);
    let name = &query.queries[0].name;
    reply.answers.extend(
        addresses.iter().map(|&address| Record::from_rdata(name.clone(), ttl, address.into())),
    );
    if addresses.is_empty() {
        let soa = rdata::SOA::new(Name::root(), Name::root(), 1, 1, 1, 1, ttl);
        reply.authorities.push(Record::from_rdata(Name::root(), ttl, RData::SOA(soa)));
    }
    reply
}

/// The default script. Every name under `example` has one IPv4 address, except that:
///
/// - those under `hang.example` are never answered, and those that begin with `missing` are absent;
/// - `many-N.example` has N addresses, and `alias.example` is a CNAME for `many-3.example`.
pub fn answer_as_internet(received: &ReceivedQuery) -> Vec<Message> {
    let query = &received.query;
    let name = received.name.as_str();
    let many = name.strip_prefix("many-").and_then(|rest| rest.split('.').next()?.parse().ok());
    let some = |count: u8| Vec::from_iter((1..=count).map(|host| IpAddr::from([198, 19, 0, host])));
    let mut reply = match many {
        _ if name.ends_with(".hang.example.") => return Vec::new(),
        _ if name.starts_with("missing") || !(name.ends_with("example.") || name == ".") => {
            answer(query, ResponseCode::NXDomain, &[], TTL)
        }
        _ if query.queries[0].query_type != RecordType::A => {
            answer(query, ResponseCode::NoError, &[], TTL)
        }
        _ if name == "alias.example." => {
            let mut reply = answer(query, ResponseCode::NoError, &some(3), TTL);
            let target = Name::from_ascii("many-3.example.").unwrap();
            reply.answers.iter_mut().for_each(|record| record.name = target.clone());
            reply.answers.insert(
                0,
                Record::from_rdata(
                    query.queries[0].name.clone(),
                    TTL,
                    RData::CNAME(rdata::CNAME(target)),
                ),
            );
            reply
        }
        Some(count) => answer(query, ResponseCode::NoError, &some(count), TTL),
        None => answer(query, ResponseCode::NoError, &[address_of(name)], TTL),
    };
    if !received.is_tcp && reply.to_vec().unwrap().len() > query.max_payload().into() {
        reply = reply.truncate();
    }
    vec![reply]
}

impl ScriptedServer {
    /// Serves `answer_as_internet` on every address of the namespace.
    pub fn start(namespace: &Namespace, port: u16) -> Self {
        Self::bind(namespace, (std::net::Ipv6Addr::UNSPECIFIED, port).into())
    }

    pub fn bind(namespace: &Namespace, address: SocketAddr) -> Self {
        let (udp, tcp) = namespace
            .enter(|| (UdpSocket::bind(address).unwrap(), TcpListener::bind(address).unwrap()));
        let state = Arc::new(Mutex::new(ServerState {
            script: Box::new(answer_as_internet),
            delay: Duration::ZERO,
            received: Vec::new(),
        }));
        let for_udp = Arc::downgrade(&state);
        let for_tcp = Arc::downgrade(&state);
        thread::spawn(move || serve_udp(&udp.into(), &for_udp));
        thread::spawn(move || serve_tcp(&tcp, &for_tcp));
        Self(state)
    }

    /// Replaces the script. Every message that it returns for a query is sent.
    pub fn set_script(&self, script: impl FnMut(&ReceivedQuery) -> Vec<Message> + Send + 'static) {
        self.0.lock().unwrap().script = Box::new(script);
    }

    pub fn set_delay(&self, delay: Duration) {
        self.0.lock().unwrap().delay = delay;
    }

    /// The queries so far for names with this ending.
    pub fn received(&self, ending: &str) -> Vec<ReceivedQuery> {
        self.0
            .lock()
            .unwrap()
            .received
            .iter()
            .filter(|received| received.name.ends_with(ending))
            .cloned()
            .collect()
    }
}

fn respond(
    state: &Weak<Mutex<ServerState>>,
    bytes: &[u8],
    source: SocketAddr,
    is_tcp: bool,
) -> Option<(Vec<Vec<u8>>, Duration)> {
    let state = state.upgrade()?;
    let query = Message::from_vec(bytes).ok()?;
    let name = query.queries.first()?.name.to_ascii().to_lowercase();
    let source = (source.ip().to_canonical(), source.port()).into();
    let received = ReceivedQuery { name, source, is_tcp, at: Instant::now(), query };
    let mut state = state.lock().unwrap();
    let replies = (state.script)(&received).iter().map(|reply| reply.to_vec().unwrap()).collect();
    state.received.push(received);
    Some((replies, state.delay))
}

fn serve_udp(socket: &Arc<UdpSocket>, state: &Weak<Mutex<ServerState>>) {
    nix::sys::socket::setsockopt(socket, nix::sys::socket::sockopt::RcvBufForce, &(8 << 20))
        .unwrap();
    socket.set_read_timeout(Some(millis(200))).unwrap();
    let mut buffer = [0; 4096];
    while state.strong_count() > 0 {
        let Ok((len, source)) = socket.recv_from(&mut buffer) else { continue };
        let Some((replies, delay)) = respond(state, &buffer[..len], source, false) else {
            continue;
        };
        let socket = socket.clone();
        let send = move || {
            thread::sleep(delay);
            replies.iter().for_each(|reply| _ = socket.send_to(reply, source));
        };
        if delay.is_zero() { send() } else { drop(thread::spawn(send)) }
    }
}

fn serve_tcp(listener: &TcpListener, state: &Weak<Mutex<ServerState>>) {
    socket2::SockRef::from(listener).set_read_timeout(Some(millis(200))).unwrap();
    while state.strong_count() > 0 {
        let Ok((mut stream, source)) = listener.accept() else { continue };
        // It has inherited the listener's timeout, which would end a query that is meant to hang.
        stream.set_read_timeout(Some(millis(20_000))).unwrap();
        let state = state.clone();
        thread::spawn(move || {
            while let Some((replies, delay)) =
                read_framed(&mut stream).and_then(|query| respond(&state, &query, source, true))
            {
                thread::sleep(delay);
                replies.iter().for_each(|reply| write_framed(&mut stream, reply));
            }
        });
    }
}
