//! Observe mode: what Reflex would have answered, beside the replies that clients really got.

mod findings;
mod judgement;
mod shadow;
mod shadow_cache;

pub use self::{
    findings::{Finding, Findings},
    judgement::{Comparison, Judgement, Problem, STALL},
    shadow::{KernelUpdate, Shadow},
};
