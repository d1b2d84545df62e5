//! Which API servers there are, and how to connect to one.

use std::{net::SocketAddr, path::PathBuf, time::Duration};

use futures::future::select_ok;
use http::Uri;
use rand::seq::SliceRandom;
use tokio::time::sleep;

use crate::{
    client::{self, Client},
    credentials,
    evidence::Probe,
    proxy::BadProxy,
    requests,
    target::Selection,
};

/// The head start of each server over the next.
pub(crate) const STAGGER: Duration = Duration::from_millis(200);

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Credentials(#[from] credentials::Error),
    #[error(transparent)]
    Proxy(#[from] BadProxy),
    #[error("the API server's address is not a URL: write it as https://HOST:PORT")]
    BadUrl,
    #[error(
        "the API server {0} rejects the agent: {1}. Check its token, and that its account may \
         list namespaces"
    )]
    Rejected(String, client::Error),
    #[error("the API server {0} does not work: {1}")]
    Failed(String, client::Error),
}

impl Error {
    pub(crate) fn of(client: &Client, error: client::Error) -> Self {
        let variant =
            if matches!(error.status(), Some(401 | 403)) { Self::Rejected } else { Self::Failed };
        variant(client.to_string(), error)
    }

    pub(crate) fn retry_after(&self) -> Option<Duration> {
        if let Self::Failed(_, error) = self { error.retry_after() } else { None }
    }
}

#[derive(Clone, Debug)]
pub struct ApiSettings {
    pub kubeconfig: Option<PathBuf>,
    /// Empty to use the kubeconfig's server.
    pub servers: Vec<Uri>,
    /// The longest wait before a large list, so that nodes do not all ask at once.
    pub list_jitter: Duration,
}

#[derive(Clone, Default, PartialEq)]
pub(crate) struct Candidate {
    /// `None` for the kubeconfig's server.
    url: Option<Uri>,
    /// The name that its certificate must have, if it is not the one in the URL.
    certificate_name: Option<String>,
}

/// A server that is up, accepts the agent and reaches etcd.
pub(crate) struct Connection {
    pub candidate: Candidate,
    pub client: Client,
    pub probe: Probe,
}

impl Connection {
    pub async fn probe(candidate: Candidate, client: Client) -> Result<Self, Error> {
        match requests::probe(&client, &Selection::whole_kind("/api/v1/namespaces")).await {
            Ok(probe) => Ok(Self { candidate, client, probe }),
            Err(error) => Err(Error::of(&client, error)),
        }
    }
}

/// A password in a server's URL is never sent, and must not be logged. One with a `/` in it ends up
/// in the path.
fn without_user(url: &Uri) -> Result<Uri, Error> {
    let mut parts = url.clone().into_parts();
    parts.authority =
        url.authority().and_then(|whole| whole.as_str().rsplit('@').next()?.parse().ok());
    let is_usable = |url: &Uri| url.scheme().is_some() && !url.to_string().contains('@');
    Uri::from_parts(parts).ok().filter(is_usable).ok_or(Error::BadUrl)
}

impl ApiSettings {
    /// Succeeds if a client can be built. It sends nothing.
    pub(crate) async fn check_credentials(&self) -> Result<(), Error> {
        let candidate = Candidate { url: self.servers.first().cloned(), certificate_name: None };
        self.client(&candidate).await.map(drop)
    }

    /// The credentials are read again each time, so that rotated ones are picked up.
    async fn client(&self, candidate: &Candidate) -> Result<Client, Error> {
        let (mut config, proxies) = credentials::load(self.kubeconfig.as_deref()).await?;
        config.cluster_url = without_user(candidate.url.as_ref().unwrap_or(&config.cluster_url))?;
        config.tls_server_name = config.tls_server_name.or(candidate.certificate_name.clone());
        Ok(Client::new(&config, proxies.proxy_for(&config.cluster_url)?.as_ref())?)
    }

    /// The named servers, and then those that were discovered. Each group is shuffled, to spread load.
    pub(crate) async fn candidates(
        &self,
        discovered: &[SocketAddr],
    ) -> Result<Vec<Candidate>, Error> {
        let (config, _) = credentials::load(self.kubeconfig.as_deref()).await?;
        let at = |url: &Uri| Candidate { url: Some(url.clone()), certificate_name: None };
        let (urls, mut named) = match &self.servers[..] {
            [] => (std::slice::from_ref(&config.cluster_url), vec![Candidate::default()]),
            servers => (servers, servers.iter().map(at).collect()),
        };
        // Credentials go only to a server that shows a certificate for the name that was given.
        let certificate_name = urls[0].host().map(|host| host.trim_matches(['[', ']']).to_owned());
        let is_verified = urls[0].scheme_str() == Some("https") && !config.accept_invalid_certs;
        let new = discovered
            .iter()
            .filter(|_| is_verified)
            .filter_map(|socket| format!("https://{socket}/").parse().ok())
            .filter(|url: &Uri| urls.iter().all(|known| known.authority() != url.authority()));
        let mut others =
            Vec::from_iter(new.map(|url| Candidate {
                url: Some(url),
                certificate_name: certificate_name.clone(),
            }));
        named.shuffle(&mut rand::rng());
        others.shuffle(&mut rand::rng());
        Ok([named, others].concat())
    }

    pub(crate) async fn connect(&self, candidate: &Candidate) -> Result<Connection, Error> {
        Connection::probe(candidate.clone(), self.client(candidate).await?).await
    }
}

/// The address of an API server that works.
pub async fn check(settings: &ApiSettings) -> Result<Uri, Error> {
    let attempts = (0..).zip(settings.candidates(&[]).await?).map(|(rank, candidate)| {
        Box::pin(async move {
            sleep(STAGGER * rank).await;
            settings.connect(&candidate).await
        })
    });
    Ok(select_ok(attempts).await?.0.client.url)
}
