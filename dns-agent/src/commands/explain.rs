//! `dns-agent explain`

use super::session::{Error, Session};
use crate::control::{Explanation, PodStatus, ReplyText, Request, ResolverText, SearchStep};

pub fn run(request: Request, session: &Session) -> Result<(), Error> {
    session.print(&session.request(&request)?, text)
}

fn reply_lines(reply: Option<&ReplyText>) -> Vec<String> {
    match reply {
        None => vec!["no reply".to_owned()],
        Some(reply) if reply.records.is_empty() => vec![reply.rcode_or_nodata().to_owned()],
        Some(reply) => reply.records.clone(),
    }
}

fn step_text(step: &SearchStep) -> String {
    let theirs = match (&step.backend, step.agrees) {
        (None, _) => vec!["not asked".to_owned()],
        (Some(backend), Some(true)) => vec![format!("{backend} says the same")],
        (Some(backend), None) if step.cluster_dns.is_none() => {
            vec![format!("{backend} does not reply")]
        }
        (Some(backend), _) => {
            [vec![format!("{backend} DIFFERS:")], reply_lines(step.cluster_dns.as_ref())].concat()
        }
    };
    let fields = [
        (if step.stale { "STALE answer" } else { "answer" }, reply_lines(step.answer.as_ref())),
        ("given by", vec![step.by.clone()]),
        ("because", vec![step.why.clone()]),
        ("behind it", step.behind.clone()),
        ("cluster DNS", theirs),
    ];
    let field = |(label, lines): (&str, Vec<String>)| {
        let labels = [label].into_iter().chain(std::iter::repeat(""));
        String::from_iter(labels.zip(lines).map(|(label, line)| format!("\n  {label:<13}{line}")))
    };
    format!("{} {}{}", step.name, step.r#type, fields.map(field).concat())
}

fn text(Explanation { pod, resolver, notes, search, steps }: &Explanation) -> String {
    let pod = pod.as_ref().map(|PodStatus { pod, served, basis, meaning }| {
        format!("{pod} is {}served ({basis}): {meaning}", if *served { "" } else { "not " })
    });
    let ResolverText { policy, asks_cluster_dns, ndots, names, .. } = resolver;
    let settings = match &search[..] {
        [] => format!("With dnsPolicy {policy}, and no search list for this name"),
        _ => format!(
            "With dnsPolicy {policy}, ndots:{ndots} and the search list {}",
            search.join(" ")
        ),
    };
    let pod = pod.filter(|_| *asks_cluster_dns);
    let head = Vec::from_iter(pod.into_iter().chain([settings]).chain(notes.iter().cloned()));
    let order =
        (!asks_cluster_dns).then(|| format!("It tries, in order:\n  {}", names.join("\n  ")));
    let parts = [head.join("\n")].into_iter().chain(order).chain(steps.iter().map(step_text));
    Vec::from_iter(parts).join("\n\n")
}
