//! Attaches the programs, through links that close with the process wherever Linux has them.

use std::{fs, path::Path};

use aya::programs::{
    LinkOrder, ProgramError, TcAttachType, XdpMode as AyaMode,
    links::{FdLink, LinkError},
    tc::{self, NlOptions, SchedClassifierLink, TcAttachOptions},
};
use dns_common::verdict::Hook;
use tracing::warn;

use super::netlink::{FILTER_HANDLE, FILTER_PRIORITY, Filters, Interface};
use crate::kernel::{self, Programs};

const PROG_QUERY: libc::c_int = 16;
const TCX_INGRESS: u32 = 46;
const TCX_EGRESS: u32 = 47;
const MAX_TCX_PROGRAMS: usize = 64;
/// Drivers that reset the link, or turn offloads off, when XDP is attached.
const DISRUPTED_BY_XDP: &[&str] = &[
    "bnxt_en",
    "ena",
    "gve",
    "hv_netvsc",
    "i40e",
    "ice",
    "igb",
    "igc",
    "ixgbe",
    "ixgbevf",
    "mana",
    "mlx4_core",
    "mlx5_core",
    "virtio_net",
    "vmxnet3",
];
/// Interfaces of CNIs that may want a NIC's one XDP slot.
const XDP_USERS: &[&str] = &["cilium_", "cali", "bpfin.cali", "vxlan.calico"];

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum XdpMode {
    Auto,
    Native,
    Generic,
    Tc,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Kernel(#[from] kernel::Error),
    #[error("{}", crate::with_causes(.0))]
    Attach(#[from] ProgramError),
    #[error("the kernel offers no link that closes with the agent")]
    NotALink(#[from] LinkError),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum TcMode {
    Auto,
    Tcx,
    Netlink,
}

/// Dropping it closes its links. Classic filters are not links: `remove_filters` takes those away.
pub struct Attachment {
    pub hook: Hook,
    _links: [Option<FdLink>; 2],
}

pub struct Attacher {
    pub programs: Programs,
    pub has_tcx: bool,
}

impl Attacher {
    /// The way out comes first: whatever the way in starts, it has to finish.
    pub fn hook_pod(&mut self, veth: &Interface) -> Result<Attachment, Error> {
        let out = self.tc("reflex_pod_out", veth, TcAttachType::Egress)?;
        Ok(Attachment {
            hook: Hook::Pod,
            _links: [self.tc("reflex_pod", veth, TcAttachType::Ingress)?, out],
        })
    }

    pub fn hook_nic(&mut self, nic: &Interface, mode: XdpMode) -> Result<Attachment, Error> {
        let out = self.tc("reflex_nic_out", nic, TcAttachType::Egress)?;
        if mode != XdpMode::Tc {
            let mode = if mode == XdpMode::Generic { AyaMode::Skb } else { AyaMode::Driver };
            match xdp(&mut self.programs, nic, mode) {
                Ok(link) => {
                    return Ok(Attachment { hook: Hook::NicXdp, _links: [Some(link), out] });
                }
                Err(error) => warn!("{:?} refuses XDP, so it is served at tc: {error}", nic.name),
            }
        }
        Ok(Attachment {
            hook: Hook::NicTc,
            _links: [self.tc("reflex_nic_tc", nic, TcAttachType::Ingress)?, out],
        })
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
        // If this fails for any reason but that it is there, so does the next step.
        let _ = tc::qdisc_add_clsact(&interface.name);
        let options =
            NlOptions { priority: FILTER_PRIORITY, handle: FILTER_HANDLE.into(), classid: None };
        let id = program.attach_with_options(
            &interface.name,
            side,
            TcAttachOptions::Netlink(options),
        )?;
        // aya would delete whatever is in that place when it is dropped, which may not be ours by then.
        std::mem::forget(program.take_link(id)?);
        Ok(None)
    }

    /// The other tcx programs on a hooked interface. If they cannot be listed, there may be some.
    pub fn company(&mut self, ifindex: u32, hook: Hook) -> Company {
        if !self.has_tcx || hook != Hook::Pod {
            return Company::None;
        }
        let own = self
            .programs
            .tc("reflex_pod")
            .ok()
            .and_then(|program| program.info().ok())
            .map(|info| info.id());
        match [TCX_INGRESS, TCX_EGRESS].map(|side| tcx_programs(ifindex, side)) {
            [Some(ingress), _] if ingress.first().copied() != own => Company::InFront,
            [Some(ingress), Some(egress)] if ingress.len() + egress.len() == 2 => Company::None,
            _ => Company::Behind,
        }
    }
}

#[derive(PartialEq)]
pub enum Company {
    None,
    Behind,
    InFront,
}

/// Removes the filters that were just seen to be an agent's, and no others.
pub fn remove_filters(interface: &Interface, filters: Filters) {
    for (side, _) in [TcAttachType::Ingress, TcAttachType::Egress]
        .into_iter()
        .zip(filters.own)
        .filter(|(_, is_own)| *is_own)
    {
        drop(SchedClassifierLink::attached(
            &interface.name,
            side,
            FILTER_PRIORITY,
            FILTER_HANDLE.into(),
            None,
        ));
    }
}

/// Whether XDP is harmless on a NIC that nobody asked for by name.
pub fn suits_xdp(nic: &Interface, all: &[Interface]) -> bool {
    let driver =
        fs::read_link(Path::new("/sys/class/net").join(&nic.name).join("device/driver")).ok();
    let driver = driver.as_deref().and_then(Path::file_name).and_then(|name| name.to_str());
    let is_contested =
        all.iter().any(|it| XDP_USERS.iter().any(|prefix| it.name.starts_with(prefix)));
    !nic.is_virtual
        && !is_contested
        && driver.is_some_and(|driver| !DISRUPTED_BY_XDP.contains(&driver))
}

/// aya may fall back to netlink, which outlives the process. That fails to convert, and is undone.
fn xdp(programs: &mut Programs, nic: &Interface, mode: AyaMode) -> Result<FdLink, Error> {
    let program = programs.xdp()?;
    let id = program.attach_to_if_index(nic.index, mode)?;
    Ok(program.take_link(id)?.try_into()?)
}

/// How many programs an interface has at tcx, on both sides.
pub fn tcx_count(ifindex: u32) -> usize {
    [TCX_INGRESS, TCX_EGRESS]
        .iter()
        .filter_map(|&side| tcx_programs(ifindex, side))
        .flatten()
        .count()
}

/// The IDs in a tcx chain. aya's query opens each program, which takes `CAP_SYS_ADMIN`.
fn tcx_programs(ifindex: u32, side: u32) -> Option<Vec<u32>> {
    #[repr(C)]
    #[derive(Default)]
    struct Query {
        target: [u32; 4],
        ids: u64,
        count: u32,
        rest: [u32; 9],
    }
    let mut ids = vec![0; MAX_TCX_PROGRAMS];
    let mut query = Query {
        target: [ifindex, side, 0, 0],
        ids: ids.as_mut_ptr() as u64,
        count: ids.len() as u32,
        ..Query::default()
    };
    // SAFETY: `query` is a `bpf_attr` for this command, and `ids` has room for `count` entries.
    let status =
        unsafe { libc::syscall(libc::SYS_bpf, PROG_QUERY, &raw mut query, size_of::<Query>()) };
    ids.truncate(query.count as usize);
    (status == 0).then_some(ids)
}
