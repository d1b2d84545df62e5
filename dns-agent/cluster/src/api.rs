//! Finds an API server that works, and runs the watches on it.

use std::{
    net::SocketAddr,
    path::PathBuf,
    sync::Arc,
    time::{Duration, Instant},
};

use backon::{BackoffBuilder, ExponentialBuilder};
use futures::future::{select_all, select_ok};
use http::Uri;
use kube::{
    Client, Config,
    api::ListParams,
    config::{KubeConfigOptions, Kubeconfig},
    core::Request,
};
use rand::seq::SliceRandom;
use reflex_core::{
    desired::{ClusterSettings, Discovered},
    model::WatchKind,
};
use tokio::{
    sync::{mpsc, watch},
    time::{sleep, timeout},
};
use tracing::{info, warn};

use crate::{
    raw::RawNamespace,
    update::Update,
    watch::{self as watching, Page, Watch, WatchContext},
};

/// The head start of each server over the next.
const STAGGER: Duration = Duration::from_millis(200);
const PROBE_TIMEOUT: Duration = Duration::from_secs(4);
/// The waits between connections. Jitter adds up to as much again.
const BACKOFF: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_millis(125))
    .with_max_delay(Duration::from_millis(2500))
    .with_jitter()
    .without_max_times();
/// After a connection that has lasted this long, the backoff starts over.
const STEADY: Duration = Duration::from_secs(10);

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot use the kubeconfig {}: {}. Correct it, or name another with --kubeconfig", .0.display(), .1)]
    Kubeconfig(PathBuf, kube::config::KubeconfigError),
    #[error(
        "there is no cluster to watch: this is not a pod, and {0}. Pass --kubeconfig FILE or \
         --manifests PATH"
    )]
    NoCluster(kube::config::KubeconfigError),
    #[error(
        "cannot use the cluster's credentials: {0}. Check the files that the kubeconfig or the \
         service account names"
    )]
    Credentials(Box<kube::Error>),
    #[error(
        "the API server {0} rejects the agent: {1}. Check its token, and that its account may \
         list namespaces"
    )]
    Rejected(Uri, Box<watching::Error>),
    #[error("the API server {0} does not work: {1}")]
    Failed(Uri, Box<watching::Error>),
}

impl Error {
    fn of(url: Uri, error: watching::Error) -> Self {
        let variant =
            if matches!(error.status(), Some(401 | 403)) { Self::Rejected } else { Self::Failed };
        variant(url, error.into())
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

impl ApiSettings {
    /// Succeeds if a client can be built. It sends nothing.
    pub(crate) async fn check_credentials(&self) -> Result<(), Error> {
        new_client(self.config().await?).map(drop)
    }

    /// This is read again for each connection, so that rotated credentials are picked up.
    async fn config(&self) -> Result<Config, Error> {
        let options = KubeConfigOptions::default();
        let mut config = if let Some(path) = &self.kubeconfig {
            let unusable = |error| Error::Kubeconfig(path.clone(), error);
            let file = Kubeconfig::read_from(path).map_err(unusable)?;
            Config::from_custom_kubeconfig(file, &options).await.map_err(unusable)?
        } else if let Ok(config) = Config::incluster() {
            config
        } else {
            Config::from_kubeconfig(&options).await.map_err(Error::NoCluster)?
        };
        config.default_retry = false;
        Ok(config)
    }

    /// The named servers, and then those that were discovered. Each group is shuffled, to spread load.
    fn candidates(&self, config: &Config, discovered: &[SocketAddr]) -> Vec<Config> {
        let at = |url: &Uri| {
            let mut config = config.clone();
            config.cluster_url = url.clone();
            config
        };
        let mut named = Vec::from_iter(self.servers.iter().map(at));
        if named.is_empty() {
            named.push(config.clone());
        }
        // Credentials go only to a server that shows a certificate for the name that was given.
        let first = &named[0].cluster_url;
        let host = first.host().map(|host| host.trim_matches(['[', ']']).to_owned());
        let is_verified = first.scheme_str() == Some("https") && !config.accept_invalid_certs;
        let urls = discovered
            .iter()
            .filter(|_| is_verified)
            .filter_map(|socket| format!("https://{socket}/").parse().ok());
        let tls_server_name = config.tls_server_name.clone().or(host);
        let new = urls.filter(|url: &Uri| {
            named.iter().all(|known| known.cluster_url.authority() != url.authority())
        });
        let mut others = Vec::from_iter(new.map(|url| at(&url)));
        others.iter_mut().for_each(|other| other.tls_server_name = tls_server_name.clone());
        named.shuffle(&mut rand::rng());
        others.shuffle(&mut rand::rng());
        [named, others].concat()
    }
}

struct Connection {
    url: Uri,
    client: Client,
    /// The cluster's resource version.
    version: String,
}

fn new_client(config: Config) -> Result<Client, Error> {
    Client::try_from(config).map_err(|error| Error::Credentials(error.into()))
}

/// Lists one namespace. That works only if the server is up, accepts the agent and reaches etcd.
async fn probe(config: Config, delay: Duration) -> Result<Connection, Error> {
    sleep(delay).await;
    let url = config.cluster_url.clone();
    let client = new_client(config)?;
    let read = async {
        let request =
            Request::new("/api/v1/namespaces").list_metadata(&ListParams::default().limit(1));
        let request = request.map_err(kube::Error::BuildRequest)?;
        let text = timeout(PROBE_TIMEOUT, client.request_text(request)).await??;
        Ok(serde_json::from_str::<Page<RawNamespace>>(&text)?.metadata.resource_version)
    };
    match read.await {
        Ok(version) => Ok(Connection { url, client, version }),
        Err(error) => Err(Error::of(url, error)),
    }
}

async fn connect(settings: &ApiSettings, discovered: &[SocketAddr]) -> Result<Connection, Error> {
    let candidates = settings.candidates(&settings.config().await?, discovered);
    let probes =
        (0..).zip(candidates).map(|(rank, config)| Box::pin(probe(config, STAGGER * rank)));
    Ok(select_ok(probes).await?.0)
}

/// The address of an API server that works.
pub async fn check(settings: &ApiSettings) -> Result<Uri, Error> {
    Ok(connect(settings, &[]).await?.url)
}

/// Sends updates for as long as it is polled.
pub(crate) async fn follow(
    settings: ApiSettings,
    cluster: ClusterSettings,
    discovered: watch::Receiver<Discovered>,
    updates: mpsc::Sender<Update>,
) {
    let list_jitter = settings.list_jitter;
    let context = Arc::new(WatchContext { settings: cluster, list_jitter, discovered, updates });
    let mut watches =
        Vec::from_iter(WatchKind::all().map(|kind| Watch::new(kind, context.clone())));
    let mut backoff = BACKOFF.build();
    let mut last_warning = String::new();
    loop {
        let servers = context.discovered.borrow().api_endpoints.clone();
        let error = match connect(&settings, &servers).await {
            Ok(Connection { url, client, version }) => {
                info!("watching the API server {url}");
                let number = |version: &str| version.parse::<u64>().ok();
                for watch in &mut watches {
                    // If etcd was restored from a backup, the watch's version is ahead of the
                    // cluster's, and resuming from it would wait in vain.
                    watch.version.take_if(|own| {
                        number(own)
                            .zip(number(&version))
                            .is_some_and(|(own, current)| own > current)
                    });
                }
                let connected_at = Instant::now();
                let (error, ..) =
                    select_all(watches.iter_mut().map(|watch| Box::pin(watch.run(&client)))).await;
                if connected_at.elapsed() >= STEADY {
                    backoff = BACKOFF.build();
                }
                last_warning.clear();
                Error::of(url, error)
            }
            Err(error) => error,
        };
        if error.to_string() != last_warning {
            last_warning = error.to_string();
            warn!("{last_warning}; will keep trying");
        }
        sleep(backoff.next().expect("the backoff has no limit on attempts")).await;
    }
}
