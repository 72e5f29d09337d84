//! Long lists, a page at a time.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// Part of a list.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "{T}Page")]
pub struct Page<T> {
    /// The items.
    pub items: Vec<T>,
    /// Where the next page starts, if there is one.
    pub next: Option<String>,
}

impl<T> Page<T> {
    /// The first `length` of `items`, each of which comes with its place.
    pub(crate) fn of(items: impl Iterator<Item = (String, T)>, length: usize) -> Self {
        let (mut places, mut items): (Vec<String>, Vec<T>) = items.take(length + 1).unzip();
        let next = (items.len() > length).then(|| places.swap_remove(length - 1));
        items.truncate(length);
        Self { items, next }
    }
}
