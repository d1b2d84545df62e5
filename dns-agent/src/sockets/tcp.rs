//! DNS over TCP: two bytes of length precede each message, and replies queue for their connection.

use std::{io, sync::Arc};

use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt},
    net::TcpStream,
    sync::{OwnedSemaphorePermit, Semaphore, SemaphorePermit, mpsc},
};

const MAX_PIPELINED: usize = 32;
/// Each connection has this much room to itself, so that others cannot keep it from short replies.
const OWN_BYTES: usize = 4 << 10;
static SHARED_BYTES: Semaphore = Semaphore::const_new(4 << 20);

pub async fn read_message(from: &mut (impl AsyncRead + Unpin), max: usize) -> io::Result<Vec<u8>> {
    let len = Some(usize::from(from.read_u16().await?)).filter(|&len| len <= max);
    let mut message = vec![0; len.ok_or(io::ErrorKind::InvalidData)?];
    from.read_exact(&mut message).await?;
    Ok(message)
}

pub async fn write_message(to: &mut (impl AsyncWrite + Unpin), message: &[u8]) -> io::Result<()> {
    let len = (message.len() as u16).to_be_bytes();
    to.write_all_buf(&mut bytes::Buf::chain(&len[..], message)).await
}

/// Sends one message, and reads the next.
pub async fn exchange(stream: &mut TcpStream, message: &[u8]) -> io::Result<Vec<u8>> {
    write_message(stream, message).await?;
    read_message(stream, u16::MAX.into()).await
}

pub struct QueuedReply {
    pub message: Vec<u8>,
    _room: (Option<OwnedSemaphorePermit>, Option<SemaphorePermit<'static>>),
}

pub struct ReplyQueue {
    replies: mpsc::Sender<io::Result<QueuedReply>>,
    own_bytes: Arc<Semaphore>,
}

/// A reply's place in the queue of its connection.
pub struct ReplySlot {
    place: mpsc::OwnedPermit<io::Result<QueuedReply>>,
    own_bytes: Arc<Semaphore>,
}

impl ReplyQueue {
    /// An error in the queue means that a reply found no room, and the connection has to close.
    pub fn new() -> (Self, mpsc::Receiver<io::Result<QueuedReply>>) {
        let (replies, queued) = mpsc::channel(MAX_PIPELINED);
        (Self { replies, own_bytes: Semaphore::new(OWN_BYTES).into() }, queued)
    }

    pub async fn reserve(&self) -> Option<ReplySlot> {
        let place = self.replies.clone().reserve_owned().await.ok()?;
        Some(ReplySlot { place, own_bytes: self.own_bytes.clone() })
    }
}

impl ReplySlot {
    pub fn send(self, message: Vec<u8>) -> io::Result<()> {
        let len = message.len() as u32;
        let own = self.own_bytes.try_acquire_many_owned(len).ok();
        let shared = own.is_none().then(|| SHARED_BYTES.try_acquire_many(len).ok()).flatten();
        if own.is_none() && shared.is_none() {
            self.place.send(Err(io::ErrorKind::OutOfMemory.into()));
            return Err(io::ErrorKind::OutOfMemory.into());
        }
        self.place.send(Ok(QueuedReply { message, _room: (own, shared) }));
        Ok(())
    }
}
