//! Checks that this kernel and this process can run the datapath, before anything is touched.

use std::fs;

use nix::sys::{
    resource::{Resource, getrlimit, setrlimit},
    utsname::uname,
};

const OLDEST_KERNEL: (u32, u32) = (5, 15);
const FIRST_WITH_TCX: (u32, u32) = (6, 6);
const SYS_ADMIN: u64 = 1 << 21;
/// Each capability's name, and the bits of which one will do.
const NEEDED: [(&str, u64); 4] = [
    ("CAP_BPF", 1 << 39 | SYS_ADMIN),
    ("CAP_PERFMON", 1 << 38 | SYS_ADMIN),
    ("CAP_NET_ADMIN", 1 << 12),
    ("CAP_NET_RAW", 1 << 13),
];

#[derive(Debug, thiserror::Error, PartialEq)]
pub enum Error {
    #[error(
        "Linux {0} is too old: Reflex needs 5.15 or later. Upgrade this node, or keep the agent \
         off it"
    )]
    OldKernel(String),
    #[error(
        "the agent lacks {0}. Run it as root, or add these to the container's \
         securityContext.capabilities"
    )]
    Unprivileged(String),
}

pub fn check() -> Result<(), Error> {
    check_kernel(&release())?;
    check_capabilities()?;
    // Each query to a backend has a socket of its own, for a port that cannot be guessed.
    if let Ok((_, most)) = getrlimit(Resource::RLIMIT_NOFILE) {
        let _ = setrlimit(Resource::RLIMIT_NOFILE, most, most);
    }
    Ok(())
}

fn version(release: &str) -> Option<(u32, u32)> {
    let mut numbers = release.split(|it: char| !it.is_ascii_digit()).map(|part| part.parse().ok());
    numbers.next().flatten().zip(numbers.next().flatten())
}

pub fn release() -> String {
    uname().map(|it| it.release().to_string_lossy().into_owned()).unwrap_or_default()
}

pub fn has_tcx() -> bool {
    version(&release()).is_none_or(|it| it >= FIRST_WITH_TCX)
}

pub fn check_kernel(release: &str) -> Result<(), Error> {
    match version(release) {
        Some(version) if version < OLDEST_KERNEL => Err(Error::OldKernel(release.to_owned())),
        _ => Ok(()),
    }
}

pub fn check_capabilities() -> Result<(), Error> {
    let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
    let field = status.lines().find_map(|line| line.strip_prefix("CapEff:"));
    let held = field.and_then(|hex| u64::from_str_radix(hex.trim(), 16).ok()).unwrap_or(u64::MAX);
    let missing =
        Vec::from_iter(NEEDED.iter().filter(|(_, bits)| held & bits == 0).map(|(name, _)| *name));
    if missing.is_empty() { Ok(()) } else { Err(Error::Unprivileged(missing.join(", "))) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn kernel_versions_compare_as_numbers() {
        for (release, is_enough) in
            [("5.15.0-91-generic", true), ("5.4.13", false), ("4.19", false), ("6.12.4+", true)]
        {
            assert_eq!(check_kernel(release).is_ok(), is_enough, "{release}");
        }
    }
}
