//! An exact rate limiter, in memory or across a fleet on Redis.
//!
//! ```
//! use tidegate::{Limiter, Request};
//!
//! #[tokio::main]
//! async fn main() -> Result<(), Box<dyn std::error::Error>> {
//!     let limiter = Limiter::from_toml(
//!         r#"
//!         [[rule]]
//!         name = "per-user"
//!         key = "attr.user"
//!         limit = "3/1m"
//!         "#,
//!     )
//!     .await?;
//!
//!     let request = Request::new().attr("user", "alice");
//!     for _ in 0..3 {
//!         assert!(limiter.check(&request).await?.is_allowed());
//!     }
//!     let fourth = limiter.check(&request).await?;
//!     assert!(!fourth.is_allowed());
//!     println!("try again in {:?}", fourth.retry_after());
//!     Ok(())
//! }
//! ```
//!
//! To share counts between processes, turn on the `redis` feature and add a store to the policy:
//!
//! ```toml
//! [store]
//! url = "redis://127.0.0.1:6379"
//! prefix = "shop"
//! ```

mod background;
mod clock;
mod engine;
mod entries;
mod error;
mod files;
mod fleet;
#[cfg(feature = "tower")]
pub mod http;
mod limiter;
mod operator;
pub mod replay;
#[cfg(test)]
mod simulation;
mod stats;
mod steady_time;
mod store;
pub mod supervise;
#[cfg(feature = "tower")]
pub mod tower;

pub use clock::Clock;
pub use engine::{Attempt, Slots};
pub use entries::{Action, AuditEntry, BanEntry, LimitEntry, Page, Trail};
pub use error::{Error, OpenError};
pub use files::{SystemEnvironment, load_policy, parse_policy};
pub use limiter::{Builder, Health, KeyParts, Limiter, RuleHandle};
pub use operator::{
    AttrEffect, AttrEntry, ClientKey, CounterName, Explanation, Findings, Forgiveness, KeyLimit,
    Operator, OverrideEffect, SignalEntry, SubjectAttrs, Usage,
};
pub use stats::{ClientCount, Latencies, Node, Period, Series, Totals, TrafficView, UpstreamCall};
pub use tidegate_core::config::{PolicyDraft, PolicyError, RuleDraft, Setting};
pub use tidegate_core::decide::{
    Analysis, BodyNeed, InvalidReference, InvalidTicket, KeyAnalysis, Reason, Reference,
    RuleAnalysis, Standing, Ticket, Verdict,
};
pub use tidegate_core::policy::{Ending, Policy, Report};
pub use tidegate_core::request::{Request, RequestError};

#[cfg(doctest)]
#[doc = include_str!("../../../README.md")]
struct Readme;
