//! A certificate that the proxy shows to its clients, and its key.

use std::path::Path;
use std::sync::Arc;

use arc_swap::ArcSwap;
use jiff::{SignedDuration, Timestamp};
use rustls::ServerConfig;
use rustls::server::ResolvesServerCert;
use rustls::sign::CertifiedKey;
use tidegate_core::policy::TlsSettings;
use tokio_rustls::TlsAcceptor;

use super::error::TlsError;
use super::pem;

/// How long before a certificate expires the operator is warned. A short-lived one is renewed
/// later than that, so it gets its warning in the last quarter of its life.
const EXPIRY_NOTICE: SignedDuration = SignedDuration::from_hours(14 * 24);

/// A certificate chain and its private key.
#[derive(Debug)]
pub(crate) struct Identity {
    pub(super) files: TlsSettings,
    current: ArcSwap<Loaded>,
}

#[derive(Debug)]
struct Loaded {
    key: Arc<CertifiedKey>,
    /// It is `None` if the certificate's dates cannot be read.
    validity: Option<Validity>,
}

#[derive(Clone, Copy, Debug)]
struct Validity {
    starts: Timestamp,
    ends: Timestamp,
}

impl Identity {
    pub(crate) fn load(files: &TlsSettings) -> Result<Self, TlsError> {
        Ok(Self { files: files.clone(), current: ArcSwap::from_pointee(Loaded::read(files)?) })
    }

    pub(crate) fn certified_key(&self) -> Arc<CertifiedKey> {
        self.current.load().key.clone()
    }

    /// Returns the file of the certificate.
    pub(crate) fn file(&self) -> &Path {
        &self.files.cert
    }

    /// Returns when the certificate that is being served expires.
    pub(crate) fn expiry(&self) -> Option<Timestamp> {
        Some(self.current.load().validity?.ends)
    }

    /// Returns a warning if, at the time `now`, the certificate has expired or soon will.
    pub(crate) fn expiry_warning(&self, now: Timestamp) -> Option<String> {
        let Validity { starts, ends } = self.current.load().validity?;
        let notice = EXPIRY_NOTICE.min(ends.duration_since(starts) / 4);
        let verb = if ends < now { "expired" } else { "expires" };
        (ends.duration_since(now) < notice).then(|| {
            format!("the certificate from {} {verb} at {ends}: renew it", self.file().display())
        })
    }

    /// Reads the files again. If they are no good, the earlier pair stays.
    pub(super) fn reload(&self) -> Result<(), TlsError> {
        let loaded = Loaded::read(&self.files)?;
        if let Some(Validity { ends, .. }) = loaded.validity
            && ends < Timestamp::now()
            && self.expiry().is_none_or(|current| ends < current)
        {
            return Err(TlsError::Expired(self.files.cert.clone(), ends));
        }
        self.current.store(Arc::new(loaded));
        Ok(())
    }
}

impl Loaded {
    fn read(TlsSettings { cert, key, .. }: &TlsSettings) -> Result<Self, TlsError> {
        let secret = pem::private_key(key)?;
        let chain = pem::certificates(cert)?;
        let validity = Validity::of(&chain[0]);
        let key = CertifiedKey::from_der(chain, secret, &pem::provider()).map_err(|source| {
            let (cert, key) = (cert.clone(), key.clone());
            match source {
                rustls::Error::InconsistentKeys(_) => TlsError::WrongKey { cert, key },
                _ => TlsError::UnusableKey { cert, key, source },
            }
        })?;
        Ok(Self { key: Arc::new(key), validity })
    }
}

impl Validity {
    fn of(certificate: &[u8]) -> Option<Self> {
        let (_, certificate) = x509_parser::parse_x509_certificate(certificate).ok()?;
        let validity = certificate.validity();
        Some(Self {
            starts: Timestamp::from_second(validity.not_before.timestamp()).ok()?,
            ends: Timestamp::from_second(validity.not_after.timestamp()).ok()?,
        })
    }
}

/// Returns an acceptor for HTTP/2 and HTTP/1.1 that gets its certificates from `identities`.
pub(crate) fn acceptor(identities: Arc<dyn ResolvesServerCert>) -> Result<TlsAcceptor, TlsError> {
    let mut config = ServerConfig::builder_with_provider(pem::provider())
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_cert_resolver(identities);
    config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
    Ok(Arc::new(config).into())
}
