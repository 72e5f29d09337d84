//! All the server's tables together.

use std::path::PathBuf;

use schemars::JsonSchema;
use serde::Deserialize;
use tidegate_core::config::{At, ConfigError, Document};
use tidegate_core::request::Clients;

use super::admin::AdminSettings;
use super::api::ApiSettings;
use super::metrics::MetricsSettings;
use super::proxy::ProxySettings;
use super::shutdown::ShutdownSettings;
use super::webhook::WebhookSettings;

/// The settings of a gate that are not part of its policy.
// The schema describes each table by its own type, so the fields' descriptions are left empty.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct ServerSettings {
    /// The reverse proxy, if there is one.
    #[schemars(description = "")]
    pub proxy: Option<ProxySettings>,
    /// The decision API, if there is one.
    #[schemars(description = "")]
    pub api: Option<ApiSettings>,
    /// Envoy's rate limit service, if there is one.
    #[schemars(description = "")]
    pub envoy: Option<ApiSettings<8083>>,
    /// The admin API, if there is one.
    #[schemars(description = "")]
    pub admin: Option<AdminSettings>,
    /// The listener that serves only metrics, if there is one.
    #[schemars(description = "")]
    pub metrics: Option<MetricsSettings>,
    /// The receiver that is told of bans, if there is one.
    #[schemars(description = "")]
    pub webhook: Option<WebhookSettings>,
    /// How the gate stops.
    #[schemars(description = "")]
    #[serde(default)]
    pub shutdown: ShutdownSettings,
    /// Every file that the policy file names with `@`. A change to one needs a reload.
    #[serde(skip)]
    pub(crate) named_files: Vec<PathBuf>,
}

impl ServerSettings {
    /// Returns whether a gate with these settings would have anything to serve.
    pub fn has_listener(&self) -> bool {
        self.proxy.is_some() || self.api.is_some() || self.envoy.is_some() || self.admin.is_some()
    }

    /// Checks each table, and resolves the paths in it.
    pub(super) fn checked(
        self,
        document: &Document<'_>,
        clients: &Clients,
    ) -> Result<Self, ConfigError> {
        Ok(Self {
            proxy: self
                .proxy
                .map(|proxy| proxy.checked(document, clients))
                .transpose()
                .at("proxy")?,
            api: self.api.map(|api| api.checked(document)).transpose().at("api")?,
            envoy: self.envoy.map(|envoy| envoy.checked(document)).transpose().at("envoy")?,
            admin: self.admin.map(AdminSettings::checked).transpose().at("admin")?,
            webhook: self.webhook.map(WebhookSettings::checked).transpose().at("webhook")?,
            metrics: self.metrics,
            shutdown: self.shutdown,
            named_files: document.files_read(),
        })
    }
}
