//! The API listener's OpenAPI document.

use http::Method;
use schemars::JsonSchema;
use serde_json::{Value, json};
use tidegate::Verdict;

use super::check::RequestDescription;
use super::report::{Reported, Settled};
use crate::openapi::Document;
use crate::reply::ErrorReply;

/// A verdict that refuses the described request, or an error in the call itself.
#[derive(JsonSchema)]
#[schemars(untagged)]
#[expect(dead_code, reason = "only its schema is used")]
enum VerdictOrError {
    Verdict(Verdict),
    Error(ErrorReply),
}

/// Returns the OpenAPI document of the API listener.
pub fn document() -> Value {
    let mut document = Document::new();
    let verdicts = [
        (200, document.reply::<Verdict>("The request may pass, and has been charged.")),
        (429, document.reply::<Verdict>("It is limited, banned for a time, or too costly.")),
        (
            403,
            document.reply::<VerdictOrError>(
                "It is denied or banned with no end; or the caller may not call.",
            ),
        ),
        (503, document.reply::<VerdictOrError>("Redis gave no answer, and a rule then denies.")),
    ];
    let check = json!({ "summary": "Decide a request", "requestBody": document.body::<RequestDescription<'_>>(), "responses": document.responses(verdicts) });
    document.add(&Method::POST, "/v1/check", check);

    let settled = [
        (200, document.reply::<Settled>("It is recorded.")),
        (409, document.reply::<ErrorReply>("The ticket is already settled, or has expired.")),
    ];
    let report = json!({ "summary": "Report how a request ended", "requestBody": document.body::<Reported>(), "responses": document.responses(settled) });
    document.add(&Method::POST, "/v1/report", report);

    let header = |name: &str, required: bool| json!({ "name": format!("X-Forwarded-{name}"), "in": "header", "required": required, "schema": { "type": "string" } });
    let parameters = json!([
        header("Uri", true),
        header("For", false),
        header("Method", false),
        header("Host", false)
    ]);
    let answer = |description: &str| json!({ "description": description });
    for (path, summary, refusal) in [
        (
            "/forward-auth",
            "Decide a request for Traefik or Caddy",
            ("4XX", "The answer for the client: a page, or problem+json."),
        ),
        (
            "/forward-auth/nginx",
            "Decide a request for nginx",
            ("403", "It is refused; Tidegate-Status and Tidegate-Message say how."),
        ),
    ] {
        let responses = json!({ "200": answer("The request may pass."), "400": answer("X-Forwarded-Uri is missing."), "401": answer("The token is missing or wrong."), refusal.0: answer(refusal.1) });
        document.add(
            &Method::GET,
            path,
            json!({ "summary": summary, "parameters": parameters, "responses": responses }),
        );
    }
    document.finish("Tidegate API", 8081, json!([{}, { "token": [] }]))
}
