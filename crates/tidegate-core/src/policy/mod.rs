//! The compiled policy: rules, their matchers and counts, and the store's settings.
//!
//! The [`config`](crate::config) module builds one from a policy file.

mod ban;
mod body_use;
mod compiled;
pub(crate) mod count;
pub(crate) mod failure;
mod index;
pub(crate) mod label;
mod lookup;
pub(crate) mod matcher;
mod needs;
pub(crate) mod read_fields;
mod rule;
mod secret;
mod store;
mod store_url;
pub(crate) mod when;

pub(crate) use ban::{BanPolicy, ScopeKind};
pub use compiled::{Policy, UnknownRule};
pub use failure::{Ending, Report};
pub use needs::Need;
pub use rule::{Delay, RefusalPages, Rule, RuleId};
pub(crate) use rule::{Mode, OnMissing, Throttle};
pub use secret::{EmptySecret, Secret};
pub use store::{OnOutage, StoreSettings, TlsSettings};
pub use store_url::{RedisUrl, Server, StoreUrl, Topology};
