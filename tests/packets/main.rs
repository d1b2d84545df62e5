//! Frames through the real programs, by `BPF_PROG_TEST_RUN`. Nothing is attached, and none is sent.

mod admission;
mod answers;
mod harness;
mod mutations;
mod passes;
mod rules;
mod shortcut;
mod steering;
mod table;
mod traces;
mod verifier;
