//! Sends replies, and records what became of each query.

use std::{
    collections::HashMap,
    io,
    sync::Arc,
    time::{Duration, Instant, SystemTime},
};

use bytes::Bytes;
use dns_common::wire::flag;
use hickory_proto::op::ResponseCode;
use reflex_core::{
    event::{Handler, QueryEvent},
    forwarder::Attempt,
    resolver::{Client, Reply, ReplySource},
    traces::Passed,
    upstream::Upstream,
    wire::{Question, Rejection},
};
use reflex_kernel::{Injector, Senders, StreamMap};
use tracing::{Level, debug, field, warn};

use super::stream_server::StreamServer;
use crate::{
    observe::{HandedBack, Telemetry},
    sockets::Channel,
};

/// The least time between two warnings about a flood.
const SHED_WARNING_INTERVAL: Duration = Duration::from_secs(10);
/// A client may join a question that was sent this long before it asked.
const MAX_WAIT: Duration = Duration::from_secs(10);
const MAX_LAST_ASKED: usize = 8192;

/// What the resolver keeps for each client.
pub struct ReplyPath {
    pub channel: Channel,
    pub arrived_at: Instant,
    pub id: u16,
}

/// What a client has been given.
#[derive(Clone, Copy)]
struct Ending<'a> {
    source: ReplySource,
    rcode: Option<ResponseCode>,
    reply: Option<&'a [u8]>,
    server: Option<Upstream>,
    is_truncated: bool,
}

impl Ending<'_> {
    fn without_reply(source: ReplySource) -> Self {
        Self { source, rcode: None, reply: None, server: None, is_truncated: false }
    }
}

pub struct Responder {
    pub injector: Injector,
    pub tcp: StreamServer,
    telemetry: Arc<Telemetry>,
    warned_at: Option<Instant>,
    /// While tracing: the server that each question was last sent to, and when.
    last_asked: HashMap<Question, (Upstream, Instant)>,
}

impl Responder {
    pub fn new(
        senders: Senders,
        streams: StreamMap,
        telemetry: Arc<Telemetry>,
    ) -> io::Result<Self> {
        let injector = Injector::new(senders, telemetry.hooks.clone())?;
        Ok(Self {
            injector,
            tcp: StreamServer::new(streams),
            telemetry,
            warned_at: None,
            last_asked: HashMap::new(),
        })
    }

    /// `max_udp_reply` is the limit that the Corefile sets. Returns whether the reply is truncated.
    pub fn reply(
        &mut self,
        client: Client<ReplyPath>,
        reply: Reply,
        max_udp_reply: Option<u16>,
    ) -> bool {
        let Reply { answer, ttl, source, server } = reply;
        let Client { query, channel: path, .. } = client;
        let limit = path.channel.max_reply(&query, max_udp_reply);
        let message = answer.render(&query, limit, ttl, rand::random::<u32>() as usize);
        let is_truncated = u16::from_be_bytes([message[2], message[3]]) & flag::TRUNCATED != 0;
        let rcode = Some(answer.rcode());
        self.record(
            &path,
            &query.question,
            Ending { source, rcode, reply: Some(&message), server, is_truncated },
        );
        self.send(path.channel, message);
        is_truncated
    }

    /// A query that has no ordinary path gets SERVFAIL. One that cannot be put back counts as a lost
    /// packet or connection, which its client tries again.
    pub fn hand_back(&mut self, client: Client<ReplyPath>) {
        if client.channel.channel.punted_at().is_none() {
            self.reply(client, Reply::servfail(ReplySource::Failed), None);
        } else {
            self.put_back(&client.channel, Some(&client.query.question));
        }
    }

    pub fn give_up(&mut self, client: &Client<ReplyPath>) {
        let ending = Ending::without_reply(ReplySource::Failed);
        self.record(&client.channel, &client.query.question, ending);
        self.leave_unanswered(&client.channel.channel);
    }

    /// A message that is not a lookup is left to cluster DNS, if it may be and can be.
    pub fn reject(
        &mut self,
        path: ReplyPath,
        question: Option<Question>,
        may_leave: bool,
        rejection: Rejection,
    ) {
        match rejection {
            _ if may_leave && path.channel.punted_at().is_some() => {
                self.put_back(&path, question.as_ref());
            }
            Rejection::Reply(reply) => {
                if let Some(question) = question.filter(|_| self.telemetry.tracer.is_on()) {
                    let rcode = Some(ResponseCode::from_low(reply[3] & flag::RCODE as u8));
                    let failed = Ending::without_reply(ReplySource::Failed);
                    let ending = Ending { rcode, reply: Some(&reply), ..failed };
                    self.telemetry.tracer.publish(self.describe(&path, &question, ending));
                }
                self.send(path.channel, reply);
            }
            Rejection::Ignore => self.leave_unanswered(&path.channel),
        }
    }

    /// Puts a query that a hook has taken on the ordinary path.
    fn put_back(&mut self, path: &ReplyPath, question: Option<&Question>) {
        let tracer = &self.telemetry.tracer;
        let handed_back = Ending::without_reply(ReplySource::HandedBack);
        // The hook is about to see the query again, and its reply, so the tracer has to know first.
        if let Some((question, link)) =
            question.zip(path.channel.punted_at()).filter(|_| tracer.is_on())
        {
            let event = self.describe(path, question, handed_back);
            tracer.hand_back(HandedBack::Query(Passed {
                event,
                link: link.id,
                asked_at: path.arrived_at,
                is_unusual: false,
            }));
        }
        let is_back = match &path.channel {
            Channel::Punt(link, datagram) => {
                datagram.hand_back().is_some_and(|it| self.injector.hand_back(link.id, &it).is_ok())
            }
            Channel::Stream(_, query) => self.tcp.relay(query),
            Channel::Udp(_) | Channel::Tcp { .. } => false,
        };
        let ending = if is_back { handed_back } else { Ending::without_reply(ReplySource::Failed) };
        question.iter().for_each(|question| self.count(path, question, ending));
        if !is_back {
            self.leave_unanswered(&path.channel);
        }
    }

    fn leave_unanswered(&mut self, channel: &Channel) {
        if let Channel::Stream(_, query) = channel {
            self.tcp.streams.end_query(query.id, false, Instant::now());
        }
    }

    /// A server that stays silent sends no reply by which a trace could name it.
    pub fn note_attempt(&mut self, attempt: &Attempt) {
        if self.last_asked.len() == MAX_LAST_ASKED {
            self.last_asked.clear();
        }
        if self.telemetry.tracer.is_on() {
            self.last_asked.insert(attempt.question.clone(), (attempt.server, attempt.sent_at));
        }
    }

    /// Sends the replies that have been batched.
    pub fn flush(&mut self) {
        self.injector.flush();
    }

    fn send(&mut self, channel: Channel, reply: Vec<u8>) {
        // A failure usually means that the client has gone.
        if let Err(error) = channel.send(reply, &mut self.injector, &mut self.tcp.streams) {
            debug!("cannot send a reply: {error}");
        }
    }

    /// Counts a query and traces it. Its event is built only if something is going to read it.
    fn record(&mut self, path: &ReplyPath, question: &Question, ending: Ending) {
        self.count(path, question, ending);
        if self.telemetry.tracer.is_on() {
            self.telemetry.tracer.publish(self.describe(path, question, ending));
        }
    }

    fn count(&mut self, path: &ReplyPath, question: &Question, ending: Ending) {
        let metrics = &self.telemetry.metrics;
        metrics.count_reply(ending.source, ending.rcode, path.arrived_at.elapsed());
        metrics.count_transport(path.channel.is_tcp(), ending.is_truncated);
        let warns = ending.source == ReplySource::Shed
            && self.warned_at.is_none_or(|at| at.elapsed() >= SHED_WARNING_INTERVAL);
        if !(warns || tracing::enabled!(Level::DEBUG)) {
            return;
        }
        let event = self.describe(path, question, ending);
        debug!(
            source = %event.source,
            destination = %event.destination,
            server = event.server.map(field::display),
            seconds = event.duration.as_secs_f64(),
            "{event}"
        );
        if warns {
            let sender = event.sender();
            warn!("shedding queries from {sender}, such as {question}: too many are unanswered");
            self.warned_at = Some(Instant::now());
        }
    }

    fn describe(&self, path: &ReplyPath, question: &Question, ending: Ending) -> QueryEvent {
        let ReplyPath { channel, arrived_at, id } = path;
        let Ending { source, rcode, reply, server, is_truncated } = ending;
        let (hooks, duration) = (self.telemetry.hooks.borrow(), arrived_at.elapsed());
        let punted_at = channel.punted_at();
        let (source_address, destination) = channel.addresses();
        let asked_in_vain = || {
            let &(server, at) = self.last_asked.get(question)?;
            let has_failed = matches!(source, ReplySource::Failed | ReplySource::Stale);
            (has_failed && at.elapsed() < duration + MAX_WAIT).then_some(server)
        };
        QueryEvent {
            time: SystemTime::now() - duration,
            duration,
            pod: punted_at.and_then(|link| hooks.pod_on(link.id).cloned()),
            source: source_address,
            destination: hooks.asked_address(punted_at.map_or(0, |it| it.id), destination),
            ports: channel.ports(),
            id: *id,
            question: question.clone(),
            is_over_tcp: channel.is_tcp(),
            handler: Handler::Agent(punted_at.map(|link| link.hook), source),
            rcode,
            reply: reply.map(Bytes::copy_from_slice),
            is_unanswered: reply.is_none() && source == ReplySource::Failed,
            is_truncated,
            server: server.or_else(asked_in_vain),
        }
    }
}
