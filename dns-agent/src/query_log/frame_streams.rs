//! The writer's end of a Frame Streams connection, which carries dnstap.

use std::{
    io::{self, ErrorKind, Read, Write},
    mem::MaybeUninit,
    time::Duration,
};

use socket2::{SockAddr, Socket, Type};

const ACCEPT: u32 = 1;
const START: u32 = 2;
const STOP: u32 = 3;
const READY: u32 = 4;
const CONTENT_TYPE_FIELD: u32 = 1;
const MAX_CONTROL_FRAME: usize = 512;
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(2);
/// A collector that reads nothing for this long is taken for dead.
const WRITE_TIMEOUT: Duration = Duration::from_secs(30);

pub fn append_data(payload: &[u8], out: &mut Vec<u8>) {
    out.extend((payload.len() as u32).to_be_bytes());
    out.extend(payload);
}

pub struct Connection(Socket);

impl Connection {
    pub fn open(address: &SockAddr, content_type: &[u8]) -> io::Result<Self> {
        let socket = Socket::new(address.domain(), Type::STREAM, None)?;
        socket.connect_timeout(address, HANDSHAKE_TIMEOUT)?;
        socket.set_read_timeout(Some(HANDSHAKE_TIMEOUT))?;
        socket.set_write_timeout(Some(WRITE_TIMEOUT))?;
        if !address.is_unix() {
            socket.set_tcp_user_timeout(Some(WRITE_TIMEOUT))?;
        }
        let mut connection = Self(socket);
        connection.send_control(READY, Some(content_type))?;
        if connection.receive_control().ok() != Some(ACCEPT) {
            return Err(io::Error::other("it does not accept a Frame Streams connection"));
        }
        connection.send_control(START, Some(content_type)).map(|()| connection)
    }

    /// Without this check, the first write after the collector has gone would seem to succeed.
    pub fn is_open(&self) -> bool {
        let peeked = self
            .0
            .recv_with_flags(&mut [MaybeUninit::uninit()], libc::MSG_PEEK | libc::MSG_DONTWAIT);
        peeked.is_err_and(|error| error.kind() == ErrorKind::WouldBlock)
    }

    pub fn write(&mut self, frames: &[u8]) -> io::Result<()> {
        self.0.write_all(frames)
    }

    /// Waits until the collector says that it has read everything.
    pub fn close(mut self) -> io::Result<()> {
        self.send_control(STOP, None)?;
        self.receive_control().map(drop)
    }

    fn send_control(&mut self, kind: u32, content_type: Option<&[u8]>) -> io::Result<()> {
        let mut control = Vec::from(kind.to_be_bytes());
        if let Some(content_type) = content_type {
            control.extend(CONTENT_TYPE_FIELD.to_be_bytes());
            append_data(content_type, &mut control);
        }
        // An empty data frame announces a control frame.
        let mut frames = Vec::new();
        [&[], &control[..]].into_iter().for_each(|payload| append_data(payload, &mut frames));
        self.write(&frames)
    }

    fn receive_control(&mut self) -> io::Result<u32> {
        let mut head = [[0; 4]; 3];
        self.0.read_exact(head.as_flattened_mut())?;
        let [escape, len, kind] = head.map(u32::from_be_bytes);
        let mut fields = [0; MAX_CONTROL_FRAME];
        let fields = fields.get_mut(..(len as usize).wrapping_sub(4)).filter(|_| escape == 0);
        self.0.read_exact(fields.ok_or(ErrorKind::InvalidData)?).map(|()| kind)
    }
}
