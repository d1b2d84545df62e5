//! Debian's kernels under QEMU, for the tests that this machine's kernel cannot run.

mod backports;
mod kernel;
pub mod node;
mod programs;
mod qemu;
pub mod suites;
