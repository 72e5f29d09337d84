//! A verdict as response headers. The dialect is that of the IETF RateLimit drafts 8 to 11.

use std::borrow::Cow;

use bytes::Bytes;
use http::header::{Entry, RETRY_AFTER};
use http::{HeaderMap, HeaderName, HeaderValue};
use percent_encoding::{CONTROLS, utf8_percent_encode};

use super::standing::Standing;
use super::verdict::Verdict;

const RATELIMIT: HeaderName = HeaderName::from_static("ratelimit");
const POLICY: HeaderName = HeaderName::from_static("ratelimit-policy");
const LIMIT: HeaderName = HeaderName::from_static("x-ratelimit-limit");
const REMAINING: HeaderName = HeaderName::from_static("x-ratelimit-remaining");
const RESET: HeaderName = HeaderName::from_static("x-ratelimit-reset");
const REFERENCE: HeaderName = HeaderName::from_static("tidegate-reference");
const SITE_REMAINING: HeaderName = HeaderName::from_static("tidegate-remaining");
const FLAGGED: HeaderName = HeaderName::from_static("tidegate-flagged");
/// Proxies in front refuse large headers, so only the tightest rules are listed.
const MOST_LISTED: usize = 8;

/// The values of several headers, in one allocation. Each method gives the length that it wrote.
struct Values(Vec<u8>);

impl Verdict {
    /// Adds `RateLimit`, `RateLimit-Policy`, `X-RateLimit-*`, and for a refusal `Retry-After` and
    /// `Tidegate-Reference`, to a response.
    ///
    /// An upstream's own items stay. Its `X-RateLimit-*` headers stay if they are the tighter.
    pub fn write_headers(&self, headers: &mut HeaderMap) {
        if let Some(wait) = self.retry_after_secs() {
            headers.insert(RETRY_AFTER, wait.into());
        }
        if let Some(reference) = self.reference() {
            headers.insert(
                REFERENCE,
                reference.to_string().try_into().expect("a code is letters and digits"),
            );
        }
        let Some((tightest, [list, policy, limit, remaining, reset])) =
            self.standings().first().zip(self.limit_values())
        else {
            return;
        };
        headers.reserve(5);
        headers.append(RATELIMIT, value(list));
        headers.append(POLICY, value(policy));
        let is_tighter = |theirs: &HeaderValue| {
            theirs
                .to_str()
                .ok()
                .and_then(|text| text.parse().ok())
                .is_some_and(|theirs: u64| theirs < tightest.remaining())
        };
        match headers.entry(REMAINING) {
            Entry::Occupied(theirs) if is_tighter(theirs.get()) => return,
            Entry::Occupied(mut theirs) => drop(theirs.insert(value(remaining))),
            Entry::Vacant(place) => drop(place.insert(value(remaining))),
        }
        headers.insert(LIMIT, value(limit));
        headers.insert(RESET, value(reset));
    }

    /// The rate limit headers as names and values, for a front end that builds no [`HeaderMap`].
    pub fn limit_headers(&self) -> impl Iterator<Item = (&'static str, Bytes)> {
        static NAMES: [HeaderName; 5] = [RATELIMIT, POLICY, LIMIT, REMAINING, RESET];
        NAMES.iter().map(HeaderName::as_str).zip(self.limit_values().into_iter().flatten())
    }

    /// What the site is told of an allowed request: `Tidegate-Remaining` and `Tidegate-Flagged`.
    pub fn site_headers(&self) -> impl Iterator<Item = (HeaderName, HeaderValue)> {
        let remaining = self.remaining().map(|remaining| (SITE_REMAINING, remaining.into()));
        remaining.into_iter().chain(self.flagged_header())
    }

    /// `Tidegate-Flagged`, if a rule has flagged the request.
    pub fn flagged_header(&self) -> Option<(HeaderName, HeaderValue)> {
        self.flagged().next()?;
        let rules = self.flagged().take(MOST_LISTED).map(ascii_name).collect::<Vec<_>>().join(", ");
        Some((FLAGGED, rules.parse().ok()?))
    }

    fn limit_values(&self) -> Option<[Bytes; 5]> {
        let (tightest, mut values) = (self.standings().first()?, Values(Vec::with_capacity(128)));
        let seconds = |millis: u64| millis.div_ceil(1000);
        // The draft has no way to say a window that is not whole seconds.
        let window = |period: u64| period.is_multiple_of(1000).then_some(period / 1000);
        let lengths = [
            values.list(self.standings(), |item| {
                [(b";r=", Some(item.remaining())), (b";t=", item.reset().map(seconds))]
            }),
            values.list(self.standings(), |item| {
                [
                    (b";q=", Some(item.limit())),
                    (b";w=", item.period.and_then(|period| window(period.get()))),
                ]
            }),
            values.number(tightest.limit()),
            values.number(tightest.remaining()),
            values.number(seconds(self.now + tightest.reset().unwrap_or(0))),
        ];
        let mut all = Bytes::from(values.0);
        Some(lengths.map(|length| all.split_to(length)))
    }
}

impl Values {
    #[inline]
    fn list(
        &mut self,
        standings: &[Standing],
        parameters: impl Fn(&Standing) -> [(&'static [u8; 3], Option<u64>); 2],
    ) -> usize {
        let start = self.0.len();
        for standing in standings.iter().take(MOST_LISTED) {
            if self.0.len() > start {
                self.0.extend(b", ");
            }
            self.0.push(b'"');
            self.0.extend(ascii_name(standing.rule()).as_bytes());
            self.0.push(b'"');
            for (name, number) in parameters(standing) {
                if let Some(number) = number {
                    self.0.extend(name);
                    self.number(number);
                }
            }
        }
        self.0.len() - start
    }

    #[inline]
    fn number(&mut self, number: u64) -> usize {
        let mut digits = itoa::Buffer::new();
        let digits = digits.format(number);
        self.0.extend(digits.as_bytes());
        digits.len()
    }
}

/// A rule's name as headers have it: letters outside ASCII are percent-encoded.
#[inline]
fn ascii_name(name: &str) -> Cow<'_, str> {
    if name.is_ascii() { name.into() } else { utf8_percent_encode(name, CONTROLS).into() }
}

#[inline]
fn value(bytes: Bytes) -> HeaderValue {
    HeaderValue::from_maybe_shared(bytes).expect("the values are printable ASCII")
}
