//! Follows the search lists of the pods for which the search shortcut is turned on.

use std::{
    collections::{BTreeMap, HashSet},
    hash::RandomState,
    path::Path,
    sync::Arc,
    time::Duration,
};

use reflex_core::{
    hooks::{NoCheck, TrustedClients},
    permits::Basis,
    routes::Misses,
    search_list::{NoShortcut, SearchContext, SearchList},
    wire::Name,
};
use reflex_kernel::ResolverFiles;
use tokio::{
    sync::mpsc,
    task::spawn_blocking,
    time::{Instant, sleep_until, timeout},
};
use tracing::warn;

use crate::{
    config::Config,
    engine::Command,
    observe::{ShortcutStandings, Telemetry},
};

/// Nothing tells of a new process, or of a file that has been mounted over the old one.
const REREAD: Duration = Duration::from_secs(10);
/// While a pod that may be starting has no process yet.
const REREAD_SOON: Duration = Duration::from_secs(1);
const STARTING: Duration = Duration::from_secs(60);
/// However often pods edit their files, reading takes no more than a twentieth of the time.
const MIN_PAUSE: Duration = Duration::from_millis(50);
const PAUSE_PER_READ: u32 = 20;
const READ_TIMEOUT: Duration = Duration::from_secs(2);

/// What the flags, the cluster's objects and the hooks say.
#[derive(Default, PartialEq)]
struct Wanted {
    /// By link, the inode of each pod's network namespace.
    pods: BTreeMap<u32, Result<u64, NoShortcut>>,
    domain: Name,
    served: Vec<std::net::IpAddr>,
}

impl Wanted {
    fn now(config: &Config, telemetry: &Telemetry) -> Self {
        let desired = telemetry.desired.borrow().clone();
        let rules = &desired.dns_config.rules;
        let domain = config.cluster.zone(rules).domain;
        let pods = BTreeMap::from_iter(desired.node_pods().map(|pod| (&pod.key, &**pod)));
        let captured = Basis::Fallback(NoCheck::Captured);
        let bases = telemetry.bases.borrow().clone();
        let with_proxy = HashSet::<u32>::from_iter(
            bases.iter().filter(|(_, basis)| **basis == captured).map(|(own, _)| own.link),
        );
        let hooks = telemetry.hooks.borrow();
        let wanted = hooks.interfaces.iter().filter_map(|(&link, attached)| {
            let TrustedClients::Pod { key, namespace, .. } = &attached.trusted else { return None };
            let pod = if let Some(key) = key { Some(*pods.get(key)?) } else { None };
            let is_on = pod.and_then(|pod| pod.search_shortcut).unwrap_or(config.search_shortcut);
            let obstacle = || match config.routes.misses {
                Misses::Steer => Some(NoShortcut::MissesSteered),
                _ if with_proxy.contains(&link) => Some(NoShortcut::OwnResolver),
                _ => NoShortcut::in_objects(pod, rules, &domain),
            };
            is_on.then(|| (link, obstacle().map_or(namespace.ok_or(NoShortcut::Unread), Err)))
        });
        Self { pods: wanted.collect(), served: hooks.served.clone(), domain }
    }

    fn standings(&self, files: &ResolverFiles, hasher: &RandomState) -> ShortcutStandings {
        let context = SearchContext { domain: &self.domain, served: &self.served, hasher };
        let list_in = |namespace| {
            let texts = files.texts.get(&namespace).ok_or(NoShortcut::Unread)?;
            SearchList::of(texts, &context).map(Arc::new)
        };
        self.pods.iter().map(|(&link, namespace)| (link, namespace.and_then(list_in))).collect()
    }
}

/// Runs for as long as it is polled.
pub async fn follow(config: &Config, telemetry: &Telemetry, engine: mpsc::Sender<Command>) {
    let (mut desired, mut hooks) = (telemetry.desired.clone(), telemetry.hooks.clone());
    let mut bases = telemetry.bases.subscribe();
    let hasher = RandomState::new();
    let publish = async |standings: ShortcutStandings| {
        if standings != *telemetry.shortcuts.borrow() {
            let lists = standings.iter().filter_map(|(&link, it)| Some((link, it.clone().ok()?)));
            let _ = engine.send(Command::SetSearchLists(lists.collect())).await;
            telemetry.shortcuts.send_replace(standings);
        }
    };
    let (mut wanted, mut changed_at) = (Wanted::default(), Instant::now());
    loop {
        let started_at = Instant::now();
        let give_up = publish(wanted.standings(&ResolverFiles::default(), &hasher));
        let files = read(&config.hooks.proc_dir, &wanted, give_up).await;
        let pause = MIN_PAUSE.max(PAUSE_PER_READ * started_at.elapsed()).min(REREAD);
        publish(wanted.standings(&files, &hasher)).await;
        let is_unread = |namespace| !files.texts.contains_key(namespace);
        let is_starting =
            changed_at.elapsed() < STARTING && wanted.pods.values().flatten().any(is_unread);
        let due_at = Instant::now() + if is_starting { REREAD_SOON } else { REREAD };
        let may_read_at = Instant::now() + pause;
        loop {
            tokio::select! {
                () = sleep_until(due_at), if !wanted.pods.is_empty() => break,
                () = files.edited() => break,
                Ok(()) = desired.changed() => {}
                Ok(()) = hooks.changed() => {}
                Ok(()) = bases.changed() => {}
            }
            let new = Wanted::now(config, telemetry);
            if new != wanted {
                (wanted, changed_at) = (new, Instant::now());
                // Taking a shortcut away does not wait for the next read.
                publish(wanted.standings(&files, &hasher)).await;
                break;
            }
        }
        sleep_until(may_read_at).await;
    }
}

/// If a pod's file system hangs, it runs `give_up` and goes on waiting.
async fn read(proc_dir: &Path, wanted: &Wanted, give_up: impl Future) -> ResolverFiles {
    let namespaces = HashSet::from_iter(wanted.pods.values().flatten().copied());
    if namespaces.is_empty() {
        return ResolverFiles::default();
    }
    let proc_dir = proc_dir.to_owned();
    let mut reading = spawn_blocking(move || ResolverFiles::read(&proc_dir, &namespaces));
    if let Ok(files) = timeout(READ_TIMEOUT, &mut reading).await {
        return files.unwrap_or_default();
    }
    warn!("reading a pod's resolv.conf hangs, so no pod has the search shortcut until that ends");
    give_up.await;
    reading.await.unwrap_or_default()
}
