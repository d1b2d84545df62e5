//! `dns-agent trace`

use super::{
    output,
    session::{Error, Session},
};
use crate::control::{Request, TraceFilter, TraceItem, socket};

/// Stops after `count` queries, if that is set.
pub fn run(filter: TraceFilter, count: Option<usize>, session: &Session) -> Result<(), Error> {
    let mut items =
        socket::request_stream::<TraceItem>(&session.state_dir, &Request::Trace(filter))?;
    let mut next = || items.next().ok_or(socket::Error::Gone).flatten();
    let head = |_: &_| row(["TIME (UTC)", "FROM", "VERDICT", "RCODE", "TOOK", "TYPE", "NAME"]);
    session.print(&next()?, head)?;
    let mut left = count.unwrap_or(usize::MAX);
    while left > 0 {
        let item = next()?;
        left -= usize::from(matches!(item, TraceItem::Query(_)));
        session.print(&item, text)?;
    }
    Ok(())
}

fn row([time, sender, verdict, rcode, took, qtype, name]: [&str; 7]) -> String {
    format!("{time:<13} {sender:<30} {verdict:<18} {rcode:<9} {took:>8}  {qtype:<5} {name}")
}

fn text(item: &TraceItem) -> String {
    match item {
        TraceItem::Missed { missed } => format!("({missed} queries came too fast to be traced)"),
        TraceItem::Query(query) => row([
            &query.time.strftime("%H:%M:%S%.3f").to_string(),
            &query.sender(),
            &format!("{} {}", query.verdict, query.reason),
            query.rcode.as_deref().unwrap_or("-"),
            &output::time(query.seconds),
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
