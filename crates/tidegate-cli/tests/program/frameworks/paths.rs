//! Spellings of a path.

use super::application::Framework::{Django, Express, Laravel, Rails};
use super::message::{FORM, request};
use super::table::{ALL, NONE, Table, honest, neighbour, odd};

pub(super) fn login() -> Table {
    let rows = vec![
        honest(ALL, request("POST /login")),
        honest(ALL, request("POST /login?next=/a.js")),
        neighbour("help", request("POST /login-help")),
        neighbour("help", request("POST /login/help")),
        neighbour("help", request("POST /login-help?next=/login")),
        // Slashes, case and encoding.
        odd(&[Express, Laravel, Rails], request("POST /login/")),
        odd(&[Laravel, Rails], request("POST /login//")),
        odd(&[Rails], request("POST //login")),
        odd(&[Express], request("POST /LOGIN")),
        odd(&[Django, Laravel], request("POST /%6cogin")),
        odd(ALL, request("POST http://shop.example/login")),
        odd(ALL, request("POST /login#a")),
        odd(NONE, request("POST /login%2F")),
        odd(NONE, request("POST /a/../login")),
        odd(NONE, request("POST /login;a")),
        odd(NONE, request("POST /login%0a")),
        odd(NONE, request("POST /login%00")),
        odd(NONE, request("post /login")),
        // A fragment makes Express use Node's older URL parser.
        odd(&[Express], request("POST /login\\#")),
        odd(&[Express], request("POST //user@host/login#")),
        odd(NONE, request("POST //user@host/login")),
        // Rails takes any format. It ends at a raw dot or slash, but not at an encoded one.
        odd(&[Rails], request("POST /login.json")),
        odd(&[Rails], request("POST /login.json/")),
        odd(&[Rails], request("POST /login.js")),
        odd(&[Rails], request("POST /login.a-b_c~1")),
        odd(&[Rails], request("POST /login.a-format-that-is-far-longer-than-any-extension")),
        odd(&[Rails], request("POST /login.;a")),
        odd(&[Rails], request("POST /login.%20")),
        odd(&[Rails], request("POST /login.a%2Eb")),
        odd(&[Rails], request("POST /login.a%2Fb")),
        odd(&[Rails], request("POST /login.a%2F%2E%2E%2Fb")),
        odd(&[Rails], request("POST /login.a\\b")),
        odd(NONE, request("POST /login.tar.gz")),
        // Symfony, under Laravel, cuts the front controller's name from the start of the path.
        odd(&[Laravel], request("POST /index.php/login")),
        odd(&[Laravel], request("POST /index.php/login/")),
        odd(&[Laravel], request("POST /index.phplogin")),
        odd(&[Laravel], request("POST /index%2Ephp/login")),
        odd(&[Laravel], request("POST /%69ndex.php%6cogin")),
        odd(NONE, request("POST /a/index.php/login")),
        odd(NONE, request("POST /index.php/index.php/login")),
        // gunicorn cuts this prefix from the path, if the header comes from a proxy on loopback.
        odd(&[Django], request("POST /a/login").header("SCRIPT_NAME", "/a")),
        odd(NONE, request("POST /a").header("PATH_INFO", "/login")),
        odd(NONE, request("POST /a").header("X-Original-URL", "/login")),
        // An override that the framework ignores leaves the request a POST.
        odd(&[Django, Rails], request("POST /login?_method=PUT")),
        odd(&[Django], request("POST /login").header("X-HTTP-Method-Override", "PUT")),
    ];
    Table {
        rule: "match = { method = 'POST', path = '/login' }".into(),
        handler: "login",
        value: "",
        plain_request: |_| request("POST /login"),
        rows,
    }
}

/// `GET /app.css` is left out. Rails gives it to the handler unless a file has that name, and the
/// gate cannot know which files there are.
pub(super) fn page_beside_a_script() -> Table {
    let rows = vec![
        honest(ALL, request("GET /app")),
        honest(ALL, request("HEAD /app")),
        neighbour("script", request("GET /app.js")),
        neighbour("script", request("HEAD /app.js?v=2")),
        odd(&[Rails], request("GET /app.json")),
        odd(&[Rails], request("HEAD /app.html")),
        odd(&[Laravel], request("GET /index.php/app")),
        odd(&[Express, Laravel, Rails], request("POST /app").body(FORM, "_method=GET")),
        odd(&[Express, Laravel, Rails], request("POST /app").body(FORM, "_method=HEAD")),
        odd(&[Rails], request("POST /app.json").header("X-HTTP-Method-Override", "HEAD")),
    ];
    Table {
        rule: "match = { method = 'GET', path = '/app' }".into(),
        handler: "app",
        value: "",
        plain_request: |_| request("GET /app"),
        rows,
    }
}
