//! The plugins whose result depends on the client's address.

use std::net::IpAddr;

use hickory_proto::rr::RecordType;
use ipnet::{IpNet, Ipv4Net, Ipv6Net};

use super::{
    matcher::{Clients, Matcher, Names},
    syntax::Directive,
    values::{ZoneKey, zones_or},
};
use crate::wire::text::parse_qtype;

/// `dns64` is among them because it goes by the family of the client's address.
const PLUGINS: &[&str] =
    &["acl", "autopath", "dns64", "firewall", "geoip", "ratelimit", "rrl", "view", "whoami"];

/// Whether a plugin, as it is configured here, reads the client's address.
pub fn reads_client(plugin: &Directive) -> bool {
    let mentions = |needle| plugin.inner_words().any(|word| word.contains(needle));
    match plugin.name.as_str() {
        "rewrite" => mentions("edns0"),
        "template" => mentions(".Remote") || mentions(".Meta"),
        name => PLUGINS.contains(&name),
    }
}

/// What such a plugin can match. Whatever cannot be read counts as everything in its server block.
pub fn matchers(plugin: &Directive, block_zones: &[ZoneKey]) -> Vec<Matcher> {
    let in_block = |types: &[RecordType]| {
        Vec::from_iter(block_zones.iter().map(|zone| Matcher {
            names: Names::Zone(zone.name.clone()),
            types: types.to_vec(),
            clients: Clients::Unknown,
        }))
    };
    match plugin.name.as_str() {
        "acl" => acl(plugin, block_zones).unwrap_or_else(|| in_block(&[])),
        "dns64" => in_block(&[RecordType::AAAA]),
        _ => in_block(&[]),
    }
}

/// One matcher for each zone and each line of `ACTION [type QTYPE...] [net SOURCE...]`.
fn acl(plugin: &Directive, block_zones: &[ZoneKey]) -> Option<Vec<Matcher>> {
    const MAX_MATCHERS: usize = 10_000;
    let zones = zones_or(block_zones, plugin, &plugin.arguments).ok()?;
    if !(1..=MAX_MATCHERS).contains(&(zones.len() * plugin.block.len())) {
        return None;
    }
    let mut matchers = Vec::new();
    for line in &plugin.block {
        let (types, networks) = acl_line(line)?;
        matchers.extend(zones.iter().map(|zone| Matcher {
            names: Names::Zone(zone.clone()),
            types: types.clone(),
            clients: Clients::Networks(networks.clone()),
        }));
    }
    Some(matchers)
}

fn acl_line(line: &Directive) -> Option<(Vec<RecordType>, Vec<IpNet>)> {
    let mut types = Vec::new();
    let mut networks = Vec::new();
    let mut has_any_type = false;
    let mut has_any_network = false;
    let mut section = None;
    for word in line.arguments.iter().map(|word| word.to_ascii_uppercase()) {
        match (section, word.as_str()) {
            (_, "TYPE") => section = Some("type"),
            (_, "NET") => section = Some("net"),
            (Some("type"), "*") => has_any_type = true,
            (Some("type"), _) => types.push(parse_qtype(&word)?),
            (Some(_), "*") => has_any_network = true,
            (Some(_), _) => {
                networks
                    .push(word.parse().or_else(|_| word.parse::<IpAddr>().map(IpNet::from)).ok()?);
            }
            (None, _) => return None,
        }
    }
    if has_any_type {
        types.clear();
    }
    if has_any_network || networks.is_empty() {
        networks = vec![Ipv4Net::default().into(), Ipv6Net::default().into()];
    }
    Some((types, networks))
}
