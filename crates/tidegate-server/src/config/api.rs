//! The `[api]` and `[envoy]` tables.

use std::net::IpAddr;

use schemars::JsonSchema;
use serde::Deserialize;
use tidegate_core::config::{AddressList, At, ConfigError, Document};
use tidegate_core::policy::Secret;
use tidegate_core::request::AddressSet;

use super::address::{Listen, loopback};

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

impl<const PORT: u16> ApiSettings<PORT> {
    /// Whether `allow_from` lets `peer` call.
    pub fn admits(&self, peer: IpAddr) -> bool {
        self.callers.as_ref().is_none_or(|callers| callers.contains(peer))
    }

    pub(super) fn checked(mut self, document: &Document<'_>) -> Result<Self, ConfigError> {
        if !self.allow_from.is_empty() {
            self.callers = Some(self.allow_from.resolve(document).at("allow_from")?);
        }
        if !self.listen.0.ip().is_loopback() && self.token.is_none() && self.callers.is_none() {
            let message = "beyond loopback, anyone could spend any client's quota through this \
                           listener: set `token` or `allow_from`";
            return Err(message).at("listen");
        }
        Ok(self)
    }
}
