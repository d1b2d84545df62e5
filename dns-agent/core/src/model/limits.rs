//! How much memory the stored objects may take. docs/limits.md lists these figures.

use super::watch_kind::WatchKind;

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;

/// Up to this many Services, the limits on memory are fixed. Beyond, they grow with each Service.
pub const USUAL_SERVICES: usize = 10_000;
/// What the kinds may take together beyond their reserves.
const SHARED: usize = 6 * MIB;
const SHARED_PER_FURTHER_SERVICE: usize = 2 * KIB;

#[derive(Clone, Debug)]
pub struct StoreLimits {
    /// The number of Services at which the limits stop growing.
    pub max_services: usize,
    /// Where cluster DNS may run. Their objects are the last to be left out, and only their policies
    /// keep their ingress rules.
    pub dns_namespaces: Vec<String>,
}

impl StoreLimits {
    pub(super) fn shared_bytes(&self, services: usize) -> usize {
        let further = services.min(self.max_services).saturating_sub(USUAL_SERVICES);
        SHARED + further * SHARED_PER_FURTHER_SERVICE
    }

    pub(super) fn is_dns_namespace(&self, namespace: &str) -> bool {
        self.dns_namespaces.iter().any(|own| own == namespace)
    }
}

impl WatchKind {
    pub(super) fn max_object_bytes(self) -> usize {
        match self {
            Self::Namespaces => 32 * KIB,
            Self::Pods | Self::DnsPods | Self::Policies => 128 * KIB,
            _ => 512 * KIB,
        }
    }

    /// What an object of this size adds to its namespace's share. The reserve of Services is meant
    /// for many of the usual size, so those count for little, and large ones are left out first.
    pub(super) fn share_of(self, bytes: usize) -> usize {
        let usual = if self == Self::Services { bytes.min(KIB) } else { 0 };
        bytes - usual + usual / 32
    }

    /// What its objects may take together, whatever other kinds take.
    pub(super) fn reserved_bytes(self) -> usize {
        match self {
            Self::Services => 10 * MIB,
            Self::Slices => 4 * MIB,
            Self::Namespaces | Self::Pods | Self::Policies => 2 * MIB,
            Self::ServerSlices | Self::DnsPods | Self::ApiGroups => 256 * KIB,
            Self::Foreign(_) => 32 * KIB,
            // Each of these is one ConfigMap.
            Self::Corefile | Self::CorefileImports | Self::KubeDns | Self::ModeOverride => {
                self.max_object_bytes() + KIB
            }
        }
    }
}
