//! A compact binary form of one logged request, in which it waits to be sorted.

use std::borrow::Cow;
use std::net::{IpAddr, Ipv6Addr};

use tidegate_core::policy::Need;

use super::gate::Handling;
use super::scan::{address, unescaped};

/// A synthetic header that records that the request had an `Authorization` header, whose value the
/// log hides.
pub(crate) const HAS_PASSWORD: &str = "tidegate-has-password";

const METHOD: u16 = 0;
const TARGET: u16 = 1;
const STATUS: u16 = 2;
const COST: u16 = u16::MAX;
/// The size of an entry's fixed part: time, line, file, status, whether it has an address, the
/// address, the gate's handling and the site's response time.
const HEADER_BYTES: usize = 8 + 8 + 2 + 2 + 1 + 16 + 1 + 4;

/// The fields to keep from each line. The method, the target and the status are always kept.
#[derive(Clone)]
pub(crate) struct WantedFields {
    needs: Vec<Need>,
    /// Whether a rule reads the method, the target, the host or the status. If not, the method and
    /// the target are kept only for the report's examples.
    pub needs_request_line: bool,
}

/// The fields that have been parsed so far from the current line.
pub(super) struct Draft {
    pub time: Option<u64>,
    pub peer: Option<IpAddr>,
    pub handling: Handling,
    pub response_time: u32,
    status: u16,
    /// The kept fields, each encoded as its index in the wanted fields, its length and its bytes.
    parts: Vec<u8>,
    wanted_fields: WantedFields,
    /// For each wanted field, whether the format of any line so far has included it.
    pub present: Vec<bool>,
}

/// One logged request, decoded from the bytes that [`Draft::write`] wrote.
pub(crate) struct Entry<'e> {
    pub time: u64,
    pub line: u64,
    pub file: u16,
    pub status: Option<u16>,
    pub peer: Option<IpAddr>,
    pub handling: Handling,
    /// How many milliseconds the site took to answer. Only the gate's own log tells.
    pub response_time: u32,
    parts: &'e [u8],
}

impl WantedFields {
    pub(crate) fn new(needs: impl IntoIterator<Item = Need>) -> Self {
        let mut wanted_fields = vec![Need::Method, Need::Target, Need::Status];
        let mut needs_request_line = false;
        for need in needs {
            needs_request_line |=
                matches!(need, Need::Method | Need::Target | Need::Host | Need::Status);
            if !wanted_fields.contains(&need) && wanted_fields.len() < usize::from(COST) {
                wanted_fields.push(need);
            }
        }
        Self { needs: wanted_fields, needs_request_line }
    }

    /// Returns the wanted fields that `present` does not mark.
    pub(crate) fn missing<'w>(&'w self, present: &'w [bool]) -> impl Iterator<Item = &'w Need> {
        self.needs.iter().zip(present).filter(|(_, present)| !**present).map(|(need, _)| need)
    }
}

impl Draft {
    pub(super) fn new(wanted_fields: WantedFields) -> Self {
        Self {
            time: None,
            peer: None,
            handling: Handling::Unknown,
            response_time: 0,
            status: 0,
            parts: Vec::new(),
            present: vec![false; wanted_fields.needs.len()],
            wanted_fields,
        }
    }

    #[inline]
    pub(super) fn clear(&mut self) {
        self.time = None;
        self.peer = None;
        self.handling = Handling::Unknown;
        self.response_time = 0;
        self.status = 0;
        self.parts.clear();
    }

    #[inline]
    pub(super) fn method(&mut self, method: &[u8]) {
        self.keep(METHOD, method);
    }

    #[inline]
    pub(super) fn target(&mut self, target: &[u8]) {
        self.keep(TARGET, target);
    }

    /// Records the method and the target from a request line such as `GET /path HTTP/1.1`. A line
    /// that is not HTTP gives a request with neither.
    #[inline]
    pub(super) fn request_line(&mut self, line: &[u8]) {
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
        self.method(method);
        self.target(&unescaped(target));
    }

    #[inline]
    pub(super) fn status(&mut self, status: &[u8]) {
        self.present[usize::from(STATUS)] = true;
        if let [hundreds @ b'1'..=b'5', tens @ b'0'..=b'9', ones @ b'0'..=b'9'] =
            *status.strip_suffix(b".0").unwrap_or(status)
        {
            self.status = [hundreds, tens, ones]
                .into_iter()
                .fold(0, |sum, digit| sum * 10 + u16::from(digit - b'0'));
        }
    }

    pub(super) fn cost(&mut self, cost: &[u8]) {
        self.keep(COST, cost.strip_suffix(b".0").unwrap_or(cost));
    }

    pub(super) fn duration(&mut self, value: &[u8], millis_each: f64) {
        let millis = || {
            Some((str::from_utf8(value).ok()?.parse::<f64>().ok()? * millis_each).round() as u32)
        };
        self.put(
            |need| *need == Need::Duration,
            || millis().map(|millis| millis.to_string()).unwrap_or_default(),
        );
    }

    #[inline]
    pub(super) fn header<V: AsRef<[u8]>>(&mut self, name: &str, value: impl FnOnce() -> V) {
        self.put(|need| matches!(need, Need::Header(wanted) if is_same_name(name, wanted)), value);
    }

    /// Records `X-Forwarded-For`. A list with only the peer, as some servers write, counts as
    /// empty.
    pub(super) fn forwarded(&mut self, list: &[u8]) {
        let list = if address(list) == self.peer { &[] } else { list };
        self.header("x-forwarded-for", || list);
    }

    #[inline]
    pub(super) fn response_header<V: AsRef<[u8]>>(
        &mut self,
        name: &str,
        value: impl FnOnce() -> V,
    ) {
        self.put(
            |need| matches!(need, Need::ResponseHeader(wanted) if is_same_name(name, wanted)),
            value,
        );
    }

    #[inline]
    pub(super) fn attr(&mut self, name: &str, value: &[u8]) {
        self.put(
            |need| matches!(need, Need::Attr(wanted) if *wanted == name.trim().to_lowercase()),
            || value,
        );
    }

    /// Keeps a value if its field is wanted. An empty value, or `-`, only marks the field as
    /// present.
    #[inline]
    pub(super) fn put<V: AsRef<[u8]>>(
        &mut self,
        is_wanted: impl Fn(&Need) -> bool,
        value: impl FnOnce() -> V,
    ) {
        if let Some(index) = self.wanted_fields.needs.iter().position(is_wanted) {
            self.keep(index as u16, value().as_ref());
        }
    }

    /// Marks the matching fields as part of the log's format, even though this line has no value
    /// for them.
    pub(super) fn mark_present(&mut self, matches: impl Fn(&Need) -> bool) {
        for (need, present) in self.wanted_fields.needs.iter().zip(&mut self.present) {
            *present |= matches(need);
        }
    }

    /// Appends the draft to `bytes` as one entry.
    #[inline]
    pub(super) fn write(&self, file: u16, line: u64, bytes: &mut Vec<u8>) {
        let address = match self.peer {
            Some(IpAddr::V4(address)) => address.to_ipv6_mapped(),
            Some(IpAddr::V6(address)) => address,
            None => Ipv6Addr::UNSPECIFIED,
        };
        let mut head = [0; 4 + HEADER_BYTES];
        head[..4].copy_from_slice(&((HEADER_BYTES + self.parts.len()) as u32).to_le_bytes());
        head[4..12].copy_from_slice(&self.time.unwrap_or(0).to_le_bytes());
        head[12..20].copy_from_slice(&line.to_le_bytes());
        head[20..22].copy_from_slice(&file.to_le_bytes());
        head[22..24].copy_from_slice(&self.status.to_le_bytes());
        head[24] = self.peer.is_some().into();
        head[25..41].copy_from_slice(&address.octets());
        head[41] = self.handling as u8;
        head[42..].copy_from_slice(&self.response_time.to_le_bytes());
        bytes.extend_from_slice(&head);
        bytes.extend_from_slice(&self.parts);
    }

    #[inline]
    fn keep(&mut self, field_index: u16, value: &[u8]) {
        if let Some(present) = self.present.get_mut(usize::from(field_index)) {
            *present = true;
        }
        if !matches!(value, b"" | b"-") {
            self.parts.extend_from_slice(&field_index.to_le_bytes());
            self.parts.extend_from_slice(&(value.len() as u32).to_le_bytes());
            self.parts.extend_from_slice(value);
        }
    }
}

impl<'e> Entry<'e> {
    /// Takes the first of the entries that [`Draft::write`] has put in `bytes`.
    #[inline]
    pub(super) fn take(bytes: &mut &'e [u8]) -> Option<Self> {
        let length = u32::from_le_bytes(take(bytes)?);
        let own = &mut bytes.split_off(..length as usize)?;
        Some(Self {
            time: u64::from_le_bytes(take(own)?),
            line: u64::from_le_bytes(take(own)?),
            file: u16::from_le_bytes(take(own)?),
            status: Some(u16::from_le_bytes(take(own)?)).filter(|status| *status > 0),
            peer: (take(own)? == [1]).then_some(Ipv6Addr::from(take::<16>(own)?).to_canonical()),
            handling: Handling::from_index(u8::from_le_bytes(take(own)?))?,
            response_time: u32::from_le_bytes(take(own)?),
            parts: own,
        })
    }

    /// Iterates over the kept fields and their values. A field of `None` is the request's cost.
    #[inline]
    pub(crate) fn parts<'w>(
        &self,
        wanted_fields: &'w WantedFields,
    ) -> impl Iterator<Item = (Option<&'w Need>, &'e [u8])> {
        let mut rest = self.parts;
        std::iter::from_fn(move || {
            let field_index = u16::from_le_bytes(take(&mut rest)?);
            let length = u32::from_le_bytes(take(&mut rest)?);
            Some((
                wanted_fields.needs.get(usize::from(field_index)),
                rest.split_off(..length as usize)?,
            ))
        })
    }

    /// Returns the first value of the field `need`, as text.
    pub(crate) fn text(&self, wanted_fields: &WantedFields, need: &Need) -> Option<Cow<'e, str>> {
        self.parts(wanted_fields)
            .find(|(kind, _)| *kind == Some(need))
            .map(|(_, bytes)| String::from_utf8_lossy(bytes))
    }
}

#[inline]
fn take<const N: usize>(bytes: &mut &[u8]) -> Option<[u8; N]> {
    let (first, rest) = bytes.split_first_chunk()?;
    *bytes = rest;
    Some(*first)
}

/// Compares header names, ignoring case and treating `_` as `-`, since nginx writes them with `_`.
#[inline]
fn is_same_name(name: &str, wanted: &str) -> bool {
    let normalize = |byte: u8| if byte == b'_' { b'-' } else { byte.to_ascii_lowercase() };
    name.len() == wanted.len() && name.bytes().map(normalize).eq(wanted.bytes().map(normalize))
}
