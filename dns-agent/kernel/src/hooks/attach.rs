//! Attaches the programs. Wherever Linux allows it they are attached by links, which close when the
//! process ends.

use std::io;

use aya::programs::{
    LinkOrder, ProgramError, SchedClassifier, TcAttachType, XdpMode as AyaMode,
    links::{FdLink, LinkError},
    tc::{self, NlOptions, SchedClassifierLink, TcAttachOptions},
};
use dns_common::verdict::AnyHook;
use reflex_core::hooks::{AttachPoint, Interface, PlannedHook, PodSide, XdpMode};
use strum::{EnumString, VariantNames};
use tracing::warn;

use super::{
    netlink::{FILTER_HANDLE, FILTER_PRIORITY, NODE_FILTER_PRIORITY},
    stubs::Stubs,
    tcx,
};
use crate::{
    error::{self, with_causes},
    namespace, preflight,
    programs::Programs,
};

const NODE_PROGRAMS: [&str; 3] = ["reflex_node_in", "reflex_node", "reflex_node_bare"];

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Kernel(#[from] error::Error),
    #[error("{}", with_causes(.0))]
    Attach(#[from] ProgramError),
    #[error("the kernel offers no link that closes with the agent")]
    NotALink(#[from] LinkError),
    #[error("inside its pod: {}", with_causes(.0))]
    Inside(#[from] io::Error),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, EnumString, VariantNames)]
#[strum(serialize_all = "snake_case")]
pub enum TcMode {
    Auto,
    Tcx,
    Netlink,
}

impl TcMode {
    pub fn uses_tcx(self) -> bool {
        self == Self::Tcx || self == Self::Auto && preflight::has_tcx()
    }
}

/// Dropping it closes its links, and removes its filters inside a pod. Classic filters on the node are
/// left to `remove_filters`.
pub struct Attachment {
    pub hook: AnyHook,
    /// The program that takes queries comes first, so that it is closed first.
    _links: [Option<FdLink>; 2],
    pub inside: Vec<Stub>,
}

pub enum Stub {
    Link { _link: FdLink },
    Filter(PodSide, TcAttachType),
}

impl Drop for Stub {
    fn drop(&mut self) {
        if let Self::Filter(pod, side) = self {
            let _ = namespace::enter(&pod.namespace, || {
                remove_filter(&pod.name, *side, FILTER_PRIORITY)
            });
        }
    }
}

pub struct Attacher {
    programs: Programs,
    pub has_tcx: bool,
    /// Made for the first pod that needs them.
    stubs: Option<Stubs>,
}

impl Attacher {
    pub fn new(programs: Programs, has_tcx: bool) -> Self {
        Self { programs, has_tcx, stubs: None }
    }

    /// The program that takes queries is attached last. A steered query needs another to restore its
    /// reply, and a handed-back query needs one to return to the ordinary path.
    pub fn attach(&mut self, hook: &PlannedHook) -> Result<Attachment, Error> {
        use TcAttachType::{Egress, Ingress};
        let PlannedHook { interface, pod_side, link, .. } = hook;
        let mut inside = Vec::new();
        if let Some(pod) = pod_side {
            inside.push(self.stub(pod, Ingress, *link)?);
        }
        let (hook, links) = match (hook.attach_point, pod_side) {
            (AttachPoint::Inside, Some(pod)) => {
                inside.insert(0, self.stub(pod, Egress, *link)?);
                (AnyHook::Pod, [None, None])
            }
            (AttachPoint::Nic(mode), _) => {
                let egress = self.tc("reflex_nic_out", interface, Egress)?;
                let (hook, ingress) = self.nic_ingress(interface, mode)?;
                (hook, [ingress, egress])
            }
            (AttachPoint::Node, _) => {
                let ingress = self.tc(NODE_PROGRAMS[0], interface, Ingress)?;
                let egress = NODE_PROGRAMS[1 + usize::from(interface.is_bare)];
                (AnyHook::Node, [self.tc(egress, interface, Egress)?, ingress])
            }
            _ => {
                let egress = self.tc("reflex_pod_out", interface, Egress)?;
                (AnyHook::Pod, [self.tc("reflex_pod", interface, Ingress)?, egress])
            }
        };
        Ok(Attachment { hook, _links: links, inside })
    }

    fn stub(&mut self, pod: &PodSide, side: TcAttachType, link: u32) -> Result<Stub, Error> {
        let stubs = match &mut self.stubs {
            Some(stubs) => stubs,
            none => none.insert(Stubs::new(&mut self.programs)?),
        };
        let mut program = stubs.load(&mut self.programs, side, link)?;
        let attach = || {
            // A killed agent may have left one.
            remove_filter(&pod.name, side, FILTER_PRIORITY);
            attach_tc(&mut program, &pod.name, side, (!self.has_tcx).then_some(FILTER_PRIORITY))
        };
        Ok(match namespace::enter(&pod.namespace, attach)?? {
            Some(link) => Stub::Link { _link: link },
            None => Stub::Filter(pod.clone(), side),
        })
    }

    fn nic_ingress(
        &mut self,
        nic: &Interface,
        mode: XdpMode,
    ) -> Result<(AnyHook, Option<FdLink>), Error> {
        if mode != XdpMode::Tc {
            let mode = if mode == XdpMode::Generic { AyaMode::Skb } else { AyaMode::Driver };
            match self.xdp(nic, mode) {
                Ok(link) => return Ok((AnyHook::NicXdp, Some(link))),
                Err(error) => warn!("{:?} refuses XDP, so it is served at tc: {error}", nic.name),
            }
        }
        Ok((AnyHook::NicTc, self.tc("reflex_nic_tc", nic, TcAttachType::Ingress)?))
    }

    /// aya may fall back to attaching by netlink, which would outlive the process. Such an attachment
    /// fails to convert into an `FdLink`, and dropping it detaches the program.
    fn xdp(&mut self, nic: &Interface, mode: AyaMode) -> Result<FdLink, Error> {
        let program = self.programs.xdp()?;
        let id = program.attach_to_if_index(nic.index, mode)?;
        Ok(program.take_link(id)?.try_into()?)
    }

    fn tc(
        &mut self,
        name: &'static str,
        interface: &Interface,
        side: TcAttachType,
    ) -> Result<Option<FdLink>, Error> {
        let priority = priority(NODE_PROGRAMS.contains(&name));
        attach_tc(
            self.programs.tc(name)?,
            &interface.name,
            side,
            (!self.has_tcx).then_some(priority),
        )
    }

    /// The other tcx programs on a hooked veth. If they cannot be listed, some are assumed.
    pub fn other_programs(&mut self, ifindex: u32, point: AttachPoint) -> OtherPrograms {
        if !self.has_tcx || point != AttachPoint::Veth {
            return OtherPrograms::None;
        }
        let own = self.programs.id("reflex_pod");
        let of_node = NODE_PROGRAMS.map(|name| self.programs.id(name));
        let mut attached = tcx::programs(ifindex);
        attached
            .iter_mut()
            .flatten()
            .for_each(|ids| ids.retain(|&id| !of_node.contains(&Some(id))));
        match attached {
            [Some(ingress), _] if ingress.first().copied() != own => OtherPrograms::InFront,
            [Some(ingress), Some(egress)] if ingress.len() + egress.len() == 2 => {
                OtherPrograms::None
            }
            _ => OtherPrograms::Behind,
        }
    }
}

/// Attaches in the namespace that this thread is in. With a priority, it is a classic filter, which has
/// no link.
fn attach_tc(
    program: &mut SchedClassifier,
    interface: &str,
    side: TcAttachType,
    priority: Option<u16>,
) -> Result<Option<FdLink>, Error> {
    let Some(priority) = priority else {
        let first = TcAttachOptions::TcxOrder(LinkOrder::first());
        let id = program.attach_with_options(interface, side, first)?;
        return Ok(Some(program.take_link(id)?.try_into()?));
    };
    // This fails if the qdisc exists. After any other failure, attaching fails too.
    let _ = tc::qdisc_add_clsact(interface);
    let options = NlOptions { priority, handle: FILTER_HANDLE.into(), classid: None };
    let id = program.attach_with_options(interface, side, TcAttachOptions::Netlink(options))?;
    // Dropping aya's link deletes the filter in that position, which may by then be another's. It
    // would even do so in another namespace.
    std::mem::forget(program.take_link(id)?);
    Ok(None)
}

#[derive(PartialEq)]
pub enum OtherPrograms {
    None,
    Behind,
    InFront,
}

/// Whether an agent's filters for the node, or else its others, are at ingress and at egress.
pub fn own_filters(interface: &Interface, for_node: bool) -> [bool; 2] {
    let filters = interface.filters.unwrap_or_default();
    match for_node {
        true => [filters.has_node_ingress, filters.has_node_egress],
        false => [filters.has_own_ingress, filters.has_own_egress],
    }
}

/// Removes the filters that netlink has just shown to be an agent's, and no others.
pub fn remove_filters(interface: &Interface, for_node: bool) {
    let sides = [TcAttachType::Ingress, TcAttachType::Egress];
    for (side, is_own) in sides.into_iter().zip(own_filters(interface, for_node)) {
        if is_own {
            remove_filter(&interface.name, side, priority(for_node));
        }
    }
}

fn priority(for_node: bool) -> u16 {
    if for_node { NODE_FILTER_PRIORITY } else { FILTER_PRIORITY }
}

fn remove_filter(interface: &str, side: TcAttachType, priority: u16) {
    drop(SchedClassifierLink::attached(interface, side, priority, FILTER_HANDLE.into(), None));
}
