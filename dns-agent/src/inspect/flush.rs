//! Has the engine drop cached replies.

use reflex_core::{resolver::FlushedNames, wire::Name};

use super::inspector::Inspector;
use crate::{
    control::{FlushTarget, Flushed},
    engine::Command,
};

pub async fn flush(inspector: &Inspector, target: FlushTarget) -> Result<Flushed, String> {
    let name = target.name.parse::<Name>().map_err(|error| error.to_string())?;
    let names = FlushedNames { name, is_zone: target.is_zone };
    inspector.ask_engine(|reply| Command::Flush(names, reply)).await
}
