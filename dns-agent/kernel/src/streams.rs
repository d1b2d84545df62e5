//! The map of the TCP connections whose segments the hooks punt.

use dns_common::maps::StreamKey;
use reflex_core::streams::StreamRoute;

use crate::{
    error::Error,
    plain::{HashMap, Plain},
    programs::Programs,
};

pub struct StreamMap(HashMap<StreamKey, u8>);

impl StreamMap {
    pub(crate) fn new(programs: &mut Programs) -> Result<Self, Error> {
        programs.map("reflex_streams").map(Self)
    }

    pub fn record(&mut self, route: StreamRoute) -> Result<(), Error> {
        Ok(self.0.insert(key(route), Plain(1), 0)?)
    }

    /// Removal fails only for a key that is not there.
    pub fn forget(&mut self, route: StreamRoute) {
        let _ = self.0.remove(&key(route));
    }
}

fn key(StreamRoute { link, client, server }: StreamRoute) -> Plain<StreamKey> {
    let ports = [client.port(), server.port()].map(u16::to_be);
    Plain(StreamKey { client: client.ip().into(), server: server.ip().into(), link, ports })
}
