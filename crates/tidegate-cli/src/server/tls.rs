//! TLS settings from PEM files.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, ensure};
use rustls::crypto::{CryptoProvider, aws_lc_rs};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::ResolvesServerCert;
use rustls::sign::CertifiedKey;
use rustls::{ClientConfig, RootCertStore, ServerConfig};
use tidegate_core::policy::TlsSettings;
use tokio_rustls::TlsAcceptor;

pub(crate) fn identity(settings: &TlsSettings) -> anyhow::Result<Arc<CertifiedKey>> {
    let TlsSettings { cert, key, .. } = settings;
    let secret = PrivateKeyDer::from_pem_slice(pem(key)?.as_bytes());
    let secret = secret.with_context(|| format!("{} holds no private key", key.display()))?;
    let identity = CertifiedKey::from_der(certificates(cert)?, secret, &provider());
    identity
        .map(Arc::new)
        .with_context(|| format!("cannot use {} with {}", cert.display(), key.display()))
}

pub(crate) fn acceptor(identities: Arc<dyn ResolvesServerCert>) -> anyhow::Result<TlsAcceptor> {
    let mut config = ServerConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_cert_resolver(identities);
    config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
    Ok(Arc::new(config).into())
}

/// Trusts the authorities in `file`, or else the system's.
pub(crate) fn trusting(file: Option<&Path>) -> anyhow::Result<ClientConfig> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(match file {
        Some(file) => certificates(file)?,
        None => rustls_native_certs::load_native_certs().certs,
    });
    ensure!(
        !roots.is_empty(),
        "found no certificate authority to trust: install ca-certificates, or set proxy.upstream_ca"
    );
    client_config(roots)
}

pub(crate) fn trusting_none() -> anyhow::Result<ClientConfig> {
    client_config(RootCertStore::empty())
}

fn client_config(roots: RootCertStore) -> anyhow::Result<ClientConfig> {
    let config =
        ClientConfig::builder_with_provider(provider()).with_safe_default_protocol_versions()?;
    Ok(config.with_root_certificates(roots).with_no_client_auth())
}

fn provider() -> Arc<CryptoProvider> {
    Arc::new(aws_lc_rs::default_provider())
}

fn certificates(file: &Path) -> anyhow::Result<Vec<CertificateDer<'static>>> {
    let chain: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(pem(file)?.as_bytes()).collect();
    let chain = chain.with_context(|| format!("{} is not a PEM file", file.display()))?;
    ensure!(!chain.is_empty(), "{} holds no certificate", file.display());
    Ok(chain)
}

fn pem(file: &Path) -> anyhow::Result<String> {
    let text =
        std::fs::read_to_string(file).with_context(|| format!("cannot read {}", file.display()))?;
    Ok(text.trim_start_matches('\u{feff}').to_owned())
}
