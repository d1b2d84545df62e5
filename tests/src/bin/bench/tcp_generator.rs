//! A client that asks over TCP, and checks every reply.

use std::{
    collections::VecDeque,
    fs::File,
    io::{BufReader, Read, Write},
    net::{SocketAddr, TcpStream},
    ops::Range,
    time::Duration,
};

use hickory_proto::op::Message;
use nix::sched::{CloneFlags, setns};
use reflex_lab::node::Pod;
use socket2::{Domain, Socket, Type};

use crate::{
    generator::CheckedQuery,
    meter::{BATCH, Contender},
};

/// Longer than the repeat of a SYN takes. TCP loses no query, so one that waits so long ends the run.
const TIMEOUT: Duration = Duration::from_secs(5);
/// CoreDNS 1.8.4 closes a connection after this many queries, so every contender gets a new one then.
const QUERIES_PER_CONNECTION: usize = 128;

#[derive(Clone, Copy)]
pub enum Style {
    ConnectionPerLookup,
    /// A batch is one write.
    Pipelined,
}

type Connection = BufReader<TcpStream>;

/// It moves the thread that uses it from one pod's namespace to the next.
pub struct TcpGenerator {
    namespaces: VecDeque<File>,
    server: SocketAddr,
    style: Style,
    cases: Vec<CheckedQuery>,
    /// The pipelined connection, and how many queries it has carried.
    open: Option<(Connection, usize)>,
    sent: usize,
}

impl TcpGenerator {
    pub fn new(pods: &[Pod], server: SocketAddr, style: Style, cases: &[CheckedQuery]) -> Self {
        let namespaces = pods.iter().map(|pod| File::open(pod.path()).unwrap()).collect();
        Self { namespaces, server, style, cases: cases.to_vec(), open: None, sent: 0 }
    }

    fn enter_next_pod(&mut self) {
        self.namespaces.rotate_left(1);
        setns(&self.namespaces[0], CloneFlags::CLONE_NEWNET).unwrap();
    }

    /// Only the first write waits for the handshake, so that those of a batch overlap.
    fn connect(&self) -> Connection {
        let domain = Domain::for_address(self.server);
        let socket = Socket::new(domain, Type::STREAM.nonblocking(), None).unwrap();
        if let Err(error) = socket.connect(&self.server.into()) {
            assert_eq!(error.raw_os_error(), Some(libc::EINPROGRESS), "cannot connect: {error}");
        }
        socket.set_nonblocking(false).unwrap();
        socket.set_read_timeout(Some(TIMEOUT)).unwrap();
        socket.set_write_timeout(Some(TIMEOUT)).unwrap();
        BufReader::new(socket.into())
    }

    /// A query's ID is its slot in the batch.
    fn case(&self, slot: usize) -> &CheckedQuery {
        &self.cases[(self.sent + slot) % self.cases.len()]
    }

    fn send(&self, connection: &mut Connection, slots: Range<usize>) {
        let mut bytes = Vec::new();
        for slot in slots {
            let query = self.case(slot).bytes();
            bytes.extend((query.len() as u16).to_be_bytes());
            bytes.extend((slot as u16).to_be_bytes());
            bytes.extend(&query[2..]);
        }
        connection.get_mut().write_all(&bytes).expect("the connection takes a query");
    }

    /// Reads one reply for each slot, in any order.
    fn receive(&self, connection: &mut Connection, slots: Range<usize>) {
        let mut is_answered = [false; BATCH];
        let mut buffer = [0; 512];
        for _ in slots.clone() {
            let mut len = [0; 2];
            connection.read_exact(&mut len).expect("a reply comes over TCP");
            let reply = &mut buffer[..u16::from_be_bytes(len).into()];
            connection.read_exact(reply).expect("the whole reply comes");
            let slot = u16::from_be_bytes([reply[0], reply[1]]).into();
            let case = self.case(slot);
            let is_right = slots.contains(&slot)
                && !std::mem::replace(&mut is_answered[slot], true)
                && case.is_answered_by(case.bytes(), reply) == Some(true);
            assert!(is_right, "a wrong reply: {:?}", Message::from_vec(reply));
        }
    }

    fn ask_on_new_connections(&mut self, count: usize) {
        self.enter_next_pod();
        let mut connections = Vec::from_iter((0..count).map(|_| self.connect()));
        for (slot, connection) in connections.iter_mut().enumerate() {
            self.send(connection, slot..slot + 1);
        }
        for (slot, mut connection) in connections.into_iter().enumerate() {
            self.receive(&mut connection, slot..slot + 1);
        }
    }

    fn ask_in_a_pipeline(&mut self, count: usize) {
        let open = self.open.take().filter(|(_, used)| used + count <= QUERIES_PER_CONNECTION);
        let (mut connection, used) = open.unwrap_or_else(|| {
            self.enter_next_pod();
            (self.connect(), 0)
        });
        self.send(&mut connection, 0..count);
        self.receive(&mut connection, 0..count);
        self.open = Some((connection, used + count));
    }
}

impl Contender for TcpGenerator {
    fn warm_up(&mut self) {
        (0..2 * self.cases.len().div_ceil(BATCH)).for_each(|_| self.exchange(BATCH));
    }

    fn exchange(&mut self, count: usize) {
        match self.style {
            Style::ConnectionPerLookup => self.ask_on_new_connections(count),
            Style::Pipelined => self.ask_in_a_pipeline(count),
        }
        self.sent += count;
    }

    fn sent_and_lost(&self) -> (usize, usize) {
        (self.sent, 0)
    }
}
