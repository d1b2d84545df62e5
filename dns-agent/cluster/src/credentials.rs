//! Reads the kubeconfig or the pod's service account, and says what is wrong with them.
//!
//! kube's errors quote the kubeconfig, and what a credential plugin has printed. So none is shown or
//! kept: each is described here in words that hold no value from either.

use std::{fs, path::Path};

use kube::{
    Config,
    client::AuthError,
    config::{ExecInteractiveMode, KubeConfigOptions, Kubeconfig, KubeconfigError, LoadDataError},
};
use secrecy::ExposeSecret;

use crate::proxy::ProxyRules;

const BAD_TOKEN: &str = "the token holds a line break or another control character";

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot use the kubeconfig {0}: {1}. Correct it, or name another with --kubeconfig")]
    Kubeconfig(String, String),
    #[error(
        "there is no cluster to watch: this is not a pod, and no kubeconfig is usable ({0}). Pass \
         --kubeconfig FILE or --manifests PATH"
    )]
    NoCluster(String),
    #[error(
        "cannot use the cluster's credentials: {0}. Check what the kubeconfig or the service \
         account names"
    )]
    Unusable(String),
}

/// A pod reaches its own cluster directly, whatever proxy has been put into its environment.
pub async fn load(kubeconfig: Option<&Path>) -> Result<(Config, ProxyRules), Error> {
    if let Some(path) = kubeconfig {
        let loaded = async { from_file(Kubeconfig::read_from(path)?).await };
        loaded.await.map_err(|error| {
            let name = path.display().to_string();
            let is_content = name.contains(['\n', '{']);
            let name = if is_content { "(its text was given for its path)".into() } else { name };
            Error::Kubeconfig(name, describe_kubeconfig(&error))
        })
    } else if let Ok(config) = Config::incluster() {
        Ok((config, ProxyRules::default()))
    } else {
        let loaded = async { from_file(Kubeconfig::read()?).await };
        loaded.await.map_err(|error| Error::NoCluster(describe_kubeconfig(&error)))
    }
}

async fn from_file(mut file: Kubeconfig) -> Result<(Config, ProxyRules), KubeconfigError> {
    let context =
        file.contexts.iter().find(|named| Some(&named.name) == file.current_context.as_ref());
    let name = context.and_then(|named| named.context.as_ref()).map(|context| &context.cluster);
    let cluster = file.clusters.iter_mut().find(|named| Some(&named.name) == name);
    // kube would read HTTPS_PROXY in the absence of this, even for a server that NO_PROXY names.
    let own_proxy = cluster
        .and_then(|named| named.cluster.as_mut()?.proxy_url.replace("http://unused".to_owned()));
    let proxies = match own_proxy.filter(|url| !url.is_empty()) {
        Some(url) => ProxyRules::always(&url),
        None => ProxyRules::from_variables(|name| std::env::var(name).ok()),
    };
    let mut config = Config::from_custom_kubeconfig(file, &KubeConfigOptions::default()).await?;
    // An interactive plugin would write straight into the agent's log.
    if let Some(plugin) = &mut config.auth_info.exec {
        plugin.interactive_mode = Some(ExecInteractiveMode::Never);
    }
    // kubectl ignores the line break that ends most files, and kube does not. Such a token is read
    // again when the server rejects it.
    let auth = &mut config.auth_info;
    let text = auth.token_file.as_ref().and_then(|path| fs::read_to_string(path).ok());
    if let Some(text) = text.filter(|text| text.trim() != text) {
        auth.token.get_or_insert_with(|| text.trim().into());
        auth.token_file = None;
    }
    Ok((config, proxies))
}

/// kube panics at a token that cannot go into a header.
pub fn check_token(config: &Config) -> Result<(), Error> {
    match &config.auth_info.token {
        Some(token) if token.expose_secret().contains(char::is_control) => {
            Err(Error::Unusable(BAD_TOKEN.into()))
        }
        _ => Ok(()),
    }
}

/// A path is left out too, since a key is easily pasted into the field for its file.
fn describe_kubeconfig(error: &KubeconfigError) -> String {
    let data = |field: &str, error: &LoadDataError| match error {
        LoadDataError::DecodeBase64(_) => format!("`{field}-data` is not base64"),
        LoadDataError::ReadFile(error, _) => {
            format!("the file in `{field}` is unreadable: {error}")
        }
        LoadDataError::NoBase64DataOrFile => format!("`{field}` is missing"),
    };
    match error {
        KubeconfigError::Parse(error) => {
            let place = error.location().map(|at| (at.line(), at.column()));
            let place = place.map(|(line, column)| format!(" at line {line}, column {column}"));
            format!("its syntax, or the type of a value, is wrong{}", place.unwrap_or_default())
        }
        KubeconfigError::ReadConfig(error, _) => format!("the file is unreadable: {error}"),
        KubeconfigError::LoadContext(_) => "`current-context` names no context in it".into(),
        KubeconfigError::LoadClusterOfContext(_) => "its context names no cluster in it".into(),
        KubeconfigError::LoadCertificateAuthority(error) => data("certificate-authority", error),
        KubeconfigError::LoadClientCertificate(error) => data("client-certificate", error),
        KubeconfigError::LoadClientKey(error) => data("client-key", error),
        KubeconfigError::ParseCertificates(_) => "its certificate authority is not PEM".into(),
        KubeconfigError::CurrentContextNotSet
        | KubeconfigError::KindMismatch
        | KubeconfigError::ApiVersionMismatch
        | KubeconfigError::FindPath
        | KubeconfigError::MissingClusterUrl
        | KubeconfigError::ParseClusterUrl(_)
        | KubeconfigError::ParseProxyUrl(_) => error.to_string(),
    }
}

fn describe_auth(error: &AuthError) -> String {
    match error {
        AuthError::ReadTokenFile(error, _) => format!("the token file is unreadable: {error}"),
        AuthError::AuthExecStart(error) => format!("the credential plugin does not start: {error}"),
        AuthError::AuthExecRun { out, .. } => {
            format!("the credential plugin failed with {} (run it to see why)", out.status)
        }
        AuthError::InvalidBasicAuth(_) | AuthError::InvalidBearerToken(_) => BAD_TOKEN.into(),
        AuthError::MissingCommand => "`exec` has no `command`".into(),
        AuthError::AuthExec(_) => "its `auth-provider` gives no token (use `exec`)".into(),
        _ => "the credential plugin did not print a valid ExecCredential".into(),
    }
}

/// The innermost cause, such as a refused connection or a bad certificate, is the useful one.
pub fn describe(error: &(dyn std::error::Error + 'static)) -> String {
    if let Some(error) = error.downcast_ref() {
        describe_auth(error)
    } else if let Some(error) = error.downcast_ref() {
        describe_kubeconfig(error)
    } else if let Some(kube::Error::RustlsTls(_)) = error.downcast_ref() {
        "a certificate or the client's key is missing or invalid".into()
    } else {
        error.source().map_or_else(|| error.to_string(), describe)
    }
}
