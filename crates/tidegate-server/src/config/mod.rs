//! The tables of a policy file that say where a gate listens, whom it notifies and how it stops.
//!
//! The doc comments of the table types are the descriptions in the schema, which editors show.

mod address;
mod address_error;
mod admin;
mod api;
mod file;
mod metrics;
mod notes;
mod proxy;
mod settings;
mod shutdown;
mod warnings;
mod webhook;

pub use address::{Listen, Upstream};
pub use address_error::AddressError;
pub use admin::{AdminSettings, AdminUser, Role};
pub use api::ApiSettings;
pub use file::Config;
pub use metrics::MetricsSettings;
pub use notes::notes;
pub use proxy::{ProxySettings, SiteSettings};
pub use settings::ServerSettings;
pub use shutdown::ShutdownSettings;
pub use warnings::warnings;
pub use webhook::WebhookSettings;
