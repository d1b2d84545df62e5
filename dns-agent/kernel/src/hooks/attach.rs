//! Attaches the programs. Wherever Linux allows it they are attached by links, which close when the
//! process ends.

use aya::programs::{
    LinkOrder, ProgramError, TcAttachType, XdpMode as AyaMode,
    links::{FdLink, LinkError},
    tc::{self, NlOptions, SchedClassifierLink, TcAttachOptions},
};
use dns_common::verdict::Hook;
use reflex_core::hooks::{AttachPoint, Interface, XdpMode};
use strum::{EnumString, VariantNames};
use tracing::warn;

use super::{
    netlink::{FILTER_HANDLE, FILTER_PRIORITY},
    tcx,
};
use crate::{
    error::{self, with_causes},
    preflight,
    programs::Programs,
};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Kernel(#[from] error::Error),
    #[error("{}", with_causes(.0))]
    Attach(#[from] ProgramError),
    #[error("the kernel offers no link that closes with the agent")]
    NotALink(#[from] LinkError),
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

/// Dropping it closes its links. Classic filters are not links, so `remove_filters` removes those.
pub struct Attachment {
    pub hook: Hook,
    /// Ingress comes first, so that it is closed first.
    _links: [Option<FdLink>; 2],
}

pub struct Attacher {
    pub programs: Programs,
    pub has_tcx: bool,
}

impl Attacher {
    /// Egress is attached before ingress: a steered query needs the egress program to restore its
    /// reply, and a handed-back query needs it to return to the ordinary path.
    pub fn attach(
        &mut self,
        interface: &Interface,
        point: AttachPoint,
    ) -> Result<Attachment, Error> {
        let egress_program =
            if point == AttachPoint::Veth { "reflex_pod_out" } else { "reflex_nic_out" };
        let egress = self.tc(egress_program, interface, TcAttachType::Egress)?;
        let (hook, ingress) = match point {
            AttachPoint::Veth => {
                (Hook::Pod, self.tc("reflex_pod", interface, TcAttachType::Ingress)?)
            }
            AttachPoint::Nic(mode) => self.nic_ingress(interface, mode)?,
        };
        Ok(Attachment { hook, _links: [ingress, egress] })
    }

    fn nic_ingress(
        &mut self,
        nic: &Interface,
        mode: XdpMode,
    ) -> Result<(Hook, Option<FdLink>), Error> {
        if mode != XdpMode::Tc {
            let mode = if mode == XdpMode::Generic { AyaMode::Skb } else { AyaMode::Driver };
            match self.xdp(nic, mode) {
                Ok(link) => return Ok((Hook::NicXdp, Some(link))),
                Err(error) => warn!("{:?} refuses XDP, so it is served at tc: {error}", nic.name),
            }
        }
        Ok((Hook::NicTc, self.tc("reflex_nic_tc", nic, TcAttachType::Ingress)?))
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
        let program = self.programs.tc(name)?;
        if self.has_tcx {
            let id = program.attach_with_options(
                &interface.name,
                side,
                TcAttachOptions::TcxOrder(LinkOrder::first()),
            )?;
            return Ok(Some(program.take_link(id)?.try_into()?));
        }
        // This fails if the qdisc exists. After any other failure, attaching fails too.
        let _ = tc::qdisc_add_clsact(&interface.name);
        let options =
            NlOptions { priority: FILTER_PRIORITY, handle: FILTER_HANDLE.into(), classid: None };
        let id = program.attach_with_options(
            &interface.name,
            side,
            TcAttachOptions::Netlink(options),
        )?;
        // Dropping aya's link deletes the filter in that position, which may by then be another's.
        std::mem::forget(program.take_link(id)?);
        Ok(None)
    }

    /// The other tcx programs on a hooked veth. If they cannot be listed, some are assumed.
    pub fn other_programs(&mut self, ifindex: u32, point: AttachPoint) -> OtherPrograms {
        if !self.has_tcx || point != AttachPoint::Veth {
            return OtherPrograms::None;
        }
        let info = self.programs.tc("reflex_pod").ok().and_then(|program| program.info().ok());
        let own = info.map(|info| info.id());
        match tcx::programs(ifindex) {
            [Some(ingress), _] if ingress.first().copied() != own => OtherPrograms::InFront,
            [Some(ingress), Some(egress)] if ingress.len() + egress.len() == 2 => {
                OtherPrograms::None
            }
            _ => OtherPrograms::Behind,
        }
    }
}

#[derive(PartialEq)]
pub enum OtherPrograms {
    None,
    Behind,
    InFront,
}

/// Removes the filters that netlink has just shown to be an agent's, and no others.
pub fn remove_filters(interface: &Interface) {
    let filters = interface.filters.unwrap_or_default();
    for (side, is_own) in [
        (TcAttachType::Ingress, filters.has_own_ingress),
        (TcAttachType::Egress, filters.has_own_egress),
    ] {
        if is_own {
            let handle = FILTER_HANDLE.into();
            drop(SchedClassifierLink::attached(
                &interface.name,
                side,
                FILTER_PRIORITY,
                handle,
                None,
            ));
        }
    }
}
