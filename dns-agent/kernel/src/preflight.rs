//! Checks that this kernel and this process can run the datapath, before anything is touched.

use caps::{CapSet, Capability};
use nix::sys::{
    resource::{Resource, getrlimit, setrlimit},
    utsname::uname,
};

const OLDEST_KERNEL: (u32, u32) = (5, 15);
const FIRST_WITH_TCX: (u32, u32) = (6, 6);
/// Each capability that is needed, and whether `CAP_SYS_ADMIN` includes it.
const NEEDED: [(Capability, bool); 4] = [
    (Capability::CAP_BPF, true),
    (Capability::CAP_PERFMON, true),
    (Capability::CAP_NET_ADMIN, false),
    (Capability::CAP_NET_RAW, false),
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
    let mut numbers =
        release.split(|character: char| !character.is_ascii_digit()).map(|part| part.parse().ok());
    numbers.next().flatten().zip(numbers.next().flatten())
}

pub fn release() -> String {
    uname().map(|system| system.release().to_string_lossy().into_owned()).unwrap_or_default()
}

pub fn has_tcx() -> bool {
    version(&release()).is_none_or(|version| version >= FIRST_WITH_TCX)
}

pub fn check_kernel(release: &str) -> Result<(), Error> {
    match version(release) {
        Some(version) if version < OLDEST_KERNEL => Err(Error::OldKernel(release.to_owned())),
        _ => Ok(()),
    }
}

pub fn check_capabilities() -> Result<(), Error> {
    // If the capabilities cannot be read, loading the datapath will say what is wrong.
    let has = |capability| caps::has_cap(None, CapSet::Effective, capability).unwrap_or(true);
    let lacking = NEEDED.into_iter().filter(|&(needed, is_in_admin)| {
        !(has(needed) || is_in_admin && has(Capability::CAP_SYS_ADMIN))
    });
    let missing = Vec::from_iter(lacking.map(|(capability, _)| capability.to_string()));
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
