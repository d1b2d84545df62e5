//! The questions that a rule of cluster DNS may apply to.

use std::net::IpAddr;

use hickory_proto::rr::RecordType;
use ipnet::IpNet;
use regex::Regex;

use crate::wire::{Name, Question};

#[derive(Clone, Debug, Default)]
pub struct Pattern {
    pub zone: Name,
    pub regex: Option<Regex>,
    pub qtype: Option<RecordType>,
    /// The rule that it stands for, and where that is written.
    pub origin: String,
}

impl PartialEq for Pattern {
    fn eq(&self, other: &Self) -> bool {
        (&self.zone, self.qtype) == (&other.zone, other.qtype)
            && self.regex.as_ref().map(Regex::as_str) == other.regex.as_ref().map(Regex::as_str)
    }
}

impl From<Name> for Pattern {
    fn from(zone: Name) -> Self {
        Self { zone, ..Self::default() }
    }
}

impl Pattern {
    pub fn covers(&self, question: &Question) -> bool {
        let name = &question.name;
        name.within(&self.zone).is_some()
            && self.qtype.is_none_or(|qtype| [qtype, RecordType::ANY].contains(&question.qtype))
            // CoreDNS escapes odd bytes in its own way, so such a name might match there.
            && self.regex.as_ref().is_none_or(|regex| !name.is_plain() || regex.is_match(&name.to_string()))
    }

    pub fn may_touch(&self, zone: &Name) -> bool {
        zone.within(&self.zone).is_some() || self.zone.within(zone).is_some()
    }
}

/// A zone as a Corefile writes it: a name or a network, perhaps with a scheme and a port.
#[derive(Clone, Debug, PartialEq)]
pub struct ZoneWord {
    pub name: Name,
    /// A network that does not end on a label is less than the reverse zone that holds it.
    pub is_exact: bool,
}

impl ZoneWord {
    pub fn parse(word: &str) -> Option<Self> {
        let word = word.trim_end_matches(',').trim_start_matches("dns://");
        let is_port = |port: &str| port.parse::<u16>().is_ok() || port.starts_with('{');
        let word =
            word.rsplit_once(':').filter(|(_, port)| is_port(port)).map_or(word, |(zone, _)| zone);
        let Ok(network) = word.parse::<IpNet>() else {
            return Some(Self {
                name: if word.is_empty() { "." } else { word }.parse().ok()?,
                is_exact: true,
            });
        };
        let per_label = if matches!(network.addr(), IpAddr::V4(_)) { 8 } else { 4 };
        let host_bits = network.max_prefix_len() - network.prefix_len();
        let name = (0..host_bits.div_ceil(per_label))
            .fold(Name::reverse_of(network.addr()), |name, _| name.parent());
        Some(Self { name, is_exact: host_bits.is_multiple_of(per_label) })
    }

    pub fn is_reverse(&self) -> bool {
        self.name.under("0").is_some_and(|below| below.is_reverse())
    }
}
