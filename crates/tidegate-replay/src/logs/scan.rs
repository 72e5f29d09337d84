//! Reads fields, addresses and escapes from the bytes of a line.

use std::borrow::Cow;
use std::net::{IpAddr, Ipv4Addr};

use memchr::{memchr, memchr2};
use tidegate_core::request::parse_address;

/// Iterates over space-separated fields. A quoted field may contain spaces, and loses its quotes.
pub(super) struct Fields<'l>(pub &'l [u8]);

#[inline]
pub(super) fn address(text: &[u8]) -> Option<IpAddr> {
    dotted_quad(text)
        .or_else(|| parse_address(str::from_utf8(text).ok().filter(|text| text.len() > 1)?))
}

/// Parses an IPv4 address in a third of the general parser's time. Most lines start with one.
#[inline]
fn dotted_quad(text: &[u8]) -> Option<IpAddr> {
    let mut bits = 0u32;
    let mut octet = 0;
    let mut digits = 0;
    let mut dots = 0;
    for byte in text {
        match byte {
            b'0'..=b'9' if digits == 0 || (1..=25).contains(&octet) => {
                (octet, digits) = (octet * 10 + u32::from(byte - b'0'), digits + 1)
            }
            b'.' if digits > 0 && octet < 256 => {
                (bits, octet, digits, dots) = (bits << 8 | octet, 0, 0, dots + 1)
            }
            _ => return None,
        }
    }
    (dots == 3 && digits > 0 && octet < 256).then(|| Ipv4Addr::from_bits(bits << 8 | octet).into())
}

pub(super) fn last_address(list: &[u8]) -> Option<IpAddr> {
    address(list.rsplit(|byte| *byte == b',').next()?)
}

/// Undoes the escapes of nginx and Apache.
#[inline]
pub(super) fn unescaped(mut text: &[u8]) -> Cow<'_, [u8]> {
    let mut plain = Vec::new();
    while let Some(slash) = memchr(b'\\', text).filter(|slash| slash + 1 < text.len()) {
        let coded = text.get(slash + 2..slash + 4).and_then(|digits| hex::decode(digits).ok());
        let (byte, length) = match (text[slash + 1], coded.as_deref()) {
            (b'x', Some(&[byte])) => (byte, 4),
            (byte @ (b'"' | b'\\' | b'/'), _) => (byte, 2),
            _ => (b'\\', 1),
        };
        plain.extend(text[..slash].iter().chain([&byte]));
        text = &text[slash + length..];
    }
    if plain.is_empty() { text.into() } else { [&plain, text].concat().into() }
}

/// Returns the position of the first quote that is not escaped with a backslash.
#[inline]
pub(super) fn closing_quote(text: &[u8]) -> Option<usize> {
    let mut at = 0;
    loop {
        at += memchr2(b'"', b'\\', text.get(at..)?)?;
        if text[at] == b'"' {
            return Some(at);
        }
        at += 2;
    }
}

impl<'l> Iterator for Fields<'l> {
    type Item = &'l [u8];

    #[inline]
    fn next(&mut self) -> Option<&'l [u8]> {
        let (text, end) = match self.0.trim_ascii_start() {
            [] => return None,
            [b'"', quoted @ ..] => (quoted, closing_quote(quoted)),
            plain => (plain, plain.iter().position(u8::is_ascii_whitespace)),
        };
        let (field, rest) = text.split_at(end.unwrap_or(text.len()));
        self.0 = rest.get(1..).unwrap_or_default();
        Some(field)
    }
}

/// Like [`String::from_utf8_lossy`], but faster for valid UTF-8.
#[inline]
pub(crate) fn lossy(bytes: &[u8]) -> Cow<'_, str> {
    // Checking is much quicker than replacing.
    str::from_utf8(bytes).map_or_else(|_| String::from_utf8_lossy(bytes), Cow::from)
}
