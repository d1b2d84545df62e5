//! The command line. Only `main` uses this module.

mod arguments;
mod run_flags;
mod values;

pub use self::{arguments::CommandLine, run_flags::RunFlags};
