//! The UDP and TCP sockets of both servers.

use std::{
    net::{SocketAddr, TcpListener, UdpSocket},
    sync::{Arc, Weak},
    thread,
    time::Duration,
};

use nix::sys::socket::{Backlog, listen};
use reflex_lab::node::Pod;
use tokio::{net::TcpStream, runtime::Builder, time::timeout};

use crate::framing::{read_message, write_message};

const POLL: Duration = Duration::from_millis(200);

/// Runs a server on a thread inside the pod, with a runtime of its own.
pub fn spawn_server<F: Future>(
    pod: &Pod,
    socket: UdpSocket,
    serve: impl FnOnce(Arc<tokio::net::UdpSocket>) -> F + Send + 'static,
) {
    socket.set_nonblocking(true).unwrap();
    let run = move || {
        let runtime = Builder::new_current_thread().enable_all().build().unwrap();
        runtime.block_on(async { _ = serve(Arc::new(socket.try_into().unwrap())).await });
    };
    pod.enter(|| drop(thread::spawn(run)));
}

/// The next datagram, or `None` once the server's handle has been dropped.
pub async fn receive<T>(
    socket: &tokio::net::UdpSocket,
    state: &Weak<T>,
) -> Option<(Vec<u8>, SocketAddr, Arc<T>)> {
    let mut buffer = [0; 1500];
    loop {
        let received = timeout(POLL, socket.recv_from(&mut buffer)).await;
        let state = state.upgrade()?;
        if let Ok(Ok((len, source))) = received {
            return Some((buffer[..len].to_vec(), source, state));
        }
    }
}

pub fn send_after(
    socket: &Arc<tokio::net::UdpSocket>,
    reply: Vec<u8>,
    to: SocketAddr,
    delay: Duration,
) {
    let socket = socket.clone();
    tokio::spawn(async move {
        if !delay.is_zero() {
            tokio::time::sleep(delay).await;
        }
        socket.send_to(&reply, to).await
    });
}

/// Listens with room for a burst of connections, as CoreDNS does.
pub fn listen_on(pod: &Pod, port: u16) -> TcpListener {
    let listener = pod.enter(|| TcpListener::bind(("::", port))).unwrap();
    listen(&listener, Backlog::MAXCONN).unwrap();
    listener.set_nonblocking(true).unwrap();
    listener
}

/// Serves connections for as long as the runtime lasts. Like CoreDNS, it takes the queries of each
/// in turn.
pub fn spawn_tcp_server<F: Future<Output = Option<Vec<u8>>> + Send + 'static>(
    listener: TcpListener,
    reply_to: impl Fn(Vec<u8>) -> F + Clone + Send + 'static,
) {
    let listener = tokio::net::TcpListener::from_std(listener).unwrap();
    tokio::spawn(async move {
        loop {
            if let Ok((stream, _)) = listener.accept().await {
                tokio::spawn(serve_connection(stream, reply_to.clone()));
            }
        }
    });
}

async fn serve_connection<F: Future<Output = Option<Vec<u8>>>>(
    mut stream: TcpStream,
    reply_to: impl Fn(Vec<u8>) -> F,
) {
    let _ = stream.set_nodelay(true);
    while let Some(query) = read_message(&mut stream).await {
        if let Some(reply) = reply_to(query).await {
            write_message(&mut stream, &reply).await;
        }
    }
}
