//! Carries traced queries from the kernel to the tracer, and from there to a client.

use std::{
    io,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use dns_common::verdict::Tally;
use reflex_kernel::{AsyncRing, Ring, read_trace};
use tokio::time::{interval, sleep};

use super::inspector::{Inspector, Response};
use crate::{
    control::{TraceFilter, TraceItem},
    observe::Telemetry,
};

/// This thread also follows the cluster, so tracing pauses after each batch.
const BATCH: usize = 256;
const PAUSE: Duration = Duration::from_millis(5);
const MISSED_INTERVAL: Duration = Duration::from_secs(1);

pub async fn relay_traces(ring: Ring, telemetry: Arc<Telemetry>) -> io::Result<()> {
    let mut ring = AsyncRing::new(ring)?;
    loop {
        ring.ready().await?.read(BATCH, |item| {
            let event = read_trace(item, &telemetry.hooks.borrow());
            event.iter().for_each(|event| telemetry.tracer.publish(event));
        });
        sleep(PAUSE).await;
    }
}

/// The first item says that no query has been missed. It tells the client that tracing has begun.
pub async fn trace(
    inspector: &Inspector,
    filter: TraceFilter,
    response: &mut Response,
) -> io::Result<()> {
    let Telemetry { tracer, counters, .. } = &*inspector.telemetry;
    let mut subscription = tracer.subscribe(filter);
    let mut reported = counters.tally(Tally::Untraced);
    let mut timer = interval(MISSED_INTERVAL);
    // The engine turns tracing on in the kernel before it runs this.
    response.send(inspector.read_engine(|_| TraceItem::Missed { missed: 0 }).await).await?;
    loop {
        if subscription.queries.is_empty() {
            response.flush().await?;
        }
        let item = tokio::select! {
            Some(query) = subscription.queries.recv() => TraceItem::Query(query),
            _ = timer.tick() => {
                let all = counters.tally(Tally::Untraced) + subscription.missed.load(Relaxed);
                match all.saturating_sub(std::mem::replace(&mut reported, all)) {
                    0 => continue,
                    missed => TraceItem::Missed { missed },
                }
            }
        };
        response.send(Ok(item)).await?;
    }
}
