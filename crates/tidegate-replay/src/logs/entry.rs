//! One request of a log, packed into bytes while it waits for its turn.

use std::borrow::Cow;
use std::net::{IpAddr, Ipv6Addr};

use tidegate_core::policy::Need;

use super::scan::{address, unescaped};

/// A made-up header that says that the request had an `Authorization` header, whose value logs hide.
pub(crate) const HAS_PASSWORD: &str = "tidegate-has-password";

const METHOD: u16 = 0;
const TARGET: u16 = 1;
const STATUS: u16 = 2;
const COST: u16 = u16::MAX;
/// Its time, line, file, status, whether it has an address, and that.
const HEAD: usize = 8 + 8 + 2 + 2 + 1 + 16;

/// What to keep of each line. The first three are always kept.
#[derive(Clone)]
pub(crate) struct Wants {
    needs: Vec<Need>,
    /// Whether the method, the target or the host was asked for, and not only kept for examples.
    pub has_reader_of_line: bool,
}

/// The line that is being read.
pub(super) struct Draft {
    pub time: Option<u64>,
    pub peer: Option<IpAddr>,
    status: u16,
    /// For each part, its want's index, its length and its bytes.
    parts: Vec<u8>,
    wants: Wants,
    /// For each want, whether any line has had a place for it.
    pub told: Vec<bool>,
}

pub(crate) struct Entry<'e> {
    pub time: u64,
    pub line: u64,
    pub file: u16,
    pub status: Option<u16>,
    pub peer: Option<IpAddr>,
    parts: &'e [u8],
}

impl Wants {
    pub(crate) fn new(needs: impl IntoIterator<Item = Need>) -> Self {
        let mut wants = vec![Need::Method, Need::Target, Need::Status];
        let mut has_reader_of_line = false;
        for need in needs {
            has_reader_of_line |=
                matches!(need, Need::Method | Need::Target | Need::Host | Need::Status);
            if !wants.contains(&need) && wants.len() < usize::from(COST) {
                wants.push(need);
            }
        }
        Self { needs: wants, has_reader_of_line }
    }

    pub(crate) fn untold<'w>(&'w self, told: &'w [bool]) -> impl Iterator<Item = &'w Need> {
        self.needs.iter().zip(told).filter(|(_, told)| !**told).map(|(need, _)| need)
    }
}

impl Draft {
    pub(super) fn new(wants: Wants) -> Self {
        Self {
            time: None,
            peer: None,
            status: 0,
            parts: Vec::new(),
            told: vec![false; wants.needs.len()],
            wants,
        }
    }

    #[inline]
    pub(super) fn clear(&mut self) {
        (self.time, self.peer, self.status) = (None, None, 0);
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
        self.told[usize::from(STATUS)] = true;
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

    /// Some servers list the peer itself, which forwards nobody.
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

    /// Keeps a value if it is wanted. An empty one, or `-`, says only that the format has the field.
    #[inline]
    pub(super) fn put<V: AsRef<[u8]>>(
        &mut self,
        is_it: impl Fn(&Need) -> bool,
        value: impl FnOnce() -> V,
    ) {
        if let Some(index) = self.wants.needs.iter().position(is_it) {
            self.keep(index as u16, value().as_ref());
        }
    }

    /// Says that the format would have these, if the request had.
    pub(super) fn could_tell(&mut self, is_one: impl Fn(&Need) -> bool) {
        self.wants.needs.iter().zip(&mut self.told).for_each(|(need, told)| *told |= is_one(need));
    }

    #[inline]
    pub(super) fn write(&self, file: u16, line: u64, bytes: &mut Vec<u8>) {
        let address = match self.peer {
            Some(IpAddr::V4(address)) => address.to_ipv6_mapped(),
            Some(IpAddr::V6(address)) => address,
            None => Ipv6Addr::UNSPECIFIED,
        };
        let mut head = [0; 4 + HEAD];
        head[..4].copy_from_slice(&((HEAD + self.parts.len()) as u32).to_le_bytes());
        head[4..12].copy_from_slice(&self.time.unwrap_or(0).to_le_bytes());
        head[12..20].copy_from_slice(&line.to_le_bytes());
        head[20..22].copy_from_slice(&file.to_le_bytes());
        head[22..24].copy_from_slice(&self.status.to_le_bytes());
        head[24] = self.peer.is_some().into();
        head[25..].copy_from_slice(&address.octets());
        bytes.extend_from_slice(&head);
        bytes.extend_from_slice(&self.parts);
    }

    #[inline]
    fn keep(&mut self, want: u16, value: &[u8]) {
        if let Some(told) = self.told.get_mut(usize::from(want)) {
            *told = true;
        }
        if !matches!(value, b"" | b"-") {
            self.parts.extend_from_slice(&want.to_le_bytes());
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
            parts: own,
        })
    }

    /// Each part with what it is; `None` is the cost.
    #[inline]
    pub(crate) fn parts<'w>(
        &self,
        wants: &'w Wants,
    ) -> impl Iterator<Item = (Option<&'w Need>, &'e [u8])> {
        let mut rest = self.parts;
        std::iter::from_fn(move || {
            let (want, length) =
                (u16::from_le_bytes(take(&mut rest)?), u32::from_le_bytes(take(&mut rest)?));
            Some((wants.needs.get(usize::from(want)), rest.split_off(..length as usize)?))
        })
    }

    /// The first value of `need`, as text.
    pub(crate) fn text(&self, wants: &Wants, need: &Need) -> Option<Cow<'e, str>> {
        self.parts(wants)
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

/// nginx writes a header's name with `_`, and others in any case.
#[inline]
fn is_same_name(name: &str, wanted: &str) -> bool {
    let plain = |byte: u8| if byte == b'_' { b'-' } else { byte.to_ascii_lowercase() };
    name.len() == wanted.len() && name.bytes().map(plain).eq(wanted.bytes().map(plain))
}
