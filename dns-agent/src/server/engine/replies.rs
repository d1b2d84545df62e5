//! Takes queries in, and sends their replies out.

use std::time::{Duration, Instant};

use aya::maps::{MapData, RingBuf};
use bytes::Bytes;
use dns_common::{
    maps::PUNT_HEADER_LEN,
    verdict::{Hook, Verdict},
};
use hickory_proto::op::ResponseCode;
use k8s_openapi::jiff::Timestamp;
use tracing::{debug, warn};

use super::{BATCH, Engine, report};
use crate::{
    control,
    resolver::{Client, Origin, Source},
    server::sockets::channel::Channel,
    wire::{Answer, Query, Rejection, frame::Datagram, text},
};

/// Between two warnings about a flood.
const QUIET: Duration = Duration::from_secs(10);
const MIN_MTU: u32 = 1280;

pub struct Caller {
    channel: Channel,
    arrived_at: Instant,
}

impl Engine {
    /// Returns whether the ring is empty.
    pub(super) fn drain(&mut self, ring: &mut RingBuf<MapData>) -> bool {
        for _ in 0..BATCH {
            let Some(item) = ring.next() else { return true };
            let Some((ifindex, frame)) = item.split_first_chunk::<PUNT_HEADER_LEN>() else {
                continue;
            };
            let (ifindex, Some(datagram)) = (u32::from_ne_bytes(*ifindex), Datagram::parse(frame))
            else {
                continue;
            };
            let link = self.hooked.borrow().interfaces.get(&ifindex).map(|it| (it.hook, it.mtu));
            let (hook, mtu) = link.unwrap_or((Hook::Pod, MIN_MTU));
            let origin = if hook == Hook::Pod {
                Origin::Pod(ifindex)
            } else {
                Origin::Host(datagram.from.socket.ip())
            };
            self.take(&datagram.payload.clone(), origin, Channel::Punt { ifindex, mtu, datagram });
        }
        false
    }

    pub(super) fn take(&mut self, message: &Bytes, origin: Origin, channel: Channel) {
        let now = Instant::now();
        match Query::parse(message) {
            Ok(query) => {
                let channel = Caller { channel, arrived_at: now };
                self.resolver.ask(Client { query, origin, channel }, now);
            }
            Err(_) if channel.hand_back(&self.injector) => {}
            Err(Rejection::Reply(reply)) => self.send(channel, reply),
            Err(Rejection::Ignore) => {}
        }
        self.act(now);
    }

    pub(super) fn hand_back(&mut self, client: Client<Caller>) {
        if client.channel.channel.hand_back(&self.injector) {
            self.account(&client, None, Source::HandedBack);
        } else {
            self.reply(client, &Answer::empty(ResponseCode::ServFail), None, Source::Failed);
        }
    }

    pub(super) fn reply(
        &mut self,
        client: Client<Caller>,
        answer: &Answer,
        ttl: Option<u32>,
        source: Source,
    ) {
        self.account(&client, Some(answer.rcode()), source);
        let Client { query, channel: Caller { channel, .. }, .. } = client;
        let limit = channel.limit(&query, self.resolver.authority().rules.max_reply);
        self.send(channel, answer.render(&query, limit, ttl, rand::random::<u32>() as usize));
    }

    /// As a rule it fails because the pod has gone.
    fn send(&mut self, channel: Channel, reply: Vec<u8>) {
        if let Err(error) = channel.send(reply, &mut self.injector) {
            debug!("cannot send a reply: {error}");
        }
    }

    /// Logs, counts and traces what became of a query.
    fn account(&mut self, client: &Client<Caller>, code: Option<ResponseCode>, source: Source) {
        let (question, took) = (&client.query.question, client.channel.arrived_at.elapsed());
        let (rcode, reason) = (code.map(text::rcode), source.label());
        let sender = || report::sender(client.origin, &self.hooked.borrow());
        debug!("{question} from {}: {} ({reason})", sender(), rcode.unwrap_or("no reply"));
        if source == Source::Shed && self.warned_at.is_none_or(|at| at.elapsed() >= QUIET) {
            warn!(
                "shedding queries from {}, such as {question}: too many are unanswered",
                sender()
            );
            self.warned_at = Some(Instant::now());
        }
        self.metrics.by_source[source as usize].inc();
        self.metrics.miss_duration.observe(took.as_secs_f64());
        if let Some(code) = code {
            self.metrics.by_rcode[usize::from(code.low())].inc();
        }
        if self.tracer.is_on() {
            let (hooked, (ifindex, address)) =
                (self.hooked.borrow(), client.channel.channel.source());
            let link = ifindex.and_then(|index| hooked.interfaces.get(&index));
            self.tracer.publish(&control::Query {
                time: Timestamp::now() - took,
                pod: link.and_then(|it| it.pod.as_ref()).map(ToString::to_string),
                source: address,
                name: question.name.to_string(),
                r#type: text::qtype(question.qtype),
                hook: ifindex
                    .map_or("socket", |_| link.map_or(Hook::Pod, |it| it.hook).label())
                    .into(),
                verdict: ifindex.map_or("listen", |_| Verdict::Punt.label()).into(),
                reason: reason.into(),
                rcode: rcode.map(String::from),
                seconds: took.as_secs_f64(),
            });
        }
    }
}
