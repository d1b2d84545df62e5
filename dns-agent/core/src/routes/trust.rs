//! Whether the agent's copy of the zone may answer in place of cluster DNS.

use std::fmt;

use strum::{IntoStaticStr, VariantArray};

use crate::rules::Deferral;

/// How current the agent's objects are.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, IntoStaticStr, VariantArray)]
#[strum(serialize_all = "snake_case")]
pub enum Freshness {
    /// Never synced.
    #[default]
    Empty,
    /// Synced once, or loaded from the snapshot, but perhaps out of date.
    Stale,
    Live,
}

impl Freshness {
    pub fn label(self) -> &'static str {
        self.into()
    }
}

/// `RouteTable::trust` derives this whenever it is needed. Nothing stores it.
#[derive(Clone, Debug, PartialEq)]
pub enum ZoneTrust {
    Trusted,
    /// The configuration of cluster DNS leaves every name to it.
    Deferred(Deferral),
    /// The audit has found that cluster DNS gives other answers.
    Disputed,
    NotLive(Freshness),
}

impl fmt::Display for ZoneTrust {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Trusted => formatter.write_str("the zone is live"),
            Self::Deferred(deferral) => deferral.fmt(formatter),
            Self::Disputed => {
                formatter.write_str("the audit finds that cluster DNS disagrees with the zone")
            }
            Self::NotLive(freshness) => write!(formatter, "the zone is {}", freshness.label()),
        }
    }
}
