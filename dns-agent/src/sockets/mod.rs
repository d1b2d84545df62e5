//! The agent's own sockets: those that it listens on, and those by which it asks servers.

mod as_pod;
mod bind;
mod channel;
mod connections;
mod datagram;
mod exchange;
mod listener;
mod multiplex;
mod outgoing;
mod pool;
mod relay;
mod slots;
mod tcp;
mod tls;
mod udp;

pub use self::{
    as_pod::{PodReply, PodSender},
    bind::{BindError, Sockets, own_sockets},
    channel::{Channel, HookedLink, StreamQuery},
    connections::Connections,
    exchange::{Exchanged, ask_once, ask_once_over_tcp, exchange},
    listener::{Listener, ReceivedQuery},
    outgoing::{encode, has_free_descriptor},
    pool::close_idle_connections,
    relay::{Relay, RelayPath},
    tls::{RootsError, set_roots},
};
