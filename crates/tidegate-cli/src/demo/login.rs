//! The demo's login. It only checks a password: the gate does the counting and the banning.

use std::time::Duration;

use http::{Method, Request, StatusCode};
use tidegate_core::units::Size;
use tidegate_server::RequestBody;

const PASSWORD: &str = "tide";
/// How long checking a password takes, to imitate a real password hash.
const HASHING_TIME: Duration = Duration::from_millis(200);

/// Returns the login page. `rule` describes the gate's login rule, which the page shows.
pub(super) async fn page(request: Request<RequestBody>, rule: &str) -> (StatusCode, String) {
    let (status, title) = if request.method() != Method::POST {
        (StatusCode::OK, "Guess the password")
    } else if has_password(request).await {
        (StatusCode::OK, "You are signed in")
    } else {
        (StatusCode::UNAUTHORIZED, "Wrong password")
    };
    let content = format!(
        r#"<form method="post"><input name="password" type="password" aria-label="Password" placeholder="Password" required autofocus> <button>Sign in</button></form>
        <p>The password is <code>{PASSWORD}</code>, and the right one never counts. After five wrong ones, the
        next attempt bans you from the whole site. However many you send at once, only five are tried.</p>
        <p>The gate's rule: {}</p>
        <p>The demo's terminal has the commands that show and lift a ban. <a href="/">Back</a></p>"#,
        html_escape::encode_text(rule),
    );
    (status, tidegate::http::page(title, &content))
}

async fn has_password(request: Request<RequestBody>) -> bool {
    let form = request.into_body().read(Size(4096)).await.unwrap_or_default();
    tokio::time::sleep(HASHING_TIME).await;
    form_urlencoded::parse(&form).any(|(name, value)| name == "password" && value == PASSWORD)
}
