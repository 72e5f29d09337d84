//! The engine: a policy and its store.

use std::fmt;
use std::path::Path;
use std::sync::Arc;

use tidegate_core::policy::StoreUrl;
use tidegate_core::{Outcome, Plan, Policy, PolicyError, Request, RequestError, Verdict};

use crate::memory::MemoryStore;
#[cfg(feature = "redis")]
use crate::redis::RedisStore;
use crate::{Clock, load_policy, parse_policy};

/// Decides requests by a policy. Clones share their counts, so make one and hand it round.
#[derive(Clone)]
pub struct Limiter(Arc<Engine>);

struct Engine {
    policy: Arc<Policy>,
    /// With Redis, it decides when a call fails.
    memory: Arc<MemoryStore>,
    #[cfg(feature = "redis")]
    redis: Option<RedisStore>,
}

/// A limiter that is not yet open.
#[derive(Debug)]
#[must_use]
pub struct Builder {
    policy: Policy,
    clock: Clock,
}

/// How the store is doing.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Health {
    /// Why Redis is not being used, if it should be. The node then counts in its own memory.
    pub outage: Option<String>,
    /// The bytes that the memory store holds.
    pub memory_bytes: usize,
    /// The counters that it holds.
    pub memory_keys: usize,
    /// How many counters it has dropped early to stay under its cap.
    pub evicted: u64,
    /// How many charges have gone to shared counters because none could be dropped.
    pub overflowed: u64,
}

/// Why a limiter does not open. A Redis that cannot be reached is no error: see [`Health`].
#[derive(thiserror::Error)]
#[non_exhaustive]
pub enum OpenError {
    /// The policy does not load.
    #[error(transparent)]
    Policy(#[from] PolicyError),
    /// The store cannot be used as the policy describes it.
    #[error("cannot open the store {store}: {cause}")]
    Store {
        /// Its URL, without a password.
        store: String,
        /// What is wrong.
        cause: String,
    },
}

impl Limiter {
    /// Opens a limiter with the policy in `text`.
    pub async fn from_toml(text: &str) -> Result<Self, OpenError> {
        Self::builder(parse_policy(text)?).open().await
    }

    /// Opens a limiter with the policy in `file`.
    pub async fn from_file(file: impl AsRef<Path>) -> Result<Self, OpenError> {
        Self::builder(load_policy(file)?).open().await
    }

    /// Prepares a limiter with `policy`.
    pub fn builder(policy: Policy) -> Builder {
        Builder { policy, clock: Clock::default() }
    }

    /// Decides `request`. If it passes it is charged to every rule that it matches; if not, or
    /// on an error, to none.
    pub async fn check(&self, request: &Request<'_>) -> Result<Verdict, RequestError> {
        let plan = self.0.policy.plan(request)?;
        let outcome = self.0.apply(&plan).await;
        Ok(plan.verdict(&outcome))
    }

    /// The policy in force.
    pub fn policy(&self) -> Arc<Policy> {
        self.0.policy.clone()
    }

    /// How the store is doing.
    pub fn health(&self) -> Health {
        Health {
            #[cfg(feature = "redis")]
            outage: self.0.redis.as_ref().and_then(RedisStore::outage),
            ..self.0.memory.health()
        }
    }
}

impl Engine {
    #[inline]
    async fn apply(&self, plan: &Plan<'_>) -> Outcome {
        if plan.charges.is_empty() {
            return Outcome::default();
        }
        #[cfg(feature = "redis")]
        if let Some(redis) = &self.redis
            && let Some(outcome) = redis.apply(&plan.charges).await
        {
            return outcome;
        }
        self.memory.apply(&plan.charges)
    }
}

impl Builder {
    /// Goes by `clock` instead of the store's own.
    pub fn clock(self, clock: Clock) -> Self {
        Self { clock, ..self }
    }

    /// Finds what would keep the store from opening, without touching it.
    pub fn validate(&self) -> Result<(), OpenError> {
        let url = &self.policy.store.url;
        let checked = match url {
            StoreUrl::Memory => Ok(()),
            #[cfg(feature = "redis")]
            StoreUrl::Redis(url) => RedisStore::validate(url),
            #[cfg(not(feature = "redis"))]
            StoreUrl::Redis(_) => Err("turn on the `redis` feature of the tidegate crate".into()),
        };
        checked.map_err(|cause| OpenError::store(url, cause))
    }

    /// Opens the store. Redis needs a Tokio runtime, and is given up to two seconds to answer.
    pub async fn open(self) -> Result<Limiter, OpenError> {
        self.validate()?;
        let settings = &self.policy.store;
        let failed = |cause| OpenError::store(&settings.url, cause);
        Ok(Limiter(Arc::new(Engine {
            #[cfg(feature = "redis")]
            redis: match &settings.url {
                StoreUrl::Memory => None,
                StoreUrl::Redis(url) => Some(
                    RedisStore::open(url, settings, self.clock.clone()).await.map_err(failed)?,
                ),
            },
            memory: MemoryStore::open(settings.max_memory.0, self.clock).map_err(failed)?,
            policy: Arc::new(self.policy),
        })))
    }
}

impl OpenError {
    fn store(url: &StoreUrl, cause: String) -> Self {
        Self::Store { store: url.to_string(), cause }
    }
}

impl fmt::Debug for Limiter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Limiter").field("store", &self.0.policy.store.url).finish_non_exhaustive()
    }
}

/// `main` and `unwrap` print this form, so it is the readable one too.
impl fmt::Debug for OpenError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
