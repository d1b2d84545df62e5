//! Carries traced queries from the tracer to a client.

use std::{io, sync::atomic::Ordering::Relaxed, time::Duration};

use tokio::time::{interval, timeout};

use super::inspector::{Inspector, Response};
use crate::control::{TraceFilter, TraceItem};

const MISSED_INTERVAL: Duration = Duration::from_secs(1);
/// The longest wait for the pods that are not served to be hooked.
const HOOK_TIMEOUT: Duration = Duration::from_secs(2);

/// The first item says that no query has been missed. It tells the client that tracing has begun.
pub async fn trace(
    inspector: &Inspector,
    filter: TraceFilter,
    response: &mut Response,
) -> io::Result<()> {
    let mut subscription = inspector.telemetry.tracer.subscribe(filter);
    let mut hooks = inspector.telemetry.hooks.clone();
    let mut timer = interval(MISSED_INTERVAL);
    // The engine turns tracing on in the kernel before it runs this.
    let begun = inspector.read_engine(|_| TraceItem::Missed { missed: 0 }).await;
    let _ = timeout(HOOK_TIMEOUT, hooks.wait_for(|hooks| hooks.traces_all_pods)).await;
    response.send(begun).await?;
    loop {
        if subscription.queries.is_empty() {
            response.flush().await?;
        }
        let item = tokio::select! {
            Some(query) = subscription.queries.recv() => TraceItem::Query(query),
            _ = timer.tick() => match subscription.missed.swap(0, Relaxed) {
                0 => continue,
                missed => TraceItem::Missed { missed },
            }
        };
        response.send(Ok(item)).await?;
    }
}
