//! Which responses are a sign-in, and which are only a step of HTTP authentication.

use http::StatusCode;
use tidegate::{Report, Request, Ticket};

use crate::rig::{Rig, Store, client, headers};

on_each_store!(
    only_a_sign_in_at_the_path_as_written_resets,
    success_says_which_responses_are_a_sign_in,
    a_sign_in_under_another_spelling_of_an_account_resets_nothing,
    a_wrong_password_in_another_format_is_a_failure,
    no_step_of_a_normal_authentication_round_is_a_failure,
    under_a_rule_for_a_form_any_body_has_tried_a_password,
    a_login_that_names_another_method_resets_nothing,
);

const LOGIN: &str = "match.path = '/admin/login/'\nfailure.status = 200\nreset_on_success = true\n";
/// NTLM's first and last messages, and the first inside SPNEGO.
const NTLM_NEGOTIATE: &str = "NTLM TlRMTVNTUAABAAAAB4IIog==";
const NTLM_AUTHENTICATE: &str = "NTLM TlRMTVNTUAADAAAAGAAYAA==";
const SPNEGO_INITIAL: &str = "Negotiate YEgGBisGAQUFAqA+";

async fn answer(rig: &Rig, request: Request<'_>, status: u16, response: &[(&str, &str)]) {
    let report = Report::Response(StatusCode::from_u16(status).unwrap(), &headers(response));
    assert!(rig.attempt(request, report).await.is_allowed());
}

fn post(path: &str) -> Request<'_> {
    client().method("POST").path(path)
}

async fn only_a_sign_in_at_the_path_as_written_resets(store: &Store) {
    let rig = store.rule("sliding-window", "5/10m", LOGIN).await;
    answer(&rig, post("/admin/login/"), 200, &[]).await;
    for (path, status, location) in [
        ("/admin/login", 302, "/admin/"),
        ("/admin/LOGIN/", 302, "/admin/"),
        ("/index.php/admin/login/", 302, "/admin/"),
        ("/admin/login/", 302, "https://a.example/admin/login/?next=/"),
        ("/admin/login/", 301, "/elsewhere"),
        ("/admin/login/", 403, ""),
    ] {
        answer(&rig, post(path), status, &[("location", location)]).await;
        assert_eq!(rig.usage().await, (1, 0), "{path} {status} {location}");
    }
    answer(&rig, post("/admin/login/"), 302, &[("location", "/admin/")]).await;
    assert_eq!(rig.usage().await, (0, 0));
}

async fn success_says_which_responses_are_a_sign_in(store: &Store) {
    let success = "success = { status = 302, header.set-cookie = 'sessionid=*' }";
    let rig = store.rule("sliding-window", "5/10m", &format!("{LOGIN}{success}")).await;
    for (status, cookie, used) in
        [(200, "a=1", 1), (302, "a=1", 1), (204, "sessionid=1", 1), (302, "sessionid=1", 0)]
    {
        answer(&rig, post("/admin/login/"), status, &[("set-cookie", cookie)]).await;
        assert_eq!(rig.usage().await, (used, 0), "{status} {cookie}");
    }
    let alone = tidegate::parse_policy("rule = [{ name = 'r', limit = '1/1h', success = true }]");
    assert!(alone.unwrap_err().message().contains("`success` needs `failure`"));
}

async fn a_sign_in_under_another_spelling_of_an_account_resets_nothing(store: &Store) {
    let rig = store.rule("sliding-window", "2/10m", &format!("{LOGIN}key = 'form.user'")).await;
    let as_user = |body: &'static str| post("/admin/login/").body(body.as_bytes());
    answer(&rig, as_user("user=alice"), 200, &[]).await;
    answer(&rig, as_user("user=Alice"), 302, &[]).await;
    answer(&rig, as_user("user=alice"), 200, &[]).await;
    assert!(!rig.allows(as_user("user=alice")).await);
}

async fn a_wrong_password_in_another_format_is_a_failure(store: &Store) {
    let rig =
        store.rule("sliding-window", "5/10m", "match.path = '/login'\nfailure.status = 200").await;
    for (path, status, used) in [
        ("/login", 401, 0),
        ("/login.html", 422, 0),
        ("/login.json", 404, 0),
        ("/login.json", 401, 1),
        ("/login.xml", 406, 2),
    ] {
        answer(&rig, post(path), status, &[]).await;
        assert_eq!(rig.usage().await, (used, 0), "{path} {status}");
    }
    let by_header = "match.path = '/login'\nfailure.header.tidegate-login = 'failed'";
    let rig = store.rule("sliding-window", "5/10m", by_header).await;
    answer(&rig, post("/login.json"), 401, &[]).await;
    assert_eq!(rig.usage().await, (0, 0));
}

async fn a_login_that_names_another_method_resets_nothing(store: &Store) {
    let rig =
        store.rule("sliding-window", "5/10m", &format!("match.method = 'POST'\n{LOGIN}")).await;
    answer(&rig, post("/admin/login/"), 200, &[]).await;
    for (body, used) in [("_method=DELETE", 1), ("rest_route=/x", 1), ("_method=POST", 0)] {
        answer(&rig, post("/admin/login/").body(body.as_bytes()), 204, &[]).await;
        assert_eq!(rig.usage().await, (used, 0), "{body}");
    }
}

async fn under_a_rule_for_a_form_any_body_has_tried_a_password(store: &Store) {
    let (sent, challenge) =
        (headers(&[("accept", "*/*")]), headers(&[("www-authenticate", "Basic")]));
    for (options, fails) in [
        ("match = { method = 'POST', path = '/login' }", true),
        ("match = { method = 'POST', path = '/**' }", false),
        ("match.path = '/login'", false),
    ] {
        let rig = store
            .rule("sliding-window", "5/10m", &format!("failure.status = 401\n{options}"))
            .await;
        for (body, used) in [("", 0), ("u=a&senha=b", u64::from(fails))] {
            let ticket = rig.ticket(post("/login").headers(&sent).body(body.as_bytes())).await;
            let ticket: Ticket = ticket.to_string().parse().unwrap();
            rig.report(&ticket, Report::Response(StatusCode::UNAUTHORIZED, &challenge))
                .await
                .unwrap();
            assert_eq!(rig.usage().await, (used, 0), "{options} {body}");
        }
    }
}

async fn no_step_of_a_normal_authentication_round_is_a_failure(store: &Store) {
    let rig = store.rule("sliding-window", "99/10m", "failure = true").await;
    let xml = "<propfind xmlns='DAV:'/>";
    let mut failures = 0;
    for (method, authorization, body, challenge, fails) in [
        ("PROPFIND", None, xml, "Basic realm=\"x\"", false),
        ("PUT", None, "password=in a file", "Digest realm=\"x\", nonce=\"1\"", false),
        ("POST", None, r#"{"title": "a"}"#, "Bearer realm=\"x\", Basic realm=\"x\"", false),
        ("OPTIONS", Some("Bearer"), "", "NTLM", false),
        ("POST", Some(NTLM_NEGOTIATE), xml, "NTLM TlRMTVNTUAACAAAA", false),
        ("GET", Some(SPNEGO_INITIAL), "", "Negotiate oYIB", false),
        ("GET", Some("Digest username=\"a\""), "", "Digest realm=\"x\", stale=TRUE", false),
        ("GET", Some("Digest username=\"a\""), "", "Digest realm=\"x\", stale=false", true),
        ("PROPFIND", Some("Basic eDp5"), xml, "Basic realm=\"x\"", true),
        ("GET", Some(NTLM_AUTHENTICATE), "", "NTLM", true),
        ("POST", None, "user=a&password=b", "Basic realm=\"x\"", true),
        ("POST", None, r#"{"size": "footprint", "for": "a passenger"}"#, "Basic", false),
        ("POST", None, &format!(r#"{{"text": "{}"}}"#, "x".repeat(20_000)), "Basic", false),
        ("POST", None, "user=a&user%5Bpw%5D=b", "Basic", true),
        ("PUT", None, r#"{"pin": "1234"}"#, "Basic", true),
        ("POST", Some(NTLM_NEGOTIATE), r#"{"\u0070assword": "b"}"#, "Basic realm=\"x\"", true),
    ] {
        let sent: Vec<_> = [("accept", "*/*")]
            .into_iter()
            .chain(authorization.map(|value| ("authorization", value)))
            .chain(body.starts_with('{').then_some(("content-type", "application/json")))
            .collect();
        let sent = headers(&sent);
        let request = client().method(method).headers(&sent).body(body.as_bytes());
        answer(&rig, request, 401, &[("www-authenticate", challenge)]).await;
        failures += u64::from(fails);
        assert_eq!(rig.usage().await, (failures, 0), "{method} {authorization:?} {body}");
    }
}

#[tokio::test]
async fn a_ticket_from_serde_is_checked_as_one_from_text_is() {
    let rig = Rig::open("rule = [{ name = 'r', limit = '9/1h', failure = true }]").await;
    let ticket = rig.ticket(client()).await;
    let mut json = serde_json::to_value(&ticket).unwrap();
    assert_eq!(serde_json::from_value::<Ticket>(json.clone()).unwrap(), ticket);
    assert!(json["claims"]["attempts"].is_array() && json["claims"]["bare"].is_boolean(), "{json}");
    json["receipts"] = serde_json::json!([]);
    assert!(
        serde_json::from_value::<Ticket>(json).unwrap_err().to_string().contains("not a ticket")
    );
}
