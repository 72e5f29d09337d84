//! The `[proxy]` table, and its sites.

use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;

use schemars::JsonSchema;
use serde::Deserialize;

use super::Context;
use super::error::{At, ConfigError};
use super::match_table::host;
use super::settings::TlsSettings;
use super::values::{Listen, Upstream};
use super::{
    settings::{loopback, one_mebibyte},
    values::{List, one_or_many},
};
use crate::request::text;
use crate::request::text::glob_text;
use crate::units::{Size, Span};

/// The `[proxy]` table.
#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "a [proxy] table")]
#[non_exhaustive]
pub struct ProxySettings {
    /// Where it listens.
    #[serde(default = "loopback::<8080>")]
    pub listen: Listen,
    /// The site behind it, for any host that no `[[proxy.site]]` has.
    pub upstream: Option<Upstream>,
    /// Further sites, by host.
    #[serde(default, rename = "site", deserialize_with = "one_or_many")]
    #[schemars(with = "List<SiteSettings>")]
    pub sites: Vec<SiteSettings>,
    /// The listener's certificate, if it speaks TLS.
    pub tls: Option<TlsSettings>,
    /// A PEM file of authorities to trust for the upstream, in place of the system's.
    pub upstream_ca: Option<PathBuf>,
    /// Whether the upstream gets the client's `Host`, or else its own name.
    #[serde(default = "yes")]
    pub preserve_host: bool,
    /// How long a client may stall in sending a request or taking a response.
    #[serde(default = "seconds::<30>")]
    pub client_timeout: Span,
    /// How long a connection may rest between requests.
    #[serde(default = "seconds::<75>")]
    pub idle_timeout: Span,
    /// How long the upstream may stall.
    #[serde(default = "seconds::<60>")]
    pub upstream_timeout: Span,
    /// The largest body that is read for a `form` or `json` key.
    #[serde(default = "one_mebibyte")]
    pub max_key_body: Size,
}

/// A `[[proxy.site]]` table.
#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "a [[proxy.site]] table")]
#[non_exhaustive]
pub struct SiteSettings {
    /// Its hosts, in which `*` is any text.
    #[serde(rename = "host", deserialize_with = "one_or_many")]
    #[schemars(with = "List<String>")]
    pub hosts: Vec<String>,
    /// Where its requests go.
    pub upstream: Upstream,
    /// Its certificate, in place of the listener's.
    pub tls: Option<TlsSettings>,
    /// In place of the listener's `upstream_ca`.
    pub upstream_ca: Option<PathBuf>,
    /// In place of the listener's `preserve_host`.
    pub preserve_host: Option<bool>,
}

impl ProxySettings {
    /// The memory that the bodies share which a gate is reading whole.
    pub const ALL_BODIES: Size = Size(64 << 20);

    /// Which of the sites serves `host`: the one that names it, or else the first whose pattern fits.
    pub fn site_of(&self, host: &str) -> Option<usize> {
        let host = text::host(host);
        let first = |fits: &dyn Fn(&String) -> bool| {
            self.sites.iter().position(|site| site.hosts.iter().any(fits))
        };
        first(&|name| *name == host).or_else(|| first(&|pattern| glob_text(pattern, &host)))
    }

    /// Whom it serves, in words.
    pub fn sites_in_words(&self) -> String {
        let sites =
            self.sites.iter().map(|site| format!("{} ({})", site.upstream, site.hosts.join(", ")));
        sites.chain(self.upstream.iter().map(Upstream::to_string)).collect::<Vec<_>>().join(" and ")
    }

    pub(super) fn checked(mut self, context: &Context<'_>) -> Result<Self, ConfigError> {
        for (name, timeout) in [
            ("client_timeout", self.client_timeout),
            ("idle_timeout", self.idle_timeout),
            ("upstream_timeout", self.upstream_timeout),
        ] {
            if timeout.millis() == 0 {
                return Err(format!("{name} must be longer than 0")).at(name);
            }
        }
        if self.max_key_body.0 > Self::ALL_BODIES.0 {
            return Err(format!("max_key_body may be at most {}", Self::ALL_BODIES))
                .at("max_key_body");
        }
        match &self.upstream {
            Some(upstream) => check_not_own(upstream, self.listen.0)?,
            None if self.sites.is_empty() => {
                return Err("this table needs `upstream`, or a [[proxy.site]]".into());
            }
            None => {}
        }
        context.resolve(&mut self.tls, &mut self.upstream_ca);
        let speaks_tls = self.sites.iter().any(|site| site.tls.is_some());
        let mut named = Vec::new();
        for (index, site) in self.sites.iter_mut().enumerate() {
            if speaks_tls && site.tls.is_none() && self.tls.is_none() {
                return Err("another site has `tls`, so this one needs it too, or [proxy] does")
                    .at(index)
                    .at("site");
            }
            site.check(&mut named, self.listen.0, context).at(index).at("site")?;
        }
        Ok(self)
    }
}

impl SiteSettings {
    fn check(
        &mut self,
        named: &mut Vec<String>,
        own: SocketAddr,
        context: &Context<'_>,
    ) -> Result<(), ConfigError> {
        if self.hosts.is_empty() {
            return Err("a site needs a host").at("host");
        }
        for name in &mut self.hosts {
            *name = host(name.trim()).at("host")?;
            if named.contains(name) {
                return Err(format!("{name} is given twice")).at("host");
            }
            named.push(name.clone());
        }
        context.resolve(&mut self.tls, &mut self.upstream_ca);
        check_not_own(&self.upstream, own)
    }
}

fn check_not_own(upstream: &Upstream, own: SocketAddr) -> Result<(), ConfigError> {
    let site = &upstream.authority;
    let is_here = ["localhost", "127.0.0.1"].contains(&site.host())
        && (own.ip().is_unspecified() || own.ip() == Ipv4Addr::LOCALHOST);
    match site.port_u16() == Some(own.port()) && (is_here || *site == *own.to_string()) {
        true => {
            Err("the upstream is the gate's own address: give `listen` another port").at("upstream")
        }
        false => Ok(()),
    }
}

fn seconds<const SECONDS: u64>() -> Span {
    Span::from_secs(SECONDS)
}

fn yes() -> bool {
    true
}
