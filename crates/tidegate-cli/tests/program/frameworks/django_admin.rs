//! A failure rule on the login of Django's admin site, which answers a wrong password with 200, a
//! right one with 302, and a failed CSRF check with 403.

use std::net::SocketAddr;

use super::application::{Application, Framework};
use super::message::{FORM, Reply, request};
use crate::gate::Gate;

const LOGIN: &str = "/admin/login/";
const SUCCESS: &str = "success = { status = 302 }";

/// Django's CSRF check passes when a cookie and a field hold the same 32 characters.
const CSRF_TOKEN: &str = "0123456789abcdefghijklmnopqrstuv";

/// Paths that a rule on the login matches too. To Django they are unknown pages of the admin site,
/// so it reads no password, and sends a stranger to the login with the same 302 as for a sign-in.
const REDIRECTED: [&str; 5] =
    ["/admin/login", "/admin/login//", "/admin/LOGIN/", "/admin/login/;a", "/admin/login.json"];

fn guard(django: &Application, path: &str, option: &str) -> Gate {
    let policy = format!(
        "[admin]
        listen = 0
        [[rule]]
        name = 'login'
        match = {{ method = 'POST', path = '{path}' }}
        key = ['ip', 'form.username']
        failure = {{ status = 200 }}
        reset_on_success = true
        limit = '5/10m'
        ban = '30m'
        {option}"
    );
    Gate::before(django.address, &policy)
}

/// Posts the login form.
async fn sign_in(to: SocketAddr, path: &str, username: &str, password: &str) -> Reply {
    let form = format!("csrfmiddlewaretoken={CSRF_TOKEN}&username={username}&password={password}");
    let post =
        request(&format!("POST {path}")).header("Cookie", &format!("csrftoken={CSRF_TOKEN}"));
    post.body(FORM, form).send(to).await.unwrap()
}

/// Sends `count` wrong passwords, and returns how many of them Django checked.
async fn guess(gate: &Gate, username: &str, count: usize) -> usize {
    let mut checked = 0;
    for _ in 0..count {
        if sign_in(gate.proxy(), LOGIN, username, "wrong").await.status == 200 {
            checked += 1;
        }
    }
    checked
}

fn bans(gate: &Gate) -> usize {
    gate.ask(&["ban", "list"])["items"].as_array().unwrap().len()
}

#[tokio::test]
async fn a_sign_in_resets_the_failures_and_a_redirect_that_reads_no_password_does_not() {
    let django = Application::start(Framework::Django);
    for path in REDIRECTED {
        let reply = sign_in(django.address, path, "alice", "wrong").await;
        assert_eq!(reply.status, 302, "{path}");
        assert!(reply.header("location").unwrap().starts_with("/admin/login/?next="), "{path}");
    }

    let mut failures = Vec::new();
    for option in ["", SUCCESS] {
        for rule_path in [LOGIN, "/admin/login"] {
            let gate = guard(&django, rule_path, option);
            for (index, path) in REDIRECTED.into_iter().enumerate() {
                // Each username has a count and a ban of its own.
                let username = format!("user{index}");
                let bans_before = bans(&gate);
                let mut checked = guess(&gate, &username, 4).await;
                sign_in(gate.proxy(), path, &username, "wrong").await;
                checked += guess(&gate, &username, 2).await;
                let banned = bans(&gate) > bans_before;
                if checked != 5 || !banned {
                    failures.push(format!(
                        "[path = {rule_path} {option}] with a POST to {path} after the fourth, \
                         {checked} of 6 guesses are checked; banned: {banned}"
                    ));
                }
            }
        }

        let gate = guard(&django, LOGIN, option);
        assert_eq!(guess(&gate, "alice", 4).await, 4);
        assert_eq!(sign_in(gate.proxy(), LOGIN, "alice", "right").await.status, 302);
        let checked = guess(&gate, "alice", 6).await;
        if checked != 5 {
            failures
                .push(format!("[{option}] after a sign-in, {checked} of 6 guesses are checked"));
        }
    }
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

#[tokio::test]
async fn posts_that_fail_the_csrf_check_ban_nobody() {
    let django = Application::start(Framework::Django);
    for option in ["", SUCCESS] {
        let gate = guard(&django, LOGIN, option);
        // This is what another site can make a visitor's browser send.
        let forged = request(&format!("POST {LOGIN}"))
            .header("Origin", "http://other.example")
            .body(FORM, "username=alice&password=wrong");
        for _ in 0..6 {
            assert_eq!(forged.send(gate.proxy()).await.unwrap().status, 403, "{option}");
        }
        assert_eq!(bans(&gate), 0, "{option}");
        assert_eq!(sign_in(gate.proxy(), LOGIN, "alice", "right").await.status, 302, "{option}");
    }
}
