//! Long lists, a page at a time.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// Part of a list.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "{T}Page")]
pub struct Page<T> {
    /// The items on this page.
    pub items: Vec<T>,
    /// What to pass as `after` to get the next page, if there is one.
    pub next: Option<String>,
}

impl<T> Page<T> {
    /// Returns a page of the first `length` of `items`. Each item comes with the cursor from which
    /// the list continues after it.
    pub(crate) fn of(items: impl Iterator<Item = (String, T)>, length: usize) -> Self {
        let (mut cursors, mut items): (Vec<String>, Vec<T>) = items.take(length + 1).unzip();
        let next = (items.len() > length).then(|| cursors.swap_remove(length - 1));
        items.truncate(length);
        Self { items, next }
    }
}
