//! Attaches and detaches the hooks as interfaces and pods come and go.

mod attach;
mod attached;
mod manager;
mod netlink;
mod preview;
mod tcx;

pub use self::{
    attach::TcMode,
    manager::{HookManager, HookRequest},
    preview::{preview, program_count},
};
