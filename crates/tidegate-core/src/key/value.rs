//! The value of a key, in the form that is stored.

use std::fmt;
use std::net::IpAddr;

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use crate::request::{Range, counted_address, printable};

/// The greatest length of a value that is kept as text. A longer one is kept as a digest.
const LONGEST_VALUE: usize = 200;
const INLINE_BYTES: usize = 32;
const DIGEST_BYTES: usize = 16;
/// How many of a secret's last bytes are kept, so that people can recognize it.
const LONGEST_HINT: usize = 4;

/// The value of a rule's key in one request.
///
/// Each part is encoded as a tag, a length and its bytes. A secret is never kept, only its digest
/// and a hint. Bans store these bytes and counters a digest of them, so the encoding must not
/// change.
#[derive(Clone, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Key(pub(super) SmallVec<u8, INLINE_BYTES>);

/// One part of a key.
pub(super) enum Value<'k> {
    Address(Range),
    Text(&'k [u8]),
    Digest { digest: &'k [u8], hint: &'k [u8] },
}

const ADDRESS: u8 = 1;
const TEXT: u8 = 2;
const DIGEST: u8 = 3;

impl Key {
    /// Returns the encoded key, which differs from that of every other key of its rule.
    #[inline]
    pub fn as_bytes(&self) -> &[u8] {
        &self.0
    }

    /// Returns whether the key is empty, or is only an IPv4 address or subnet.
    #[inline]
    pub(crate) fn follows_from_address(&self) -> bool {
        matches!(self.as_bytes(), [] | [ADDRESS, 3, _, _, _] | [ADDRESS, 4, _, _, _, _])
    }

    pub(crate) fn has_address(&self) -> bool {
        self.values().any(|value| matches!(value, Value::Address(_)))
    }

    #[inline]
    fn push(&mut self, tag: u8, bytes: &[u8]) {
        let mut inline = [0; INLINE_BYTES];
        match inline.get_mut(2..2 + bytes.len()).filter(|_| self.0.is_empty()) {
            // Most keys are one short part, which needs no growing.
            Some(room) => {
                room.copy_from_slice(bytes);
                inline[0] = tag;
                inline[1] = bytes.len() as u8;
                self.0 = SmallVec::inline_with_length(inline, 2 + bytes.len());
            }
            None => {
                self.0.extend_from_slice_copy(&[tag, bytes.len() as u8]);
                self.0.extend_from_slice_copy(bytes);
            }
        }
    }

    /// Appends a text part, as a digest and a hint if it is `secret` or long.
    #[inline]
    pub(super) fn push_text(&mut self, value: &str, secret: bool) {
        if !secret && value.len() <= LONGEST_VALUE {
            return self.push(TEXT, value.as_bytes());
        }
        // The hint is the end, since one issuer's keys start alike. A short value gets a shorter
        // hint.
        let hint =
            &value[value.ceil_char_boundary(value.len() - LONGEST_HINT.min(value.len() / 5))..];
        let digest = blake3::hash(value.as_bytes());
        self.push(DIGEST, &digest.as_bytes()[..DIGEST_BYTES]);
        let length = self.0.len() - DIGEST_BYTES - 1;
        self.0[length] += hint.len() as u8;
        self.0.extend_from_slice_copy(hint.as_bytes());
    }

    /// Appends a client's address or `subnet`. Only the bytes of the prefix are kept, so their
    /// number tells which kind it is.
    #[inline]
    pub(super) fn push_address(&mut self, address: IpAddr, subnet: bool) {
        match counted_address(address) {
            IpAddr::V4(address) => {
                self.push(ADDRESS, &address.octets()[..if subnet { 3 } else { 4 }])
            }
            IpAddr::V6(address) => {
                self.push(ADDRESS, &address.octets()[..if subnet { 6 } else { 8 }])
            }
        }
    }

    pub(super) fn values(&self) -> impl Iterator<Item = Value<'_>> {
        let mut rest = self.as_bytes();
        std::iter::from_fn(move || {
            let ([tag, length], after) = rest.split_first_chunk()?;
            let bytes;
            (bytes, rest) = after.split_at_checked(usize::from(*length))?;
            Some(match *tag {
                ADDRESS => Value::Address(range_of(bytes)?),
                DIGEST => bytes
                    .split_at_checked(DIGEST_BYTES)
                    .map(|(digest, hint)| Value::Digest { digest, hint })?,
                _ => Value::Text(bytes),
            })
        })
    }
}

impl fmt::Debug for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.values().map(|value| value.in_words(false))).finish()
    }
}

impl Value<'_> {
    /// Returns the part for display. A secret is shown as `…`, followed by its last letters if
    /// `with_hint` is set and the secret is long.
    pub(super) fn in_words(&self, with_hint: bool) -> String {
        let text = |bytes| printable(&String::from_utf8_lossy(bytes));
        match self {
            Self::Address(range) => range.to_string(),
            Self::Text(bytes) => text(bytes),
            Self::Digest { hint, .. } if with_hint && hint.len() == LONGEST_HINT => {
                format!("…{}", text(hint))
            }
            Self::Digest { .. } => "…".into(),
        }
    }
}

impl From<Key> for String {
    fn from(key: Key) -> Self {
        hex::encode(key.0)
    }
}

impl TryFrom<String> for Key {
    type Error = hex::FromHexError;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        hex::decode(text).map(|bytes| Self(bytes.into()))
    }
}

fn range_of(bytes: &[u8]) -> Option<Range> {
    let mut octets = [0; 16];
    octets.get_mut(..bytes.len())?.copy_from_slice(bytes);
    let address =
        if bytes.len() <= 4 { IpAddr::from(*octets.first_chunk::<4>()?) } else { octets.into() };
    let prefix = bytes.len() as u8 * 8;
    Some(Range::around(address, prefix, prefix))
}
