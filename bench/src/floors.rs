//! The least that a decision and the tower layer could cost, given what Tidegate promises.

use std::cell::Cell;
use std::hint::black_box;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use axum::Router;
use axum::extract::{ConnectInfo, Request};
use axum::http::{HeaderName, HeaderValue};
use axum::response::Response;
use hashbrown::HashTable;
use parking_lot::Mutex;
use siphasher::sip128::SipHasher13;
use tower::ServiceBuilder;

const SHARDS: usize = 256;
/// The headers that tell what remains, and so differ for each request.
const CHANGING_HEADERS: [HeaderName; 2] =
    [HeaderName::from_static("ratelimit"), HeaderName::from_static("x-ratelimit-remaining")];
const STEADY_HEADERS: [HeaderName; 3] = [
    HeaderName::from_static("ratelimit-policy"),
    HeaderName::from_static("x-ratelimit-limit"),
    HeaderName::from_static("x-ratelimit-reset"),
];

/// Counts by key as the memory store does, with its hash, its locks and its clock. It has no rule,
/// no limit and no verdict.
pub(crate) struct BareCounter {
    hasher: SipHasher13,
    clock: quanta::Clock,
    shards: Vec<Mutex<HashTable<Entry>>>,
}

#[repr(align(64))]
struct Entry {
    id: (u64, u64),
    hits: u64,
    latest: u64,
}

impl BareCounter {
    pub(crate) fn new() -> Self {
        let shards = (0..SHARDS).map(|_| Mutex::default()).collect();
        Self {
            hasher: black_box(SipHasher13::new_with_keys(1, 2)),
            clock: quanta::Clock::new(),
            shards,
        }
    }

    /// Adds a hit to `key`, and returns how many it has had.
    #[inline]
    pub(crate) fn hit(&self, key: &[u8]) -> u64 {
        let id = self.hasher.hash(key).as_u64();
        let mut shard = self.shards[id.1 as usize % SHARDS].lock();
        let now = self.clock.raw();
        let entry = shard.entry(id.0, |entry| entry.id == id, |entry| entry.id.0);
        let entry = entry.or_insert_with(|| Entry { id, hits: 0, latest: 0 }).into_mut();
        entry.latest = entry.latest.max(now);
        entry.hits += 1;
        entry.hits
    }
}

/// Puts a layer round `site` that counts each address with a [`BareCounter`], and limits nothing. Like
/// Tidegate's, it gives the handler an extension and the response five headers. Two of them have the
/// count, and the others are constants.
pub(crate) fn with_bare_layer(site: Router) -> Router {
    thread_local! {
        /// The count of the request that this thread is serving.
        static HITS: Cell<u64> = const { Cell::new(0) };
    }
    let counter = Arc::new(BareCounter::new());
    let tell_handler = move |mut request: Request| {
        let peer = request.extensions().get::<ConnectInfo<SocketAddr>>().unwrap();
        let IpAddr::V4(client) = peer.ip() else { panic!("the clients have IPv4 addresses") };
        HITS.set(counter.hit(&client.octets()));
        request.extensions_mut().insert([0u8; size_of::<tidegate::Verdict>()]);
        request
    };
    let add_headers = |mut response: Response| {
        let headers = response.headers_mut();
        headers.reserve(CHANGING_HEADERS.len() + STEADY_HEADERS.len());
        for name in CHANGING_HEADERS {
            headers.insert(name, itoa::Buffer::new().format(HITS.get()).parse().unwrap());
        }
        for name in STEADY_HEADERS {
            headers.insert(name, const { HeaderValue::from_static("1") });
        }
        response
    };
    site.layer(ServiceBuilder::new().map_request(tell_handler).map_response(add_headers))
}
