//! Builds a policy in code. It becomes the text of a file, so both go through the same checks.

use std::fmt;

use toml::{Table, Value};

/// A policy that is being built in code. It displays as the text of the equivalent policy file.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct PolicyDraft {
    settings: Table,
    rules: Vec<Table>,
}

/// A rule that is being built in code, for a [`PolicyDraft`].
#[derive(Clone, Debug)]
#[must_use]
pub struct RuleDraft(Table);

/// The value of a key in a policy: text, a whole number, a boolean, or a list of them.
#[derive(Clone, Debug)]
pub struct Setting(Value);

impl PolicyDraft {
    /// Creates a policy with no rules, which counts in memory.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a rule.
    pub fn rule(mut self, rule: RuleDraft) -> Self {
        self.rules.push(rule.0);
        self
    }

    /// Makes the policy count in Redis. Nodes with the same `prefix` share their counts.
    pub fn redis(self, url: &str, prefix: &str) -> Self {
        self.set("store.url", url).set("store.prefix", prefix)
    }

    /// Sets any key of a policy file, such as `clients.trusted_proxies`.
    pub fn set(mut self, dotted_key: &str, value: impl Into<Setting>) -> Self {
        set(&mut self.settings, dotted_key, value.into().0);
        self
    }
}

impl RuleDraft {
    /// Creates a rule that counts by client address, with a limit such as `100/1m`.
    pub fn new(name: &str, limit: &str) -> Self {
        Self(Table::new()).set("name", name).set("limit", limit)
    }

    /// Creates a rule that answers every request that it matches with a 403.
    pub fn deny(name: &str) -> Self {
        Self(Table::new()).set("name", name).set("action", "deny")
    }

    /// Counts by this key, such as `attr.user`, or by a list of them.
    pub fn key(self, key: impl Into<Setting>) -> Self {
        self.set("key", key)
    }

    /// Counts only requests to this path, or to any of a list.
    pub fn path(self, path: impl Into<Setting>) -> Self {
        self.set("match.path", path)
    }

    /// Sets any key of a rule, such as `ban` or `failure.status`.
    pub fn set(mut self, dotted_key: &str, value: impl Into<Setting>) -> Self {
        set(&mut self.0, dotted_key, value.into().0);
        self
    }
}

impl fmt::Display for PolicyDraft {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut whole = self.settings.clone();
        whole.insert("rule".into(), self.rules.clone().into());
        whole.fmt(f)
    }
}

/// `${` is kept as it is, and is not expanded as a variable.
impl From<&str> for Setting {
    fn from(text: &str) -> Self {
        Self(text.replace("${", "$${").into())
    }
}

impl From<String> for Setting {
    fn from(text: String) -> Self {
        text.as_str().into()
    }
}

impl From<i64> for Setting {
    fn from(number: i64) -> Self {
        Self(number.into())
    }
}

impl From<bool> for Setting {
    fn from(flag: bool) -> Self {
        Self(flag.into())
    }
}

impl<T: Into<Setting>> From<Vec<T>> for Setting {
    fn from(items: Vec<T>) -> Self {
        Self(Value::Array(items.into_iter().map(|item| item.into().0).collect()))
    }
}

impl<T: Into<Setting>, const N: usize> From<[T; N]> for Setting {
    fn from(items: [T; N]) -> Self {
        Vec::from(items).into()
    }
}

fn set(table: &mut Table, dotted_key: &str, value: Value) {
    let Some((outer, inner)) = dotted_key.split_once('.') else {
        table.insert(dotted_key.into(), value);
        return;
    };
    let mut nested =
        if let Some(Value::Table(nested)) = table.remove(outer) { nested } else { Table::new() };
    set(&mut nested, inner, value);
    table.insert(outer.into(), nested.into());
}
