//! One rule, by name, for a program that already knows whom it is limiting.

use std::fmt;
use std::sync::Arc;

use arc_swap::Guard;
use smallvec::SmallVec;
use tidegate_core::decide::Verdict;
use tidegate_core::policy::{Policy, Rule, RuleId};

use super::blocking::block_on;
use super::handle::Limiter;
use crate::engine::Caller;
use crate::error::Error;

/// One rule of a [`Limiter`]. It is cheap to clone, and follows [`Limiter::set_policy`].
///
/// ```
/// # use tidegate::Limiter;
/// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// let limiter = Limiter::from_toml("rule = [{ name = 'api', key = 'attr.user', limit = '100/1m' }]").await?;
/// let api = limiter.rule("api")?;
///
/// assert_eq!(api.check_key("alice").await.remaining(), Some(99));
/// assert_eq!(api.check_key_with_cost("alice", 10).await.remaining(), Some(89));
/// # Ok(()) }
/// ```
///
/// A check charges this rule alone, and ignores its `match`. It shares its counters with
/// [`Limiter::check`], and honours the key's bans, overrides and attrs. A ban that covers only one
/// host applies if `host` is a part of the key. If a later policy has no rule of this name, every
/// key passes.
#[derive(Clone)]
pub struct RuleHandle {
    limiter: Limiter,
    name: Arc<str>,
    /// Where the rule was found, and its id. While both are the same, it needs no look-up.
    id: RuleId,
    index: usize,
}

/// The key to check: one text, or a list with a text for each part of the rule's `key`.
///
/// An `ip` or `subnet` part takes an address, and a `cookie` part takes the value as it was sent.
///
/// Text that is not an address counts as an empty value, and surplus values are ignored. All empty
/// values share one counter, unless the rule's `on_missing` skips or denies them.
pub trait KeyParts {
    /// Calls `read` with the value of each part.
    fn with_parts<T>(&self, read: impl FnOnce(&[&str]) -> T) -> T;
}

impl Limiter {
    /// Returns the rule of this name, in any case, for checking keys under it. If the policy has
    /// none, that is [`Error::NotFound`].
    pub fn rule(&self, name: &str) -> Result<RuleHandle, Error> {
        let policy = self.engine.policy.load();
        let rule = policy.find_rule(name)?;
        Ok(RuleHandle {
            limiter: self.clone(),
            name: rule.name().into(),
            index: rule.index(),
            id: rule.id(),
        })
    }
}

impl RuleHandle {
    /// The rule's name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Decides one request of `key`, and charges it if it passes. If the rule awaits the outcome, the
    /// verdict has a ticket to [`report`](Limiter::report). In memory the future is ready at once,
    /// unless the rule has `max_delay` or starts a ban that must reach the disk.
    #[inline(always)]
    pub fn check_key(&self, key: impl KeyParts) -> impl Future<Output = Verdict> {
        self.check(key, None)
    }

    /// Like [`check_key`](Self::check_key), for a request with its own `cost`. Cost 0 looks without charging.
    #[inline(always)]
    pub fn check_key_with_cost(
        &self,
        key: impl KeyParts,
        cost: u64,
    ) -> impl Future<Output = Verdict> {
        self.check(key, Some(cost))
    }

    /// Like [`check_key`](Self::check_key), for a program with no async runtime.
    ///
    /// # Panics
    ///
    /// In an async task, if the limiter can wait: for Redis, for `max_delay`, or for the disk.
    #[inline(always)]
    pub fn check_key_blocking(&self, key: impl KeyParts) -> Verdict {
        self.check_blocking(key, None)
    }

    /// Like [`check_key_blocking`](Self::check_key_blocking), for a request with its own `cost`.
    #[inline(always)]
    pub fn check_key_with_cost_blocking(&self, key: impl KeyParts, cost: u64) -> Verdict {
        self.check_blocking(key, Some(cost))
    }

    /// Checks that a request could have `key`: that it has a value for each part of the rule's key,
    /// and an address for `ip`. If not, [`Error::Invalid`] says what is wrong.
    pub fn validate_key(&self, key: impl KeyParts) -> Result<(), Error> {
        let policy = self.limiter.engine.policy.load();
        let rule = policy.find_rule(&self.name)?;
        Ok(key.with_parts(|values| rule.key().validate_given(values))?)
    }

    #[inline(always)]
    async fn check(&self, key: impl KeyParts, cost: Option<u64>) -> Verdict {
        match self.admit_if_fits(&key, cost) {
            Some(verdict) => verdict,
            None => Box::pin(self.decide(self.limiter.engine.policy.load(), key, cost)).await,
        }
    }

    #[inline(always)]
    fn check_blocking(&self, key: impl KeyParts, cost: Option<u64>) -> Verdict {
        self.admit_if_fits(&key, cost).unwrap_or_else(|| {
            let policy = self.limiter.engine.policy.load();
            let can_wait = !self.limiter.engine.never_waits(&policy);
            block_on(self.decide(policy, key, cost), can_wait)
        })
    }

    #[inline(always)]
    fn admit_if_fits(&self, key: &impl KeyParts, cost: Option<u64>) -> Option<Verdict> {
        let engine = &self.limiter.engine;
        key.with_parts(
            #[inline(always)]
            |values| {
                engine.with_policy(
                    #[inline(always)]
                    |policy| engine.admit_if_fits(policy, self.rule_in(policy)?, values, cost),
                )
            },
        )
    }

    async fn decide(
        &self,
        policy: Guard<Arc<Policy>>,
        key: impl KeyParts,
        cost: Option<u64>,
    ) -> Verdict {
        let deciding = self.limiter.engine.decide_planned_by(
            move |plan, policy, context| {
                if let Some(rule) = self.rule_in(policy) {
                    key.with_parts(|values| plan.fill_for_key(policy, rule, values, cost, context));
                }
            },
            policy,
            Caller::ReportsByTicket,
            |_| {},
        );
        deciding
            .await
            .expect("a key has one value for each part and no body, so it is never malformed")
    }

    #[inline(always)]
    fn rule_in<'p>(&self, policy: &'p Policy) -> Option<&'p Rule> {
        match policy.rules().get(self.index) {
            Some(rule) if rule.id() == self.id => Some(rule),
            _ => policy.rule(&self.name),
        }
    }
}

impl fmt::Debug for RuleHandle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RuleHandle").field("name", &self.name).finish_non_exhaustive()
    }
}

impl KeyParts for str {
    #[inline(always)]
    fn with_parts<T>(&self, read: impl FnOnce(&[&str]) -> T) -> T {
        read(&[self])
    }
}

impl KeyParts for String {
    #[inline(always)]
    fn with_parts<T>(&self, read: impl FnOnce(&[&str]) -> T) -> T {
        read(&[self])
    }
}

impl<S: AsRef<str>> KeyParts for [S] {
    #[inline(always)]
    fn with_parts<T>(&self, read: impl FnOnce(&[&str]) -> T) -> T {
        read(&self.iter().map(S::as_ref).collect::<SmallVec<&str, 4>>())
    }
}

impl<S: AsRef<str>, const N: usize> KeyParts for [S; N] {
    #[inline(always)]
    fn with_parts<T>(&self, read: impl FnOnce(&[&str]) -> T) -> T {
        read(&self.each_ref().map(S::as_ref))
    }
}

impl<S: AsRef<str>> KeyParts for Vec<S> {
    #[inline(always)]
    fn with_parts<T>(&self, read: impl FnOnce(&[&str]) -> T) -> T {
        self.as_slice().with_parts(read)
    }
}

impl<K: KeyParts + ?Sized> KeyParts for &K {
    #[inline(always)]
    fn with_parts<T>(&self, read: impl FnOnce(&[&str]) -> T) -> T {
        (**self).with_parts(read)
    }
}
