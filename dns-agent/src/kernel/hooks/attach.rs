//! Attaches the programs, only ever through links that close with the process.

use std::{fs, path::Path};

use aya::programs::{
    LinkOrder, ProgramError, TcAttachType, XdpMode as AyaMode,
    links::{FdLink, LinkError},
    tc::TcAttachOptions,
};
use dns_common::verdict::Hook;
use tracing::warn;

use super::netlink::Interface;
use crate::kernel::{self, Programs};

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

/// Dropping it detaches.
pub struct Attachment {
    pub hook: Hook,
    _links: [FdLink; 2],
}

impl Attachment {
    /// The way out comes first: whatever the way in starts, it has to finish.
    pub fn to_pod(programs: &mut Programs, veth: &Interface) -> Result<Self, Error> {
        let out = tcx(programs, "reflex_pod_out", veth, TcAttachType::Egress)?;
        Ok(Self {
            hook: Hook::Pod,
            _links: [tcx(programs, "reflex_pod", veth, TcAttachType::Ingress)?, out],
        })
    }

    pub fn to_nic(programs: &mut Programs, nic: &Interface, mode: XdpMode) -> Result<Self, Error> {
        let out = tcx(programs, "reflex_nic_out", nic, TcAttachType::Egress)?;
        if mode != XdpMode::Tc {
            match xdp(
                programs,
                nic,
                if mode == XdpMode::Generic { AyaMode::Skb } else { AyaMode::Driver },
            ) {
                Ok(link) => return Ok(Self { hook: Hook::NicXdp, _links: [link, out] }),
                Err(error) => {
                    warn!("{} refuses XDP, so it is served at tc: {error}", nic.name.escape_debug())
                }
            }
        }
        Ok(Self {
            hook: Hook::NicTc,
            _links: [tcx(programs, "reflex_nic_tc", nic, TcAttachType::Ingress)?, out],
        })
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

fn tcx(
    programs: &mut Programs,
    name: &'static str,
    interface: &Interface,
    side: TcAttachType,
) -> Result<FdLink, Error> {
    let program = programs.tc(name)?;
    let id = program.attach_with_options(
        &interface.name,
        side,
        TcAttachOptions::TcxOrder(LinkOrder::first()),
    )?;
    Ok(program.take_link(id)?.try_into()?)
}

/// aya may fall back to netlink, which outlives the process. That fails to convert, and is undone.
fn xdp(programs: &mut Programs, nic: &Interface, mode: AyaMode) -> Result<FdLink, Error> {
    let program = programs.xdp()?;
    let id = program.attach_to_if_index(nic.index, mode)?;
    Ok(program.take_link(id)?.try_into()?)
}

/// Whether any tcx program but ours is on a hooked interface. If that cannot be told, it may be.
pub fn has_foreign_program(ifindex: u32) -> bool {
    const PROG_QUERY: libc::c_int = 16;
    const TCX_INGRESS: u32 = 46;
    const TCX_EGRESS: u32 = 47;
    const COUNT: usize = 6;
    // aya's query opens each program, which takes CAP_SYS_ADMIN. Counting them does not.
    [TCX_INGRESS, TCX_EGRESS].into_iter().any(|side| {
        let mut query = [0u32; 16];
        (query[0], query[1]) = (ifindex, side);
        // SAFETY: `query` is a `bpf_attr` for this command, with no pointer set, and is writable.
        let status = unsafe {
            libc::syscall(libc::SYS_bpf, PROG_QUERY, query.as_mut_ptr(), size_of_val(&query))
        };
        status != 0 || query[COUNT] > 1
    })
}
