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
#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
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
    #[inline(always)]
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

    /// Makes `text` the key's only part, if it is short and not empty. Returns whether it has.
    #[inline(always)]
    pub(super) fn set_short_text(&mut self, text: &str) -> bool {
        let is_short = (1..=INLINE_BYTES - 2).contains(&text.len());
        if is_short {
            self.set_short_part(TEXT, text.as_bytes());
        }
        is_short
    }

    /// Makes a client's address, or its `subnet`, the key's only part. Only the bytes of the prefix
    /// are kept, so their number tells which kind it is.
    #[inline(always)]
    pub(super) fn set_address(&mut self, address: IpAddr, subnet: bool) {
        match counted_address(address) {
            IpAddr::V4(address) => {
                self.set_short_part(ADDRESS, &address.octets()[..if subnet { 3 } else { 4 }])
            }
            IpAddr::V6(address) => {
                self.set_short_part(ADDRESS, &address.octets()[..if subnet { 6 } else { 8 }])
            }
        }
    }

    /// Writes the key in place and in whole words. A processor is slow to read a word that it has just
    /// written in pieces, and hashing or moving the key would do that.
    #[inline(always)]
    fn set_short_part(&mut self, tag: u8, bytes: &[u8]) {
        let word_at = |start: usize| first_word(bytes.get(start..).unwrap_or_default());
        let first = u64::from(tag) | (bytes.len() as u64) << 8 | word_at(0) << 16;
        self.0 = SmallVec::inline([0; INLINE_BYTES]);
        let words = self.0.as_chunks_mut().0;
        words[0] = first.to_le_bytes();
        words[1] = word_at(6).to_le_bytes();
        if bytes.len() > 14 {
            words[2] = word_at(14).to_le_bytes();
            words[3] = word_at(22).to_le_bytes();
        }
        self.0.truncate(2 + bytes.len());
    }

    fn push(&mut self, tag: u8, bytes: &[u8]) {
        self.0.extend_from_slice_copy(&[tag, bytes.len() as u8]);
        self.0.extend_from_slice_copy(bytes);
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

    /// Appends a client's address, or its `subnet`.
    pub(super) fn push_address(&mut self, address: IpAddr, subnet: bool) {
        let mut part = Self::default();
        part.set_address(address, subnet);
        self.0.extend_from_slice_copy(part.as_bytes());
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

/// Returns the first eight of `bytes` as a little-endian number, with zeros for any that are missing.
#[inline(always)]
fn first_word(bytes: &[u8]) -> u64 {
    if let Some(word) = bytes.first_chunk() {
        return u64::from_le_bytes(*word);
    }
    // The two ends may overlap, and then agree.
    if let Some((start, end)) = bytes.first_chunk().zip(bytes.last_chunk()) {
        return u64::from(u32::from_le_bytes(*start))
            | u64::from(u32::from_le_bytes(*end)) << (8 * (bytes.len() - 4));
    }
    bytes.iter().rev().fold(0, |word, byte| word << 8 | u64::from(*byte))
}

fn range_of(bytes: &[u8]) -> Option<Range> {
    let mut octets = [0; 16];
    octets.get_mut(..bytes.len())?.copy_from_slice(bytes);
    let address =
        if bytes.len() <= 4 { IpAddr::from(*octets.first_chunk::<4>()?) } else { octets.into() };
    let prefix = bytes.len() as u8 * 8;
    Some(Range::around(address, prefix, prefix))
}
