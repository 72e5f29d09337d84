//! The servers of the `tidegate` program: the reverse proxy, the decision API, Envoy's rate limit
//! service, the admin API with its dashboard, and metrics.
//!
//! A *gate* is one limiter together with the listeners that its policy names.
//!
//! ```no_run
//! use std::path::Path;
//! use tidegate_server::config::Config;
//! use tidegate_server::{RunningGate, StartOptions};
//!
//! # async fn serve() -> Result<(), Box<dyn std::error::Error>> {
//! let file = Path::new("tidegate.toml");
//! let options = StartOptions { policy_file: Some(file), lost_log_lines: || 0 };
//! let gate = RunningGate::start(Config::load(file)?, options).await?;
//! gate.until_stopped().await?;
//! # Ok(())
//! # }
//! ```

mod access_log;
mod address_text;
pub mod admin;
pub mod api;
mod batched_socket;
mod body;
mod capacity;
pub mod config;
mod envoy;
mod file_stamp;
mod gate;
mod guard;
mod http_error;
mod json;
mod listen;
mod local;
mod log_throttle;
mod metrics;
mod openapi;
mod probes;
mod proxy;
mod random;
mod reload;
mod reply;
mod reply_body;
mod running;
mod socket;
mod start_error;
mod tls;
mod upstream;
mod webhook;
mod wording;

pub use access_log::AccessLogError;
pub use http_error::HttpError;
pub use listen::{BindError, Listener};
pub use local::{LocalSite, RequestBody};
pub use random::random_token;
pub use running::{RunningGate, StartOptions, check_proxy_files};
pub use start_error::StartError;
pub use tls::TlsError;
pub use upstream::{FetchError, Upstream};
pub use webhook::WebhookError;
pub use wording::describe_change;
