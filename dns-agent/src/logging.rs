//! Sets up the agent's log.

use std::io::{IsTerminal, stderr};

use strum::{EnumString, VariantNames};
use tracing::{Level, Metadata};
use tracing_subscriber::{EnvFilter, filter::filter_fn, prelude::*};

#[derive(Clone, Copy, Debug, PartialEq, EnumString, VariantNames)]
#[strum(serialize_all = "snake_case")]
pub enum LogFormat {
    Text,
    Json,
}

pub fn start(filter: &str, format: LogFormat) {
    let log = tracing_subscriber::fmt()
        .with_env_filter(EnvFilter::new(for_all_crates(filter)))
        .with_writer(stderr)
        .with_target(false);
    match format {
        LogFormat::Text => {
            log.with_ansi(stderr().is_terminal()).finish().with(filter_fn(is_safe)).init();
        }
        LogFormat::Json => log.json().flatten_event(true).finish().with(filter_fn(is_safe)).init(),
    }
}

/// At `debug` and `trace`, the libraries that talk to the API server describe what they send and
/// receive, which includes credentials.
fn is_safe(event: &Metadata) -> bool {
    let libraries = ["h2", "hyper", "kube", "rustls", "tower"];
    *event.level() <= Level::INFO || !libraries.iter().any(|name| event.target().starts_with(name))
}

/// To an operator, `dns_agent` is the whole program. So its level also applies to the other crates
/// that log, unless the filter names those later.
fn for_all_crates(filter: &str) -> String {
    let levels = filter.split(',').filter_map(|directive| directive.strip_prefix("dns_agent="));
    let implied = levels.map(|level| format!("reflex_cluster={level},reflex_kernel={level},"));
    String::from_iter(implied) + filter
}

#[test]
fn the_level_of_dns_agent_covers_its_other_crates() {
    assert_eq!(for_all_crates("info"), "info");
    assert_eq!(
        for_all_crates("warn,dns_agent=debug"),
        "reflex_cluster=debug,reflex_kernel=debug,warn,dns_agent=debug"
    );
}
