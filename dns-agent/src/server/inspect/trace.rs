//! Carries traced queries from the kernel to the tracer, and from there to a client.

use std::{
    io,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use aya::maps::{MapData, RingBuf};
use dns_common::verdict::Tally;
use k8s_openapi::jiff::Timestamp;
use tokio::{
    io::{AsyncWriteExt, Interest, unix::AsyncFd},
    sync::watch,
    time::{interval, sleep},
};

use super::{Inspector, Response};
use crate::{
    control::{Filter, Query, Traced},
    kernel::{Sighting, hooks::Hooked},
    observe::Tracer,
    wire::text,
};

/// This thread also follows the cluster, so a busy node's trace gets only a share of it.
const BATCH: usize = 256;
const PAUSE: Duration = Duration::from_millis(5);
const MISSED_EVERY: Duration = Duration::from_secs(1);

pub async fn relay(
    ring: RingBuf<MapData>,
    tracer: Arc<Tracer>,
    hooked: watch::Receiver<Hooked>,
) -> io::Result<()> {
    // SAFETY: the ring owns its descriptor, and is never replaced.
    let mut ring = unsafe { AsyncFd::register_with_interest(ring, Interest::READABLE)? };
    loop {
        let mut ready = ring.readable_mut().await?;
        let next = || ready.get_inner_mut().next().map(|item| Sighting::read(&item));
        let sightings = Vec::from_iter(std::iter::from_fn(next).take(BATCH));
        if sightings.len() < BATCH {
            ready.clear_ready();
        }
        for it in sightings.into_iter().flatten() {
            let pod = hooked.borrow().interfaces.get(&it.ifindex).and_then(|link| link.pod.clone());
            tracer.publish(&Query {
                time: Timestamp::now() - it.age,
                pod: pod.map(|pod| pod.to_string()),
                source: it.source,
                name: it.question.name.to_string(),
                r#type: text::qtype(it.question.qtype),
                hook: it.hook.label().to_owned(),
                verdict: it.outcome.verdict().label().to_owned(),
                reason: it.outcome.reason().to_owned(),
                rcode: it.rcode.map(|code| text::rcode(code).to_owned()),
                seconds: it.took.as_secs_f64(),
            });
        }
        sleep(PAUSE).await;
    }
}

impl Inspector {
    /// The first item says that nothing has been missed, which shows that tracing has begun.
    pub(super) async fn trace(&self, filter: Filter, response: &mut Response) -> io::Result<()> {
        let mut subscription = self.tracer.subscribe(filter);
        let untraced = || self.counters.tally(Tally::Untraced);
        let (mut reported, mut timer) = (untraced(), interval(MISSED_EVERY));
        // The engine tells the kernel before it takes a look.
        response.send(self.look(|_| Traced::Missed { missed: 0 }).await).await?;
        loop {
            if subscription.queries.is_empty() {
                response.0.flush().await?;
            }
            let item = tokio::select! {
                Some(query) = subscription.queries.recv() => Traced::Query(query),
                _ = timer.tick() => {
                    let all = untraced() + subscription.missed.load(Relaxed);
                    match all.saturating_sub(std::mem::replace(&mut reported, all)) {
                        0 => continue,
                        missed => Traced::Missed { missed },
                    }
                }
            };
            response.send(Ok(item)).await?;
        }
    }
}
