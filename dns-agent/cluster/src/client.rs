//! The connection to one API server, which all requests share.

use std::{fmt, time::Duration};

use bytes::{Buf, Bytes};
use http::{
    HeaderValue, Request, Uri,
    header::{ACCEPT, RETRY_AFTER, USER_AGENT},
};
use http_body_util::{BodyExt, Limited};
use hyper_rustls::{FixedServerNameResolver, HttpsConnectorBuilder, MaybeHttpsStream};
use hyper_util::{
    client::{
        legacy::{
            self,
            connect::{
                HttpConnector,
                proxy::{SocksV5, Tunnel},
            },
        },
        proxy::matcher::Intercept,
    },
    rt::{TokioExecutor, TokioIo, TokioTimer},
};
use kube::{
    Config,
    client::{AuthError, Body, ConfigExt},
    core::Status,
};
use tokio::{net::TcpStream, time::timeout};
use tower::{BoxError, ServiceBuilder, ServiceExt, util::BoxCloneSyncService};

use crate::{
    credentials::{self, describe},
    splitter::{Malformed, Part, Shape, Splitter},
};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
/// A busy API server may queue a request for 15 s.
pub const RESPONSE_TIMEOUT: Duration = Duration::from_secs(20);
/// A connection is pinged after this much silence, and closed after as much again.
const PING: Duration = Duration::from_secs(5);
/// The most that the server may send of one response before the agent has read it.
const STREAM_WINDOW: u32 = 128 << 10;
/// It has room for every watch, so that one which is not being read holds up no other.
const CONNECTION_WINDOW: u32 = 32 * STREAM_WINDOW;
const MAX_STATUS: usize = 16 << 10;
const MAX_RETRY_AFTER: Duration = Duration::from_secs(600);

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{} (status {code})", message.escape_debug())]
    Status { code: u16, message: String, retry_after: Option<Duration> },
    /// No request to this server can work: there is no connection, or no credential.
    #[error("{0}")]
    Unreachable(String),
    #[error("a response broke off: {0}")]
    Broken(String),
    #[error("it sent something unreadable: {0}")]
    Parse(#[from] serde_json::Error),
    #[error("it sent something unreadable: {0}")]
    Malformed(#[from] Malformed),
    #[error("it has gone silent")]
    Silent(#[from] tokio::time::error::Elapsed),
    #[error("it ended a watch early")]
    Ended,
}

impl Error {
    pub fn from_status(status: Status, retry_after: Option<u64>) -> Self {
        let in_body = status.details.map(|details| u64::from(details.retry_after_seconds));
        let seconds = retry_after.or(in_body).filter(|seconds| *seconds > 0);
        let seconds = seconds.or((status.code == 429).then_some(1));
        let retry_after = seconds.map(|seconds| Duration::from_secs(seconds).min(MAX_RETRY_AFTER));
        Self::Status { code: status.code, message: status.message, retry_after }
    }

    fn from_transport(error: &kube::Error) -> Self {
        let is_unreachable = matches!(error, kube::Error::Service(cause)
            if cause.is::<AuthError>() || cause.downcast_ref().is_some_and(legacy::Error::is_connect));
        if is_unreachable {
            Self::Unreachable(describe(error))
        } else {
            Self::Broken(describe(error))
        }
    }

    pub fn status(&self) -> Option<u16> {
        if let Self::Status { code, .. } = self { Some(*code) } else { None }
    }

    /// How long the server has asked to be left alone, and a little more so that nodes spread out.
    pub fn retry_after(&self) -> Option<Duration> {
        let Self::Status { retry_after, .. } = self else { return None };
        retry_after.map(|wait| wait.mul_f64(rand::random_range(1.0..1.25)))
    }
}

#[derive(Clone)]
pub struct Client {
    inner: kube::Client,
    pub url: Uri,
    proxy: Option<Uri>,
}

impl fmt::Display for Client {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        self.url.fmt(formatter)?;
        self.proxy.iter().try_for_each(|proxy| write!(formatter, " through the proxy {proxy}"))
    }
}

type Dialer = BoxCloneSyncService<Uri, MaybeHttpsStream<TokioIo<TcpStream>>, BoxError>;

/// Opens a byte stream to the server. As with kubectl, the cluster's roots vouch for a proxy too.
fn dialer(config: &Config, proxy: Option<&Intercept>) -> Result<Dialer, BoxError> {
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    tcp.set_nodelay(true);
    tcp.set_connect_timeout(Some(CONNECT_TIMEOUT));
    // This stands in for the pings if something in between speaks only HTTP/1.1.
    tcp.set_keepalive(Some(4 * PING));
    tcp.set_keepalive_interval(Some(PING));
    let Some(proxy) = proxy else {
        return Ok(Dialer::new(tcp.map_response(MaybeHttpsStream::Http).map_err(BoxError::from)));
    };
    if matches!(proxy.uri().scheme_str(), Some("http" | "https")) {
        let tls = HttpsConnectorBuilder::new().with_tls_config(config.rustls_client_config()?);
        let hop = tls.https_or_http().enable_http1().wrap_connector(tcp);
        let mut tunnel = Tunnel::new(proxy.uri().clone(), hop);
        if let Some(password) = proxy.basic_auth() {
            tunnel = tunnel.with_auth(password.clone());
        }
        return Ok(Dialer::new(tunnel.map_err(BoxError::from)));
    }
    let mut socks = SocksV5::new(proxy.uri().clone(), tcp);
    if let Some((user, password)) = proxy.raw_auth() {
        socks = socks.with_auth(user.to_owned(), password.to_owned());
    }
    Ok(Dialer::new(socks.map_response(MaybeHttpsStream::Http).map_err(BoxError::from)))
}

/// kube's own client speaks only HTTP/1.1, which takes a connection for each watch.
fn http2_client(config: &Config, proxy: Option<&Intercept>) -> Result<kube::Client, BoxError> {
    let authorization = config.auth_layer()?;
    let mut tls = HttpsConnectorBuilder::new()
        .with_tls_config(config.rustls_client_config()?)
        .https_or_http();
    if let Some(name) = config.tls_server_name.clone() {
        tls = tls.with_server_name_resolver(FixedServerNameResolver::new(name.try_into()?));
    }
    let http = legacy::Client::builder(TokioExecutor::new())
        .timer(TokioTimer::new())
        .http1_max_buf_size(STREAM_WINDOW as usize)
        .http2_initial_stream_window_size(STREAM_WINDOW)
        .http2_initial_connection_window_size(CONNECTION_WINDOW)
        .http2_keep_alive_interval(PING)
        .http2_keep_alive_timeout(PING)
        .build::<_, Body>(tls.enable_all_versions().wrap_connector(dialer(config, proxy)?));
    let service = ServiceBuilder::new()
        .layer(config.base_uri_layer())
        .option_layer(authorization)
        .layer(config.extra_headers_layer()?)
        .map_err(BoxError::from)
        .service(http);
    Ok(kube::Client::new(service, "default"))
}

impl Client {
    /// It sends nothing yet.
    pub fn new(config: &Config, proxy: Option<&Intercept>) -> Result<Self, credentials::Error> {
        credentials::check_token(config)?;
        let inner = http2_client(config, proxy)
            .map_err(|error| credentials::Error::Unusable(describe(&*error)))?;
        let proxy = proxy.map(|proxy| proxy.uri().clone());
        Ok(Self { inner, url: config.cluster_url.clone(), proxy })
    }

    /// Returns once the response has begun.
    pub async fn get(&self, path: &str, accept: &str, shape: Shape) -> Result<Response, Error> {
        const AGENT: &str = concat!("reflex/", env!("CARGO_PKG_VERSION"));
        let request = Request::get(path).header(ACCEPT, accept).header(USER_AGENT, AGENT);
        let request =
            request.body(Body::empty()).map_err(|error| Error::Broken(describe(&error)))?;
        let response = timeout(RESPONSE_TIMEOUT, self.inner.send(request)).await?;
        let (head, body) = response.map_err(|error| Error::from_transport(&error))?.into_parts();
        if head.status.is_success() {
            return Ok(Response { body, unread: Bytes::new(), splitter: Splitter::new(shape) });
        }
        // Any body but a Status is a proxy's page, which may repeat the request's headers.
        let text = timeout(RESPONSE_TIMEOUT, Limited::new(body, MAX_STATUS).collect()).await?;
        let status = text.ok().and_then(|text| serde_json::from_slice(&text.to_bytes()).ok());
        let mut status: Status = status.unwrap_or_default();
        status.code = head.status.as_u16();
        if status.message.is_empty() {
            status.message = head.status.canonical_reason().unwrap_or_default().to_owned();
        }
        let seconds = |value: &HeaderValue| value.to_str().ok()?.parse().ok();
        Err(Error::from_status(status, head.headers.get(RETRY_AFTER).and_then(seconds)))
    }
}

pub struct Response {
    body: Body,
    unread: Bytes,
    splitter: Splitter,
}

impl Response {
    /// `None` at the end. Dropping the future loses nothing.
    pub async fn next(&mut self) -> Result<Option<Part>, Error> {
        loop {
            let mut rest = &self.unread[..];
            let part = self.splitter.split(&mut rest)?;
            self.unread.advance(self.unread.len() - rest.len());
            if part.is_some() {
                return Ok(part);
            }
            match self.body.frame().await {
                Some(Ok(frame)) => self.unread = frame.into_data().unwrap_or_default(),
                Some(Err(error)) => return Err(Error::Broken(describe(&error))),
                None if self.splitter.is_complete() => return Ok(None),
                None => return Err(Malformed.into()),
            }
        }
    }
}
