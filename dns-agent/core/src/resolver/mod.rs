//! Answers the queries that the kernel does not: from the zone, from the cache, or by forwarding.

mod audit;
mod cache;
mod effect;
mod fallback;
mod flush;
mod serving;
mod shortcut;

pub use self::{
    audit::{AuditCounts, AuditNotice},
    effect::{Client, Effect, HotReply, REFRESH_LEAD, Reply, ReplySource},
    fallback::LastResort,
    flush::{Dropped, FlushedNames},
    serving::{Resolver, Sender},
    shortcut::{Asker, ShortcutCounts, Shortcuts},
};
pub(crate) use self::{cache::CachedReply, fallback::overrides};
