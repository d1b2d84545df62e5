//! A socket that exists only to be closed when the agent dies. Before the datapath punts a query, it
//! checks that this socket is still there.

use std::{
    io,
    net::{Ipv4Addr, UdpSocket},
    os::fd::{FromRawFd, OwnedFd},
};

use nix::{
    fcntl::{FcntlArg, fcntl},
    sys::resource::{Resource, getrlimit},
};

/// Linux closes a dead process's files from the highest descriptor down, so this one closes first.
const DESCRIPTOR: u64 = 65535;

pub struct Sentinel {
    pub port: u16,
    _socket: OwnedFd,
}

impl Sentinel {
    pub fn open() -> io::Result<Self> {
        let socket = UdpSocket::bind((Ipv4Addr::LOCALHOST, 0))?;
        // Connecting it to itself keeps everyone else's packets out.
        socket.connect(socket.local_addr()?)?;
        let lowest = DESCRIPTOR.min(getrlimit(Resource::RLIMIT_NOFILE)?.0 - 1);
        let copy = fcntl(&socket, FcntlArg::F_DUPFD_CLOEXEC(lowest as i32))?;
        // SAFETY: the descriptor is new, so nothing else owns it.
        let copy = unsafe { OwnedFd::from_raw_fd(copy) };
        Ok(Self { port: socket.local_addr()?.port(), _socket: copy })
    }
}
