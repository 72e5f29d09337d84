//! The wanted fields that a scan has found, and the limits on how much of them is kept.

use crate::request::conventions::{ANY_METHOD, METHOD_FIELD};
use crate::request::error::RequestError;
use crate::request::names::is_field_at;

/// How long the values of one wanted field may be, together.
pub(super) const MAX_VALUE_BYTES: usize = 64 << 10;

/// How many different values one wanted field may have.
pub(super) const MAX_FIELD_VALUES: usize = 256;

/// How many chunks of a body may bring new values of one field. After each, the request is decided
/// again.
pub(super) const MAX_CHUNKS: usize = 8;

/// How long the values of `_method` may be, together.
const MAX_METHODS: usize = 64;

/// A field to look for.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct WantedField {
    /// The field's folded name.
    pub name: String,
    /// Whether a refusing rule depends on it, so that a body which may hide it is an error.
    pub is_required: bool,
}

/// A name and a value that a [`FieldScanner`](super::FieldScanner) found in a body.
#[derive(Clone, Debug, PartialEq)]
pub struct Field {
    /// The folded name under which it was wanted.
    pub(crate) name: String,
    pub(crate) value: String,
}

/// The results of a scan, to which the scanner of each format adds.
#[derive(Debug)]
pub(super) struct Found {
    wanted: Vec<(WantedField, Tally)>,
    pub fields: Vec<Field>,
    /// The number of the chunk that is being scanned, from 1.
    pub chunk: usize,
    pub error: Option<RequestError>,
}

/// How much has been kept of one wanted field.
#[derive(Clone, Copy, Debug, Default)]
struct Tally {
    values: usize,
    bytes: usize,
    chunks: usize,
    last_chunk: usize,
}

impl Found {
    pub(super) fn new(wanted: &[WantedField]) -> Self {
        let wanted = wanted.iter().map(|field| (field.clone(), Tally::default())).collect();
        Self { wanted, fields: Vec::new(), chunk: 0, error: None }
    }

    /// Keeps a field if it is wanted. `value` returns `None` if the value is too long or
    /// unreadable.
    pub(super) fn add(&mut self, name: &str, value: impl Fn() -> Option<String>) {
        for index in 0..self.wanted.len() {
            if is_field_at(name, &[&self.wanted[index].0.name])
                && !value().is_some_and(|value| self.keep(index, value))
            {
                self.lose(
                    index,
                    "it is too long, too often repeated, or encoded in an unusual way",
                );
            }
        }
    }

    /// Keeps a value of the wanted field at `index`. Returns false if there is no room for it.
    fn keep(&mut self, index: usize, value: String) -> bool {
        let (wanted, kept) = &mut self.wanted[index];
        let field = Field { name: wanted.name.clone(), value };
        if self.fields.contains(&field) {
            return true;
        }
        let tally = Tally {
            values: kept.values + 1,
            bytes: kept.bytes + field.value.len(),
            chunks: kept.chunks + usize::from(kept.last_chunk != self.chunk),
            last_chunk: self.chunk,
        };
        let max_bytes = if wanted.name == METHOD_FIELD { MAX_METHODS } else { MAX_VALUE_BYTES };
        let fits = tally.values <= MAX_FIELD_VALUES
            && tally.bytes <= max_bytes
            && tally.chunks <= MAX_CHUNKS;
        if fits {
            *kept = tally;
            self.fields.push(field);
        }
        fits
    }

    /// Notes that the wanted field at `index` may have a value that has not been kept.
    fn lose(&mut self, index: usize, cause: &'static str) {
        let WantedField { name, is_required } = &self.wanted[index].0;
        if name == METHOD_FIELD {
            let any = Field { name: name.clone(), value: ANY_METHOD.into() };
            if !self.fields.contains(&any) {
                self.fields.push(any);
            }
        } else if *is_required {
            self.error = Some(RequestError::HiddenField { field: name.clone(), cause });
        }
    }

    /// Notes that the body could hide any field.
    pub(super) fn fail(&mut self, cause: &'static str) {
        for index in 0..self.wanted.len() {
            self.lose(index, cause);
        }
    }
}
