//! Accepts clients on the control socket, and passes each request to its handler.

use std::{io, sync::Arc, time::Duration};

use reflex_core::resolv_conf::ResolvConf;
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, BufReader},
    net::{UnixListener, UnixStream},
    sync::Semaphore,
    time::{sleep, timeout},
};

use super::{
    dump::dump,
    explain::explain,
    flush::flush,
    inspector::{Inspector, Response},
    pods::narrow_filter,
    status::status,
    trace::trace,
};
use crate::{
    control::{Request, TraceFilter, TraceItem},
    upstreams::node_resolv_conf,
};

const MAX_CLIENTS: usize = 16;
const MAX_REQUEST: u64 = 4096;
const REQUEST_TIMEOUT: Duration = Duration::from_secs(5);
const ACCEPT_RETRY: Duration = Duration::from_millis(50);

pub async fn serve(inspector: Arc<Inspector>, listener: UnixListener) -> io::Result<()> {
    // Only these clients read the history, so it is recorded only where there is a socket.
    tokio::select! {
        result = inspector.history.clone().record() => result,
        result = accept_clients(&inspector, listener) => result,
    }
}

async fn accept_clients(inspector: &Arc<Inspector>, listener: UnixListener) -> io::Result<()> {
    let slots = Arc::new(Semaphore::new(MAX_CLIENTS));
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            sleep(ACCEPT_RETRY).await;
            continue;
        };
        let inspector = inspector.clone();
        let slot = slots.clone().try_acquire_owned();
        tokio::spawn(async move { serve_client(&inspector, stream, slot.is_ok()).await });
    }
}

async fn serve_client(inspector: &Inspector, stream: UnixStream, has_room: bool) -> io::Result<()> {
    // The socket's file mode also keeps others out, but it is set only just after the socket is made.
    let is_trusted = [0, nix::unistd::geteuid().as_raw()].contains(&stream.peer_cred()?.uid());
    let (reader, writer) = stream.into_split();
    let mut reader = BufReader::new(reader.take(MAX_REQUEST));
    let mut line = String::new();
    timeout(REQUEST_TIMEOUT, reader.read_line(&mut line)).await??;
    let request = if !is_trusted {
        Err("only root may talk to the agent. Run this as root".to_owned())
    } else if !has_room {
        Err(format!("the agent has {MAX_CLIENTS} clients already. End a `trace` or `top`"))
    } else {
        serde_json::from_str(&line).map_err(|error| {
            format!(
                "the agent cannot read the request: {error}. Use the dns-agent of its own version"
            )
        })
    };
    let mut response = Response::new(writer);
    match request {
        Err(why) => response.send::<()>(Err(why)).await?,
        Ok(Request::Status) => response.send(status(inspector).await).await?,
        Ok(Request::Explain { name, qtype, pod }) => {
            let node = known_resolv_conf();
            response
                .send(explain(inspector, &name, qtype.into(), pod, node.as_ref()).await)
                .await?;
        }
        Ok(Request::Dump) => dump(inspector, &mut response).await?,
        Ok(Request::Flush(target)) => response.send(flush(inspector, target).await).await?,
        // A read returns when the client disconnects.
        Ok(Request::Trace(filter)) => tokio::select! {
            result = check_and_trace(inspector, filter, &mut response) => result?,
            _ = reader.read_u8() => {}
        },
    }
    response.flush().await
}

/// A file that is missing reads as an empty one, and neither says what the kubelet gives to pods.
fn known_resolv_conf() -> Option<ResolvConf> {
    Some(node_resolv_conf()).filter(|conf| *conf != ResolvConf::default())
}

async fn check_and_trace(
    inspector: &Inspector,
    mut filter: TraceFilter,
    response: &mut Response,
) -> io::Result<()> {
    match narrow_filter(inspector, &mut filter) {
        Err(why) => return response.send::<()>(Err(why)).await,
        Ok(Some(note)) => response.send(Ok(TraceItem::Note { note })).await?,
        Ok(None) => {}
    }
    trace(inspector, filter, response).await
}
