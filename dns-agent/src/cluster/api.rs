//! Keeps the watches on an API server that works.

use std::{
    net::SocketAddr,
    path::PathBuf,
    time::{Duration, Instant},
};

use futures::future::{select_all, select_ok};
use http::Uri;
use kube::{
    Client, Config,
    api::ListParams,
    config::{KubeConfigOptions, Kubeconfig},
    core::Request,
};
use rand::seq::SliceRandom;
use tokio::{
    sync::{mpsc, watch},
    time::{sleep, timeout},
};
use tracing::{info, warn};

pub use super::watch::{TRUST, Update};
use super::{
    feed::{Feed, Learnt},
    objects::Key,
    raw,
    watch::{self as watching, Page, Watch},
    zone::Endpoints,
};

/// The head start of each server over the next.
const STAGGER: Duration = Duration::from_millis(200);
const GREETING_TIMEOUT: Duration = Duration::from_secs(4);
const MIN_BACKOFF: Duration = Duration::from_millis(250);
const MAX_BACKOFF: Duration = Duration::from_secs(5);
/// A connection that lasted this long was a good one.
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
pub struct Settings {
    pub kubeconfig: Option<PathBuf>,
    pub servers: Vec<Uri>,
    pub node: String,
    pub dns_services: Vec<Key>,
    pub endpoints: Endpoints,
    /// The longest wait before a large list, so that nodes do not all ask at once.
    pub jitter: Duration,
    /// The ConfigMap that may override the mode.
    pub switch: Key,
}

impl Settings {
    /// Read anew for each connection, which is how rotated credentials are picked up.
    pub async fn config(&self) -> Result<Config, Error> {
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

    /// The named servers, and then those that were learnt. Each group is shuffled, to spread load.
    fn candidates(&self, config: &Config, learnt: &[SocketAddr]) -> Vec<Config> {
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
        let urls = learnt
            .iter()
            .filter(|_| is_verified)
            .filter_map(|it| format!("https://{it}/").parse().ok());
        let tls_server_name = config.tls_server_name.clone().or(host);
        let new = urls.filter(|url: &Uri| {
            named.iter().all(|it| it.cluster_url.authority() != url.authority())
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

/// Reads one namespace, which takes a server that is up, knows the agent and reaches etcd.
async fn greet(config: Config, delay: Duration) -> Result<Connection, Error> {
    sleep(delay).await;
    let url = config.cluster_url.clone();
    let client = Client::try_from(config).map_err(|error| Error::Credentials(error.into()))?;
    let read = async {
        let request =
            Request::new("/api/v1/namespaces").list_metadata(&ListParams::default().limit(1));
        let request = request.map_err(kube::Error::BuildRequest)?;
        let text = timeout(GREETING_TIMEOUT, client.request_text(request)).await??;
        Ok(serde_json::from_str::<Page<raw::Namespace>>(&text)?.metadata.resource_version)
    };
    match read.await {
        Ok(version) => Ok(Connection { url, client, version }),
        Err(error) => Err(Error::of(url, error)),
    }
}

async fn connect(settings: &Settings, learnt: &[SocketAddr]) -> Result<Connection, Error> {
    let candidates = settings.candidates(&settings.config().await?, learnt);
    let greetings =
        (0..).zip(candidates).map(|(rank, config)| Box::pin(greet(config, STAGGER * rank)));
    Ok(select_ok(greetings).await?.0)
}

/// The address of an API server that works.
pub async fn check(settings: &Settings) -> Result<Uri, Error> {
    Ok(connect(settings, &[]).await?.url)
}

/// Sends updates for as long as it is polled.
pub async fn follow(
    settings: Settings,
    learnt: watch::Receiver<Learnt>,
    updates: mpsc::Sender<Update>,
) {
    let settings = std::sync::Arc::new(settings);
    let watch = |feed| Watch::new(feed, settings.clone(), learnt.clone(), updates.clone());
    let mut watches = Vec::from_iter(Feed::all().map(watch));
    let (mut backoff, mut last_complaint) = (MIN_BACKOFF, String::new());
    loop {
        let servers = learnt.borrow().api_endpoints.clone();
        let error = match connect(&settings, &servers).await {
            Ok(Connection { url, client, version }) => {
                info!("watching the API server {url}");
                let number = |version: &str| version.parse::<u64>().ok();
                for watch in &mut watches {
                    // After etcd is restored from a backup, a watch would wait for the future.
                    watch.version.take_if(|own| {
                        number(own).zip(number(&version)).is_some_and(|(own, its)| own > its)
                    });
                }
                let connected_at = Instant::now();
                let (error, ..) =
                    select_all(watches.iter_mut().map(|watch| Box::pin(watch.run(&client)))).await;
                if connected_at.elapsed() >= STEADY {
                    backoff = MIN_BACKOFF;
                }
                last_complaint.clear();
                Error::of(url, error)
            }
            Err(error) => error,
        };
        if error.to_string() != last_complaint {
            last_complaint = error.to_string();
            warn!("{last_complaint}; will keep trying");
        }
        sleep(backoff.mul_f64(rand::random_range(0.5..1.0))).await;
        backoff = (backoff * 2).min(MAX_BACKOFF);
    }
}
