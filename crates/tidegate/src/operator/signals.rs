//! Telling the fleet a number.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tidegate_core::records::{Record, Signal};
use tidegate_core::time::timestamp;

use super::changes::{Operator, ends};
use crate::entries::Action;
use crate::error::Error;
use crate::store::Change;

/// A signal.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct SignalEntry {
    /// Its name.
    pub name: String,
    /// Its value.
    pub value: f64,
    /// When it stops having one, if it does.
    #[schemars(with = "Option<String>")]
    pub ends: Option<Timestamp>,
    /// Whether a `when` of this node's policy tests it.
    pub tested: bool,
}

impl Operator<'_> {
    /// Gives a signal a value, for `length` or else until it is replaced. Only its first value, and
    /// one that turns a `when` on or off, joins the audit trail.
    pub async fn set_signal(
        &self,
        name: &str,
        value: f64,
        length: Option<Duration>,
    ) -> Result<SignalEntry, Error> {
        let (store, name) = (&self.engine()?.store, pushed(name)?);
        if !value.is_finite() {
            return Err(Error::Invalid("a signal is a finite number".into()));
        }
        store.catch_up().await;
        let now = store.now();
        let earlier = store.replica.read().signal(&name, now).cloned();
        let signal = Signal::new(&name, value, ends(now, length)?, earlier.as_ref());
        let is_news = earlier
            .is_none_or(|earlier| self.engine.policy.load().crosses_threshold(&earlier, &signal));
        let (entry, shown) = (
            is_news.then(|| self.entry(Action::SignalSet, &name, None, Some(value.to_string()))),
            self.signal_entry(&signal),
        );
        store.commit(vec![Change::put(Record::Signal(Arc::new(signal)), u64::MAX, entry)]).await?;
        Ok(shown)
    }

    /// Takes a signal's value away, so that its conditions are false.
    pub async fn unset_signal(&self, name: &str) -> Result<SignalEntry, Error> {
        let (store, name) = (&self.engine()?.store, pushed(name)?);
        store.catch_up().await;
        let signal =
            store.replica.read().signal(&name, store.now()).map(|signal| self.signal_entry(signal));
        let signal =
            signal.ok_or_else(|| Error::NotFound(format!("the signal {name} has no value")))?;
        store
            .commit(vec![Change::remove(
                Signal::id(&name),
                self.entry(Action::SignalUnset, &name, None, None),
            )])
            .await?;
        Ok(signal)
    }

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

fn pushed(name: &str) -> Result<String, Error> {
    match Signal::parse_name(name)? {
        name if Signal::MEASURED.contains(&name.as_str()) => {
            Err(Error::Invalid(format!("the fleet measures {name} itself")))
        }
        name => Ok(name.into()),
    }
}
