//! Finds the cluster's zone in a Corefile, and everything there that might change an answer.

use std::collections::BTreeMap;

use super::{
    Pattern, Reach, Rules,
    caddyfile::{self, Directive},
    pattern::ZoneWord,
    plugins::{self, Server},
};
use crate::{cluster::zone::PodNames, wire::Name};

const DEFAULT_TTL: u32 = 5;
/// Options of `kubernetes` that are about reaching the API server, or that do nothing any more.
const HARMLESS_OPTIONS: &[&str] = &[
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

pub type Data = BTreeMap<String, String>;

/// The ConfigMaps that CoreDNS's pods see as files.
pub struct Mounts<'a> {
    pub own: &'a Data,
    /// `coredns-custom`: empty if it is absent, `None` if it cannot be read.
    pub custom: Option<&'a Data>,
}

impl<'a> Mounts<'a> {
    /// The files that match a path, unless it leads somewhere that cannot be seen.
    pub fn files(&self, path: &str) -> Option<Vec<(&'a str, &'a str)>> {
        let (folder, file) = path.rsplit_once('/').unwrap_or(("", path));
        let data = match folder.trim_start_matches("/etc/coredns").trim_matches(['.', '/']) {
            "" => self.own,
            "custom" => self.custom?,
            _ => return None,
        };
        let pattern = glob::Pattern::new(file).ok()?;
        let files = Vec::from_iter(
            data.iter()
                .filter(|(name, _)| pattern.matches(name))
                .map(|(name, text)| (&**name, &**text)),
        );
        (!files.is_empty() || file.contains('*')).then_some(files)
    }
}

/// Why no answer can be taken for granted.
pub struct Doubt(String);

impl Doubt {
    pub fn at(directive: &Directive, what: &str) -> Self {
        Self(format!("{}: {:?} {what}", directive.place, directive.name))
    }

    pub fn unreadable(directive: &Directive) -> Self {
        Self::at(directive, "has an argument that is malformed or depends on a variable")
    }
}

pub fn zones<'a>(
    directive: &Directive,
    words: impl Iterator<Item = &'a str>,
) -> Result<Vec<ZoneWord>, Doubt> {
    words.map(|word| ZoneWord::parse(word).ok_or_else(|| Doubt::unreadable(directive))).collect()
}

/// `domain` is what the operator says that the zone is.
pub fn read(text: &str, mounts: &Mounts, domain: Option<&Name>) -> Rules {
    let mut rules = Rules::default();
    let servers = match caddyfile::parse(text, &|path| mounts.files(path)) {
        Ok(servers) => servers,
        Err(caddyfile::Error::Syntax(place, what)) => {
            return Rules { reach: Reach::Unread(format!("{place}: {what}")), ..rules };
        }
        Err(caddyfile::Error::UnreadImport(place)) => {
            return Rules {
                reach: Reach::StepAside(format!("{place}: this import cannot be read")),
                ..rules
            };
        }
    };
    // The hooks take plain UDP alone.
    let is_plain = |server: &&Directive| {
        server.words().any(|word| word.starts_with("dns://") || !word.contains("://"))
    };
    let servers = Vec::from_iter(servers.iter().filter(is_plain));
    if let Err(Doubt(why)) = survey(&servers, mounts, domain, &mut rules) {
        rules.reach = Reach::Ask(why);
    }
    if let Some(plugin) =
        servers.iter().flat_map(|server| &server.block).find(|it| plugins::reads_the_client(it))
    {
        rules.reach = Reach::StepAside(Doubt::at(plugin, "reads the client's address").0);
    }
    rules
}

fn zones_of(server: &Directive) -> Result<Vec<ZoneWord>, Doubt> {
    zones(server, server.words().filter(|word| word.starts_with("dns://") || !word.contains("://")))
}

fn survey(
    servers: &[&Directive],
    mounts: &Mounts,
    given: Option<&Name>,
    rules: &mut Rules,
) -> Result<(), Doubt> {
    let mut found = servers
        .iter()
        .enumerate()
        .flat_map(|(at, server)| server.block.iter().map(move |plugin| (at, plugin)));
    let (main, kubernetes) = found
        .find(|(_, plugin)| plugin.name == "kubernetes")
        .ok_or(Doubt("the Corefile has no `kubernetes` plugin".to_owned()))?;
    if let Some((_, second)) = found.find(|(_, plugin)| plugin.name == "kubernetes") {
        return Err(Doubt::at(second, "appears a second time"));
    }
    let main_zones = zones_of(servers[main])?;
    let domain = cluster_zone(kubernetes, &main_zones, given, rules)?;
    rules.credit(kubernetes);
    let depth = |zones: &[ZoneWord]| {
        zones
            .iter()
            .filter(|zone| domain.within(&zone.name).is_some())
            .map(|it| it.name.labels().count())
            .max()
    };
    for (at, server) in servers.iter().enumerate() {
        let (zones, has_the_zone) = (zones_of(server)?, at == main);
        if !has_the_zone && depth(&zones) >= depth(&main_zones) {
            return Err(Doubt::at(
                server,
                "takes the cluster's zone from the block that has `kubernetes`",
            ));
        }
        let is_apart = |zone: &&ZoneWord| {
            zone.name != Name::default()
                && !(has_the_zone && (zone.is_reverse() || zone.name == domain))
        };
        for zone in zones.iter().filter(is_apart) {
            let around = if domain.within(&zone.name).is_some() {
                &mut rules.asked_outside
            } else {
                &mut rules.asked
            };
            around.push(zone.name.clone().into());
        }
        rules.credit(server);
        if has_the_zone || zones.iter().any(|zone| zone.name == Name::default()) {
            let context = Server { zones: &zones, domain: &domain, has_the_zone, mounts };
            for plugin in &server.block {
                context.apply(plugin, rules)?;
                rules.credit(plugin);
            }
        }
    }
    Ok(())
}

/// Reads the `kubernetes` plugin, and returns the zone's name.
fn cluster_zone(
    plugin: &Directive,
    block: &[ZoneWord],
    given: Option<&Name>,
    rules: &mut Rules,
) -> Result<Name, Doubt> {
    let given_text = given.map(Name::to_string);
    let words = plugin.arguments.iter().map(|word| {
        given_text.as_ref().filter(|_| word.starts_with("{$")).unwrap_or(word).as_str()
    });
    let listed = if plugin.arguments.is_empty() { block.to_vec() } else { zones(plugin, words)? };
    let is_reached = |zone: &ZoneWord| {
        block.iter().any(|outer| outer.is_exact && zone.name.within(&outer.name).is_some())
    };
    let (reverse, forward): (Vec<_>, Vec<_>) = listed.into_iter().partition(ZoneWord::is_reverse);
    rules.reverse_zones = Some(
        reverse
            .into_iter()
            .filter(|zone| zone.is_exact && is_reached(zone))
            .map(|zone| zone.name)
            .collect(),
    );
    let is_usable = |zone: &&ZoneWord| {
        zone.name != Name::default()
            && is_reached(zone)
            && zone.name.under("kubernetes.default.svc").is_some()
    };
    let domain = forward
        .first()
        .filter(is_usable)
        .ok_or_else(|| Doubt::at(plugin, "has no zone that its block receives"))?
        .name
        .clone();
    if given.is_some_and(|given| *given != domain) {
        return Err(Doubt::at(
            plugin,
            &format!("has the zone {domain}, which is not --cluster-domain"),
        ));
    }
    rules.asked.extend(
        forward.into_iter().filter(|zone| zone.name != domain).map(|zone| Pattern::from(zone.name)),
    );
    (rules.domain, rules.ttl, rules.pod_names) =
        (Some(domain.clone()), Some(DEFAULT_TTL), PodNames::Disabled);
    for option in &plugin.block {
        match (option.name.as_str(), option.arguments.first()) {
            ("ttl", ttl @ Some(_)) => rules.ttl = plugins::number(option, ttl)?,
            ("pods", Some(mode)) if mode == "disabled" => rules.pod_names = PodNames::Disabled,
            ("pods", Some(mode)) if mode == "insecure" => rules.pod_names = PodNames::Insecure,
            ("pods", _) => rules.pod_names = PodNames::Unknown,
            ("fallthrough", first) => {
                let zones = zones(option, option.arguments.iter().map(String::as_str))?;
                rules.falls_through |= first.is_none()
                    || zones.into_iter().any(|zone| Pattern::from(zone.name).may_touch(&domain));
            }
            (name, _) if HARMLESS_OPTIONS.contains(&name) => {}
            _ => return Err(Doubt::at(option, "changes which names the zone has")),
        }
    }
    Ok(domain)
}
