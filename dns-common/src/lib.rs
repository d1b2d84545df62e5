//! What Reflex's datapath and its agent must agree on, byte for byte.
#![no_std]
#![forbid(unsafe_code)]

pub mod hash;
pub mod limits;
pub mod maps;
pub mod rank;
pub mod record;
pub mod verdict;
pub mod wire;
