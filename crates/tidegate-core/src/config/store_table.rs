//! The `[store]` table as it is written, and its checks.

use std::path::PathBuf;

use schemars::JsonSchema;
use serde::Deserialize;

use super::document::Document;
use super::error::{At, ConfigError};
use super::value_error::ValueError;
use super::values::choose;
use crate::from_text::deserialize_from_str;
use crate::policy::{OnOutage, Secret, StoreSettings, StoreUrl, TlsSettings, Topology};
use crate::units::{Size, Span};

/// The `[store]` table.
#[derive(Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, expecting = "a [store] table")]
#[schemars(rename = "StoreSettings")]
pub(super) struct StoreTable {
    /// Which store.
    url: StoreUrl,
    /// What starts every Redis key, and names the fleet.
    prefix: String,
    /// How long a decision may wait for Redis.
    timeout: Span,
    /// What becomes of a decision that Redis does not make, unless its rule says otherwise.
    pub on_outage: OnOutage,
    /// A PEM file of authorities to trust for `rediss`, in place of the system's.
    ca: Option<PathBuf>,
    /// The certificate that the gate shows to Redis.
    tls: Option<TlsSettings>,
    /// The ACL user on the sentinels.
    sentinel_user: Option<String>,
    /// The sentinels' password.
    sentinel_password: Option<Secret>,
    /// How many Redis hashes hold the counters, unless Redis already records a number.
    shards: u16,
    /// The memory store's cap.
    max_memory: Size,
    /// Where the memory store keeps what must last, and the program a generated admin token. For a
    /// policy from a file the default is `state` beside it; for one from text, nothing is kept.
    state_dir: Option<PathBuf>,
    /// Whether to keep figures on the traffic, for the dashboard and the metrics. The program does by
    /// default, and so does the library on Redis.
    keep_traffic: Option<bool>,
}

impl Default for StoreTable {
    fn default() -> Self {
        let usual = StoreSettings::default();
        Self {
            url: usual.url,
            prefix: usual.prefix,
            timeout: usual.timeout,
            on_outage: usual.on_outage,
            ca: usual.ca,
            tls: usual.tls,
            sentinel_user: usual.sentinel_user,
            sentinel_password: usual.sentinel_password,
            shards: usual.shards,
            max_memory: usual.max_memory,
            state_dir: usual.state_dir,
            keep_traffic: usual.keep_traffic,
        }
    }
}

impl StoreTable {
    pub(super) fn build(mut self, document: &Document<'_>) -> Result<StoreSettings, ConfigError> {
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
        document.resolve_tls_paths(&mut self.tls, &mut self.ca);
        let allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.:/".contains(&byte);
        if self.prefix.len() > 64 || !self.prefix.bytes().all(allowed) {
            return Err("a prefix is at most 64 letters, digits and `- _ . : /`").at("prefix");
        }
        if !(1..=30_000).contains(&self.timeout.millis()) {
            return Err("the timeout must be from 1ms to 30s").at("timeout");
        }
        if !(1..=StoreSettings::MAX_SHARDS).contains(&self.shards) {
            return Err(format!("shards must be from 1 to {}", StoreSettings::MAX_SHARDS))
                .at("shards");
        }
        if self.max_memory < Size(1 << 20) {
            return Err("max_memory must be at least \"1MiB\"").at("max_memory");
        }
        let state_dir_is_default = self.state_dir.is_none();
        let state_dir = self.state_dir.or(document.file().map(|_| "state".into()));
        Ok(StoreSettings {
            url: self.url,
            prefix: self.prefix,
            timeout: self.timeout,
            on_outage: self.on_outage,
            ca: self.ca,
            tls: self.tls,
            sentinel_user: self.sentinel_user,
            sentinel_password: self.sentinel_password,
            shards: self.shards,
            max_memory: self.max_memory,
            keep_traffic: self.keep_traffic,
            state_dir: state_dir.map(|folder| document.resolve_path(folder)),
            state_dir_is_default,
            needs_state_dir: false,
        })
    }
}

deserialize_from_str!(OnOutage: "\"local\", \"allow\" or \"deny\"");

impl std::str::FromStr for OnOutage {
    type Err = ValueError;

    fn from_str(text: &str) -> Result<Self, ValueError> {
        choose(
            "a way to meet an outage",
            text,
            &[("local", Self::Local), ("allow", Self::Allow), ("deny", Self::Deny)],
        )
    }
}
