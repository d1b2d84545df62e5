//! `dns-agent explain`

use std::net::IpAddr;

use clap::Args;
use hickory_proto::rr::RecordType;

use super::{Error, Look, output, values};
use crate::{
    cluster::objects::Key,
    control::{Explanation, Reply, Request, Step, socket},
    wire::Name,
};

#[derive(Debug, Args)]
pub struct Explain {
    /// As a program would give it. A final dot skips the search list; an address is looked up in
    /// reverse
    #[arg(value_parser = values::lookup)]
    name: String,
    /// [default: A, or PTR for an address]
    #[arg(value_name = "TYPE", value_parser = values::record_type)]
    qtype: Option<RecordType>,
    /// As this pod of the node would get it [default: a served pod in the namespace `default`]
    #[arg(long, value_name = "NS/NAME", value_parser = values::pod)]
    pod: Option<Key>,
    #[command(flatten)]
    look: Look,
}

impl Explain {
    pub fn show(self) -> Result<(), Error> {
        let (name, usual) = match self.name.parse::<IpAddr>() {
            Ok(address) => (Name::reverse_of(address).to_string(), RecordType::PTR),
            Err(_) => (self.name, RecordType::A),
        };
        let request =
            Request::Explain { name, qtype: self.qtype.unwrap_or(usual).into(), pod: self.pod };
        Ok(output::print(self.look.json, &socket::ask_once(&self.look.state_dir, &request)?, text)?)
    }
}

fn reply_lines(reply: Option<&Reply>) -> Vec<String> {
    match reply {
        None => vec!["no reply".to_owned()],
        Some(reply) if reply.records.is_empty() => vec![reply.gist().to_owned()],
        Some(reply) => reply.records.clone(),
    }
}

fn step_text(step: &Step) -> String {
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
        ("answer", reply_lines(step.answer.as_ref())),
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

fn text(Explanation { search, steps }: &Explanation) -> String {
    let list = (!search.is_empty())
        .then(|| format!("With ndots:5 and the search list {}", search.join(" ")));
    Vec::from_iter(list.into_iter().chain(steps.iter().map(step_text))).join("\n\n")
}
