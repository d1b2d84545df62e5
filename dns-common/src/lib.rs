//! The map layouts, hashes and limits that Reflex's eBPF datapath shares with its agent.
#![no_std]
#![forbid(unsafe_code)]

pub mod exempt;
pub mod hash;
pub mod limits;
pub mod maps;
pub mod rank;
pub mod record;
pub mod shortcut;
pub mod verdict;
pub mod wire;
