//! The `[clients]` table as it is written, and its checks.

use schemars::JsonSchema;
use serde::Deserialize;

use super::address_list::AddressList;
use super::document::Document;
use super::error::{At, ConfigError};
use super::values::Text;
use crate::request::Clients;
use crate::request::names::header_name;

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, expecting = "a [clients] table")]
pub(super) struct ClientsTable {
    /// Peers whose word on the client's address is believed.
    trusted_proxies: AddressList,
    /// The header in which they give it. The default is X-Forwarded-For.
    header: Option<Text>,
    /// Clients that are never limited or banned.
    allow: AddressList,
    /// Clients that are always refused.
    deny: AddressList,
}

impl ClientsTable {
    pub(super) fn build(self, document: &Document<'_>) -> Result<Clients, ConfigError> {
        let header = self.header.map(|name| header_name(&name.0)).transpose().at("header")?;
        Ok(Clients {
            trusted_proxies: self.trusted_proxies.resolve(document).at("trusted_proxies")?,
            header: header.unwrap_or(Clients::default().header),
            allow: self.allow.resolve(document).at("allow")?,
            deny: self.deny.resolve(document).at("deny")?,
        })
    }
}
