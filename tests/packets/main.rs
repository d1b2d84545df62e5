//! Frames through the real programs, by `BPF_PROG_TEST_RUN`. Nothing is attached, and none is sent.

mod admission;
mod answers;
mod mutations;
mod passes;
mod rig;
mod steering;
mod table;
mod traces;
mod verifier;
