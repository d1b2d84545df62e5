//! DNS messages over TCP, each behind its length.

use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt},
    net::{TcpStream, ToSocketAddrs},
};

/// `None` once the connection has ended.
pub async fn read_message(stream: &mut (impl AsyncRead + Unpin)) -> Option<Vec<u8>> {
    let mut message = vec![0; stream.read_u16().await.ok()?.into()];
    stream.read_exact(&mut message).await.ok().map(|_| message)
}

pub async fn write_message(stream: &mut (impl AsyncWrite + Unpin), message: &[u8]) -> Option<()> {
    stream.write_all(&[&(message.len() as u16).to_be_bytes(), message].concat()).await.ok()
}

/// Asks one question on a connection of its own.
pub async fn exchange(server: impl ToSocketAddrs, query: &[u8]) -> Option<Vec<u8>> {
    let mut stream = TcpStream::connect(server).await.ok()?;
    write_message(&mut stream, query).await?;
    read_message(&mut stream).await
}
