//! The ConfigMap of kube-dns, which has stub domains and upstreams in place of a Corefile.

use std::collections::BTreeMap;

use serde::de::DeserializeOwned;

use super::{Pattern, Rules, corefile::Data};
use crate::{resolver::Server, wire::Name};

pub const TTL: u32 = 30;

fn field<T: DeserializeOwned + Default>(data: &Data, key: &str) -> Result<T, String> {
    let text = data.get(key).filter(|text| !text.trim().is_empty());
    text.map_or(Ok(T::default()), |text| {
        serde_json::from_str(text).map_err(|error| format!("{key}: {error}"))
    })
}

/// A stub domain's server may be a name, which only kube-dns itself then uses.
fn servers(words: &[String]) -> Vec<Server> {
    words.iter().filter_map(|word| word.parse().ok()).collect()
}

pub fn read(data: &Data) -> Result<Rules, String> {
    let mut rules = Rules { ttl: Some(TTL), ..Rules::default() };
    for (zone, words) in field::<BTreeMap<String, Vec<String>>>(data, "stubDomains")? {
        let zone = zone.parse::<Name>().map_err(|error| format!("stubDomains: {error}"))?;
        let origin = format!("stubDomains of kube-dns: {zone}");
        rules.asked.push(Pattern { origin, ..zone.clone().into() });
        rules.stub_zones.push((zone, servers(&words)));
    }
    let upstreams = field::<Vec<String>>(data, "upstreamNameservers")?;
    rules.upstreams = servers(&upstreams);
    if rules.upstreams.len() < upstreams.len() {
        return Err(
            "upstreamNameservers: each must be an IP address, with a port or not".to_owned()
        );
    }
    Ok(rules)
}
