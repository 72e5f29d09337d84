//! The demo's site. It counts nothing: all that it knows comes from the gate.

use std::net::SocketAddr;

use anyhow::Context;
use bytes::Bytes;
use http::{Request, Response, StatusCode};
use tidegate::Policy;
use tidegate::http::HTML;
use tidegate_core::config::describe_rule;
use tidegate_core::units::Limit;
use tidegate_server::{LocalSite, RequestBody};

use super::edge::Experiment;
use super::login;

const LINKS: &str = r#"<p><a href="/edge">Why the algorithm matters</a> (takes two seconds)<br><a href="/login">Guess a password, and get banned</a></p>"#;

pub(super) struct Site {
    visits: Limit,
    experiment: Experiment,
    login_rule: String,
}

impl Site {
    pub(super) fn new(policy: &Policy, gate: SocketAddr) -> anyhow::Result<Self> {
        let rule = |name| policy.rule(name).context("the demo lacks a rule");
        Ok(Self {
            visits: rule("per-user")?.limit(),
            experiment: Experiment::new(gate, rule("fixed-window")?.limit())?,
            login_rule: describe_rule(rule("login-failures")?),
        })
    }

    fn greeting(&self, request: &Request<RequestBody>) -> String {
        let query = form_urlencoded::parse(request.uri().query().unwrap_or("").as_bytes());
        let mut users = query
            .filter(|(name, user)| name.eq_ignore_ascii_case("user") && !user.trim().is_empty());
        let remaining = request
            .headers()
            .get("tidegate-remaining")
            .and_then(|value| value.to_str().ok()?.parse::<u64>().ok());
        let Some(((_, user), remaining)) = users.next().zip(remaining) else {
            let form = r#"<form><input name="user" aria-label="Your name" placeholder="Your name" required autofocus> <button>Visit</button></form>"#;
            return tidegate::http::page(
                "Who are you?",
                &format!("<p>Each name gets {}.</p>{form}{LINKS}", self.visits),
            );
        };
        let count = self.visits.count;
        let next = if remaining == 0 { "be refused" } else { "visit again" };
        tidegate::http::page(
            &format!("Hello, {}!", html_escape::encode_text(user.trim())),
            &format!(
                r#"<p>This is visit {} of {count} in a minute. Reload to {next}, or <a href="/">be someone else</a>.</p>{LINKS}"#,
                count.saturating_sub(remaining)
            ),
        )
    }
}

impl LocalSite for Site {
    async fn respond(&self, request: Request<RequestBody>) -> Response<Bytes> {
        let (status, page) = match request.uri().path() {
            "/" => (StatusCode::OK, self.greeting(&request)),
            "/login" => login::page(request, &self.login_rule).await,
            "/edge" => (StatusCode::OK, self.experiment.page().await),
            path if path.starts_with("/shop/") => {
                (StatusCode::OK, tidegate::http::page("A page of the shop", ""))
            }
            path if path.starts_with("/edge/") => {
                (StatusCode::OK, tidegate::http::page("Passed", ""))
            }
            _ => (
                StatusCode::NOT_FOUND,
                tidegate::http::page("Not Found", r#"<p><a href="/">Go to the start</a></p>"#),
            ),
        };
        tidegate::http::whole(status, HTML, page)
    }
}
