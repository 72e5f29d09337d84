//! Opening a limiter.

use std::path::Path;
use std::sync::Arc;

use tidegate_core::config::PolicyDraft;
use tidegate_core::policy::{Policy, StoreUrl};

use super::handle::Limiter;
use crate::background::Background;
use crate::clock::Clock;
use crate::engine::Engine;
use crate::entries::AuditEntry;
use crate::error::OpenError;
use crate::files::{load_policy, parse_policy};
use crate::store::{Listener, StoreError, validate_store};

/// A limiter that is not yet open.
#[must_use]
pub struct Builder {
    pub(super) policy: Policy,
    clock: Clock,
    listener: Listener,
    keeps_traffic: bool,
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

    /// Opens a limiter with a policy that is written in code.
    ///
    /// ```
    /// # use tidegate::{Limiter, PolicyDraft, Request, RuleDraft};
    /// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// let policy = PolicyDraft::new()
    ///     .rule(RuleDraft::new("api", "100/1m").key("attr.user").path("/api/**"))
    ///     .rule(RuleDraft::new("login", "5/10m").path("/login").set("failure.status", [401, 403]));
    /// let limiter = Limiter::from_draft(&policy).await?;
    ///
    /// let verdict = limiter.check(&Request::new().path("/api/items").attr("user", "alice")).await?;
    /// assert_eq!(verdict.remaining(), Some(99));
    /// # Ok(()) }
    /// ```
    pub async fn from_draft(draft: &PolicyDraft) -> Result<Self, OpenError> {
        Self::from_toml(&draft.to_string()).await
    }

    /// Prepares a limiter with `policy`.
    pub fn builder(policy: Policy) -> Builder {
        Builder {
            policy,
            clock: Clock::default(),
            listener: Arc::new(|_| {}),
            keeps_traffic: false,
        }
    }
}

impl Builder {
    /// Goes by `clock` instead of the store's own.
    pub fn clock(self, clock: Clock) -> Self {
        Self { clock, ..self }
    }

    /// Calls `listener` for each change that this node makes, so once in the fleet. It must not
    /// block.
    pub fn on_change(self, listener: impl Fn(&AuditEntry) + Send + Sync + 'static) -> Self {
        Self { listener: Arc::new(listener), ..self }
    }

    /// Keeps figures on the traffic in memory too, unless `store.keep_traffic` is false.
    pub fn keep_traffic(self) -> Self {
        Self { keeps_traffic: true, ..self }
    }

    /// Finds what would keep the store from opening, without touching it.
    pub fn validate(&self) -> Result<(), OpenError> {
        validate_store(&self.policy.store)
            .map_err(|cause| open_error(&self.policy.store.url, &cause))
    }

    /// Opens the store, and reads its bans. Redis needs a Tokio runtime, and the limiter opens
    /// even if it does not answer. A `rediss` URL installs rustls's default provider, if there is none.
    pub async fn open(self) -> Result<Limiter, OpenError> {
        let url = self.policy.store.url.clone();
        let engine = Engine::open(self.policy, self.clock, self.listener, self.keeps_traffic).await;
        let engine = engine.map_err(|cause| open_error(&url, &cause))?;
        let background = Background::start(&engine).map_err(|cause| open_error(&url, &cause))?;
        Ok(Limiter { engine, _background: Arc::new(background) })
    }
}

fn open_error(url: &StoreUrl, cause: &StoreError) -> OpenError {
    OpenError::Store { store: url.to_string(), cause: cause.to_string() }
}
