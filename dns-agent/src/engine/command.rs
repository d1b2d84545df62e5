//! What the other threads can ask of the engine.

use std::sync::Arc;

use reflex_core::{
    model::Change,
    records::RecordTable,
    resolver::{Asker, FlushedNames, Resolver, ShortcutCounts},
    routes::{ClusterDns, Freshness},
    rules::DnsRules,
    upstream::Upstream,
    zone::ZoneSettings,
};
use reflex_kernel::{BpfRecordMaps, SearchLists};
use tokio::sync::oneshot;

use super::responder::ReplyPath;
use crate::control::{Flushed, Trial};

pub enum Command {
    ApplyChanges(Vec<Change>),
    SetFreshness(Freshness),
    SetClusterDns(ClusterDns),
    SetRules(Arc<DnsRules>, ZoneSettings),
    SetObserving(bool),
    SetUpstreams(Vec<Upstream>),
    SetSearchLists(SearchLists),
    Flush(FlushedNames, oneshot::Sender<Flushed>),
    ReportTrial(oneshot::Sender<Option<Trial>>),
    /// The engine replies once its own answers follow all earlier commands.
    NotifyWhenApplied(oneshot::Sender<()>),
    /// The engine replies once the effects of all earlier commands are in the maps.
    NotifyWhenSynced(oneshot::Sender<()>),
    /// The engine replies once every hooked pod has had its first check.
    NotifyWhenChecked(oneshot::Sender<()>),
    /// The engine replies once it has finished the queries and connections that the hooks have taken.
    /// Dropping the receiver calls that off.
    NotifyWhenDrained(oneshot::Sender<()>),
    /// The function runs between two queries, so it must be quick.
    Inspect(Box<dyn FnOnce(EngineView) + Send>),
}

/// The engine's state, for reading.
#[derive(Clone, Copy)]
pub struct EngineView<'a> {
    pub resolver: &'a Resolver<Asker<ReplyPath>>,
    pub shortcuts: ShortcutCounts,
    pub records: &'a RecordTable<BpfRecordMaps>,
}
