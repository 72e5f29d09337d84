//! Logs of fields that spaces part: which format a line has, and those of Envoy and AWS ALB.

use std::borrow::Cow;
use std::net::{IpAddr, Ipv4Addr};

use memchr::{memchr, memchr2};
use tidegate_core::policy::Need;
use tidegate_core::request::parse_address;

use super::entry::Draft;
use super::time::Times;
use super::{Unparsed, common};

pub(super) const NO_CLIENT: Unparsed = "it has no client address";
pub(super) const NO_TIME: Unparsed = "it has no time in a known format";

/// The fields of a line. One in quotes may hold spaces, and comes without them.
pub(super) struct Fields<'l>(pub &'l [u8]);

/// Container runtimes put a time, the stream and a flag before each line.
#[inline]
pub(super) fn without_runtime_prefix(line: &[u8]) -> &[u8] {
    let after_time =
        line.get(10).filter(|byte| **byte == b'T').and_then(|_| Some(&line[memchr(b' ', line)?..]));
    after_time
        .and_then(|rest| rest.strip_prefix(b" stdout F ").or(rest.strip_prefix(b" stderr F ")))
        .unwrap_or(line)
}

#[inline]
pub(super) fn parse(line: &[u8], times: &mut Times, draft: &mut Draft) -> Result<(), Unparsed> {
    match line {
        [b'[', b'0'..=b'9', _, _, _, b'-', ..] => envoy(line, times, draft),
        [b'a'..=b'z' | b'A'..=b'Z', ..]
            if Fields(line)
                .nth(1)
                .is_some_and(|time| time.get(10) == Some(&b'T') && time.ends_with(b"Z")) =>
        {
            load_balancer(line, times, draft)
        }
        _ => common::parse(line, times, draft),
    }
}

/// Envoy's default format, and Istio's, which has more fields in the middle and at the end.
fn envoy(line: &[u8], times: &mut Times, draft: &mut Draft) -> Result<(), Unparsed> {
    let fields: Vec<&[u8]> = Fields(line).collect();
    let [time, request, status, rest @ ..] = &fields[..] else { return Err(NO_CLIENT) };
    draft.time = Some(times.read(time.get(1..time.len() - 1).unwrap_or_default()).ok_or(NO_TIME)?);
    let sizes = rest
        .iter()
        .position(|field| field.iter().all(u8::is_ascii_digit) && !field.is_empty())
        .unwrap_or(rest.len());
    let [_, sent, duration, _, forwarded, agent, _, host, more @ ..] = &rest[sizes..] else {
        return Err(NO_CLIENT);
    };
    // The default format has no peer, but Envoy has added that to the list.
    draft.peer = Some(
        more.get(4)
            .and_then(|peer| address(peer))
            .or_else(|| last_address(forwarded))
            .ok_or(NO_CLIENT)?,
    );
    request_line(request, draft);
    draft.status(status);
    draft.duration(duration, 1.0);
    draft.put(|need| *need == Need::Host, || host);
    draft.response_header("content-length", || sent);
    draft.forwarded(forwarded);
    draft.header("user-agent", || unescaped(agent));
    Ok(())
}

fn load_balancer(line: &[u8], times: &mut Times, draft: &mut Draft) -> Result<(), Unparsed> {
    let fields: Vec<&[u8]> = Fields(line).take(14).collect();
    let [_, time, _, client, _, _, duration, _, status, _, _, sent, request, agent] = fields[..]
    else {
        return Err(NO_CLIENT);
    };
    draft.time = Some(times.read(time).ok_or(NO_TIME)?);
    // An IPv6 client has no brackets before its port.
    draft.peer = Some(
        client
            .iter()
            .rposition(|byte| *byte == b':')
            .and_then(|colon| address(&client[..colon]))
            .ok_or(NO_CLIENT)?,
    );
    request_line(request, draft);
    // The target is a whole URL.
    draft.could_tell(|need| *need == Need::Host);
    draft.status(status);
    draft.duration(duration, 1000.0);
    draft.response_header("content-length", || sent);
    draft.header("user-agent", || unescaped(agent));
    Ok(())
}

/// Reads `GET /path HTTP/1.1`. What is not HTTP is a request with no method and no path.
#[inline]
pub(super) fn request_line(line: &[u8], draft: &mut Draft) {
    let is_method = |(method, _): &(&[u8], _)| {
        method.iter().all(|byte| byte.is_ascii_alphabetic() || *byte == b'-')
    };
    let (method, rest) = line
        .iter()
        .position(|byte| *byte == b' ')
        .map(|space| (&line[..space], line[space..].trim_ascii()))
        .filter(is_method)
        .unwrap_or_default();
    let target = rest
        .iter()
        .rposition(|byte| *byte == b' ')
        .map_or(rest, |space| rest[..space].trim_ascii());
    draft.method(method);
    draft.target(&unescaped(target));
}

#[inline]
pub(super) fn address(text: &[u8]) -> Option<IpAddr> {
    dotted_quad(text)
        .or_else(|| parse_address(str::from_utf8(text).ok().filter(|text| text.len() > 1)?))
}

/// Most lines start with one, and this takes a third of the time of the general way.
#[inline]
fn dotted_quad(text: &[u8]) -> Option<IpAddr> {
    let (mut bits, mut octet, mut digits, mut dots) = (0u32, 0, 0, 0);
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

/// Where the first quote is that has no backslash before it.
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

#[inline]
pub(crate) fn lossy(bytes: &[u8]) -> Cow<'_, str> {
    // Checking is much quicker than replacing.
    str::from_utf8(bytes).map_or_else(|_| String::from_utf8_lossy(bytes), Cow::from)
}
