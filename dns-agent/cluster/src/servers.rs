//! Runs the watches on an API server that works, and moves them when it stops working.

use std::{
    future::pending,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};
use futures::future::select_all;
use reflex_core::{
    desired::{ClusterSettings, Discovered},
    model::WatchKind,
};
use tokio::{
    sync::{mpsc, watch},
    time::{sleep, sleep_until},
};
use tracing::warn;

use crate::{
    api::{ApiSettings, Candidate, Connection, Error, STAGGER},
    evidence::CACHE_WAIT,
    health::ServerHealth,
    outage::OutageLog,
    throttle::Throttle,
    update::Update,
    watch::{Session, Stop, Watch, WatchContext},
};

/// The waits between attempts while there is no connection. Jitter adds up to as much again.
const RECONNECT: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_millis(125))
    .with_max_delay(Duration::from_millis(2500))
    .with_jitter()
    .without_max_times();
/// The waits between attempts while the watches are still open elsewhere.
const SEARCH: ExponentialBuilder =
    RECONNECT.with_min_delay(Duration::from_secs(10)).with_max_delay(Duration::from_secs(40));
/// The waits between moves, in case no server is better than another.
const MOVES: ExponentialBuilder =
    RECONNECT.with_min_delay(Duration::from_secs(20)).with_max_delay(Duration::from_secs(300));
/// The waits before listing after a restore. A server that was not restarted keeps its old cache, and
/// so seems to be restored again and again.
const RELISTS: ExponentialBuilder = MOVES.with_min_delay(Duration::from_secs(1)).with_factor(4.0);
/// After a connection that has lasted this long, `RECONNECT` starts over.
const STEADY: Duration = Duration::from_secs(10);
/// After a connection that has lasted this long, `MOVES` starts over.
const SETTLED: Duration = Duration::from_secs(900);

fn next_wait(backoff: &mut ExponentialBackoff) -> Duration {
    backoff.next().expect("the backoff has no limit on attempts")
}

/// Sends updates for as long as it is polled.
pub(crate) async fn follow(
    settings: ApiSettings,
    cluster: ClusterSettings,
    discovered: watch::Receiver<Discovered>,
    updates: mpsc::Sender<Update>,
) {
    let context = Arc::new(WatchContext {
        settings: cluster,
        list_jitter: settings.list_jitter,
        discovered,
        updates,
        health: watch::Sender::new(ServerHealth::new(Instant::now())),
        outage: OutageLog::default(),
    });
    let mut watches =
        Vec::from_iter(WatchKind::all().map(|kind| Watch::new(kind, context.clone())));
    let servers = Servers { settings, context: &context };
    let (mut reconnects, mut moves) = (RECONNECT.build(), MOVES.build());
    let mut stays_until = Instant::now();
    let mut connection = servers.find_any().await;
    loop {
        context.outage.note_connection(&connection.client);
        if is_ahead(&watches, &connection) {
            start_over(&mut watches).await;
        }
        let Connection { candidate, client, .. } = connection;
        let connected_at = Instant::now();
        context.health.send_modify(|health| health.note_connection(connected_at));
        let session = Session { client, throttle: Throttle::default() };
        let outcome = tokio::select! {
            error = run(&mut watches, &session) => Err(error),
            better = servers.find_better(&candidate, &session, stays_until) => Ok(better),
        };
        drop(session);
        for watch in &mut watches {
            watch.note_interruption().await;
        }
        if connected_at.elapsed() >= STEADY {
            reconnects = RECONNECT.build();
        }
        if connected_at.elapsed() >= SETTLED {
            moves = MOVES.build();
        }
        connection = match outcome {
            Ok(better) => {
                stays_until = Instant::now() + next_wait(&mut moves);
                // The watches went on during its probe, so being ahead of that shows no restore.
                if is_ahead(&watches, &better) { servers.probe_again(better).await } else { better }
            }
            Err(error) => {
                context.outage.note_error(&error);
                sleep(next_wait(&mut reconnects)).await;
                servers.find_any().await
            }
        };
    }
}

fn is_ahead(watches: &[Watch], connection: &Connection) -> bool {
    watches.iter().any(|watch| watch.is_ahead_of(&connection.probe.version))
}

/// Runs until the server fails.
async fn run(watches: &mut [Watch], session: &Session) -> Error {
    let mut relists = RELISTS.build();
    loop {
        let stop = select_all(watches.iter_mut().map(|watch| Box::pin(watch.run(session)))).await.0;
        match stop {
            Stop::ServerFailed(error) => return Error::of(&session.client, error),
            Stop::EtcdRestored => start_over(watches).await,
        }
        sleep(next_wait(&mut relists)).await;
    }
}

/// A watch that resumed from a version that etcd has not reached again would miss every change.
async fn start_over(watches: &mut [Watch]) {
    warn!("etcd has gone back to an earlier version, as after a restore: listing everything again");
    for watch in watches {
        watch.start_over().await;
    }
}

struct Servers<'a> {
    settings: ApiSettings,
    context: &'a WatchContext,
}

impl Servers<'_> {
    async fn find_any(&self) -> Connection {
        self.race(self.candidates().await, RECONNECT, Duration::MAX).await
    }

    async fn probe_again(&self, Connection { candidate, client, .. }: Connection) -> Connection {
        match Connection::probe(candidate, client).await {
            Ok(connection) => connection,
            Err(_) => self.find_any().await,
        }
    }

    /// Looks for a server that answers promptly whenever the present one has let the zone go stale.
    async fn find_better(
        &self,
        present: &Candidate,
        session: &Session,
        not_before: Instant,
    ) -> Connection {
        sleep_until(not_before.into()).await;
        let mut health = self.context.health.subscribe();
        loop {
            let ServerHealth { search_at, is_busy, .. } = *health.borrow_and_update();
            let search = async {
                sleep_until(search_at.into()).await;
                self.context.outage.note(
                    format!("the API server {} does not show that it is current", session.client),
                    "Check its load, its path to etcd, and that this node can reach it",
                );
                let mut candidates = self.candidates().await;
                candidates.retain(|candidate| candidate != present);
                // Its address may be a load balancer's, where a new connection reaches another server.
                candidates.extend((!is_busy).then(|| present.clone()));
                self.race(candidates, SEARCH, CACHE_WAIT).await
            };
            tokio::select! {
                better = search => return better,
                _ = health.wait_for(|health| health.search_at != search_at) => {}
            }
        }
    }

    async fn candidates(&self) -> Vec<Candidate> {
        let discovered = self.context.discovered.borrow().api_endpoints.clone();
        self.keep_trying(RECONNECT, || self.settings.candidates(&discovered), || true).await
    }

    /// Each server is retried at its own pace, so that one which hangs holds up no other.
    async fn race(
        &self,
        candidates: Vec<Candidate>,
        pace: ExponentialBuilder,
        max_latency: Duration,
    ) -> Connection {
        if candidates.is_empty() {
            return pending().await;
        }
        let failures = &Vec::from_iter(candidates.iter().map(|_| AtomicBool::new(false)));
        let attempts =
            (0..).zip(&candidates).zip(failures).map(|((rank, candidate), has_failed)| {
                let note_failure = move || {
                    has_failed.store(true, Relaxed);
                    failures.iter().all(|other| other.load(Relaxed))
                };
                Box::pin(async move {
                    sleep(STAGGER * rank).await;
                    let mut backoff = pace.build();
                    loop {
                        let connect = || self.settings.connect(candidate);
                        let connection = self.keep_trying(pace, connect, note_failure).await;
                        if connection.probe.latency() < max_latency {
                            return connection;
                        }
                        drop(connection);
                        sleep(next_wait(&mut backoff)).await;
                    }
                })
            });
        select_all(attempts).await.0
    }

    /// `note_failure` returns whether every server has now failed.
    async fn keep_trying<T, F: Future<Output = Result<T, Error>>>(
        &self,
        pace: ExponentialBuilder,
        attempt: impl Fn() -> F,
        note_failure: impl Fn() -> bool,
    ) -> T {
        let mut backoff = pace.build();
        loop {
            let error = match attempt().await {
                Ok(success) => return success,
                Err(error) => error,
            };
            self.context.outage.note_error(&error);
            // A server that asks for patience is there, and may soon answer.
            if error.retry_after().is_none() && note_failure() {
                let _ = self.context.updates.send(Update::Unreachable).await;
            }
            sleep(next_wait(&mut backoff).max(error.retry_after().unwrap_or_default())).await;
        }
    }
}
