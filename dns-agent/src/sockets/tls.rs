//! The TLS client for `tls://` servers.

use std::{
    io,
    path::{Path, PathBuf},
    sync::{Arc, OnceLock},
};

use reflex_cluster::files;
use tokio::net::TcpStream;
use tokio_rustls::{
    TlsConnector,
    client::TlsStream,
    rustls::{
        ClientConfig, RootCertStore,
        crypto::ring,
        pki_types::{CertificateDer, ServerName, pem::PemObject},
    },
};

static CONNECTOR: OnceLock<TlsConnector> = OnceLock::new();

#[derive(Debug, thiserror::Error)]
#[error("cannot use {}: {}. Point --upstream-ca at a file of certificates in PEM", .0.display(), .1)]
pub struct RootsError(PathBuf, io::Error);

/// Trusts the certificates in this file, in place of the public roots.
pub fn set_roots(path: &Path) -> Result<(), RootsError> {
    let roots = read_roots(path).map_err(|error| RootsError(path.to_owned(), error))?;
    CONNECTOR.get_or_init(|| connector(roots));
    Ok(())
}

fn read_roots(path: &Path) -> io::Result<RootCertStore> {
    let mut roots = RootCertStore::empty();
    for certificate in CertificateDer::pem_slice_iter(files::read_text(path)?.as_bytes()) {
        roots.add(certificate.map_err(io::Error::other)?).map_err(io::Error::other)?;
    }
    if roots.is_empty() { Err(io::Error::other("it has no certificate")) } else { Ok(roots) }
}

fn connector(roots: RootCertStore) -> TlsConnector {
    #[expect(
        deprecated,
        reason = "the API client uses ring too, and a second library costs memory"
    )]
    let builder = ClientConfig::builder_with_provider(ring::default_provider().into());
    let builder = builder.with_safe_default_protocol_versions().expect("ring has those versions");
    Arc::new(builder.with_root_certificates(roots).with_no_client_auth()).into()
}

/// Fails unless the server's certificate is trusted, and is for `name`.
pub async fn handshake(stream: TcpStream, name: &'static str) -> io::Result<TlsStream<TcpStream>> {
    let public = || connector(webpki_roots::TLS_SERVER_ROOTS.iter().cloned().collect());
    let name = ServerName::try_from(name).map_err(io::Error::other)?;
    CONNECTOR.get_or_init(public).connect(name, stream).await
}
