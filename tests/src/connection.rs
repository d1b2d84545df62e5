//! A plain DNS client over TCP, which never reconnects.

use std::{
    io::{self, Read},
    net::{SocketAddr, TcpStream},
    time::Duration,
};

use hickory_proto::{op::Message, rr::RecordType};

use crate::{
    client::{ReplyExt, query, read_framed, write_framed},
    namespace::Namespace,
    node::DNS,
};

const TIMEOUT: Duration = Duration::from_secs(8);

pub struct Connection(pub TcpStream);

impl Connection {
    /// To the DNS Service's IPv4 address.
    #[track_caller]
    pub fn new(from: &Namespace) -> Self {
        Self::open(from, (DNS, 53), TIMEOUT).expect("the connection is accepted")
    }

    pub fn open(
        from: &Namespace,
        server: impl Into<SocketAddr>,
        timeout: Duration,
    ) -> io::Result<Self> {
        let server = server.into();
        let stream = from.enter(|| TcpStream::connect_timeout(&server, timeout))?;
        stream.set_read_timeout(Some(timeout))?;
        Ok(Self(stream))
    }

    pub fn send(&mut self, query: &Message) {
        write_framed(&mut self.0, &query.to_vec().unwrap());
    }

    pub fn receive(&mut self) -> Option<Message> {
        read_framed(&mut self.0).map(|it| Message::from_vec(&it).expect("the reply is well formed"))
    }

    pub fn exchange(&mut self, query: &Message) -> Option<Message> {
        self.send(query);
        self.receive().inspect(|reply| assert_eq!(reply.metadata.id, query.metadata.id))
    }

    /// Asks for A records, and returns the reply's summary or `no reply`.
    pub fn lookup(&mut self, name: &str) -> String {
        let reply = self.exchange(&query(name, RecordType::A));
        reply.map_or_else(|| "no reply".to_owned(), |reply| reply.summary())
    }

    /// Waits for the end: `closed`, `reset`, or `open` if data or the timeout comes first.
    pub fn ending(&mut self) -> &'static str {
        match self.0.read(&mut [0]).map_err(|error| error.kind()) {
            Ok(0) => "closed",
            Err(io::ErrorKind::ConnectionReset) => "reset",
            _ => "open",
        }
    }
}
