//! The least that any forwarder in user space has to do, as a floor for names that no cache has seen.
//!
//! It sends each query on from a new random port and sends the reply back. It parses, checks, caches and
//! counts nothing, and has no timer.

use std::{
    net::{IpAddr, SocketAddr, UdpSocket},
    os::fd::AsFd,
    sync::Arc,
    thread,
};

use nix::poll::{PollFd, PollFlags, poll};
use reflex_lab::node::Node;

use crate::peers::add_local_address;

/// Its thread ends soon after it is dropped.
pub struct Relay {
    pub address: IpAddr,
    _is_wanted: Arc<()>,
}

impl Relay {
    pub fn start(node: &Node, backends: Vec<SocketAddr>) -> Self {
        let address = add_local_address(node, 14);
        let bind = |address| node.enter(|| UdpSocket::bind(address)).unwrap();
        let listener = bind(SocketAddr::new(address, 53));
        let idle = Vec::from_iter((0..64).map(|_| bind(([0; 4], 0).into())));
        let is_wanted = Arc::new(());
        let handle = Arc::downgrade(&is_wanted);
        thread::spawn(move || relay(&listener, idle, &backends, || handle.strong_count() > 0));
        Self { address, _is_wanted: is_wanted }
    }
}

fn relay(
    listener: &UdpSocket,
    mut idle: Vec<UdpSocket>,
    backends: &[SocketAddr],
    is_wanted: impl Fn() -> bool,
) {
    let mut waiting = Vec::<(UdpSocket, SocketAddr)>::new();
    let mut buffer = [0; 1500];
    while is_wanted() {
        let sockets = waiting.iter().map(|(socket, _)| socket).chain([listener]);
        let mut polled =
            Vec::from_iter(sockets.map(|it| PollFd::new(it.as_fd(), PollFlags::POLLIN)));
        poll(&mut polled, 1000u16).unwrap();
        let mut are_ready =
            Vec::from_iter(polled.iter().map(|it| it.any() == Some(true))).into_iter();
        for (socket, client) in waiting.extract_if(.., |_| are_ready.next().unwrap()) {
            let len = socket.recv(&mut buffer).unwrap();
            listener.send_to(&buffer[..len], client).unwrap();
            rustix::net::connect_unspec(&socket).unwrap();
            idle.push(socket);
        }
        if are_ready.next().unwrap() {
            let (len, client) = listener.recv_from(&mut buffer).unwrap();
            let socket = idle.pop().expect("few queries are out at once");
            socket.connect(backends[usize::from(client.port()) % backends.len()]).unwrap();
            socket.send(&buffer[..len]).unwrap();
            waiting.push((socket, client));
        }
    }
}
