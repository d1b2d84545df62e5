//! Where the objects come from: an API server, or manifests.

use std::path::PathBuf;

use reflex_core::desired::{ClusterSettings, Discovered};
use tokio::sync::{mpsc, watch};

use crate::{
    api::{self, ApiSettings},
    files::Fingerprint,
    manifests::{self, Contents},
    servers,
    update::Update,
};

#[derive(Clone, Debug)]
pub enum SourceSettings {
    ApiServer(ApiSettings),
    Manifests(PathBuf),
}

#[derive(Debug, thiserror::Error)]
pub enum OpenError {
    #[error(transparent)]
    Api(#[from] api::Error),
    #[error(transparent)]
    Manifests(#[from] manifests::Error),
}

pub enum ObjectSource {
    ApiServer(ApiSettings),
    Manifests { path: PathBuf, seen: Fingerprint, contents: Contents },
}

impl ObjectSource {
    /// Fails only on what waiting cannot cure. An API server that is down is not an error.
    pub async fn open(settings: SourceSettings) -> Result<Self, OpenError> {
        match settings {
            SourceSettings::ApiServer(settings) => {
                settings.check_credentials().await?;
                Ok(Self::ApiServer(settings))
            }
            SourceSettings::Manifests(path) => {
                let seen = manifests::fingerprint(&path);
                Ok(Self::Manifests { contents: Contents::default().reload(&path)?, path, seen })
            }
        }
    }

    /// Sends updates for as long as it is polled.
    pub(crate) async fn follow(
        self,
        cluster: ClusterSettings,
        discovered: watch::Receiver<Discovered>,
        updates: mpsc::Sender<Update>,
    ) {
        match self {
            Self::ApiServer(settings) => {
                servers::follow(settings, cluster, discovered, updates).await
            }
            Self::Manifests { path, seen, contents } => {
                manifests::follow(path, seen, contents, updates).await;
            }
        }
    }
}
