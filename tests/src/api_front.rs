//! A proxy in front of real API servers, which records requests and can delay, refuse or route them.

use std::{
    io::{self, BufRead, BufReader, Write},
    net::{IpAddr, TcpListener, TcpStream},
    path::PathBuf,
    sync::{Arc, Mutex},
    thread,
    time::{Duration, Instant},
};

use futures::AsyncBufReadExt;
use tokio::runtime::Builder;

use crate::{
    api::{self, admin_client},
    namespace::Namespace,
};

pub enum Action {
    Forward(IpAddr),
    /// As when the server queues a request.
    ForwardAfter(Duration, IpAddr),
    /// The server answers at once, and its reply is held up.
    ReplyAfter(Duration, IpAddr),
    /// 429, with this many seconds in `Retry-After`.
    Refuse(u32),
}

#[derive(Clone, Debug)]
pub struct Request {
    pub at: Instant,
    /// With its query.
    pub path: String,
}

impl Request {
    pub fn is_watch(&self) -> bool {
        self.path.contains("watch=true")
    }

    /// Whether the server answers it without asking etcd.
    pub fn is_for_cache(&self) -> bool {
        self.path.contains("resourceVersion=")
    }
}

pub struct ApiFront {
    pub kubeconfig: PathBuf,
    requests: Arc<Mutex<Vec<Request>>>,
}

impl ApiFront {
    /// Listens for plain HTTP/1.1 on the loopback of `place`, until the process ends.
    pub fn start(
        node: &Namespace,
        place: &Namespace,
        decide: impl Fn(&Request) -> Action + Send + Sync + 'static,
    ) -> Self {
        let listener = place.enter(|| TcpListener::bind("127.0.0.1:0")).unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let front =
            Self { kubeconfig: api::kubeconfig(node, "agent", &url), requests: Arc::default() };
        let (node, requests) = (node.clone(), front.requests.clone());
        let serve = Arc::new(move |stream: TcpStream| {
            let (request, accept) = read_request(&stream)?;
            requests.lock().unwrap().push(request.clone());
            let (delay, server) = match decide(&request) {
                Action::Forward(server) => (Duration::ZERO, server),
                Action::ForwardAfter(delay, server) => {
                    thread::sleep(delay);
                    (Duration::ZERO, server)
                }
                Action::ReplyAfter(delay, server) => (delay, server),
                Action::Refuse(seconds) => {
                    return write_head(&stream, 429, &format!("retry-after: {seconds}\r\n"));
                }
            };
            node.enter(|| forward(&node, server, &request.path, &accept, delay, &stream))
        });
        thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let serve = serve.clone();
                thread::spawn(move || serve(stream));
            }
        });
        front
    }

    pub fn requests(&self) -> Vec<Request> {
        self.requests.lock().unwrap().clone()
    }
}

/// The lines of an HTTP request's head.
pub fn read_head(stream: &TcpStream) -> Vec<String> {
    let lines = BufReader::new(stream).lines().map_while(Result::ok);
    lines.take_while(|line| !line.is_empty()).collect()
}

/// The request, and its `Accept` header.
fn read_request(stream: &TcpStream) -> io::Result<(Request, String)> {
    let head = read_head(stream);
    let path = head.first().and_then(|line| line.split(' ').nth(1));
    let path = path.ok_or(io::ErrorKind::UnexpectedEof)?.to_owned();
    let accept = head.iter().find_map(|line| line.strip_prefix("accept: ")).unwrap_or("*/*");
    Ok((Request { at: Instant::now(), path }, accept.to_owned()))
}

fn write_head(mut stream: &TcpStream, status: u16, headers: &str) -> io::Result<()> {
    stream.write_all(format!("HTTP/1.1 {status} \r\nconnection: close\r\n{headers}\r\n").as_bytes())
}

fn forward(
    node: &Namespace,
    server: IpAddr,
    path: &str,
    accept: &str,
    reply_delay: Duration,
    mut stream: &TcpStream,
) -> io::Result<()> {
    let runtime = Builder::new_current_thread().enable_all().build()?;
    let client = admin_client(node, &runtime, server);
    let request = http::Request::get(path).header("accept", accept).body(Vec::new()).unwrap();
    runtime.block_on(async {
        let mut body = std::pin::pin!(match client.request_stream(request).await {
            Ok(body) => body,
            Err(kube::Error::Api(status)) => return write_head(stream, status.code, ""),
            Err(_) => return write_head(stream, 502, ""),
        });
        thread::sleep(reply_delay);
        write_head(stream, 200, "")?;
        let mut line = Vec::new();
        while body.read_until(b'\n', &mut line).await? > 0 {
            stream.write_all(&std::mem::take(&mut line))?;
        }
        Ok(())
    })
}
