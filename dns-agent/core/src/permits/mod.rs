//! Asks the network whether a pod may reach cluster DNS, by sending a query from inside the pod.
//!
//! Some enforcement has no object that the agent could read. So a pod is served while its own
//! checks are answered, and not because no known policy forbids it.

mod basis;
mod check;
mod held;
mod question;
mod reach;
mod record;
mod table;
mod tcp;

pub use self::{
    basis::{Basis, PodAddress},
    check::{CheckResult, Probe, ProbeResult, Targets},
    held::{HeldQueries, Progress, Release},
    question::{check_question, is_expected, is_like_check},
    reach::{NodeReach, ReachAction},
    table::{PermitEvent, Permits},
    tcp::{TcpPermits, TcpStanding},
};
