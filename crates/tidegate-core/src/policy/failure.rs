//! How a request ended, and whether that is a failure.

use std::fmt;
use std::ops::RangeInclusive;

use http::header::{LOCATION, WWW_AUTHENTICATE};
use http::{HeaderMap, HeaderName, StatusCode};

use super::matcher::{Matcher, Wanted};
use crate::decide::ticket::Spelling;
use crate::request::text::glob_text;

/// How frameworks answer a wrong password that was posted in another format, as to `/login.json`.
/// Rails also gives a 422 there, but so it does for a failed CSRF check.
const OTHER_FORMAT_FAILURES: [u16; 2] = [401, 406];

/// The redirects that say that a page has moved. A site gives them without reading a password.
pub(crate) const MOVED_PAGE: [u16; 3] = [301, 307, 308];

/// How an attempt ended.
#[derive(Clone, Copy, Debug)]
pub enum Report<'a> {
    /// It failed, under every failure rule that it matched.
    Failure,
    /// It succeeded.
    Success,
    /// The site gave this response, which each rule judges by its `failure`.
    Response(StatusCode, &'a HeaderMap),
    /// It was never tried, or its result is known to nobody.
    Unanswered,
    /// It has ended, and how is not said. It is neither a failure nor refunded.
    Untold,
}

/// A report, and perhaps the request's true cost. A [`Report`] converts into one.
#[derive(Clone, Copy, Debug)]
pub struct Ending<'a> {
    pub(crate) report: Report<'a>,
    pub(crate) cost: Option<u64>,
}

/// A rule's `failure`, `success`, `reserve`, `reset_on_success` and `last_chance`.
#[derive(Clone, Debug)]
pub(crate) struct FailurePolicy {
    /// A response that shows any of them is a failure.
    pub signs: Vec<ResponseMatcher>,
    /// If there are any, a response must show one of them to be a success.
    pub successes: Vec<ResponseMatcher>,
    pub reserve: bool,
    pub reset_on_success: bool,
    pub last_chance: bool,
}

/// Conditions on a response that must all hold.
#[derive(Clone, Debug)]
pub(crate) struct ResponseMatcher {
    pub statuses: Vec<RangeInclusive<u16>>,
    pub headers: Vec<(HeaderName, Wanted)>,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum AttemptOutcome {
    Failure,
    Success,
    /// Such as a 500 or a 400, which must not reset an account's failures.
    Neither,
}

impl<'a> Report<'a> {
    /// Adds what the request really cost, for the rules with `true_cost`.
    pub fn costing(self, cost: u64) -> Ending<'a> {
        Ending { report: self, cost: Some(cost) }
    }
}

impl<'a> From<Report<'a>> for Ending<'a> {
    fn from(report: Report<'a>) -> Self {
        Self { report, cost: None }
    }
}

impl FailurePolicy {
    /// Judges an attempt under a rule with this `matcher`. `bare` says that the request tried no password.
    pub(crate) fn judge(
        &self,
        report: Report<'_>,
        matcher: Option<&Matcher>,
        spelling: Spelling,
        bare: bool,
    ) -> AttemptOutcome {
        let (status, headers) = match report {
            Report::Failure => return AttemptOutcome::Failure,
            Report::Success => return AttemptOutcome::Success,
            Report::Unanswered | Report::Untold => return AttemptOutcome::Neither,
            Report::Response(status, headers) => (status, headers),
        };
        let fails_in_its_format = spelling == Spelling::OtherFormat
            && OTHER_FORMAT_FAILURES.contains(&status.as_u16())
            && !self.is_told_by_header();
        if continues_a_round(status, headers, bare) {
            AttemptOutcome::Neither
        } else if fails_in_its_format || self.signs.iter().any(|sign| sign.shows(status, headers)) {
            AttemptOutcome::Failure
        } else if spelling == Spelling::Strict && self.is_sign_in(status, headers, matcher) {
            AttemptOutcome::Success
        } else {
            AttemptOutcome::Neither
        }
    }

    /// Whether a response with this status can be a failure.
    pub(crate) fn may_count(&self, status: StatusCode) -> bool {
        self.signs.iter().any(|sign| sign.has_status(status))
    }

    /// Whether the site marks each failure with a header, which it can do in any format.
    fn is_told_by_header(&self) -> bool {
        self.signs.iter().all(|sign| {
            sign.headers.iter().any(|(name, wanted)| name != LOCATION && *wanted != Wanted::Absent)
        })
    }

    fn is_sign_in(
        &self,
        status: StatusCode,
        headers: &HeaderMap,
        matcher: Option<&Matcher>,
    ) -> bool {
        let mut shown = self.successes.iter().filter(|sign| sign.shows(status, headers)).peekable();
        let fits =
            if self.successes.is_empty() { status.as_u16() < 400 } else { shown.peek().is_some() };
        // A header that the policy names is proof. A status alone is not, if the site only
        // sends the request elsewhere or the client back to the login.
        fits && (shown.any(|sign| !sign.headers.is_empty())
            || !redirects_unread(status, headers, matcher))
    }
}

/// Whether a response is a redirect that a site gives without signing anyone in.
fn redirects_unread(status: StatusCode, headers: &HeaderMap, matcher: Option<&Matcher>) -> bool {
    let location =
        headers.get(LOCATION).map(|location| String::from_utf8_lossy(location.as_bytes()));
    let leads_back =
        matcher.zip(location).is_some_and(|(matcher, location)| matcher.has_path_of(&location));
    MOVED_PAGE.contains(&status.as_u16()) || (status.is_redirection() && leads_back)
}

impl ResponseMatcher {
    pub(crate) fn shows(&self, status: StatusCode, headers: &HeaderMap) -> bool {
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

    fn has_status(&self, status: StatusCode) -> bool {
        self.statuses.is_empty()
            || self.statuses.iter().any(|range| range.contains(&status.as_u16()))
    }
}

impl fmt::Display for ResponseMatcher {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let statuses = self.statuses.iter().map(|range| match range.start() == range.end() {
            true => range.start().to_string(),
            false => format!("{} to {}", range.start(), range.end()),
        });
        let statuses = statuses.collect::<Vec<_>>().join(" or ");
        let status = (!statuses.is_empty()).then(|| format!("the status is {statuses}"));
        let headers =
            self.headers.iter().map(|(name, wanted)| format!("the header {name} {wanted}"));
        f.write_str(&status.into_iter().chain(headers).collect::<Vec<_>>().join(" and "))
    }
}

/// Whether a response is a step in a normal round of HTTP authentication: it asks a `bare` request
/// for credentials, or says that a Digest nonce was stale.
fn continues_a_round(status: StatusCode, headers: &HeaderMap, bare: bool) -> bool {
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
            ["basic" | "digest" | "negotiate" | "ntlm", ..] => bare,
            _ => false,
        }
    })
}
