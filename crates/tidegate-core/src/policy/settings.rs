//! The tables of a policy that are not rules.

use std::net::IpAddr;
use std::path::PathBuf;

use schemars::JsonSchema;
use serde::Deserialize;

use super::Context;
use super::error::{At, ConfigError};
use super::store_url::{StoreUrl, Topology};
use super::values::deserialize_from_str;
use super::values::{AddressList, Listen, Secret, choose};
use crate::request::AddressSet;
use crate::units::{Size, Span};

/// The `[store]` table.
#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, expecting = "a [store] table")]
#[non_exhaustive]
pub struct StoreSettings {
    /// Which store.
    pub url: StoreUrl,
    /// What starts every Redis key, and names the fleet.
    pub prefix: String,
    /// How long a decision may wait for Redis.
    pub timeout: Span,
    /// What becomes of a decision that Redis does not make, unless its rule says otherwise.
    pub on_outage: OnOutage,
    /// A PEM file of authorities to trust for `rediss`, in place of the system's.
    pub ca: Option<PathBuf>,
    /// The certificate that the gate shows to Redis.
    pub tls: Option<TlsSettings>,
    /// The ACL user on the sentinels.
    pub sentinel_user: Option<String>,
    /// The sentinels' password.
    pub sentinel_password: Option<Secret>,
    /// How many Redis hashes hold the counters, unless Redis already records a number.
    pub shards: u16,
    /// The memory store's cap.
    pub max_memory: Size,
    /// Where the memory store keeps what must last, and the program a generated admin token. For a
    /// policy from a file the default is `state` beside it; for one from text, nothing is kept.
    pub state_dir: Option<PathBuf>,
    /// Whether to keep figures on the traffic, for the dashboard and the metrics. The program does by
    /// default, and so does the library on Redis.
    pub keep_traffic: Option<bool>,
    /// Whether `state_dir` is that default.
    #[serde(skip)]
    pub state_dir_is_default: bool,
}

/// What becomes of a decision that Redis does not make.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OnOutage {
    /// The node enforces its share of the limit.
    Local,
    /// The request passes.
    Allow,
    /// The request gets a 503.
    Deny,
}

deserialize_from_str!(OnOutage: "\"local\", \"allow\" or \"deny\"");

impl std::str::FromStr for OnOutage {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        choose(
            "a way to meet an outage",
            text,
            &[("local", Self::Local), ("allow", Self::Allow), ("deny", Self::Deny)],
        )
    }
}

/// PEM files of a certificate and its key.
#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "a table with `cert` and `key`")]
#[non_exhaustive]
pub struct TlsSettings {
    /// The certificate chain.
    pub cert: PathBuf,
    /// Its private key.
    pub key: PathBuf,
}

/// The `[api]` table or, with its own default port, the `[envoy]` table.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "a listener's table")]
#[non_exhaustive]
pub struct ApiSettings<const PORT: u16 = 8081> {
    /// Where it listens.
    #[serde(default = "loopback::<PORT>")]
    pub listen: Listen,
    /// The bearer token that callers must send, if any.
    pub token: Option<Secret>,
    /// The only addresses that may call, if any are given.
    #[serde(default)]
    allow_from: AddressList,
    #[serde(skip)]
    callers: Option<AddressSet>,
}

/// The `[metrics]` table.
#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "a [metrics] table")]
#[non_exhaustive]
pub struct MetricsSettings {
    /// Where it listens.
    #[serde(default = "loopback::<9090>")]
    pub listen: Listen,
}

/// The `[shutdown]` table.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, expecting = "a [shutdown] table")]
#[non_exhaustive]
pub struct ShutdownSettings {
    /// How long new requests are still served after SIGTERM, while `/readyz` fails.
    pub drain: Span,
    /// How long requests in flight then have to finish.
    pub grace: Span,
}

impl StoreSettings {
    /// The most shards.
    pub const MAX_SHARDS: u16 = 1024;

    pub(super) fn checked(mut self, context: &Context<'_>) -> Result<Self, ConfigError> {
        self.state_dir_is_default = self.state_dir.is_none();
        self.state_dir = self
            .state_dir
            .or(context.file.map(|_| "state".into()))
            .map(|folder| context.path(folder));
        if self.url != StoreUrl::Memory && self.prefix.is_empty() {
            let message = "a Redis store needs a `prefix`, such as \"shop\": it starts every key, \
                           and nodes with the same prefix share their counts";
            return Err(message).at("url");
        }
        let url = if let StoreUrl::Redis(url) = &self.url { Some(url) } else { None };
        if (self.ca.is_some() || self.tls.is_some()) && !url.is_some_and(|url| url.tls) {
            return Err("`ca` and `tls` need a URL that starts with rediss").at("url");
        }
        let has_sentinels = url.is_some_and(|url| matches!(url.topology, Topology::Sentinel(_)));
        if (self.sentinel_user.is_some() || self.sentinel_password.is_some()) && !has_sentinels {
            return Err("`sentinel_user` and `sentinel_password` need a redis+sentinel URL")
                .at("url");
        }
        context.resolve(&mut self.tls, &mut self.ca);
        let allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.:/".contains(&byte);
        if self.prefix.len() > 64 || !self.prefix.bytes().all(allowed) {
            return Err("a prefix is at most 64 letters, digits and `- _ . : /`").at("prefix");
        }
        if !(1..=30_000).contains(&self.timeout.millis()) {
            return Err("the timeout must be from 1ms to 30s").at("timeout");
        }
        if !(1..=Self::MAX_SHARDS).contains(&self.shards) {
            return Err(format!("shards must be from 1 to {}", Self::MAX_SHARDS)).at("shards");
        }
        if self.max_memory < one_mebibyte() {
            return Err("max_memory must be at least \"1MiB\"").at("max_memory");
        }
        Ok(self)
    }
}

impl Default for StoreSettings {
    fn default() -> Self {
        Self {
            url: StoreUrl::Memory,
            prefix: String::new(),
            timeout: Span::from_millis(100),
            on_outage: OnOutage::Local,
            ca: None,
            tls: None,
            sentinel_user: None,
            sentinel_password: None,
            shards: 16,
            max_memory: Size(256 << 20),
            state_dir: None,
            keep_traffic: None,
            state_dir_is_default: false,
        }
    }
}

impl<const PORT: u16> ApiSettings<PORT> {
    /// Whether `allow_from` lets `peer` call.
    pub fn admits(&self, peer: IpAddr) -> bool {
        self.callers.as_ref().is_none_or(|callers| callers.contains(peer))
    }

    pub(super) fn checked(mut self, context: &Context<'_>) -> Result<Self, ConfigError> {
        if !self.allow_from.is_empty() {
            self.callers = Some(self.allow_from.resolve(context).at("allow_from")?);
        }
        if !self.listen.0.ip().is_loopback() && self.token.is_none() && self.callers.is_none() {
            let message = "beyond loopback, anyone could spend any client's quota through this \
                           listener: set `token` or `allow_from`";
            return Err(message).at("listen");
        }
        Ok(self)
    }
}

impl Default for ShutdownSettings {
    fn default() -> Self {
        Self { drain: Span::from_secs(2), grace: Span::from_secs(20) }
    }
}

impl Context<'_> {
    pub(super) fn resolve(
        &self,
        identity: &mut Option<TlsSettings>,
        authorities: &mut Option<PathBuf>,
    ) {
        for path in
            identity.iter_mut().flat_map(|tls| [&mut tls.cert, &mut tls.key]).chain(authorities)
        {
            *path = self.path(&path);
        }
    }
}

pub(super) fn loopback<const PORT: u16>() -> Listen {
    Listen(([127, 0, 0, 1], PORT).into())
}

pub(super) fn one_mebibyte() -> Size {
    Size(1 << 20)
}
