//! Why TLS cannot be set up.

use std::io;
use std::path::PathBuf;

use jiff::Timestamp;
use rustls::pki_types::pem;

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
    /// The key is not the one for which the certificate was issued. Give that key.
    #[error("cannot use {} with {}: the certificate was issued for another key", cert.display(), key.display())]
    WrongKey {
        /// The certificate file.
        cert: PathBuf,
        /// The key file.
        key: PathBuf,
    },
    /// The key or the certificate is damaged, or of an unsupported kind. Give an RSA, ECDSA or
    /// Ed25519 pair.
    #[error("cannot use {} with {}", cert.display(), key.display())]
    UnusableKey {
        /// The certificate file.
        cert: PathBuf,
        /// The key file.
        key: PathBuf,
        /// Why the pair was rejected.
        source: rustls::Error,
    },
    /// A certificate that would replace a valid one has expired. Renew it.
    #[error("{} expired at {}", .0.display(), .1)]
    Expired(PathBuf, Timestamp),
    /// There are no root certificates with which to verify an HTTPS server. Install the system's,
    /// or name a file of your own.
    #[error(
        "found no certificate authority to trust: install ca-certificates, or set proxy.upstream_ca"
    )]
    NoAuthority,
    /// The cryptography provider supports none of the TLS versions. This is a bug; report it.
    #[error(transparent)]
    Protocol(#[from] rustls::Error),
}
