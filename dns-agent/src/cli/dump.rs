//! `dns-agent dump`

use super::{Error, Look, output};
use crate::control::{Request, Stored, socket};

pub fn show(look: &Look) -> Result<(), Error> {
    let (mut items, mut all) =
        (socket::ask(&look.state_dir, &Request::Dump)?, Vec::<Stored>::new());
    while let Some(stored) = items.next().ok_or(socket::Error::Gone)?? {
        all.push(stored);
    }
    // By the last label first, which keeps a Service's names together.
    all.sort_by(|one, other| {
        one.name.rsplit('.').cmp(other.name.rsplit('.')).then(one.r#type.cmp(&other.r#type))
    });
    Ok(all.iter().try_for_each(|stored| output::print(look.json, stored, text))?)
}

/// Zone text has no way to say that a record is absent, so that is a comment.
fn text(Stored { name, r#type, kind, reply }: &Stored) -> String {
    let note = if kind == "hot" { " ; hot" } else { "" };
    match &reply.records[..] {
        _ if kind == "proof" => format!("; names under {name} are denied by proof"),
        [] => format!("; {name} {type} {}{note}", reply.gist()),
        records => records.join(&format!("{note}\n")) + note,
    }
}
