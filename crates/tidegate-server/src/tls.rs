//! TLS settings from PEM files.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustls::crypto::{CryptoProvider, aws_lc_rs};
use rustls::pki_types::pem::{self, PemObject};
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::ResolvesServerCert;
use rustls::sign::CertifiedKey;
use rustls::{ClientConfig, RootCertStore, ServerConfig};
use tidegate_core::policy::TlsSettings;
use tokio_rustls::TlsAcceptor;

/// Why TLS cannot be set up.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum TlsError {
    /// This certificate or key file is missing or unreadable. Check its path and permissions.
    #[error("cannot read {}", .0.display())]
    Read(PathBuf, #[source] io::Error),
    /// This certificate file is not in PEM format. Convert it, for example with `openssl x509`.
    #[error("{} is not a PEM file", .0.display())]
    NotPem(PathBuf, #[source] pem::Error),
    /// This certificate file has no `CERTIFICATE` section. Check that it is not the key file.
    #[error("{} holds no certificate", .0.display())]
    NoCertificate(PathBuf),
    /// This key file has no private key in PEM format. Give an unencrypted PEM key.
    #[error("{} holds no private key", .0.display())]
    NoPrivateKey(PathBuf, #[source] pem::Error),
    /// The key does not belong to the certificate, or is of an unsupported kind. Give the RSA,
    /// ECDSA or Ed25519 key for which the certificate was issued.
    #[error("cannot use {} with {}", cert.display(), key.display())]
    UnusableKey {
        /// The certificate file.
        cert: PathBuf,
        /// The key file.
        key: PathBuf,
        /// Why the pair was rejected.
        source: rustls::Error,
    },
    /// There are no root certificates with which to verify an HTTPS server.
    #[error(
        "found no certificate authority to trust: install ca-certificates, or set proxy.upstream_ca"
    )]
    /// There are no root certificates with which to verify an HTTPS server. Install the system's,
    /// or name a file of your own.
    NoAuthority,
    /// The cryptography provider supports none of the TLS versions. This is a bug; report it.
    #[error(transparent)]
    Protocol(#[from] rustls::Error),
}

/// Loads a certificate chain and its private key.
pub(crate) fn identity(settings: &TlsSettings) -> Result<Arc<CertifiedKey>, TlsError> {
    let TlsSettings { cert, key, .. } = settings;
    let secret = PrivateKeyDer::from_pem_slice(read_pem(key)?.as_bytes())
        .map_err(|error| TlsError::NoPrivateKey(key.clone(), error))?;
    CertifiedKey::from_der(certificates(cert)?, secret, &provider())
        .map(Arc::new)
        .map_err(|source| TlsError::UnusableKey { cert: cert.clone(), key: key.clone(), source })
}

/// Returns an acceptor for HTTP/2 and HTTP/1.1 that gets its certificates from `identities`.
pub(crate) fn acceptor(identities: Arc<dyn ResolvesServerCert>) -> Result<TlsAcceptor, TlsError> {
    let mut config = ServerConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_cert_resolver(identities);
    config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
    Ok(Arc::new(config).into())
}

/// Returns client settings that trust the certificate authorities in `file`, or else the system's.
pub(crate) fn client_config(file: Option<&Path>) -> Result<ClientConfig, TlsError> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(match file {
        Some(file) => certificates(file)?,
        None => rustls_native_certs::load_native_certs().certs,
    });
    if roots.is_empty() {
        return Err(TlsError::NoAuthority);
    }
    client_config_with(roots)
}

/// Returns client settings that trust no server, for a client that only uses plain HTTP.
pub(crate) fn client_config_without_roots() -> Result<ClientConfig, TlsError> {
    client_config_with(RootCertStore::empty())
}

fn client_config_with(roots: RootCertStore) -> Result<ClientConfig, TlsError> {
    let config =
        ClientConfig::builder_with_provider(provider()).with_safe_default_protocol_versions()?;
    Ok(config.with_root_certificates(roots).with_no_client_auth())
}

fn provider() -> Arc<CryptoProvider> {
    Arc::new(aws_lc_rs::default_provider())
}

fn certificates(file: &Path) -> Result<Vec<CertificateDer<'static>>, TlsError> {
    let chain: Result<Vec<_>, _> =
        CertificateDer::pem_slice_iter(read_pem(file)?.as_bytes()).collect();
    let chain = chain.map_err(|error| TlsError::NotPem(file.into(), error))?;
    if chain.is_empty() {
        return Err(TlsError::NoCertificate(file.into()));
    }
    Ok(chain)
}

fn read_pem(file: &Path) -> Result<String, TlsError> {
    let text = std::fs::read_to_string(file).map_err(|error| TlsError::Read(file.into(), error))?;
    Ok(text.trim_start_matches('\u{feff}').to_owned())
}
