//! `dns-agent trace`

use super::{
    output,
    session::{Error, Session},
};
use crate::control::{Request, TraceFilter, TraceItem, socket};

/// Stops after `count` queries, if that is set.
pub fn run(filter: TraceFilter, count: Option<usize>, session: &Session) -> Result<(), Error> {
    let mut items = begin(filter, session)?;
    let head = ["TIME (UTC)", "FROM", "VERDICT", "RCODE", "TOOK", "SERVER", "TYPE", "NAME"];
    session.print(&TraceItem::Missed { missed: 0 }, |_| row(head))?;
    let mut left = count.unwrap_or(usize::MAX);
    while left > 0 {
        let item = items.next().ok_or(socket::Error::Gone)??;
        left -= usize::from(matches!(item, TraceItem::Query(_)));
        session.print(&item, text)?;
    }
    Ok(())
}

/// Returns once the agent is tracing. Its notes go to standard error, to keep them out of the JSON.
pub(super) fn begin(
    filter: TraceFilter,
    session: &Session,
) -> Result<impl Iterator<Item = Result<TraceItem, socket::Error>> + use<>, Error> {
    let mut items = socket::request_stream(&session.state_dir, &Request::Trace(filter))?;
    while let TraceItem::Note { note } = items.next().ok_or(socket::Error::Gone)?? {
        eprintln!("note: {note}");
    }
    Ok(items)
}

fn row([time, sender, verdict, rcode, took, server, qtype, name]: [&str; 8]) -> String {
    format!(
        "{time:<13} {sender:<24} {verdict:<18} {rcode:<9} {took:>8}  {server:<18} {qtype:<5} {name}"
    )
}

fn text(item: &TraceItem) -> String {
    match item {
        TraceItem::Note { note } => note.clone(),
        TraceItem::Missed { missed } => format!("({missed} queries came too fast to be traced)"),
        TraceItem::Query(query) => row([
            &query.time.strftime("%H:%M:%S%.3f").to_string(),
            &query.sender(),
            &format!("{} {}", query.verdict, query.reason),
            query.rcode.as_deref().unwrap_or(if query.unanswered { "NO REPLY" } else { "-" }),
            &output::time(query.seconds),
            query.server.as_deref().unwrap_or("-"),
            &query.r#type,
            &[
                query.name.as_str(),
                if query.transport == "tcp" { " (tcp)" } else { "" },
                if query.truncated { " (truncated)" } else { "" },
            ]
            .concat(),
        ]),
    }
}
