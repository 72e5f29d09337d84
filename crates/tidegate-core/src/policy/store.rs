//! The settings of the store.

use std::path::PathBuf;

use schemars::JsonSchema;
use serde::Deserialize;

use super::secret::Secret;
use super::store_url::StoreUrl;
use crate::units::{Size, Span};

/// Where and how usage is counted: the policy's `[store]` table.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct StoreSettings {
    /// The store to count in.
    pub url: StoreUrl,
    /// The text that starts every Redis key. Nodes with the same prefix form one fleet.
    pub prefix: String,
    /// How long a decision may wait for Redis.
    pub timeout: Span,
    /// What happens to a request when Redis does not answer, unless its rule says otherwise.
    pub on_outage: OnOutage,
    /// A PEM file of authorities to trust for `rediss`, in place of the system's.
    pub ca: Option<PathBuf>,
    /// The client certificate to present to Redis.
    pub tls: Option<TlsSettings>,
    /// The ACL user on the sentinels.
    pub sentinel_user: Option<String>,
    /// The sentinels' password.
    pub sentinel_password: Option<Secret>,
    /// How many Redis hashes the counters are spread over, unless Redis already records a number.
    pub shards: u16,
    /// The most memory that the memory store may use.
    pub max_memory: Size,
    /// Whether to keep traffic statistics for the dashboard and the metrics. By default the program
    /// keeps them, and the library does so only on Redis.
    pub keep_traffic: Option<bool>,
    /// The state folder, in which the memory store saves what must outlast a restart. For a policy
    /// from a file the default is `state` beside that file. A policy from text has no default.
    pub state_dir: Option<PathBuf>,
    /// Whether `state_dir` was left out of the policy.
    pub state_dir_is_default: bool,
    /// Whether opening the memory store must fail if the default state folder cannot be used.
    ///
    /// Without this, a policy in which no rule bans runs on without the folder. Set it when
    /// operators can store records, which would otherwise be lost at a restart.
    pub needs_state_dir: bool,
}

/// What happens to a request when Redis does not answer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OnOutage {
    /// The node enforces its share of the limit.
    Local,
    /// The request passes.
    Allow,
    /// The request gets a 503.
    Deny,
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

impl StoreSettings {
    /// The greatest value of [`shards`](Self::shards).
    pub const MAX_SHARDS: u16 = 1024;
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
            needs_state_dir: false,
        }
    }
}
