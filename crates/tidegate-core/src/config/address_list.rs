//! Lists of addresses as they are written, which may name files of further addresses.

use super::document::Document;
use super::error::{At, ConfigError};
use super::value_error::ValueError;
use super::values::one_or_many;
use crate::request::{AddressSet, Range};

/// Addresses, ranges and `@file`s of them.
#[derive(Clone, Debug, Default, serde::Deserialize)]
pub struct AddressList(#[serde(deserialize_with = "one_or_many")] Vec<String>);

impl AddressList {
    /// Returns whether the list has no entries.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Parses the entries, and reads the files that they name from beside `document`.
    pub fn resolve(&self, document: &Document<'_>) -> Result<AddressSet, ConfigError> {
        let mut ranges = Vec::new();
        for (index, entry) in self.0.iter().enumerate() {
            match entry.trim().strip_prefix('@') {
                Some(file) => ranges.extend(ranges_in(file, document).at(index)?),
                None => ranges.push(entry.parse().at(index)?),
            }
        }
        Ok(ranges.into_iter().collect())
    }
}

/// Reads a file of ranges. Lines, commas or spaces separate them, and `#` and `;` start a comment.
fn ranges_in(file: &str, document: &Document<'_>) -> Result<Vec<Range>, ValueError> {
    let mut ranges = Vec::new();
    let text = document.read(file)?.replace("\r\n", "\n");
    for (index, line) in text.split(['\n', '\r']).enumerate() {
        let entries = line.split(['#', ';']).next().unwrap_or_default();
        let entries = entries.split(|c: char| c.is_whitespace() || c == ',' || c == '"');
        for entry in entries.filter(|entry| !entry.is_empty()) {
            ranges.push(entry.parse().map_err(|cause| ValueError::RangeInFile {
                file: file.into(),
                line: index + 1,
                cause,
            })?);
        }
    }
    Ok(ranges)
}
