//! The UDP sockets by which the agent asks as the node. Each query leaves from a new random port.
//!
//! A socket that is disconnected gives up its port, and connecting it again draws another. That costs a
//! fraction of what opening, registering and closing a socket does, so idle sockets are kept.

use std::{cell::RefCell, io, io::Read, net::SocketAddr};

use socket2::Socket;
use tokio::io::{Interest, unix::AsyncFd};

use super::outgoing::open;

/// For each address family.
const MAX_IDLE: usize = 32;
const INTEREST: Interest = Interest::READABLE.add(Interest::ERROR);

thread_local! {
    /// It fits any datagram, because some servers send more than they were offered.
    static BUFFER: RefCell<Vec<u8>> = RefCell::new(vec![0; u16::MAX.into()]);
    /// By family. They have no port, and nothing to read.
    static IDLE: RefCell<[Vec<AsyncFd<Socket>>; 2]> = RefCell::default();
}

pub struct QuerySocket {
    socket: AsyncFd<Socket>,
    family: usize,
}

impl QuerySocket {
    /// Connecting makes the kernel pick a random port, and let in only this server's packets and errors.
    pub fn connect(server: SocketAddr) -> io::Result<Self> {
        let family = usize::from(server.is_ipv6());
        let idle = IDLE.with_borrow_mut(|idle| idle[family].pop());
        let socket = idle.map_or_else(|| register(open(server)?), Ok)?;
        socket.get_ref().connect(&server.into())?;
        Ok(Self { socket, family })
    }

    pub fn send(&self, message: &[u8]) -> io::Result<()> {
        self.socket.get_ref().send(message).map(drop)
    }

    pub async fn receive(&self) -> io::Result<Vec<u8>> {
        self.socket.async_io(INTEREST, read).await
    }

    /// Keeps the socket for another query, unless anything more has come for this one.
    pub fn release(self) {
        let Self { socket, family } = self;
        let is_empty = |error: io::Error| error.kind() == io::ErrorKind::WouldBlock;
        IDLE.with_borrow_mut(|idle| {
            if idle[family].len() < MAX_IDLE
                && rustix::net::connect_unspec(socket.get_ref()).is_ok()
                && read_and_clear(&socket).is_err_and(is_empty)
            {
                idle[family].push(socket);
            }
        });
    }
}

/// Only for reading. A socket that is watched for writing too wakes the thread after each query.
#[expect(unsafe_code, reason = "tokio cannot see that the descriptor stays open")]
fn register(socket: Socket) -> io::Result<AsyncFd<Socket>> {
    // SAFETY: the socket owns its descriptor, and nothing here replaces the socket.
    Ok(unsafe { AsyncFd::register_with_interest(socket, INTEREST) }?)
}

fn read(mut socket: &Socket) -> io::Result<Vec<u8>> {
    BUFFER.with_borrow_mut(|buffer| socket.read(buffer).map(|len| buffer[..len].to_vec()))
}

/// Reads whether or not the runtime knows of a datagram, and makes it forget the last one.
fn read_and_clear(socket: &AsyncFd<Socket>) -> io::Result<Vec<u8>> {
    let _ = socket.try_io(INTEREST, |_| Err::<(), _>(io::ErrorKind::WouldBlock.into()));
    read(socket.get_ref())
}
