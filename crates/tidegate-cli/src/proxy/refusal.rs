//! The proxy's own answers: a page for a browser, and `application/problem+json` for others.

use http::header::ACCEPT;
use http::{HeaderMap, StatusCode};
use serde::Serialize;
use tidegate::{Policy, Reason, Verdict};
use tidegate_core::policy::RefusalPages;

use crate::reply::{self, Fault, HTML, JSON, Response};

const PROBLEM: &str = "application/problem+json";
const QUOTA_EXCEEDED: &str = "https://iana.org/assignments/http-problem-types#quota-exceeded";

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Audience {
    Browser,
    Program,
}

/// RFC 9457.
#[derive(Default, Serialize)]
struct Problem<'a> {
    #[serde(rename = "type")]
    kind: &'a str,
    title: &'a str,
    status: u16,
    detail: &'a str,
    #[serde(rename = "violated-policies", skip_serializing_if = "Vec::is_empty")]
    violated: Vec<&'a str>,
    #[serde(flatten)]
    verdict: Option<&'a Verdict>,
}

impl Audience {
    pub(super) fn of(headers: &HeaderMap) -> Self {
        let mut accepted =
            headers.get_all(ACCEPT).iter().flat_map(|line| line.as_bytes().windows(9));
        if accepted.any(|text| text.eq_ignore_ascii_case(b"text/html")) {
            Self::Browser
        } else {
            Self::Program
        }
    }
}

pub(super) fn refuse(verdict: &Verdict, policy: &Policy, audience: Audience) -> Response {
    let pages = verdict.rule().and_then(|name| policy.rule(name)).map(|rule| rule.pages());
    let (own, content_type, no_wait) = match audience {
        Audience::Browser => (pages.and_then(|pages| pages.html.as_ref()), HTML, ""),
        Audience::Program => (pages.and_then(|pages| pages.json.as_ref()), JSON, "null"),
    };
    let mut response = match own {
        Some(page) => {
            let wait = verdict.retry_after_secs().map_or(no_wait.into(), |wait| wait.to_string());
            reply::whole(
                verdict.status(),
                content_type,
                page.replace(RefusalPages::RETRY_AFTER, &wait),
            )
        }
        None => answer(verdict.status(), &detail(verdict), Some(verdict), audience),
    };
    verdict.write_headers(response.headers_mut());
    response
}

pub(super) fn explain(fault: &Fault, audience: Audience) -> Response {
    let mut detail = format!("{}.", fault.cause);
    detail[..1].make_ascii_uppercase();
    answer(fault.status, &detail, None, audience)
}

fn answer(
    status: StatusCode,
    detail: &str,
    verdict: Option<&Verdict>,
    audience: Audience,
) -> Response {
    let title = status.canonical_reason().unwrap_or_default();
    if audience == Audience::Browser {
        return reply::whole(
            status,
            HTML,
            reply::page(title, &format!("<p>{}</p>", html_escape::encode_text(detail))),
        );
    }
    let kind = if status == StatusCode::TOO_MANY_REQUESTS { QUOTA_EXCEEDED } else { "about:blank" };
    let violated = verdict
        .iter()
        .flat_map(|verdict| verdict.standings())
        .map(|standing| standing.rule())
        .collect();
    let problem = Problem { kind, title, status: status.as_u16(), detail, violated, verdict };
    reply::whole(
        status,
        PROBLEM,
        serde_json::to_vec(&problem).expect("a problem has only string keys"),
    )
}

fn detail(verdict: &Verdict) -> String {
    match (verdict.reason(), verdict.retry_after_secs()) {
        (Reason::Banned, Some(wait)) => {
            format!("You are blocked for now. Please try again in {}.", reply::wait_in_words(wait))
        }
        (Reason::Banned, None) => "You are blocked.".into(),
        (Reason::Outage, _) => {
            "This request cannot be checked just now. Please try again shortly.".into()
        }
        (_, Some(wait)) => {
            format!("You have reached a limit. Please try again in {}.", reply::wait_in_words(wait))
        }
        (Reason::TooCostly, _) if verdict.limit() != Some(0) => {
            "This request needs more than the limit ever allows, so waiting will not help.".into()
        }
        _ => "This request is not allowed.".into(),
    }
}
