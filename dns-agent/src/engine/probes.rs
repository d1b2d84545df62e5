//! Sends one query of a check.

use std::{net::SocketAddr, time::Duration};

use reflex_core::{
    permits::{ProbeResult, is_expected},
    wire::Question,
};
use tokio::time::timeout;
use tracing::debug;

use crate::sockets::{PodReply, PodSender, ask_once, ask_once_over_tcp, encode};

/// No check waits longer for a reply.
const TIMEOUT: Duration = Duration::from_millis(1500);

pub enum Prober {
    Node,
    Pod(PodSender),
    /// A pod whose namespace cannot be entered any more.
    Gone,
}

/// `None` for silence, and for any reply but the expected one.
pub async fn probe(
    from: Prober,
    to: SocketAddr,
    is_over_tcp: bool,
    question: &Question,
) -> Option<ProbeResult> {
    let reply = match from {
        Prober::Node if is_over_tcp => ask_once_over_tcp(to, question).await,
        Prober::Node => ask_once(to.into(), question).await,
        Prober::Pod(pod) => {
            return timeout(TIMEOUT, probe_as(&pod, to, is_over_tcp, question)).await.ok()?;
        }
        Prober::Gone => return Some(ProbeResult::NotSent),
    };
    reply.filter(is_expected).map(|_| ProbeResult::Answered)
}

async fn probe_as(
    pod: &PodSender,
    to: SocketAddr,
    is_over_tcp: bool,
    question: &Question,
) -> Option<ProbeResult> {
    let query = encode(question, true).ok()?;
    match if is_over_tcp { pod.ask_over_tcp(to, &query).await } else { pod.ask(to, &query).await } {
        Ok(PodReply::FromOutside(reply)) => {
            is_expected(&query.read_reply(&reply)?.ok()?).then_some(ProbeResult::Answered)
        }
        Ok(PodReply::Captured) => Some(ProbeResult::Captured),
        Ok(PodReply::TooLong) => None,
        Err(error) => {
            debug!("cannot check {}: {error}", pod.own.address);
            Some(ProbeResult::NotSent)
        }
    }
}
