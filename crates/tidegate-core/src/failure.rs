//! How a request ended, and whether that is a failure.

use std::fmt;
use std::ops::RangeInclusive;

use http::header::WWW_AUTHENTICATE;
use http::{HeaderMap, HeaderName, StatusCode};

use crate::matcher::Wanted;
use crate::request::text::glob_text;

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

/// A rule's `failure`, `reserve`, `reset_on_success` and `last_chance`.
#[derive(Clone, Debug)]
pub(crate) struct Failures {
    /// A response that shows any of them is a failure.
    pub signs: Vec<Sign>,
    pub reserve: bool,
    pub reset_on_success: bool,
    pub last_chance: bool,
}

/// Conditions on a response that must all hold.
#[derive(Clone, Debug)]
pub(crate) struct Sign {
    pub statuses: Vec<RangeInclusive<u16>>,
    pub headers: Vec<(HeaderName, Wanted)>,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Judgement {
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

impl Failures {
    /// `bare` says that the request had no `Authorization` and no body.
    pub(crate) fn judge(&self, report: Report<'_>, bare: bool) -> Judgement {
        match report {
            Report::Failure => Judgement::Failure,
            Report::Success => Judgement::Success,
            Report::Unanswered | Report::Untold => Judgement::Neither,
            Report::Response(status, headers) if bare && asks_for_password(status, headers) => {
                Judgement::Neither
            }
            Report::Response(status, headers)
                if self.signs.iter().any(|sign| sign.shows(status, headers)) =>
            {
                Judgement::Failure
            }
            Report::Response(status, _) if status.as_u16() < 400 => Judgement::Success,
            Report::Response(..) => Judgement::Neither,
        }
    }
}

impl Sign {
    pub(crate) fn shows(&self, status: StatusCode, headers: &HeaderMap) -> bool {
        let has = |(name, wanted): &(HeaderName, Wanted)| match wanted {
            Wanted::Present => headers.contains_key(name),
            Wanted::Absent => !headers.contains_key(name),
            Wanted::OneOf(patterns) => headers.get_all(name).iter().any(|value| {
                let value = String::from_utf8_lossy(value.as_bytes()).to_lowercase();
                patterns.iter().any(|pattern| glob_text(&pattern.to_lowercase(), &value))
            }),
        };
        (self.statuses.is_empty()
            || self.statuses.iter().any(|range| range.contains(&status.as_u16())))
            && self.headers.iter().all(has)
    }
}

impl fmt::Display for Sign {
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

/// A browser's first request to such a site has no password, and is told to send one.
fn asks_for_password(status: StatusCode, headers: &HeaderMap) -> bool {
    let schemes = headers
        .get_all(WWW_AUTHENTICATE)
        .iter()
        .filter_map(|value| value.to_str().ok()?.split(' ').next());
    let mut schemes = schemes.map(str::to_ascii_lowercase);
    status == StatusCode::UNAUTHORIZED
        && schemes.any(|scheme| ["basic", "digest", "negotiate", "ntlm"].contains(&scheme.as_str()))
}
