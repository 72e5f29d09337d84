//! The id under which a record is stored.

use std::fmt;
use std::str::FromStr;

use serde::Serialize;

/// Identifies what a record is about, so that a later record on the same thing replaces it.
///
/// Its first bytes name a group, which keeps records of one kind together. The rest is a digest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RecordId(pub(super) [u8; 16]);

impl RecordId {
    pub(crate) fn as_bytes(&self) -> &[u8] {
        &self.0
    }

    /// Returns the id in `group` for the thing that `identity` describes.
    pub(crate) fn of(group: &[u8], identity: &impl Serialize) -> Self {
        let digest = blake3::hash(&serde_json::to_vec(identity).expect("an identity has no maps"));
        let mut id = Self(*digest.as_bytes().first_chunk().expect("a digest has 32 bytes"));
        id.0[..group.len()].copy_from_slice(group);
        id
    }
}

impl fmt::Display for RecordId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&hex::encode(self.0))
    }
}

impl FromStr for RecordId {
    type Err = hex::FromHexError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        hex::FromHex::from_hex(text).map(Self)
    }
}
