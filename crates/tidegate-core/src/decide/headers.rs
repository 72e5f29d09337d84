//! A verdict as response headers. The dialect is that of the IETF RateLimit drafts 8 to 11.

use http::header::{Entry, RETRY_AFTER};
use http::{HeaderMap, HeaderName, HeaderValue};
use smallvec::SmallVec;

use super::standing::Standing;
use super::verdict::Verdict;
use crate::policy::label::in_ascii;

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

/// A header's value while it is being written. Most fit on the stack.
#[derive(Default)]
struct ValueText(SmallVec<u8, 64>);

impl Verdict {
    /// Adds `RateLimit`, `RateLimit-Policy`, `X-RateLimit-*`, and for a refusal `Retry-After` and
    /// `Tidegate-Reference`, to a response.
    ///
    /// An upstream's own items stay. Its `X-RateLimit-*` headers stay if they are the tighter.
    pub fn write_headers(&self, headers: &mut HeaderMap) {
        if let Some(wait) = self.retry_after_secs() {
            headers.insert(RETRY_AFTER, number(wait));
        }
        if let Some(reference) = self.reference() {
            let code = reference.with_text(HeaderValue::from_str);
            headers.insert(REFERENCE, code.expect("a code is letters and digits"));
        }
        let Some(tightest) = self.standings().first() else { return };
        headers.reserve(5);
        headers.append(RATELIMIT, self.remaining_list());
        headers.append(POLICY, self.policy_list());
        let remaining = number(tightest.remaining());
        let is_tighter = |theirs: &HeaderValue| {
            theirs
                .to_str()
                .ok()
                .and_then(|text| text.parse().ok())
                .is_some_and(|theirs: u64| theirs < tightest.remaining())
        };
        match headers.entry(REMAINING) {
            Entry::Occupied(theirs) if is_tighter(theirs.get()) => return,
            Entry::Occupied(mut theirs) => drop(theirs.insert(remaining)),
            Entry::Vacant(place) => drop(place.insert(remaining)),
        }
        headers.insert(LIMIT, number(tightest.limit()));
        headers.insert(RESET, self.reset_time(tightest));
    }

    /// The rate limit headers as names and values, for a front end that builds no [`HeaderMap`].
    pub fn limit_headers(&self) -> impl Iterator<Item = (&'static str, HeaderValue)> {
        static NAMES: [HeaderName; 5] = [RATELIMIT, POLICY, LIMIT, REMAINING, RESET];
        let values = self.standings().first().map(|tightest| {
            [
                self.remaining_list(),
                self.policy_list(),
                number(tightest.limit()),
                number(tightest.remaining()),
                self.reset_time(tightest),
            ]
        });
        NAMES.iter().map(HeaderName::as_str).zip(values.into_iter().flatten())
    }

    /// What the site is told of an allowed request: `Tidegate-Remaining` and `Tidegate-Flagged`.
    pub fn site_headers(&self) -> impl Iterator<Item = (HeaderName, HeaderValue)> {
        let remaining = self.remaining().map(|remaining| (SITE_REMAINING, number(remaining)));
        remaining.into_iter().chain(self.flagged_header())
    }

    /// `Tidegate-Flagged`, if a rule has flagged the request.
    pub fn flagged_header(&self) -> Option<(HeaderName, HeaderValue)> {
        self.flagged().next()?;
        let rules = self.flagged().take(MOST_LISTED).map(in_ascii).collect::<Vec<_>>().join(", ");
        Some((FLAGGED, rules.parse().ok()?))
    }

    /// The value of `RateLimit`.
    #[inline]
    fn remaining_list(&self) -> HeaderValue {
        self.list(|standing, text| {
            text.parameter(b";r=", standing.remaining());
            if let Some(reset) = standing.reset() {
                text.parameter(b";t=", reset.div_ceil(1000));
            }
        })
    }

    /// The value of `RateLimit-Policy`.
    #[inline]
    fn policy_list(&self) -> HeaderValue {
        self.list(|standing, text| {
            text.parameter(b";q=", standing.limit());
            // The draft has no way to say a window that is not whole seconds.
            if let Some(period) = standing.period.filter(|period| period.get().is_multiple_of(1000))
            {
                text.parameter(b";w=", period.get() / 1000);
            }
        })
    }

    /// The value of `X-RateLimit-Reset`, in seconds since 1970.
    #[inline]
    fn reset_time(&self, tightest: &Standing) -> HeaderValue {
        number((self.now + tightest.reset().unwrap_or(0)).div_ceil(1000))
    }

    /// A list with an item for each of the tightest rules: its name, and what `add_parameters` writes.
    #[inline]
    fn list(&self, add_parameters: impl Fn(&Standing, &mut ValueText)) -> HeaderValue {
        let mut text = ValueText::default();
        for standing in self.standings().iter().take(MOST_LISTED) {
            if !text.0.is_empty() {
                text.0.extend_from_slice_copy(b", ");
            }
            text.0.extend_from_slice_copy(standing.rule.quoted.as_bytes());
            add_parameters(standing, &mut text);
        }
        HeaderValue::from_bytes(&text.0).expect("names are printable ASCII")
    }
}

impl ValueText {
    #[inline]
    fn parameter(&mut self, name: &[u8; 3], value: u64) {
        self.0.extend_from_slice_copy(name);
        self.0.extend_from_slice_copy(itoa::Buffer::new().format(value).as_bytes());
    }
}

#[inline]
fn number(value: u64) -> HeaderValue {
    HeaderValue::from_str(itoa::Buffer::new().format(value)).expect("digits are printable")
}
