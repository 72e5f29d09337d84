//! The short code on a refusal, by which support finds what blocks a client.

use std::fmt;
use std::net::Ipv4Addr;
use std::str::FromStr;

/// Crockford's: no two letters look alike.
const ALPHABET: &[u8; 32] = b"0123456789ABCDEFGHJKMNPQRSTVWXYZ";
/// The two are each other's inverse. They spread neighbouring addresses apart, and hide nothing.
const SPREAD: u32 = 0x9e37_79b1;
const GATHER: u32 = 0x0e8b_2f51;

/// A code such as `7K2M-Q9XD`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
// With a tag of one byte, a verdict would be moved in unaligned pieces, which is slow.
#[repr(u64)]
pub enum Reference {
    /// The refusal concerns nothing but this address, so the code spells it and nothing is stored.
    Address(Ipv4Addr),
    /// The store has the client's keys under this number of 50 bits.
    Stored(u64),
}

impl Reference {
    /// The code for keys that have this hash.
    pub fn stored(hash: u64) -> Self {
        Self::Stored(hash >> 14)
    }

    /// Calls `read` with the code as text. Under a flood, formatting it would be too slow.
    #[inline]
    pub fn with_text<T>(&self, read: impl FnOnce(&str) -> T) -> T {
        let (number, length) = match *self {
            Self::Address(address) => (with_check(address.to_bits().wrapping_mul(SPREAD)), 8),
            Self::Stored(number) => (number, 10),
        };
        let mut code = [b'-'; 11];
        for place in 0..length {
            code[place + usize::from(place >= length / 2)] =
                ALPHABET[(number >> (5 * (length - 1 - place))) as usize % 32];
        }
        read(str::from_utf8(&code[..=length]).expect("the alphabet is ASCII"))
    }
}

impl fmt::Display for Reference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.with_text(|code| f.write_str(code))
    }
}

/// Text that is not a reference code.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("this is not a reference code, or it has a wrong letter")]
pub struct InvalidReference;

/// As people read one out: in any case, with any dashes and spaces, and with O for 0 and I or L for 1.
impl FromStr for Reference {
    type Err = InvalidReference;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let digit = |letter: u8| {
            let letter = match letter.to_ascii_uppercase() {
                b'O' => b'0',
                b'I' | b'L' => b'1',
                other => other,
            };
            ALPHABET.iter().position(|known| *known == letter)
        };
        let digits: Option<Vec<usize>> = text
            .bytes()
            .filter(|byte| *byte != b'-' && !byte.is_ascii_whitespace())
            .map(digit)
            .collect();
        let digits = digits.unwrap_or_default();
        let number = digits.iter().fold(0u64, |number, digit| number << 5 | *digit as u64);
        let spread = (number >> 8) as u32;
        match digits.len() {
            8 if with_check(spread) == number => {
                Ok(Self::Address(Ipv4Addr::from_bits(spread.wrapping_mul(GATHER))))
            }
            10 => Ok(Self::Stored(number)),
            _ => Err(InvalidReference),
        }
    }
}

impl serde::Serialize for Reference {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.with_text(|code| serializer.serialize_str(code))
    }
}

/// One wrong letter never gives another client's address.
fn with_check(bits: u32) -> u64 {
    let shifted = u64::from(bits) << 8;
    shifted + (251 - shifted % 251) % 251
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_code_reads_back_however_it_is_typed_and_a_wrong_letter_is_noticed() {
        for reference in [
            Reference::Address([203, 0, 113, 7].into()),
            Reference::Address(0.into()),
            Reference::stored(u64::MAX),
            Reference::stored(1 << 20),
        ] {
            let code = reference.to_string();
            assert_eq!(
                code.to_lowercase().replace('-', " ").replace('0', "o").replace('1', "l").parse(),
                Ok(reference)
            );
        }
        let code =
            Reference::Address([203, 0, 113, 7].into()).to_string().replace('-', "").into_bytes();
        for (place, letter) in (0..8)
            .flat_map(|place| ALPHABET.map(|letter| (place, letter)))
            .filter(|(place, letter)| code[*place] != *letter)
        {
            let mut wrong = code.clone();
            wrong[place] = letter;
            assert!(str::from_utf8(&wrong).unwrap().parse::<Reference>().is_err());
        }
    }
}
