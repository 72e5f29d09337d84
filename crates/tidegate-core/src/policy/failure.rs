//! How a request ended, and whether that is a failure.

use std::fmt;
use std::ops::RangeInclusive;

use http::header::{LOCATION, WWW_AUTHENTICATE};
use http::{HeaderMap, HeaderName, StatusCode};
use serde::{Deserialize, Serialize};

use super::matcher::{Matcher, Wanted};
use super::needs::Need;
use crate::request::glob_text;

/// The statuses with which frameworks answer a wrong password that was posted in another format, as
/// to `/login.json`. Rails also gives a 422 there, but it does so for a failed CSRF check too.
const OTHER_FORMAT_FAILURES: [u16; 2] = [401, 406];

/// The redirects that say that a page has moved. A site gives them without reading a password.
pub(crate) const MOVED_PAGE: [u16; 3] = [301, 307, 308];

/// How an attempt ended.
#[derive(Clone, Copy, Debug)]
pub enum Report<'a> {
    /// The attempt failed, under every failure rule that it matched.
    Failure,
    /// The attempt succeeded.
    Success,
    /// The site gave this response. Each rule compares it with its own `failure`.
    Response(StatusCode, &'a HeaderMap),
    /// The attempt never reached the site, or nobody knows its result.
    Unanswered,
    /// The attempt ended, with no result given. It is neither a failure nor refunded.
    Untold,
}

/// How an attempt ended, and perhaps what it really cost. A [`Report`] converts into one.
#[derive(Clone, Copy, Debug)]
pub struct Ending<'a> {
    pub(crate) report: Report<'a>,
    pub(crate) cost: Option<u64>,
    /// Whether the site may have checked a password, although nobody knows with what result.
    pub(crate) may_have_been_read: bool,
}

/// How a rule counts failures: its `failure`, `success`, `reserve`, `reset_on_success` and
/// `last_chance`.
#[derive(Clone, Debug)]
pub(crate) struct FailurePolicy {
    /// A response that matches any of these is a failure.
    pub failure_responses: Vec<ResponseMatcher>,
    /// Unless this is empty, a response must match one of these to be a success.
    pub success_responses: Vec<ResponseMatcher>,
    /// Whether an attempt is counted in advance, and given back unless it fails.
    pub reserve: bool,
    pub reset_on_success: bool,
    /// Whether one attempt over the limit is let through, and refused only if it fails.
    pub last_chance: bool,
}

/// Conditions on a response's status and headers, which must all be met.
#[derive(Clone, Debug)]
pub(crate) struct ResponseMatcher {
    /// The statuses that match. If this is empty, any does.
    pub statuses: Vec<RangeInclusive<u16>>,
    pub headers: Vec<(HeaderName, Wanted)>,
}

/// How closely a request was spelt as its rule is written.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Spelling {
    /// Exactly so, or the rule has no use for the difference. Only this earns a reset or a refund.
    Strict,
    /// In another way, which the site may have taken for something else.
    Loose,
    /// With a suffix such as `.json`, for which the site has other responses.
    OtherFormat,
}

/// What an attempt counts as, under one failure rule.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum AttemptOutcome {
    Failure,
    Success,
    /// Neither of the two, such as a 500 or a 400. It must not reset an account's failures.
    Neither,
}

impl<'a> Report<'a> {
    /// Adds what the request really cost, for the rules with `true_cost`.
    pub fn costing(self, cost: u64) -> Ending<'a> {
        Ending { cost: Some(cost), ..self.into() }
    }
}

impl Ending<'_> {
    /// The site may have read the request, and gave no answer. The attempt stays counted under a
    /// failure rule, but starts no ban. To other rules it is [`Report::Unanswered`].
    pub const ANSWER_LOST: Self =
        Self { report: Report::Unanswered, cost: None, may_have_been_read: true };
}

impl<'a> From<Report<'a>> for Ending<'a> {
    fn from(report: Report<'a>) -> Self {
        Self { report, cost: None, may_have_been_read: false }
    }
}

impl FailurePolicy {
    /// Returns the outcome of an attempt under a rule with this `matcher`. `is_bare` says that the
    /// request had no password in it.
    pub(crate) fn judge(
        &self,
        report: Report<'_>,
        matcher: Option<&Matcher>,
        spelling: Spelling,
        is_bare: bool,
    ) -> AttemptOutcome {
        let (status, headers) = match report {
            Report::Failure => return AttemptOutcome::Failure,
            Report::Success => return AttemptOutcome::Success,
            Report::Unanswered | Report::Untold => return AttemptOutcome::Neither,
            Report::Response(status, headers) => (status, headers),
        };
        let fails_in_its_format = spelling == Spelling::OtherFormat
            && OTHER_FORMAT_FAILURES.contains(&status.as_u16())
            && !self.is_marked_by_header();
        if continues_handshake(status, headers, is_bare) {
            AttemptOutcome::Neither
        } else if fails_in_its_format
            || self.failure_responses.iter().any(|matcher| matcher.matches(status, headers))
        {
            AttemptOutcome::Failure
        } else if spelling == Spelling::Strict && self.is_sign_in(status, headers, matcher) {
            AttemptOutcome::Success
        } else {
            AttemptOutcome::Neither
        }
    }

    /// Whether a response with this status can be a failure.
    pub(crate) fn may_count(&self, status: StatusCode) -> bool {
        self.failure_responses.iter().any(|matcher| matcher.has_status(status))
    }

    /// Whether the site marks each failure with a header, which it can do in any format.
    fn is_marked_by_header(&self) -> bool {
        self.failure_responses.iter().all(|matcher| {
            matcher
                .headers
                .iter()
                .any(|(name, wanted)| name != LOCATION && *wanted != Wanted::Absent)
        })
    }

    fn is_sign_in(
        &self,
        status: StatusCode,
        headers: &HeaderMap,
        matcher: Option<&Matcher>,
    ) -> bool {
        let mut matching = self
            .success_responses
            .iter()
            .filter(|matcher| matcher.matches(status, headers))
            .peekable();
        let fits = if self.success_responses.is_empty() {
            status.as_u16() < 400
        } else {
            matching.peek().is_some()
        };
        // A header that the policy names is proof. A status alone is not, if the site only
        // sends the request elsewhere or the client back to the login.
        fits && (matching.any(|matcher| !matcher.headers.is_empty())
            || !redirects_without_sign_in(status, headers, matcher))
    }
}

/// Returns whether a response is a redirect that a site gives without signing anyone in.
fn redirects_without_sign_in(
    status: StatusCode,
    headers: &HeaderMap,
    matcher: Option<&Matcher>,
) -> bool {
    let location =
        headers.get(LOCATION).map(|location| String::from_utf8_lossy(location.as_bytes()));
    let leads_back =
        matcher.zip(location).is_some_and(|(matcher, location)| matcher.has_path_of(&location));
    MOVED_PAGE.contains(&status.as_u16()) || (status.is_redirection() && leads_back)
}

impl ResponseMatcher {
    /// Returns whether a response meets all the conditions.
    pub(crate) fn matches(&self, status: StatusCode, headers: &HeaderMap) -> bool {
        let has = |(name, wanted): &(HeaderName, Wanted)| match wanted {
            Wanted::Present => headers.contains_key(name),
            Wanted::Absent => !headers.contains_key(name),
            Wanted::OneOf(patterns) => headers.get_all(name).iter().any(|value| {
                let value = String::from_utf8_lossy(value.as_bytes()).to_lowercase();
                patterns.iter().any(|pattern| glob_text(&pattern.to_lowercase(), &value))
            }),
        };
        self.has_status(status) && self.headers.iter().all(has)
    }

    pub(super) fn needs(&self) -> impl Iterator<Item = Need> {
        self.headers
            .iter()
            .map(|(name, _)| Need::ResponseHeader(name.to_string()))
            .chain([Need::Status])
    }

    fn has_status(&self, status: StatusCode) -> bool {
        self.statuses.is_empty()
            || self.statuses.iter().any(|range| range.contains(&status.as_u16()))
    }
}

impl fmt::Display for ResponseMatcher {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let statuses = self.statuses.iter().map(|range| {
            if range.start() == range.end() {
                range.start().to_string()
            } else {
                format!("{} to {}", range.start(), range.end())
            }
        });
        let statuses = statuses.collect::<Vec<_>>().join(" or ");
        let status = (!statuses.is_empty()).then(|| format!("the status is {statuses}"));
        let headers =
            self.headers.iter().map(|(name, wanted)| format!("the header {name} {wanted}"));
        f.write_str(&status.into_iter().chain(headers).collect::<Vec<_>>().join(" and "))
    }
}

/// Returns whether a response is a normal step of an HTTP authentication handshake: it asks a
/// request with no password for credentials, or says that a Digest nonce was stale.
fn continues_handshake(status: StatusCode, headers: &HeaderMap, is_bare: bool) -> bool {
    if status != StatusCode::UNAUTHORIZED {
        return false;
    }
    let challenges = headers.get_all(WWW_AUTHENTICATE).iter();
    // A line may list several challenges, and commas also separate their parameters.
    let mut items = challenges.flat_map(|line| line.as_bytes().split(|byte| *byte == b','));
    items.any(|item| {
        let item = String::from_utf8_lossy(item).to_ascii_lowercase().replace('"', "");
        let words: Vec<&str> = item.split_ascii_whitespace().collect();
        match words[..] {
            ["stale=true"] | ["digest", "stale=true"] => true,
            ["basic" | "digest" | "negotiate" | "ntlm", ..] => is_bare,
            _ => false,
        }
    })
}
