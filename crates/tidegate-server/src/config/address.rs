//! The addresses of listeners and of the sites behind them.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::path::PathBuf;
use std::str::FromStr;

use http::Uri;
use http::uri::{Authority, Scheme};
use tidegate_core::from_text::deserialize_from_str;

use super::address_error::AddressError;

/// An address and port to listen on. A port alone is on 127.0.0.1.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Listen(pub SocketAddr);

/// Where a site listens.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Upstream {
    /// A URL with no path.
    Url {
        /// `http` or `https`.
        scheme: Scheme,
        /// The host, and perhaps a port.
        authority: Authority,
    },
    /// The path of a Unix socket that serves plain HTTP.
    Unix(PathBuf),
}

deserialize_from_str! {
    Listen: "an address such as \"127.0.0.1:8080\"",
    Upstream: "a URL such as \"http://127.0.0.1:3000\", or \"unix:/run/app.sock\"",
}

impl Listen {
    /// Returns the address at which this machine reaches the listener.
    pub fn reachable(self) -> SocketAddr {
        match self.0.ip() {
            IpAddr::V4(Ipv4Addr::UNSPECIFIED) => (Ipv4Addr::LOCALHOST, self.0.port()).into(),
            IpAddr::V6(Ipv6Addr::UNSPECIFIED) => (Ipv6Addr::LOCALHOST, self.0.port()).into(),
            _ => self.0,
        }
    }
}

impl FromStr for Listen {
    type Err = AddressError;

    fn from_str(text: &str) -> Result<Self, AddressError> {
        let lower = text.trim().to_ascii_lowercase();
        let port = lower.strip_prefix("localhost:").unwrap_or(&lower).parse::<u16>();
        let address =
            port.map(|port| (Ipv4Addr::LOCALHOST, port).into()).or_else(|_| lower.parse());
        address.map(Self).map_err(|_| AddressError::Listen(text.into()))
    }
}

impl FromStr for Upstream {
    type Err = AddressError;

    fn from_str(text: &str) -> Result<Self, AddressError> {
        if let Some(path) = socket_path(text.trim()) {
            // The path `/run/app.sock` is also written as the URL `unix:///run/app.sock`.
            let path = path.strip_prefix("//").filter(|path| path.starts_with('/')).unwrap_or(path);
            if path.is_empty() {
                return Err(AddressError::UpstreamScheme);
            }
            return Ok(Self::Unix(path.into()));
        }
        let uri: Uri =
            text.trim().to_ascii_lowercase().parse().map_err(|_| AddressError::UpstreamScheme)?;
        let scheme = uri.scheme().filter(|scheme| [Scheme::HTTP, Scheme::HTTPS].contains(scheme));
        let (scheme, authority) =
            scheme.zip(uri.authority()).ok_or(AddressError::UpstreamScheme)?;
        if uri.path() != "/" || uri.query().is_some() || authority.as_str().contains('@') {
            return Err(AddressError::UpstreamPath);
        }
        if authority.host().is_empty()
            || (authority.port().is_none() && authority.host() != authority)
        {
            return Err(AddressError::UpstreamHost(text.into()));
        }
        Ok(Self::Url { scheme: scheme.clone(), authority: authority.clone() })
    }
}

impl fmt::Display for Upstream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Url { scheme, authority } => write!(f, "{scheme}://{authority}"),
            Self::Unix(path) => write!(f, "unix:{}", path.display()),
        }
    }
}

/// Returns the path in `unix:PATH`, or in nginx's `http://unix:PATH:`.
fn socket_path(text: &str) -> Option<&str> {
    let nginx_form = text.strip_prefix("http://unix:").filter(|path| path.starts_with('/'));
    if let Some(path) = nginx_form {
        return Some(path.trim_end_matches(':'));
    }
    let (scheme, path) = text.split_once(':')?;
    scheme.eq_ignore_ascii_case("unix").then(|| path.trim_start())
}

/// Returns the default address of a listener.
pub(super) fn loopback<const PORT: u16>() -> Listen {
    Listen(([127, 0, 0, 1], PORT).into())
}
