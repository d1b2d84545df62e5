//! Reads the arguments of directives, and says which line is at fault when that fails.

use std::{fmt, str::FromStr};

use ipnet::IpNet;

use super::syntax::{Directive, Location};
use crate::wire::Name;

/// A line of a Corefile, for messages.
#[derive(Clone, Debug, PartialEq)]
pub struct SourceLine {
    pub location: Location,
    /// Its first word.
    pub name: String,
    /// Shortened, and with no control characters.
    text: String,
}

impl From<&Directive> for SourceLine {
    fn from(directive: &Directive) -> Self {
        const MAX_SHOWN: usize = 120;
        let words = Vec::from_iter(directive.words()).join(" ").replace(char::is_control, " ");
        Self {
            location: directive.location.clone(),
            name: directive.name.clone(),
            text: format!("{words:.MAX_SHOWN$}"),
        }
    }
}

impl fmt::Display for SourceLine {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{}: {}", self.location, self.text)
    }
}

/// Something in a Corefile whose effect the agent cannot work out. The text says what and where.
#[derive(Clone, Debug, PartialEq)]
pub struct Unsupported(pub String);

impl SourceLine {
    pub fn unsupported(&self, predicate: &str) -> Unsupported {
        Unsupported(format!("{}: {:?} {predicate}", self.location, self.name))
    }
}

pub fn unsupported(directive: &Directive, predicate: &str) -> Unsupported {
    SourceLine::from(directive).unsupported(predicate)
}

pub fn unreadable(directive: &Directive) -> Unsupported {
    unsupported(directive, "has an argument that is malformed or depends on a variable")
}

/// A zone as a Corefile writes it: a name or a network, perhaps with a scheme and a port.
#[derive(Clone, Debug, PartialEq)]
pub struct ZoneKey {
    pub name: Name,
    /// False for a network that is only a part of the reverse zone `name`, such as a /12.
    pub is_exact: bool,
}

impl ZoneKey {
    fn parse(word: &str) -> Option<Self> {
        let word = word.trim_end_matches(',').trim_start_matches("dns://");
        let is_port = |port: &str| port.parse::<u16>().is_ok() || port.starts_with('{');
        let word =
            word.rsplit_once(':').filter(|(_, port)| is_port(port)).map_or(word, |(zone, _)| zone);
        let Ok(network) = word.parse::<IpNet>() else {
            let name = if word.is_empty() { Name::default() } else { word.parse().ok()? };
            return Some(Self { name, is_exact: true });
        };
        let bits_per_label = if network.addr().is_ipv4() { 8 } else { 4 };
        let host_bits = network.max_prefix_len() - network.prefix_len();
        let host_labels = host_bits.div_ceil(bits_per_label).into();
        let name = Name::reverse_of(network.addr()).ancestor(host_labels);
        Some(Self { name, is_exact: host_bits.is_multiple_of(bits_per_label) })
    }

    pub fn is_root(&self) -> bool {
        self.name == Name::default()
    }

    pub fn is_reverse(&self) -> bool {
        self.name.under("0").is_some_and(|below| below.is_reverse())
    }
}

pub fn zone_keys(
    directive: &Directive,
    words: impl IntoIterator<Item = impl AsRef<str>>,
) -> Result<Vec<ZoneKey>, Unsupported> {
    let keys = words.into_iter().map(|word| ZoneKey::parse(word.as_ref()));
    keys.collect::<Option<_>>().ok_or_else(|| unreadable(directive))
}

/// The zones that `words` name. A plugin that names none applies to those of its server block.
pub fn zones_or(
    block_zones: &[ZoneKey],
    directive: &Directive,
    words: &[String],
) -> Result<Vec<Name>, Unsupported> {
    let keys = if words.is_empty() { block_zones.to_vec() } else { zone_keys(directive, words)? };
    Ok(keys.into_iter().map(|key| key.name).collect())
}

/// `None` if there is no word.
pub fn number<T: FromStr>(
    directive: &Directive,
    word: Option<&String>,
) -> Result<Option<T>, Unsupported> {
    word.map(|word| word.parse().map_err(|_| unreadable(directive))).transpose()
}
