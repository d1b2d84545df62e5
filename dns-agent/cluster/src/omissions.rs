//! Reports the objects that are not stored, and asks for them again once there is room.

use std::time::{Duration, Instant};

use reflex_core::model::{Change, Object, Store, WatchKind};
use tracing::{info, warn};

/// At most this many objects are named in each period, so that no tenant can flood the log.
const NAMED_PER_PERIOD: usize = 32;
const LOG_PERIOD: Duration = Duration::from_secs(60);
/// Objects are usually deleted in a burst, and this wait lets one list follow all of it.
const LIST_DELAY: Duration = Duration::from_secs(5);
/// Every node lists at the same time, so no tenant may cause that often.
const LIST_INTERVAL: Duration = Duration::from_secs(300);

pub struct Omissions {
    named: usize,
    period_ends_at: Instant,
    lists_at: Option<Instant>,
    may_list_at: Instant,
}

impl Omissions {
    pub fn new(now: Instant) -> Self {
        Self { named: 0, period_ends_at: now, lists_at: None, may_list_at: now }
    }

    pub fn log(&mut self, change: &Change, now: Instant) {
        let (Some(Object::StandIn(stand_in)), false) =
            (&change.new, matches!(change.old, Some(Object::StandIn(_))))
        else {
            return;
        };
        if now >= self.period_ends_at {
            self.period_ends_at = now + LOG_PERIOD;
            self.named = 0;
        }
        self.named += 1;
        if self.named <= NAMED_PER_PERIOD {
            warn!("{stand_in}. {}", effect(stand_in.kind));
        } else if self.named == NAMED_PER_PERIOD + 1 {
            warn!("more objects are not stored. For a minute, the log names no others");
        }
    }

    /// When `kinds_to_list` may next return some.
    pub fn due_at(&self) -> Option<Instant> {
        self.lists_at
    }

    pub fn kinds_to_list(&mut self, store: &Store, now: Instant) -> Vec<WatchKind> {
        let kinds = Vec::from_iter(store.kinds_worth_listing());
        if kinds.is_empty() {
            self.lists_at = None;
        } else if now >= *self.lists_at.get_or_insert(self.may_list_at.max(now + LIST_DELAY)) {
            self.lists_at = None;
            self.may_list_at = now + LIST_INTERVAL;
            for kind in &kinds {
                info!("there is room for more {}: listing them again", kind.resource());
            }
            return kinds;
        }
        Vec::new()
    }
}

fn effect(kind: WatchKind) -> &'static str {
    match kind {
        WatchKind::Services | WatchKind::Slices => "Cluster DNS is asked for the names affected",
        WatchKind::ServerSlices => "The endpoints affected are not used",
        WatchKind::Node => "Queries are only observed, unless the ConfigMap sets a mode",
        WatchKind::Corefile
        | WatchKind::CorefileImports
        | WatchKind::SecondImports
        | WatchKind::ThirdImports
        | WatchKind::KubeDns => "Cluster DNS is asked for the names that it could affect",
        _ => "The pods that may be affected take the ordinary path",
    }
}
