//! Which interfaces to hook, and whose queries each hook may take.

mod binding;
mod goal;
mod node;
mod placement;
mod planner;
mod status;

pub use self::{
    binding::Evidence,
    goal::{HookGoal, HookSettings},
    node::{Filters, Interface, NodeNetwork, VethPeer},
    placement::{AttachPoint, PlannedHook, TrustedClients, XdpMode},
    planner::{EvidenceRequest, HookPlan, Planner},
    status::{AttachedHook, HookStatus},
};
