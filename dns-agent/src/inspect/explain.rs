//! Serves `explain`: follows a name through the search list of a pod, as its resolver would.

use std::time::{Duration, Instant};

use hickory_proto::rr::RecordType;
use reflex_core::{
    desired::{DesiredState, Mode},
    model::{Key, Pod},
    permits::Basis,
    resolv_conf::{PodResolver, ResolvConf},
    routes::Arrival,
    wire::{Name, Question},
};

use super::{inspector::Inspector, pods, search_step::step};
use crate::control::{Explanation, PodStatus, ResolverText, SearchStep};

/// No step begins after this. Each may wait for silent servers, and the client waits for 20 s.
const TIME_LIMIT: Duration = Duration::from_secs(12);

/// `node` is the node's `resolv.conf`, if that can be read.
pub async fn explain(
    inspector: &Inspector,
    text: &str,
    qtype: RecordType,
    key: Option<Key>,
    node: Option<&ResolvConf>,
) -> Result<Explanation, String> {
    let name: Name = text.parse().map_err(|error| format!("{error}"))?;
    let pod = key.as_ref().map(|key| pods::find(inspector, key)).transpose()?.flatten();
    let domain = inspector.read_engine(|engine| engine.resolver.routes().zone().domain().clone());
    let domain = domain.await?;
    let resolver = match &pod {
        Some(pod) => PodResolver::of(pod, &domain, node).ok_or_else(|| {
            format!(
                "the agent knows {} only from an old snapshot, which lacks its dnsPolicy. Leave \
                 --pod out until the API server is back",
                pod.key
            )
        })?,
        None => {
            PodResolver::usual(key.as_ref().map_or("default", |it| &it.namespace), &domain, node)
        }
    };
    let is_absolute = text.ends_with('.');
    let names = if is_absolute { vec![name.clone()] } else { resolver.search_order(&name) };
    let desired = inspector.telemetry.desired.borrow().clone();
    let (status, arrival) = pod.as_ref().and_then(|it| standing(inspector, &desired, it)).unzip();
    let mut notes = Vec::from_iter(key.filter(|_| pod.is_none()).map(|key| {
        format!("The agent knows of no pods, so it assumes that {key} has the usual dnsPolicy.")
    }));
    notes.extend(server_notes(&resolver, &desired, is_absolute));

    let has_servers = resolver.asks_cluster_dns_first || !resolver.servers.is_empty();
    let asks_cluster_dns = has_servers && pods::foreign_server(&resolver, &desired).is_none();
    let mut steps = Vec::new();
    if asks_cluster_dns {
        notes.extend(node_cache_note(inspector));
        let bypass = bypass_reason(inspector, &desired, status.as_ref());
        let questions = names.iter().map(|name| Question::new(name.clone(), qtype));
        let arrival = arrival.unwrap_or(Arrival::Hook);
        steps = walk(inspector, questions, arrival, bypass.as_deref(), &mut notes).await?;
        notes.extend(pod.as_ref().and_then(|pod| shortcut_note(inspector, &pod.key)));
        notes.extend(musl_note(&steps, resolver.tries_as_is_first(&name)));
    }
    let search = resolver.search.iter().filter(|_| !is_absolute).map(Name::to_string).collect();
    let resolver = ResolverText {
        policy: format!("{:?}", resolver.policy),
        asks_cluster_dns,
        nameservers: resolver.servers,
        ndots: resolver.ndots,
        names: names.iter().map(Name::to_string).collect(),
    };
    Ok(Explanation { pod: status, resolver, notes, search, steps })
}

/// Like glibc, it goes on to the next name after a denial or SERVFAIL.
async fn walk(
    inspector: &Inspector,
    questions: impl Iterator<Item = Question>,
    arrival: Arrival,
    bypass: Option<&str>,
    notes: &mut Vec<String>,
) -> Result<Vec<SearchStep>, String> {
    let started_at = Instant::now();
    let mut steps = Vec::<SearchStep>::new();
    for question in questions {
        if started_at.elapsed() > TIME_LIMIT {
            notes.push(format!(
                "Servers are slow, so this stops before {}. Explain that name by itself.",
                question.name
            ));
            break;
        }
        steps.push(step(inspector, question, arrival, bypass).await?);
        let answer = steps.last().and_then(|step| step.answer.as_ref());
        let goes_on = |code| ["NXDOMAIN", "NODATA", "SERVFAIL"].contains(&code);
        if answer.is_none_or(|reply| !goes_on(reply.rcode_or_nodata())) {
            break;
        }
    }
    Ok(steps)
}

fn musl_note(steps: &[SearchStep], is_as_is_first: bool) -> Option<String> {
    let is_absent = |it: &SearchStep| it.answer.as_ref().is_some_and(|it| it.rcode == "NXDOMAIN");
    let (_, earlier) = steps.split_last()?;
    let last = earlier.iter().find(|step| is_as_is_first || !is_absent(step))?;
    Some(format!("This is the order of glibc. musl, as in Alpine, stops at {}", last.name))
}

/// `None` if the shortcut is not turned on for the pod.
fn shortcut_note(inspector: &Inspector, pod: &Key) -> Option<String> {
    let (link, _) = inspector.telemetry.hooks.borrow().hooks_of(pod).next()?;
    Some(match inspector.telemetry.shortcuts.borrow().get(&link)? {
        Ok(list) => format!(
            "The pod has the search shortcut. These steps are the long way: in place of NXDOMAIN, \
             a name under {} may get a CNAME to the last of them.",
            list.domains[0]
        ),
        Err(reason) => format!("The pod has no search shortcut, because {}.", reason.meaning()),
    })
}

/// The agent cannot see which address the kubelet gives to pods.
fn node_cache_note(inspector: &Inspector) -> Option<String> {
    let hooks = inspector.telemetry.hooks.borrow();
    let addresses = Vec::from_iter(hooks.node_caches.iter().map(ToString::to_string)).join(", ");
    (!addresses.is_empty()).then(|| {
        format!(
            "Another node cache answers at {addresses}. A pod that asks there gets that cache's \
             answers and not Reflex's, and they may differ from those below."
        )
    })
}

fn server_notes(resolver: &PodResolver, desired: &DesiredState, is_absolute: bool) -> Vec<String> {
    let mut notes = Vec::new();
    let others = resolver.servers.iter().skip(usize::from(!resolver.asks_cluster_dns_first));
    let others = Vec::from_iter(others.map(ToString::to_string)).join(", ");
    if let Some(server) = pods::foreign_server(resolver, desired) {
        notes.push(format!(
            "The pod asks {server}, which is not cluster DNS, so Reflex cannot tell what it gets."
        ));
    }
    if !others.is_empty() {
        notes.push(format!(
            "It also has {others}. glibc asks there after a failure, and musl at once."
        ));
    }
    if resolver.lacks_node_settings && !(is_absolute && resolver.asks_cluster_dns_first) {
        let unknown = if resolver.asks_cluster_dns_first { "" } else { "servers and " };
        notes.push(format!(
            "The agent cannot read the node's resolv.conf, so the {unknown}search domains that the \
             pod has from there are unknown."
        ));
    }
    notes
}

/// The queries of a pod on the host's network are the node's.
fn standing(
    inspector: &Inspector,
    desired: &DesiredState,
    pod: &Pod,
) -> Option<(PodStatus, Arrival)> {
    let telemetry = &inspector.telemetry;
    if pod.is_on_host_network {
        let of_node = desired.node_standing(&telemetry.hooks.borrow(), &telemetry.bases.borrow());
        let status = PodStatus {
            pod: pod.key.to_string(),
            served: of_node.starts_with("served"),
            basis: "node".to_owned(),
            meaning: format!("it is on the host's network, and the node is {of_node}"),
        };
        return Some((status, Arrival::Hook));
    }
    let standing = telemetry.standings().remove(&pod.key)?;
    let is_permitted = matches!(standing.basis, Some(Basis::Permit | Basis::Idle));
    let arrival = if is_permitted { Arrival::PermittedPod } else { Arrival::Hook };
    Some((PodStatus::new(&pod.key, standing), arrival))
}

/// Why no query of the pod is taken at all, if none is.
fn bypass_reason(
    inspector: &Inspector,
    desired: &DesiredState,
    pod: Option<&PodStatus>,
) -> Option<String> {
    if desired.mode != Mode::Serve {
        Some(format!("the mode is {}", desired.mode.label()))
    } else if let Some(PodStatus { pod, meaning, served: false, .. }) = pod {
        Some(format!("{pod} takes the ordinary path: {meaning}"))
    } else {
        let serves_nothing = inspector.telemetry.hooks.borrow().served.is_empty();
        serves_nothing.then(|| "the hooks have no address to serve".to_owned())
    }
}
