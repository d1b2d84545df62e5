//! The spec of a NetworkPolicy. The API server sends it and the snapshot stores it in this form.

use serde::{Deserialize, Serialize};

use super::selector::LabelSelector;

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PolicySpec {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub egress: Option<Vec<PolicyRule>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ingress: Option<Vec<PolicyRule>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pod_selector: Option<LabelSelector>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub policy_types: Option<Vec<String>>,
}

impl PolicySpec {
    /// `direction` is `Ingress` or `Egress`.
    pub fn isolates(&self, direction: &str) -> bool {
        self.policy_types.iter().flatten().any(|listed| listed == direction)
    }
}

/// An ingress rule lists its peers in `from`, and an egress rule in `to`.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct PolicyRule {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) from: Option<Vec<PolicyPeer>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) ports: Option<Vec<PolicyPort>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) to: Option<Vec<PolicyPeer>>,
}

impl PolicyRule {
    /// Empty if the rule allows every peer.
    pub fn peers(&self) -> &[PolicyPeer] {
        self.from.as_deref().or(self.to.as_deref()).unwrap_or_default()
    }

    /// Empty if the rule allows every port.
    pub fn ports(&self) -> &[PolicyPort] {
        self.ports.as_deref().unwrap_or_default()
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PolicyPeer {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ip_block: Option<IpBlock>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub namespace_selector: Option<LabelSelector>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pod_selector: Option<LabelSelector>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct IpBlock {
    #[serde(default)]
    pub cidr: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub except: Option<Vec<String>>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PolicyPort {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub end_port: Option<i32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub port: Option<NumberOrName>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub protocol: Option<String>,
}

impl PolicyPort {
    pub fn is_udp(&self) -> bool {
        self.protocol.as_deref() == Some("UDP")
    }

    pub fn is_tcp(&self) -> bool {
        self.protocol.as_deref().is_none_or(|protocol| protocol == "TCP")
    }

    /// Whether it gives this port by its number, or gives all ports.
    pub fn has_number(&self, number: u16) -> bool {
        match self.port {
            None => true,
            Some(NumberOrName::Number(first)) => {
                (first..=self.end_port.unwrap_or(first)).contains(&number.into())
            }
            Some(NumberOrName::Name(_)) => false,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(untagged)]
pub enum NumberOrName {
    Number(i32),
    Name(String),
}
