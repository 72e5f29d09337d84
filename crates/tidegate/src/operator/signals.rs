//! Setting and removing signals: numbers that a `when` can test.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tidegate_core::records::{Record, Signal};
use tidegate_core::time::timestamp;

use super::changes::{Operator, end_time};
use crate::entries::Action;
use crate::error::Error;
use crate::store::Change;

/// A signal that has a value.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct SignalEntry {
    /// The signal's name.
    pub name: String,
    /// The signal's value.
    pub value: f64,
    /// When the value expires, if it does.
    #[schemars(with = "Option<String>")]
    pub ends: Option<Timestamp>,
    /// Whether a `when` of this node's policy tests the signal.
    pub tested: bool,
}

impl Operator<'_> {
    /// Gives a signal a value, for `length` or else until it is replaced. Only its first value, and
    /// one that turns a `when` on or off, is added to the audit trail.
    pub async fn set_signal(
        &self,
        name: &str,
        value: f64,
        length: Option<Duration>,
    ) -> Result<SignalEntry, Error> {
        self.check_reason()?;
        let store = &self.engine.store;
        let name = settable_name(name)?;
        if !value.is_finite() {
            return Err(Error::Invalid("a signal is a finite number".into()));
        }
        store.catch_up().await;
        let now = store.now();
        let earlier = store.replica.read().signal(&name, now).cloned();
        let signal = Signal::new(&name, value, end_time(now, length)?, earlier.as_ref());
        let is_audited = earlier
            .is_none_or(|earlier| self.engine.policy.load().crosses_threshold(&earlier, &signal));
        let entry = is_audited
            .then(|| self.audit_entry(Action::SignalSet, &name, None, Some(value.to_string())));
        let shown = self.signal_entry(&signal);
        store.commit(vec![Change::put(Record::Signal(Arc::new(signal)), u64::MAX, entry)]).await?;
        Ok(shown)
    }

    /// Takes a signal's value away, so that its conditions are false.
    pub async fn unset_signal(&self, name: &str) -> Result<SignalEntry, Error> {
        self.check_reason()?;
        let store = &self.engine.store;
        let name = settable_name(name)?;
        store.catch_up().await;
        let signal =
            store.replica.read().signal(&name, store.now()).map(|signal| self.signal_entry(signal));
        let signal =
            signal.ok_or_else(|| Error::NotFound(format!("the signal {name} has no value")))?;
        let entry = self.audit_entry(Action::SignalUnset, &name, None, None);
        store.commit(vec![Change::remove(Signal::id(&name), entry)]).await?;
        Ok(signal)
    }

    /// Returns `signal` as operators see it.
    pub(crate) fn signal_entry(&self, signal: &Signal) -> SignalEntry {
        let tested = self.engine.policy.load().tests_signal(&signal.name);
        SignalEntry {
            name: signal.name.to_string(),
            value: signal.value,
            ends: signal.ends.map(timestamp),
            tested,
        }
    }
}

/// Parses a signal's name. It fails for a signal that the fleet measures itself.
fn settable_name(name: &str) -> Result<String, Error> {
    let name = Signal::parse_name(name)?;
    if Signal::MEASURED.contains(&name.as_str()) {
        return Err(Error::Invalid(format!("the fleet measures {name} itself")));
    }
    Ok(name.into())
}
