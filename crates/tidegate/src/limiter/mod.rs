//! The limiter, as programs use it.

mod blocking;
mod builder;
mod handle;
mod health;
mod lookups;
mod records;
mod rule_handle;

pub use builder::Builder;
pub use handle::Limiter;
pub use health::Health;
pub use rule_handle::{KeyParts, RuleHandle};
