//! What each of CoreDNS's plugins means for the agent. One that is not listed may do anything.

use std::net::IpAddr;

use hickory_proto::rr::RecordType;
use regex::Regex;

use super::{
    Pattern, Rules,
    caddyfile::Directive,
    corefile::{Doubt, Mounts, zones},
    pattern::ZoneWord,
};
use crate::wire::Name;

const HARMLESS: &[&str] = &[
    "bind",
    "cancel",
    "chaos",
    "debug",
    "dnstap",
    "errors",
    "health",
    "loadbalance",
    "log",
    "loop",
    "metadata",
    "multisocket",
    "nsid",
    "pprof",
    "prometheus",
    "ready",
    "reload",
    "root",
    "timeouts",
    "tls",
    "trace",
];
/// `dns64` goes by the family of the client's address.
const READ_THE_CLIENT: &[&str] =
    &["acl", "autopath", "dns64", "firewall", "geoip", "ratelimit", "rrl", "view", "whoami"];
/// The cache raises a shorter TTL to this.
const MIN_CACHE_TTL: u32 = 5;

/// Its words, those in its block included.
fn all_words(directive: &Directive) -> Vec<&str> {
    directive
        .arguments
        .iter()
        .map(String::as_str)
        .chain(directive.block.iter().flat_map(Directive::words))
        .collect()
}

pub fn reads_the_client(plugin: &Directive) -> bool {
    let mentions = |needles: &[&str]| {
        all_words(plugin).iter().any(|word| needles.iter().any(|it| word.contains(it)))
    };
    match plugin.name.as_str() {
        "rewrite" => mentions(&["edns0"]),
        "template" => mentions(&[".Remote", ".Meta"]),
        name => READ_THE_CLIENT.contains(&name),
    }
}

/// A server block in which cluster names, or all outside names, are looked up.
pub struct Server<'a> {
    pub zones: &'a [ZoneWord],
    pub domain: &'a Name,
    pub has_the_zone: bool,
    pub mounts: &'a Mounts<'a>,
}

impl Server<'_> {
    pub fn apply(&self, plugin: &Directive, rules: &mut Rules) -> Result<(), Doubt> {
        let after = |count: usize| plugin.arguments.get(count..).unwrap_or_default();
        let of_type = |qtype| Pattern { qtype: Some(qtype), ..Pattern::default() };
        match plugin.name.as_str() {
            "kubernetes" => {}
            name if HARMLESS.contains(&name) => {}
            "any" => rules.asked.push(of_type(RecordType::ANY)),
            "minimal" => rules.asked.push(of_type(RecordType::SRV)),
            "bufsize" => rules.max_reply = Some(number(plugin, after(0).first())?.unwrap_or(1232)),
            "cache" => self.cache(plugin, rules)?,
            "forward" | "grpc" => {
                let from = self.zones_or_own(plugin, after(0).get(..1).unwrap_or_default())?;
                rules.asked.extend(
                    from.into_iter()
                        .filter(|zone| self.domain.within(zone).is_none())
                        .map(Pattern::from),
                );
                for except in plugin.block.iter().filter(|option| option.name == "except") {
                    rules.asked.extend(
                        self.zones_or_own(except, &except.arguments)?
                            .into_iter()
                            .map(Pattern::from),
                    );
                }
            }
            "file" => rules
                .asked
                .extend(self.zones_or_own(plugin, after(1))?.into_iter().map(Pattern::from)),
            "auto" | "etcd" | "k8s_external" | "secondary" => {
                rules
                    .asked
                    .extend(self.zones_or_own(plugin, after(0))?.into_iter().map(Pattern::from));
            }
            "hosts" => self.hosts(plugin, rules)?,
            "rewrite" => rewrite(plugin, rules)?,
            "template" => self.template(plugin, rules)?,
            _ => return Err(Doubt::at(plugin, "is a plugin that Reflex does not know")),
        }
        Ok(())
    }

    fn zones_or_own(&self, plugin: &Directive, words: &[String]) -> Result<Vec<Name>, Doubt> {
        let zones = if words.is_empty() {
            self.zones.to_vec()
        } else {
            zones(plugin, words.iter().map(String::as_str))?
        };
        Ok(zones.into_iter().map(|zone| zone.name).collect())
    }

    fn cache(&self, plugin: &Directive, rules: &mut Rules) -> Result<(), Doubt> {
        let cap = plugin.arguments.first().and_then(|word| word.parse::<u32>().ok());
        let covers_the_zone = |directive: &Directive, skipped: usize| {
            let zones = self
                .zones_or_own(directive, directive.arguments.get(skipped..).unwrap_or_default())?;
            Ok::<_, Doubt>(
                self.has_the_zone && zones.iter().any(|zone| self.domain.within(zone).is_some()),
            )
        };
        let mut applies = covers_the_zone(plugin, cap.iter().count())?;
        for option in plugin.block.iter().filter(|option| option.name == "disable") {
            if covers_the_zone(option, 1)? {
                rules.forbids_caching = true;
                applies &= option.arguments.first().is_some_and(|kind| kind != "success");
            }
        }
        let setting = |at| {
            number(plugin, plugin.option("success").and_then(|success| success.arguments.get(at)))
        };
        let (most, least) =
            (setting(1)?.or(cap).unwrap_or(3600), setting(2)?.unwrap_or(MIN_CACHE_TTL));
        if applies {
            rules.ttl = rules.ttl.map(|ttl| ttl.max(least).min(most));
        }
        Ok(())
    }

    fn hosts(&self, plugin: &Directive, rules: &mut Rules) -> Result<(), Doubt> {
        let file = match plugin.arguments.first().map(String::as_str) {
            // The pod's own file, which the kubelet writes.
            None | Some("/etc/hosts") => Some("127.0.0.1 localhost"),
            Some(path) => self.mounts.files(path).and_then(|files| Some(files.first()?.1)),
        };
        let falls_through =
            plugin.option("fallthrough").is_some_and(|option| option.arguments.is_empty());
        let Some(file) = file.filter(|_| falls_through) else {
            let zones = self.zones_or_own(plugin, plugin.arguments.get(1..).unwrap_or_default())?;
            rules.asked.extend(zones.into_iter().map(Pattern::from));
            return Ok(());
        };
        let in_file = file.lines().map(|line| {
            Vec::from_iter(line.split('#').next().unwrap_or_default().split_whitespace())
        });
        for words in in_file.chain(plugin.block.iter().map(|line| line.words().collect())) {
            if words.iter().any(|word| word.contains('{')) {
                return Err(Doubt::at(plugin, "has an entry that depends on a variable"));
            }
            if let Some(address) =
                words.first().and_then(|word| word.split('%').next()?.parse::<IpAddr>().ok())
            {
                let names = words[1..].iter().filter_map(|word| word.parse().ok());
                let names = names.chain([Name::reverse_of(address)]);
                rules.asked_names.extend(names.map(|name| (name, plugin.to_string())));
            }
        }
        Ok(())
    }

    fn template(&self, plugin: &Directive, rules: &mut Rules) -> Result<(), Doubt> {
        let [_class, qtype, zones @ ..] = &plugin.arguments[..] else {
            return Err(Doubt::unreadable(plugin));
        };
        let qtype = qtype.to_uppercase().parse().ok().filter(|&qtype| qtype != RecordType::ANY);
        // Without `fallthrough` it fails the names that do not match, so it has a say in all.
        let falls_through =
            plugin.option("fallthrough").is_some_and(|option| option.arguments.is_empty());
        let matches = plugin
            .block
            .iter()
            .filter(|option| option.name == "match")
            .flat_map(|option| &option.arguments);
        let either = Vec::from_iter(matches.map(|source| format!("(?:{source})"))).join("|");
        let regex =
            (falls_through && !either.is_empty()).then(|| regex(plugin, &either)).transpose()?;
        let zones = self.zones_or_own(plugin, zones)?;
        rules.asked.extend(zones.into_iter().map(|zone| Pattern {
            zone,
            regex: regex.clone(),
            qtype,
            ..Pattern::default()
        }));
        Ok(())
    }
}

fn rewrite(plugin: &Directive, rules: &mut Rules) -> Result<(), Doubt> {
    let words = all_words(plugin);
    let words =
        words.strip_prefix(&["stop"]).or(words.strip_prefix(&["continue"])).unwrap_or(&words);
    let (how, from) = match *words {
        ["type", from, _] => {
            let qtype = from.to_uppercase().parse().map_err(|_| Doubt::unreadable(plugin))?;
            rules.asked.push(Pattern { qtype: Some(qtype), ..Pattern::default() });
            return Ok(());
        }
        [
            "name" | "ttl" | "rcode",
            how @ ("exact" | "prefix" | "suffix" | "substring" | "regex"),
            from,
            _,
            ..,
        ] => (how, from),
        ["name" | "ttl" | "rcode", from, _, ..] => ("exact", from),
        _ => return Err(Doubt::at(plugin, "may change any answer")),
    };
    if from.contains("{$") || from.contains("{%") {
        return Err(Doubt::unreadable(plugin));
    }
    let literal = regex::escape(from.to_lowercase().trim_end_matches('.'));
    let (zone, source) = match how {
        "exact" => {
            rules
                .asked_names
                .insert(from.parse().map_err(|_| Doubt::unreadable(plugin))?, plugin.to_string());
            return Ok(());
        }
        // A suffix may begin in the middle of a label.
        "suffix" => {
            (from.split_once('.').and_then(|(_, zone)| zone.parse().ok()), format!(r"{literal}\.$"))
        }
        "prefix" => (None, format!("^{literal}")),
        "substring" => (None, literal),
        _ => (None, from.to_owned()),
    };
    rules.asked.push(Pattern {
        zone: zone.unwrap_or_default(),
        regex: Some(regex(plugin, &source)?),
        ..Pattern::default()
    });
    Ok(())
}

fn regex(plugin: &Directive, source: &str) -> Result<Regex, Doubt> {
    Regex::new(source)
        .map_err(|_| Doubt::at(plugin, "has a regular expression that Reflex cannot read"))
}

pub fn number<T: std::str::FromStr>(
    plugin: &Directive,
    word: Option<&String>,
) -> Result<Option<T>, Doubt> {
    word.map(|word| word.parse().map_err(|_| Doubt::unreadable(plugin))).transpose()
}
