//! Reads certificates and keys from PEM files.

use std::path::Path;
use std::sync::Arc;

use rustls::crypto::{CryptoProvider, aws_lc_rs};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};

use super::error::TlsError;

pub(super) fn provider() -> Arc<CryptoProvider> {
    Arc::new(aws_lc_rs::default_provider())
}

pub(super) fn certificates(file: &Path) -> Result<Vec<CertificateDer<'static>>, TlsError> {
    let chain: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(read(file)?.as_bytes()).collect();
    let chain = chain.map_err(|error| TlsError::NotPem(file.into(), error))?;
    if chain.is_empty() {
        return Err(TlsError::NoCertificate(file.into()));
    }
    Ok(chain)
}

pub(super) fn private_key(file: &Path) -> Result<PrivateKeyDer<'static>, TlsError> {
    PrivateKeyDer::from_pem_slice(read(file)?.as_bytes())
        .map_err(|error| TlsError::NoPrivateKey(file.into(), error))
}

fn read(file: &Path) -> Result<String, TlsError> {
    let text = std::fs::read_to_string(file).map_err(|error| TlsError::Read(file.into(), error))?;
    Ok(text.trim_start_matches('\u{feff}').to_owned())
}
