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

mod attempt;
mod builder;
mod clock;
mod delay;
mod engine;
mod error;
mod files;
mod heartbeat;
mod ledger;
mod limiter;
mod memory;
mod operator;
mod penalties;
#[cfg(feature = "redis")]
mod redis;
mod rehearsal;
mod state;
mod store;
mod supervise;
#[cfg(feature = "tower")]
pub mod tower;
mod traffic;
mod upkeep;

pub use attempt::{Attempt, Slots};
pub use builder::Builder;
pub use clock::Clock;
pub use error::{Error, OpenError};
pub use files::{SystemEnvironment, load_policy, parse_policy};
pub use heartbeat::{Node, UpstreamCall};
pub use ledger::{Action, AuditEntry, BanEntry, Page, Trail};
pub use limiter::{Health, Limiter};
pub use operator::{
    AttrEffect, AttrEntry, ClientKey, CounterName, Explanation, Findings, Forgiveness, KeyLimit,
    LimitEntry, Operator, OverrideEffect, SignalEntry, SubjectAttrs, Usage,
};
#[doc(hidden)]
pub use rehearsal::{Past, Replay};
#[doc(hidden)]
pub use supervise::{supervise, supervise_thread};
pub use tidegate_core::config::{PolicyDraft, PolicyError, RuleDraft, Setting};
pub use tidegate_core::decide::{
    Analysis, BodyNeed, InvalidTicket, KeyAnalysis, Reason, Reference, RuleAnalysis, Standing,
    Ticket, Verdict,
};
pub use tidegate_core::policy::{Ending, Policy, Report};
pub use tidegate_core::request::{Request, RequestError};
pub use traffic::{ClientCount, Latencies, Period, Series, Totals, TrafficView};

#[cfg(doctest)]
#[doc = include_str!("../../../README.md")]
struct Readme;
