//! The `[webhook]` table.

use http::Uri;
use schemars::JsonSchema;
use serde::Deserialize;
use tidegate_core::config::{At, ConfigError};
use tidegate_core::policy::Secret;

use super::address::Upstream;
use super::address_error::AddressError;

/// The `[webhook]` table.
#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "a [webhook] table")]
#[non_exhaustive]
pub struct WebhookSettings {
    url: Secret,
    /// What signs each delivery.
    pub secret: Secret,
}

impl WebhookSettings {
    /// Returns the receiver and the whole URL. The URL's path may be a secret.
    pub fn target(&self) -> Result<(Upstream, Uri), AddressError> {
        let url: Uri = self.url.reveal().parse().map_err(|_| AddressError::WebhookUrl)?;
        let origin = url
            .scheme()
            .zip(url.authority())
            .and_then(|(scheme, host)| format!("{scheme}://{host}").parse().ok());
        let origin = origin.filter(|origin| matches!(origin, Upstream::Url { .. }));
        Ok((origin.ok_or(AddressError::WebhookUrl)?, url))
    }

    pub(super) fn checked(self) -> Result<Self, ConfigError> {
        self.target().at("url")?;
        Ok(self)
    }
}
