//! The key and value of `reflex_flows`, which matches replies to steered queries.

use dns_common::maps::Address;

/// Identifies the reply to a steered query. Port and ID are in network order.
#[repr(C)]
pub struct Flow {
    pub pod: Address,
    pub backend: Address,
    pub port: u32,
    pub id: u32,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct SteeredQuery {
    /// The address that the pod asked.
    pub service: Address,
    /// The query's key in `reflex_attempts`.
    pub query: u64,
}
