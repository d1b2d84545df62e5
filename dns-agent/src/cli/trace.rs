//! `dns-agent trace`

use clap::Args;

use super::{Error, Look, output, values};
use crate::control::{Filter, Request, Traced, socket};

#[derive(Debug, Args)]
pub struct Trace {
    /// Only from this pod, this namespace or this address
    #[arg(long, value_name = "NS/NAME|NS|IP", value_parser = values::sender)]
    pod: Option<String>,
    /// Only names that contain this
    #[arg(long, value_name = "TEXT")]
    name: Option<String>,
    /// Only replies with this code, such as NXDOMAIN or SERVFAIL
    #[arg(long, value_name = "CODE", value_parser = values::rcode)]
    rcode: Option<String>,
    /// Stop after this many queries
    #[arg(long, value_name = "QUERIES")]
    count: Option<usize>,
    #[command(flatten)]
    look: Look,
}

fn row([time, sender, verdict, rcode, took, qtype, name]: [&str; 7]) -> String {
    format!("{time:<13} {sender:<30} {verdict:<18} {rcode:<9} {took:>8}  {qtype:<5} {name}")
}

fn text(item: &Traced) -> String {
    match item {
        Traced::Missed { missed } => format!("({missed} queries came too fast to be traced)"),
        Traced::Query(it) => row([
            &it.time.strftime("%H:%M:%S%.3f").to_string(),
            &it.sender(),
            &format!("{} {}", it.verdict, it.reason),
            it.rcode.as_deref().unwrap_or("-"),
            &output::time(it.seconds),
            &it.r#type,
            &it.name,
        ]),
    }
}

impl Trace {
    pub fn show(self) -> Result<(), Error> {
        let Self { pod, name, rcode, count, look } = self;
        let filter = Filter { pod, name: name.map(|it| it.to_lowercase()), rcode };
        let mut items = socket::ask::<Traced>(&look.state_dir, &Request::Trace(filter))?;
        let mut next = || items.next().ok_or(socket::Error::Gone).flatten();
        let head = |_: &_| row(["TIME (UTC)", "FROM", "VERDICT", "RCODE", "TOOK", "TYPE", "NAME"]);
        output::print(look.json, &next()?, head)?;
        let mut left = count.unwrap_or(usize::MAX);
        while left > 0 {
            let item = next()?;
            left -= usize::from(matches!(item, Traced::Query(_)));
            output::print(look.json, &item, text)?;
        }
        Ok(())
    }
}
