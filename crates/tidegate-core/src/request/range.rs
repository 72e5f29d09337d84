//! Ranges of addresses, and sets of them.

use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;

use ipnet::IpNet;

use super::address::{counted_address, embedded_ipv4};
use crate::from_text::deserialize_from_str;

/// An address or a CIDR range. An IPv4-mapped IPv6 range is kept as its IPv4 range.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Range(IpNet);

/// Ranges of addresses, merged and sorted so that a look-up is a binary search.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct AddressSet {
    v4: Vec<(u32, u32)>,
    v6: Vec<(u128, u128)>,
    pub(super) ranges: Vec<Range>,
}

/// Some text is not an address or a CIDR range. Write it as `203.0.113.7` or `203.0.113.0/24`.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0:?} is not an address or a range such as \"203.0.113.0/24\"")]
pub struct InvalidRange(String);

deserialize_from_str!(Range: "an address or a range");

impl Range {
    /// Returns the range that contains `address` and has the prefix length for its family.
    #[inline]
    pub fn around(address: IpAddr, prefix_v4: u8, prefix_v6: u8) -> Self {
        let prefix = if address.is_ipv4() { prefix_v4.min(32) } else { prefix_v6.min(128) };
        Self(IpNet::new_assert(address, prefix).trunc())
    }

    /// Returns the range that counts as one client: an IPv4 address, or an IPv6 /64.
    #[inline]
    pub fn of_client(address: IpAddr) -> Self {
        Self::around(counted_address(address), 32, 64)
    }

    /// Returns the first address of the range.
    #[inline]
    pub fn first(self) -> IpAddr {
        self.0.addr()
    }

    /// Returns the prefix length: how many leading bits all addresses in the range share.
    #[inline]
    pub fn prefix(self) -> u8 {
        self.0.prefix_len()
    }
}

impl FromStr for Range {
    type Err = InvalidRange;

    fn from_str(text: &str) -> Result<Self, InvalidRange> {
        let text = text.trim();
        let net = text.parse::<IpNet>().or_else(|_| text.parse::<IpAddr>().map(IpNet::from));
        let net = net.map_err(|_| InvalidRange(text.into()))?;
        let address = net.addr();
        let prefix = net.prefix_len();
        let mapped = address.is_ipv6() && address.to_canonical().is_ipv4() && prefix >= 96;
        Ok(if mapped {
            Self::around(address.to_canonical(), prefix - 96, 0)
        } else {
            Self(net.trunc())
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
        if self.prefix() == self.0.max_prefix_len() { self.first().fmt(f) } else { self.0.fmt(f) }
    }
}

impl AddressSet {
    /// Returns whether the set contains `address`, or the IPv4 address inside it.
    #[inline]
    pub fn contains(&self, address: IpAddr) -> bool {
        match address.to_canonical() {
            IpAddr::V4(address) => spans_contain(&self.v4, address.to_bits()),
            IpAddr::V6(address) => {
                spans_contain(&self.v6, address.to_bits())
                    || embedded_ipv4(address)
                        .is_some_and(|inner| spans_contain(&self.v4, inner.to_bits()))
            }
        }
    }

    /// Returns whether the set has no ranges.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.ranges.is_empty()
    }

    /// Returns the longest prefix among the ranges that contain `address`. An IPv4 prefix is ranked
    /// as the IPv6 prefix that is 96 bits longer.
    pub(super) fn narrowest(&self, address: IpAddr) -> Option<u8> {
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
        let mut v4 = Vec::new();
        let mut v6 = Vec::new();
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

/// Sorts inclusive `spans`, and joins those that overlap.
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
fn spans_contain<T: Ord + Copy>(spans: &[(T, T)], address: T) -> bool {
    let after = spans.partition_point(|(first, _)| *first <= address);
    after > 0 && address <= spans[after - 1].1
}

#[cfg(test)]
mod tests {
    use super::*;

    fn set(ranges: &[&str]) -> AddressSet {
        ranges.iter().map(|range| range.parse().unwrap()).collect()
    }

    #[test]
    fn sets_contain_nested_and_mapped_ranges() {
        let set = set(&["10.1.0.0/16", "10.0.0.0/8", "::ffff:192.0.2.0/120", "2001:db8::/32"]);
        for inside in ["10.255.255.255", "192.0.2.9", "::ffff:10.0.0.0", "2001:db8:1::1"] {
            assert!(set.contains(inside.parse().unwrap()), "{inside}");
        }
        for outside in ["11.0.0.0", "9.255.255.255", "192.0.3.0", "2001:db9::", "::a00:1"] {
            assert!(!set.contains(outside.parse().unwrap()), "{outside}");
        }
    }
}
