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

mod clock;
mod files;
mod limiter;
mod memory;
#[cfg(feature = "redis")]
mod redis;

pub use clock::Clock;
pub use files::{load_policy, parse_policy};
pub use limiter::{Builder, Health, Limiter, OpenError};
pub use tidegate_core::{Policy, PolicyError, Reason, Request, RequestError, Standing, Verdict};
