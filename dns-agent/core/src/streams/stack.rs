//! A TCP stack with one socket. smoltcp scans its sockets one by one, so each connection has its own.

use std::{
    net::SocketAddr,
    time::{Duration, Instant},
};

use dns_common::limits::STREAM_WINDOW;
use smoltcp::{
    iface::{Config, Interface, PollResult, SocketHandle, SocketSet},
    phy::{self, Checksum, Device, DeviceCapabilities, Medium},
    socket::tcp::{Socket, SocketBuffer},
    time,
    wire::{HardwareAddress, IpCidr},
};

const SEND_BUFFER: usize = 8 << 10;
/// The send buffer has to hold several segments, or the client would delay each ACK.
const MAX_MTU: usize = 1500;
const MIN_MTU: usize = 576;

pub struct Stack {
    interface: Interface,
    sockets: SocketSet<'static>,
    handle: SocketHandle,
    mtu: usize,
    /// The zero of smoltcp's clock.
    epoch: Instant,
    /// The IP packets that it has sent. Their TCP checksums are blank.
    pub sent: Vec<Vec<u8>>,
}

impl Stack {
    pub fn listen(server: SocketAddr, mtu: usize, seed: u64, now: Instant) -> Self {
        let mtu = mtu.clamp(MIN_MTU, MAX_MTU);
        let mut config = Config::new(HardwareAddress::Ip);
        config.random_seed = seed;
        let mut wire = Wire { received: None, sent: &mut Vec::new(), mtu };
        let mut interface = Interface::new(config, &mut wire, time::Instant::ZERO);
        interface.update_ip_addrs(|own| own.extend([IpCidr::new(server.ip().into(), 0)]));
        let buffer = |len| SocketBuffer::new(vec![0; len]);
        let mut socket = Socket::new(buffer(STREAM_WINDOW), buffer(SEND_BUFFER));
        socket.set_nagle_enabled(false);
        socket.set_ack_delay(None);
        // This fails only for port zero, and leaves the socket closed.
        let _ = socket.listen(server.port());
        let mut sockets = SocketSet::new(Vec::with_capacity(1));
        let handle = sockets.add(socket);
        Self { interface, sockets, handle, mtu, epoch: now, sent: Vec::new() }
    }

    pub fn socket(&self) -> &Socket<'static> {
        self.sockets.get(self.handle)
    }

    pub fn socket_mut(&mut self) -> &mut Socket<'static> {
        self.sockets.get_mut(self.handle)
    }

    pub fn receive(&mut self, packet: &[u8], now: Instant) {
        let now = self.clock(now);
        let mut wire = Wire { received: Some(packet), sent: &mut self.sent, mtu: self.mtu };
        self.interface.poll_ingress_single(now, &mut wire, &mut self.sockets);
    }

    /// Sends what is due, and returns when more will be.
    pub fn transmit(&mut self, now: Instant) -> Option<Instant> {
        let clock = self.clock(now);
        let mut wire = Wire { received: None, sent: &mut self.sent, mtu: self.mtu };
        while self.interface.poll_egress(clock, &mut wire, &mut self.sockets) != PollResult::None {}
        let delay = self.interface.poll_delay(clock, &self.sockets)?;
        Some(now + Duration::from(delay).max(Duration::from_millis(1)))
    }

    fn clock(&self, now: Instant) -> time::Instant {
        time::Instant::ZERO + now.duration_since(self.epoch).into()
    }
}

struct Wire<'a> {
    received: Option<&'a [u8]>,
    sent: &'a mut Vec<Vec<u8>>,
    mtu: usize,
}

struct Received<'a>(&'a [u8]);
struct Sending<'a>(&'a mut Vec<Vec<u8>>);

impl Device for Wire<'_> {
    type RxToken<'a>
        = Received<'a>
    where
        Self: 'a;
    type TxToken<'a>
        = Sending<'a>
    where
        Self: 'a;

    fn receive(&mut self, _: time::Instant) -> Option<(Received<'_>, Sending<'_>)> {
        Some((Received(self.received.take()?), Sending(self.sent)))
    }

    fn transmit(&mut self, _: time::Instant) -> Option<Sending<'_>> {
        Some(Sending(self.sent))
    }

    fn capabilities(&self) -> DeviceCapabilities {
        let mut capabilities = DeviceCapabilities::default();
        capabilities.medium = Medium::Ip;
        capabilities.max_transmission_unit = self.mtu;
        capabilities.checksum.ipv4 = Checksum::Tx;
        capabilities.checksum.tcp = Checksum::None;
        capabilities
    }
}

impl phy::RxToken for Received<'_> {
    fn consume<R, F: FnOnce(&[u8]) -> R>(self, read: F) -> R {
        read(self.0)
    }
}

impl phy::TxToken for Sending<'_> {
    fn consume<R, F: FnOnce(&mut [u8]) -> R>(self, len: usize, write: F) -> R {
        let mut packet = vec![0; len];
        let result = write(&mut packet);
        self.0.push(packet);
        result
    }
}
