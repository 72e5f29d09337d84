//! A verdict as response headers. The dialect is that of the IETF RateLimit drafts 8 to 11.

use std::fmt::Write;

use bytes::Bytes;
use http::header::RETRY_AFTER;
use http::{HeaderMap, HeaderName, HeaderValue};

use crate::verdict::{Standing, Verdict};

const RATELIMIT: HeaderName = HeaderName::from_static("ratelimit");
const POLICY: HeaderName = HeaderName::from_static("ratelimit-policy");
const LIMIT: HeaderName = HeaderName::from_static("x-ratelimit-limit");
const REMAINING: HeaderName = HeaderName::from_static("x-ratelimit-remaining");
const RESET: HeaderName = HeaderName::from_static("x-ratelimit-reset");

const SITE_REMAINING: HeaderName = HeaderName::from_static("tidegate-remaining");
const REFERENCE: HeaderName = HeaderName::from_static("tidegate-reference");
const FLAGGED: HeaderName = HeaderName::from_static("tidegate-flagged");
/// Proxies in front refuse large headers, so only the tightest rules are listed.
const MOST_LISTED: usize = 8;

impl Verdict {
    /// Adds `RateLimit`, `RateLimit-Policy`, `X-RateLimit-*` and `Retry-After` to a response.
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
        let Some(tightest) = self.standings().first() else { return };
        let seconds = |millis: u64| millis.div_ceil(1000);
        headers.append(
            RATELIMIT,
            self.list(|item| [("r", Some(item.remaining())), ("t", item.reset.map(seconds))]),
        );
        // The draft has no way to say a window that is not whole seconds.
        let window = |period: u64| period.is_multiple_of(1000).then_some(period / 1000);
        headers.append(
            POLICY,
            self.list(|item| [("q", Some(item.limit())), ("w", item.period.and_then(window))]),
        );

        let theirs =
            headers.get(REMAINING).and_then(|value| value.to_str().ok()?.parse::<u64>().ok());
        if theirs.is_none_or(|theirs| tightest.remaining() <= theirs) {
            headers.insert(LIMIT, tightest.limit().into());
            headers.insert(REMAINING, tightest.remaining().into());
            headers.insert(RESET, seconds(self.now + tightest.reset.unwrap_or(0)).into());
        }
    }

    /// Adds what the site is told of an allowed request: `Tidegate-Remaining` and `Tidegate-Flagged`.
    #[doc(hidden)]
    pub fn write_site_headers(&self, headers: &mut HeaderMap) {
        if let Some(remaining) = self.remaining() {
            headers.insert(SITE_REMAINING, remaining.into());
        }
        headers.extend(self.flagged_header().map(|rules| (FLAGGED, rules)));
    }

    /// The value of `Tidegate-Flagged`, if a rule has flagged the request.
    pub fn flagged_header(&self) -> Option<HeaderValue> {
        let rules: Vec<&str> = self.flagged().take(MOST_LISTED).collect();
        rules.first().and_then(|_| rules.join(", ").parse().ok())
    }

    fn list(
        &self,
        parameters: impl Fn(&Standing) -> [(&'static str, Option<u64>); 2],
    ) -> HeaderValue {
        let mut list = String::with_capacity(48);
        for standing in self.standings().iter().take(MOST_LISTED) {
            list.extend([if list.is_empty() { "\"" } else { ", \"" }, standing.rule(), "\""]);
            for (name, number) in parameters(standing) {
                if let Some(number) = number {
                    list.extend([";", name, "="]);
                    write!(list, "{number}").expect("a string takes any text");
                }
            }
        }
        HeaderValue::from_maybe_shared(Bytes::from(list)).expect("rule names are printable ASCII")
    }
}
