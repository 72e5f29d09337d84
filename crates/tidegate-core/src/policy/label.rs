//! A rule's name, as verdicts show it.

use std::collections::BTreeMap;
use std::sync::{Mutex, PoisonError};

use percent_encoding::{CONTROLS, utf8_percent_encode};

/// A rule's name, as verdicts show it. There is one for each name that a policy has ever had, and it
/// is never freed, so that a verdict can refer to it without a copy or a reference count.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Label {
    pub name: String,
    /// The name as a string in a structured header: in quotes, and percent-encoded outside ASCII.
    pub quoted: String,
}

impl Label {
    /// Returns the label for `name`.
    pub(crate) fn of(name: &str) -> &'static Self {
        static ALL: Mutex<BTreeMap<String, &Label>> = Mutex::new(BTreeMap::new());
        let mut all = ALL.lock().unwrap_or_else(PoisonError::into_inner);
        all.entry(name.into()).or_insert_with(|| {
            let quoted = format!("\"{}\"", in_ascii(name));
            Box::leak(Box::new(Self { name: name.into(), quoted }))
        })
    }
}

/// Returns a rule's name as headers have it: letters outside ASCII are percent-encoded.
pub(crate) fn in_ascii(name: &str) -> String {
    utf8_percent_encode(name, CONTROLS).to_string()
}
