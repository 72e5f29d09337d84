//! The `[metrics]` table.

use schemars::JsonSchema;
use serde::Deserialize;

use super::address::{Listen, loopback};

/// The `[metrics]` table.
#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "a [metrics] table")]
#[non_exhaustive]
pub struct MetricsSettings {
    /// Where it listens.
    #[serde(default = "loopback::<9090>")]
    pub listen: Listen,
}
