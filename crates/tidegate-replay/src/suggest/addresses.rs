//! Who the clients of a log are, and whether its addresses are really a proxy's.

use std::collections::BTreeSet;
use std::net::IpAddr;

use hashbrown::HashSet;
use http::HeaderMap;
use tidegate_core::request::{Clients, Range};

const PRIVATE: [&str; 6] =
    ["10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16", "127.0.0.0/8", "::1", "fc00::/7"];
/// With more proxies than this, the policy lists their ranges and not each address.
const MAX_LISTED_PROXIES: usize = 8;
const SAMPLE_SIZE: usize = 5_000;
/// Real visitors are scattered, so this many sampled addresses in one /24 suggest a proxy.
const CROWDED_SUBNET: usize = 4;
const MIN_SAMPLE_SIZE: usize = 50;

pub(super) struct Addresses {
    ranges: Vec<Range>,
    were_given: bool,
    clients: Clients,
    private: tidegate_core::request::AddressSet,
    /// The trusted peers that have forwarded a client.
    proxies: BTreeSet<IpAddr>,
    requests: u64,
    from_private: u64,
    /// How many requests had an `X-Forwarded-For` header that did not change their client.
    forwarded: u64,
    sample: HashSet<IpAddr>,
}

impl Addresses {
    pub(super) fn new(given: Vec<Range>) -> Self {
        let private = PRIVATE.map(|range| range.parse::<Range>().expect("it is a range"));
        let (were_given, ranges) =
            if given.is_empty() { (false, private.into()) } else { (true, given) };
        let clients =
            Clients { trusted_proxies: ranges.iter().copied().collect(), ..Clients::default() };
        Self {
            ranges,
            were_given,
            clients,
            private: private.into_iter().collect(),
            proxies: BTreeSet::new(),
            requests: 0,
            from_private: 0,
            forwarded: 0,
            sample: HashSet::new(),
        }
    }

    /// Returns the client of one request, and records it for the check on proxies.
    pub(super) fn client(&mut self, peer: IpAddr, forwarded: Option<&str>) -> Range {
        let headers = forwarded
            .and_then(|list| list.parse().ok())
            .map(|list| HeaderMap::from_iter([(self.clients.header.clone(), list)]));
        let client = self.clients.client(peer, headers.as_ref());
        if client != peer && self.proxies.len() <= MAX_LISTED_PROXIES {
            self.proxies.insert(peer);
        }
        self.requests += 1;
        self.from_private += u64::from(self.private.contains(client));
        self.forwarded += u64::from(headers.is_some() && client == peer);
        if self.sample.len() < SAMPLE_SIZE {
            self.sample.insert(client);
        }
        Range::of_client(client)
    }

    /// Returns the proxies that the policy must trust in order to see the same clients.
    pub(super) fn trusted_proxies(&self) -> Vec<String> {
        if self.were_given || self.proxies.len() > MAX_LISTED_PROXIES {
            self.ranges.iter().map(Range::to_string).collect()
        } else {
            self.proxies.iter().map(IpAddr::to_string).collect()
        }
    }

    /// Returns a warning if the addresses look like those of a proxy or a CDN.
    pub(super) fn warning(&self) -> Option<String> {
        let mut subnets: Vec<Range> =
            self.sample.iter().map(|client| Range::around(*client, 24, 48)).collect();
        subnets.sort_unstable();
        let crowded: usize = subnets
            .chunk_by(Range::eq)
            .map(<[_]>::len)
            .filter(|clients| *clients >= CROWDED_SUBNET)
            .sum();
        let share = |part: u64| part * 100 / self.requests.max(1);
        let evidence = if share(self.forwarded) >= 50 {
            format!("{}% of the requests name a forwarded client", share(self.forwarded))
        } else if share(self.from_private) >= 50 {
            format!("{}% of the requests come from private addresses", share(self.from_private))
        } else if subnets.len() >= MIN_SAMPLE_SIZE && crowded * 3 >= subnets.len() {
            format!(
                "{}% of them crowd into a few subnets, as a CDN's do",
                crowded * 100 / subnets.len()
            )
        } else if subnets.len() <= CROWDED_SUBNET && self.requests >= 1_000 {
            format!("all requests come from {} of them", subnets.len())
        } else {
            return None;
        };
        Some(format!(
            "The addresses look like a proxy's: {evidence}. If so, many visitors share each count. Log X-Forwarded-For, and run this again with --trusted-proxies."
        ))
    }
}
