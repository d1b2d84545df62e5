//! Which interfaces to hook, and whose queries each hook may take.

mod binding;
mod candidates;
mod cgroup;
mod goal;
mod nics;
mod node;
mod node_hooks;
mod placement;
mod planner;
mod status;

pub use self::{
    binding::Evidence,
    cgroup::pod_uid,
    goal::{HookGoal, HookSettings},
    node::{Filters, Interface, NamedNamespace, NodeNetwork, Sandbox, VethPeer},
    placement::{AttachPoint, NoCheck, PlannedHook, PodSide, TrustedClients, XdpMode},
    planner::{EvidenceRequest, HookPlan, Planner},
    status::{AttachedHook, HookStatus},
};
