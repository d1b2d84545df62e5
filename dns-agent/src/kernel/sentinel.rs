//! A socket whose only use is to close when the agent dies. The datapath looks it up.

use std::{
    io,
    net::{Ipv4Addr, UdpSocket},
    os::fd::{FromRawFd, OwnedFd},
};

use nix::{
    fcntl::{FcntlArg, fcntl},
    sys::resource::{Resource, getrlimit},
};

/// Linux releases a dead process's files from the highest descriptor down.
const DESCRIPTOR: u64 = 65535;

pub struct Sentinel {
    pub port: u16,
    _socket: OwnedFd,
}

impl Sentinel {
    pub fn open() -> io::Result<Self> {
        let socket = UdpSocket::bind((Ipv4Addr::LOCALHOST, 0))?;
        // Connected to itself, it takes no one else's packets.
        socket.connect(socket.local_addr()?)?;
        let lowest = DESCRIPTOR.min(getrlimit(Resource::RLIMIT_NOFILE)?.0 - 1);
        let copy = fcntl(&socket, FcntlArg::F_DUPFD_CLOEXEC(lowest as i32))?;
        // SAFETY: the descriptor is new, so nothing else owns it.
        let copy = unsafe { OwnedFd::from_raw_fd(copy) };
        Ok(Self { port: socket.local_addr()?.port(), _socket: copy })
    }
}
