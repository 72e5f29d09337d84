//! Who the client is behind proxies, and whether it is on the allow or deny list.

use std::net::IpAddr;

use http::{HeaderMap, HeaderName, header};

use super::address::{parse_address, without_port};
use super::range::AddressSet;

/// How to find a request's client, and which clients are always allowed or denied: the policy's
/// `[clients]` table.
#[derive(Clone, Debug)]
pub struct Clients {
    /// The peers that are believed when they forward a client's address.
    pub trusted_proxies: AddressSet,
    /// The header in which trusted proxies forward the client's address.
    pub header: HeaderName,
    /// Clients that are never limited or banned.
    pub allow: AddressSet,
    /// Clients that are always refused.
    pub deny: AddressSet,
}

/// Which of the allow list and the deny list applies to a client.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Listing {
    Allowed,
    Denied,
    Neither,
}

/// CloudFront's header, in which a port always follows the address, with no brackets round IPv6.
const CLOUDFRONT_HEADER: &str = "cloudfront-viewer-address";

impl Clients {
    /// Returns the client behind `peer`: the last forwarded address that is not a trusted proxy's.
    #[inline]
    pub fn client(&self, peer: IpAddr, headers: Option<&HeaderMap>) -> IpAddr {
        self.search(peer, headers).0
    }

    /// Returns the client behind `peer`. If the search stopped at a forwarded entry that is not an
    /// address, also returns that entry.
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

    /// Returns whether `client` is on the allow list, and no narrower range denies it.
    pub fn allows(&self, client: IpAddr) -> bool {
        self.listing(Some(client)) == Listing::Allowed
    }

    /// Returns an address of a trusted proxy that is denied, if there is one.
    pub(crate) fn denied_proxy(&self) -> Option<IpAddr> {
        // Where two ranges overlap, the first address of one of them is in both.
        let starts =
            self.trusted_proxies.ranges.iter().chain(&self.deny.ranges).map(|range| range.first());
        starts
            .filter(|address| self.trusted_proxies.contains(*address))
            .find(|address| self.denies(*address))
    }

    /// Returns whether `client` is on the deny list, and no range as narrow allows it.
    pub fn denies(&self, client: IpAddr) -> bool {
        self.listing(Some(client)) == Listing::Denied
    }

    pub(crate) fn is_trusted(&self, client: Option<IpAddr>) -> bool {
        client.is_some_and(|client| self.trusted_proxies.contains(client))
    }

    /// Returns which list applies to `client`. If both contain it, the narrower range wins, so
    /// either list can make an exception to the other.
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

    /// Reads the forwarding header from right to left, up to the first address that is not trusted.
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
}
