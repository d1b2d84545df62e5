//! What can go wrong in loading and using the datapath.

use aya::{EbpfError, maps::MapError, programs::ProgramError};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(
        "the kernel refuses the datapath's maps: {}. Check that no seccomp or LSM profile blocks bpf(2), and that the agent is not in a user namespace",
        with_causes(.0)
    )]
    Object(#[from] EbpfError),
    #[error("cannot use a map: {}. Check the agent's memory limit", with_causes(.0))]
    Map(#[from] MapError),
    #[error("the kernel refuses the program {}: {}. Please report this with the kernel's version", .0, with_causes(.1))]
    Program(&'static str, Box<ProgramError>),
    #[error("cannot read the datapath's log: {0}. Run `cargo xtask build-ebpf` and build again")]
    Log(#[from] aya_log::Error),
    #[error("the eBPF object lacks {0}. Run `cargo xtask build-ebpf` and build again")]
    Missing(&'static str),
}

/// An error and its causes, on one line. Some of aya's errors repeat their cause, and some do not.
pub fn with_causes(error: &dyn std::error::Error) -> String {
    let mut text = error.to_string();
    for cause in std::iter::successors(error.source(), |cause| cause.source()) {
        let cause = cause.to_string();
        if !text.contains(&cause) {
            text = format!("{text}: {cause}");
        }
    }
    text
}
