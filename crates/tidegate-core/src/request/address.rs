//! Addresses, ranges of them, and who the client is behind proxies.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::str::FromStr;

use http::{HeaderMap, HeaderName, header};
use ipnet::IpNet;

/// The policy's `[clients]` table.
#[derive(Clone, Debug)]
pub struct Clients {
    /// Peers whose word on the client's address is believed.
    pub trusted_proxies: AddressSet,
    /// The header in which they give it.
    pub header: HeaderName,
    /// Clients that are never limited or banned.
    pub allow: AddressSet,
    /// Clients that are always refused.
    pub deny: AddressSet,
}

/// Which list a client is on.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Listing {
    Allowed,
    Denied,
    Neither,
}

/// An address or a CIDR range. IPv4-mapped ones are IPv4.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Range(IpNet);

/// Ranges of addresses, merged and sorted so that a look-up is a binary search.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct AddressSet {
    v4: Vec<(u32, u32)>,
    v6: Vec<(u128, u128)>,
    ranges: Vec<Range>,
}

/// CloudFront's header, in which a port always follows the address, with no brackets round IPv6.
const CLOUDFRONT_HEADER: &str = "cloudfront-viewer-address";

/// The address under which a client counts: the IPv4 address inside a NAT64, 6to4 or Teredo
/// address, and otherwise `address` itself.
#[inline]
pub fn counted_address(address: IpAddr) -> IpAddr {
    match address {
        IpAddr::V4(_) => address,
        IpAddr::V6(v6) => embedded_ipv4(v6).map_or(address, IpAddr::V4),
    }
}

fn embedded_ipv4(address: Ipv6Addr) -> Option<Ipv4Addr> {
    let bits = address.to_bits();
    // Nothing proves that a tunnel's private address is one of this network's.
    let public = |bits: u32| {
        let inner = Ipv4Addr::from_bits(bits);
        let is_shared = matches!(inner.octets(), [0, ..] | [100, 64..128, ..]);
        let is_local = inner.is_private() || inner.is_loopback() || inner.is_link_local();
        (!is_shared && !is_local).then_some(inner)
    };
    match address.segments() {
        // IPv4-mapped and IPv4-translated; then NAT64's well-known and local-use prefixes.
        [0, 0, 0, 0, 0, 0xffff, ..] | [0, 0, 0, 0, 0xffff, 0, ..] => Some((bits as u32).into()),
        [0x64, 0xff9b, 0, 0, 0, 0, ..] | [0x64, 0xff9b, 1, _, 0, 0, ..] => {
            Some((bits as u32).into())
        }
        // 6to4, which gives the owner of one IPv4 address 65,536 networks.
        [0x2002, ..] => public((bits >> 80) as u32),
        // Teredo, in which all the clients of one server share a network.
        [0x2001, 0, ..] => public(!(bits as u32)),
        _ => None,
    }
}

/// Reads an address as proxies write it: perhaps with a port, brackets, quotes or a zone.
pub fn parse_address(text: &str) -> Option<IpAddr> {
    if let Ok(plain) = text.parse::<Ipv4Addr>() {
        return Some(plain.into());
    }
    let text = text.trim().trim_matches('"');
    let is_port = |port: &str| port.parse::<u16>().is_ok() || port.starts_with('_');
    let bare = match text.strip_prefix('[') {
        Some(rest) => {
            let (address, after) = rest.split_once(']')?;
            (after.is_empty() || is_port(after.strip_prefix(':')?)).then_some(address)?
        }
        None => match text.split_once(':') {
            Some((address, port)) if address.contains('.') && is_port(port) => address,
            // A ninth group can only be a port.
            _ if text.matches(':').count() == 8 && !text.contains("::") => without_port(text)?,
            _ => text,
        },
    };
    let bare = bare.split_once('%').map_or(bare, |(address, _zone)| address);
    bare.parse::<IpAddr>().ok().map(|address| address.to_canonical())
}

fn without_port(text: &str) -> Option<&str> {
    text.rsplit_once(':')
        .filter(|(_, port)| port.parse::<u16>().is_ok())
        .map(|(address, _)| address)
}

impl Clients {
    /// The client behind `peer`: the last forwarded address that is not a trusted proxy's.
    #[inline]
    pub fn client(&self, peer: IpAddr, headers: Option<&HeaderMap>) -> IpAddr {
        self.search(peer, headers).0
    }

    /// Returns the client and, if the search ended at an entry that is no address, that entry.
    #[inline]
    pub(crate) fn search<'h>(
        &self,
        peer: IpAddr,
        headers: Option<&'h HeaderMap>,
    ) -> (IpAddr, Option<&'h [u8]>) {
        let peer = peer.to_canonical();
        match headers {
            Some(headers) if self.trusted_proxies.contains(peer) => self.forwarded(peer, headers),
            _ => (peer, None),
        }
    }

    /// Whether the allow list decides for this client.
    pub fn allows(&self, client: IpAddr) -> bool {
        self.listing(Some(client)) == Listing::Allowed
    }

    /// An address of a trusted proxy for which the deny list decides, if there is one.
    pub(crate) fn denied_proxy(&self) -> Option<IpAddr> {
        // Where two ranges overlap, the first address of one of them is in both.
        let starts =
            self.trusted_proxies.ranges.iter().chain(&self.deny.ranges).map(|range| range.first());
        starts
            .filter(|address| self.trusted_proxies.contains(*address))
            .find(|address| self.denies(*address))
    }

    /// Whether the deny list decides for this client.
    pub fn denies(&self, client: IpAddr) -> bool {
        self.listing(Some(client)) == Listing::Denied
    }

    pub(crate) fn is_trusted(&self, client: Option<IpAddr>) -> bool {
        client.is_some_and(|client| self.trusted_proxies.contains(client))
    }

    /// On both lists, the narrower range decides, so that either can carve a hole in the other.
    #[inline]
    pub(crate) fn listing(&self, client: Option<IpAddr>) -> Listing {
        let Some(client) = client else { return Listing::Neither };
        match (self.allow.contains(client), self.deny.contains(client)) {
            (false, false) => Listing::Neither,
            (true, true) if self.deny.narrowest(client) > self.allow.narrowest(client) => {
                Listing::Denied
            }
            (true, _) => Listing::Allowed,
            (false, true) => Listing::Denied,
        }
    }

    fn forwarded<'h>(&self, peer: IpAddr, headers: &'h HeaderMap) -> (IpAddr, Option<&'h [u8]>) {
        let lines = headers.get_all(&self.header).iter().rev();
        let entries = lines.flat_map(|line| line.as_bytes().rsplit(|byte| *byte == b','));
        let mut nearest = peer;
        for entry in entries.filter(|entry| !entry.trim_ascii().is_empty()) {
            // What stands before an unreadable entry may be the client's own invention.
            let Some(address) = self.address_in(entry) else { return (nearest, Some(entry)) };
            nearest = address;
            if !self.trusted_proxies.contains(address) {
                break;
            }
        }
        (nearest, None)
    }

    fn address_in(&self, entry: &[u8]) -> Option<IpAddr> {
        let entry = str::from_utf8(entry).ok()?;
        if self.header == CLOUDFRONT_HEADER {
            return without_port(entry.trim())
                .and_then(parse_address)
                .or_else(|| parse_address(entry));
        }
        if self.header != header::FORWARDED {
            return parse_address(entry);
        }
        let mut pairs = entry.split(';').filter_map(|pair| pair.split_once('='));
        parse_address(pairs.find(|(name, _)| name.trim().eq_ignore_ascii_case("for"))?.1)
    }
}

impl Default for Clients {
    fn default() -> Self {
        let header = HeaderName::from_static("x-forwarded-for");
        let none = AddressSet::default;
        Self { trusted_proxies: none(), header, allow: none(), deny: none() }
    }
}

impl Range {
    /// The range of `prefix_v4` or `prefix_v6` leading bits that holds `address`.
    #[inline]
    pub fn around(address: IpAddr, prefix_v4: u8, prefix_v6: u8) -> Self {
        let prefix = if address.is_ipv4() { prefix_v4.min(32) } else { prefix_v6.min(128) };
        Self(IpNet::new_assert(address, prefix).trunc())
    }

    /// What counts as one client: an IPv4 address, or an IPv6 /64.
    #[inline]
    pub fn of_client(address: IpAddr) -> Self {
        Self::around(counted_address(address), 32, 64)
    }

    /// The first address.
    #[inline]
    pub fn first(self) -> IpAddr {
        self.0.addr()
    }

    /// How many leading bits are fixed.
    #[inline]
    pub fn prefix(self) -> u8 {
        self.0.prefix_len()
    }
}

impl FromStr for Range {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim();
        let net = text.parse::<IpNet>().or_else(|_| text.parse::<IpAddr>().map(IpNet::from));
        let net = net.map_err(|_| {
            format!("{text:?} is not an address or a range such as \"203.0.113.0/24\"")
        })?;
        let (address, prefix) = (net.addr(), net.prefix_len());
        let mapped = address.is_ipv6() && address.to_canonical().is_ipv4() && prefix >= 96;
        Ok(match mapped {
            true => Self::around(address.to_canonical(), prefix - 96, 0),
            false => Self(net.trunc()),
        })
    }
}

impl serde::Serialize for Range {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl fmt::Display for Range {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.prefix() == self.0.max_prefix_len() {
            true => self.first().fmt(f),
            false => self.0.fmt(f),
        }
    }
}

impl AddressSet {
    /// Whether any range holds `address`, or the IPv4 address inside it.
    #[inline]
    pub fn contains(&self, address: IpAddr) -> bool {
        match address.to_canonical() {
            IpAddr::V4(address) => holds(&self.v4, address.to_bits()),
            IpAddr::V6(address) => {
                holds(&self.v6, address.to_bits())
                    || embedded_ipv4(address).is_some_and(|inner| holds(&self.v4, inner.to_bits()))
            }
        }
    }

    /// Whether there are no ranges.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.ranges.is_empty()
    }

    /// The longest prefix of the ranges that hold `address`, with IPv4 ranges ranked as IPv6 /96 and longer.
    fn narrowest(&self, address: IpAddr) -> Option<u8> {
        let longest_prefix = |address: IpAddr| {
            let is_listed = |prefix: &u8| {
                self.ranges.binary_search(&Range::around(address, *prefix, *prefix)).is_ok()
            };
            let bits = if address.is_ipv4() { 32 } else { 128 };
            (0..=bits).rev().find(is_listed).map(|prefix| 128 - bits + prefix)
        };
        longest_prefix(address).max(longest_prefix(counted_address(address)))
    }
}

impl FromIterator<Range> for AddressSet {
    fn from_iter<I: IntoIterator<Item = Range>>(ranges: I) -> Self {
        let mut ranges: Vec<Range> = ranges.into_iter().collect();
        ranges.sort_unstable();
        let (mut v4, mut v6) = (Vec::new(), Vec::new());
        for range in &ranges {
            match range.0 {
                IpNet::V4(net) => v4.push((net.network().to_bits(), net.broadcast().to_bits())),
                IpNet::V6(net) => v6.push((net.network().to_bits(), net.broadcast().to_bits())),
            }
        }
        Self { v4: merged(v4), v6: merged(v6), ranges }
    }
}

impl fmt::Display for AddressSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const SHOWN: usize = 4;
        let shown: Vec<String> = self.ranges.iter().take(SHOWN).map(Range::to_string).collect();
        f.write_str(&if shown.is_empty() { "no address".into() } else { shown.join(", ") })?;
        match self.ranges.len().saturating_sub(SHOWN) {
            0 => Ok(()),
            more => write!(f, " and {more} more"),
        }
    }
}

fn merged<T: Ord + Copy>(mut spans: Vec<(T, T)>) -> Vec<(T, T)> {
    spans.sort_unstable();
    spans.dedup_by(|next, kept| {
        let overlaps = next.0 <= kept.1;
        if overlaps {
            kept.1 = kept.1.max(next.1);
        }
        overlaps
    });
    spans
}

#[inline]
fn holds<T: Ord + Copy>(spans: &[(T, T)], address: T) -> bool {
    let after = spans.partition_point(|(first, _)| *first <= address);
    after > 0 && address <= spans[after - 1].1
}

#[cfg(test)]
mod tests {
    use super::*;

    fn set(ranges: &[&str]) -> AddressSet {
        ranges.iter().map(|range| range.parse().unwrap()).collect()
    }

    fn client(header: &'static str, peer: &str, lines: &[&'static str]) -> String {
        let header = HeaderName::from_static(header);
        let headers = lines
            .iter()
            .map(|line| (header.clone(), line.as_bytes().try_into().unwrap()))
            .collect();
        let clients =
            Clients { trusted_proxies: set(&["10.0.0.0/8"]), header, ..Clients::default() };
        clients.client(peer.parse().unwrap(), Some(&headers)).to_string()
    }

    #[test]
    fn the_client_is_the_last_untrusted_entry() {
        let client = |peer, lines| client("x-forwarded-for", peer, lines);
        assert_eq!(client("10.0.0.1", &["1.1.1.1, 2.2.2.2, 10.0.0.2"]), "2.2.2.2");
        assert_eq!(client("::ffff:10.0.0.1", &["1.1.1.1", "2.2.2.2,", "10.0.0.2"]), "2.2.2.2");
        assert_eq!(client("10.0.0.1", &["10.0.0.3, 10.0.0.2"]), "10.0.0.3");
        assert_eq!(client("10.0.0.1", &[]), "10.0.0.1");
        assert_eq!(client("10.0.0.1", &["[2001:db8::1]:443"]), "2001:db8::1");
        assert_eq!(client("10.0.0.1", &["1.1.1.1, unknown, 10.0.0.2"]), "10.0.0.2");
        assert_eq!(client("10.0.0.1", &["caf\u{e9}, 2.2.2.2"]), "2.2.2.2");
        assert_eq!(client("9.9.9.9", &["2.2.2.2"]), "9.9.9.9");
    }

    #[test]
    fn the_standard_forwarded_header_is_read_too() {
        let line = r#"for=1.1.1.1, proto=https;For="[2001:db8::1]:4711""#;
        assert_eq!(client("forwarded", "10.0.0.1", &[line]), "2001:db8::1");
    }

    #[test]
    fn sets_hold_nested_and_mapped_ranges() {
        let set = set(&["10.1.0.0/16", "10.0.0.0/8", "::ffff:192.0.2.0/120", "2001:db8::/32"]);
        for inside in ["10.255.255.255", "192.0.2.9", "::ffff:10.0.0.0", "2001:db8:1::1"] {
            assert!(set.contains(inside.parse().unwrap()), "{inside}");
        }
        for outside in ["11.0.0.0", "9.255.255.255", "192.0.3.0", "2001:db9::", "::a00:1"] {
            assert!(!set.contains(outside.parse().unwrap()), "{outside}");
        }
    }
}
