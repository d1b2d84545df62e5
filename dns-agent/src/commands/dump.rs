//! `dns-agent dump`

use super::session::{Error, Session};
use crate::control::{DumpedRecord, Request, socket};

pub fn run(session: &Session) -> Result<(), Error> {
    let mut items = socket::request_stream(&session.state_dir, &Request::Dump)?;
    let mut all = Vec::<DumpedRecord>::new();
    while let Some(record) = items.next().ok_or(socket::Error::Gone)?? {
        all.push(record);
    }
    // Sorting by the last label first keeps a Service's names together.
    all.sort_by(|one, other| {
        one.name.rsplit('.').cmp(other.name.rsplit('.')).then(one.r#type.cmp(&other.r#type))
    });
    all.iter().try_for_each(|record| session.print(record, text))
}

/// Zone text has no way to say that a record is absent, so that is a comment.
fn text(DumpedRecord { name, r#type, kind, reply }: &DumpedRecord) -> String {
    let note = if kind == "record" { String::new() } else { format!(" ; {kind}") };
    match &reply.records[..] {
        _ if kind == "proof" => format!("; names under {name} are denied by proof"),
        [] => format!("; {name} {type} {}{note}", reply.rcode_or_nodata()),
        records => records.join(&format!("{note}\n")) + &note,
    }
}
