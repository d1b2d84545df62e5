//! The settings of the `kubernetes` plugin.

use super::{
    syntax::Directive,
    values::{Unsupported, ZoneKey, number, unsupported, zone_keys},
};
use crate::{wire::Name, zone::PodNames};

const DEFAULT_TTL: u32 = 5;
/// These are about reaching the API server, or no longer do anything.
const OPTIONS_WITHOUT_EFFECT: &[&str] = &[
    "apiserver_burst",
    "apiserver_max_inflight",
    "apiserver_qps",
    "endpoint",
    "kubeconfig",
    "resyncperiod",
    "startup_timeout",
    "tls",
    "upstream",
];

#[derive(Clone, Debug, PartialEq)]
pub struct KubernetesConfig {
    pub zones: Vec<ZoneKey>,
    pub ttl: u32,
    pub pod_names: PodNames,
    /// The zones in which a name that the plugin lacks goes on to the next plugin.
    pub fallthrough: Vec<Name>,
    /// The options whose effect the agent cannot work out.
    pub unsupported: Vec<Unsupported>,
}

impl KubernetesConfig {
    /// `domain` stands in for a variable among the zones.
    pub(super) fn read(
        plugin: &Directive,
        block_zones: &[ZoneKey],
        domain: Option<&Name>,
    ) -> Result<Self, Unsupported> {
        let words = plugin.arguments.iter().map(|word| match domain {
            Some(domain) if word.starts_with("{$") => domain.to_string(),
            _ => word.clone(),
        });
        let listed = zone_keys(plugin, words)?;
        let mut config = Self {
            zones: if listed.is_empty() { block_zones.to_vec() } else { listed },
            ttl: DEFAULT_TTL,
            pod_names: PodNames::Disabled,
            fallthrough: Vec::new(),
            unsupported: Vec::new(),
        };
        for option in &plugin.block {
            if let Err(problem) = config.read_option(option) {
                config.unsupported.push(problem);
            }
        }
        Ok(config)
    }

    fn read_option(&mut self, option: &Directive) -> Result<(), Unsupported> {
        let first = option.arguments.first();
        match (option.name.as_str(), first.map(String::as_str)) {
            ("ttl", Some(_)) => self.ttl = number(option, first)?.unwrap_or(DEFAULT_TTL),
            ("pods", Some("disabled")) => self.pod_names = PodNames::Disabled,
            ("pods", Some("insecure")) => self.pod_names = PodNames::Insecure,
            ("pods", _) => self.pod_names = PodNames::Unknown,
            ("fallthrough", None) => self.fallthrough.push(Name::default()),
            ("fallthrough", _) => {
                let zones = zone_keys(option, &option.arguments)?;
                self.fallthrough.extend(zones.into_iter().map(|zone| zone.name));
            }
            (name, _) if OPTIONS_WITHOUT_EFFECT.contains(&name) => {}
            _ => return Err(unsupported(option, "changes which names the zone has")),
        }
        Ok(())
    }
}
