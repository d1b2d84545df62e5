//! The messages that are being relayed for clients' connections, and each client's share of them.

use std::time::{Duration, Instant};

use bytes::Bytes;
use reflex_core::{
    forwarder::{Origin, Shares},
    streams::{StreamId, Streams},
};
use tokio::{
    sync::{mpsc, oneshot},
    task::JoinSet,
    time::timeout,
};

use crate::sockets::{Relay, RelayPath};

/// A relay counts as one, and as one more for each KiB of its message.
const CAPACITY: usize = 512;
/// How long a client may take over one message of a transfer.
const READ_TIMEOUT: Duration = Duration::from_secs(10);

struct Ended {
    id: StreamId,
    origin: Origin,
    weight: usize,
    outcome: Outcome,
}

enum Outcome {
    /// The one reply has been passed on, and that has ended the query.
    Replied,
    /// The last message of a transfer has been passed on.
    Transferred,
    Failed,
}

/// A relay goes on once the engine has sent on the channel.
enum Relayed {
    Reply(StreamId, Vec<u8>),
    PartOfTransfer(StreamId, Vec<u8>, oneshot::Sender<()>),
    /// It wants to send its lookup again.
    Overdue(oneshot::Sender<()>),
}

pub struct Relays {
    tasks: JoinSet<Ended>,
    sender: mpsc::Sender<Relayed>,
    replies: mpsc::Receiver<Relayed>,
    /// The relays that wait for their client to read.
    paused: Vec<(StreamId, oneshot::Sender<()>)>,
    shares: Shares,
}

impl Default for Relays {
    fn default() -> Self {
        let (sender, replies) = mpsc::channel(1);
        Self {
            tasks: JoinSet::new(),
            sender,
            replies,
            paused: Vec::new(),
            shares: Shares::new(CAPACITY),
        }
    }
}

impl Relays {
    /// Returns whether there is room. If so, `next` ends the query.
    pub fn start(&mut self, id: StreamId, origin: Origin, path: RelayPath, message: Bytes) -> bool {
        let weight = 1 + message.len() / 1024;
        let has_room = self.shares.try_take(origin, weight);
        if has_room {
            let sender = self.sender.clone();
            self.tasks.spawn(async move {
                let outcome = relay(id, &path, &message, &sender).await;
                Ended { id, origin, weight, outcome }
            });
        }
        has_room
    }

    /// Waits for a relay, and does what it needs. `spend` takes a query out of the backends' budget.
    pub async fn next(&mut self, streams: &mut Streams, spend: impl FnOnce() -> bool) {
        tokio::select! {
            Some(relayed) = self.replies.recv() => match relayed {
                Relayed::Reply(id, reply) => streams.reply(id, &reply, Instant::now()),
                Relayed::PartOfTransfer(id, reply, resume) => {
                    streams.send_part(id, &reply, Instant::now());
                    self.paused.push((id, resume));
                }
                Relayed::Overdue(resume) => _ = spend().then(|| resume.send(())),
            },
            Some(Ok(Ended { id, origin, weight, outcome })) = self.tasks.join_next() => {
                self.shares.give_back(origin, weight);
                match outcome {
                    Outcome::Replied => {}
                    Outcome::Transferred => streams.end_query(id, true, Instant::now()),
                    Outcome::Failed => streams.end_query(id, false, Instant::now()),
                }
            }
        }
    }

    /// A relay whose client has gone is not resumed, which ends it.
    pub fn resume(&mut self, streams: &Streams) {
        for (id, resume) in
            self.paused.extract_if(.., |(id, _)| streams.has_unsent(*id) != Some(true))
        {
            if streams.has_unsent(id).is_some() {
                let _ = resume.send(());
            }
        }
    }
}

async fn relay(
    id: StreamId,
    path: &RelayPath,
    message: &Bytes,
    engine: &mpsc::Sender<Relayed>,
) -> Outcome {
    let spend = || async {
        let (resume, resumed) = oneshot::channel();
        engine.send(Relayed::Overdue(resume)).await.is_ok() && resumed.await.is_ok()
    };
    let Ok((mut relay, first)) = Relay::start(path, message, spend).await else {
        return Outcome::Failed;
    };
    if !relay.is_transfer() {
        let _ = engine.send(Relayed::Reply(id, first)).await;
        return Outcome::Replied;
    }
    let mut next = Some(first);
    while let Some(reply) = next {
        let (resume, resumed) = oneshot::channel();
        let _ = engine.send(Relayed::PartOfTransfer(id, reply, resume)).await;
        if !matches!(timeout(READ_TIMEOUT, resumed).await, Ok(Ok(()))) {
            return Outcome::Failed;
        }
        next = relay.next_reply().await;
    }
    Outcome::Transferred
}
