//! The `[shutdown]` table.

use schemars::JsonSchema;
use serde::Deserialize;
use tidegate_core::units::Span;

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

impl Default for ShutdownSettings {
    fn default() -> Self {
        Self { drain: Span::from_secs(2), grace: Span::from_secs(20) }
    }
}
