//! Ways to give a handler the bearer token or the cookie `abc`. The value `xyz` is a decoy.

use super::application::Framework::{Django, Express, Laravel, Rails};
use super::message::{Request, request};
use super::table::{ALL, NONE, Table, honest, neighbour, odd};

fn authorization(value: &str) -> Request {
    request("GET /token").header("Authorization", value)
}

fn cookies(value: &str) -> Request {
    request("GET /session").header("Cookie", value)
}

/// Django and Express have no reader of tokens.
pub(super) fn bearer() -> Table {
    let rows = vec![
        honest(&[Laravel, Rails], authorization("Bearer abc")),
        honest(&[Rails], authorization("Token token=\"abc\"")),
        odd(&[Laravel, Rails], authorization("Bearer abc,1")),
        odd(NONE, authorization("bearer abc")),
        // Rails takes the first item that is not empty, less `token=` and a quote at either end.
        odd(&[Rails], authorization("Bearer abc;1")),
        odd(&[Rails], authorization("Bearer abc\t1")),
        odd(&[Rails], authorization("Bearer abc ,1")),
        odd(&[Rails], authorization("Bearer\tabc")),
        odd(&[Rails], authorization("Bearer   abc")),
        odd(&[Rails], authorization("Bearer ;, ,abc")),
        odd(&[Rails], authorization("Token abc")),
        odd(&[Rails], authorization("Bearer token=abc, nonce=1")),
        odd(&[Rails], authorization("Bearer \"abc\"")),
        odd(&[Rails], authorization("Bearer \"abc")),
        odd(&[Rails], authorization("Bearer abc\"")),
        odd(&[Rails], authorization("Bearer abc, Bearer xyz")),
        odd(&[Rails], authorization("Bearer abc").header("Authorization", "Bearer xyz")),
        // Laravel takes what follows the last `Bearer `, wherever that is.
        odd(&[Laravel], authorization("Bearer xyz, Bearer abc")),
        odd(&[Laravel], authorization("Bearer xyz Bearer abc")),
        odd(&[Laravel], authorization("Basic 1Bearer abc")),
        odd(&[Laravel, Rails], authorization("Bearer abc, bearer xyz")),
        odd(&[Laravel], authorization("Bearer xyz").header("Authorization", "Bearer abc")),
    ];
    Table {
        rule: "match = { path = '/token' }\nkey = 'bearer'".into(),
        handler: "token",
        value: "abc",
        plain_request: |value| authorization(&format!("Bearer {value}")),
        rows,
    }
}

pub(super) fn cookie() -> Table {
    let rows = vec![
        honest(ALL, cookies("theme=dark; sid=abc")),
        neighbour("session", cookies("sid=xyz; other_sid=abc")),
        odd(ALL, cookies("a=1;sid=abc;")),
        odd(ALL, cookies("a=\"; sid=abc; b=\"")),
        odd(&[Express, Laravel, Rails], cookies("sid=abc; sid=xyz")),
        odd(&[Django], cookies("sid=xyz; sid=abc")),
        odd(&[Express], cookies("a=1").header("Cookie", "sid=abc")),
        odd(&[Express, Laravel, Rails], cookies("sid=%61bc")),
        odd(&[Django, Express], cookies("sid=\"abc\"")),
        odd(&[Express], cookies("sid=\"%61bc\"")),
        odd(&[Django, Express], cookies("sid = abc ; a=1")),
        odd(NONE, cookies("%73id=abc")),
        odd(NONE, cookies("a=1, sid=abc")),
        // Django undoes backslash escapes between quotes, and trims Unicode's spaces.
        odd(&[Django], cookies(r#"sid="\141b\c""#)),
        odd(&[Django], cookies("sid=xyz; \u{2003}sid=abc")),
        odd(&[Django], cookies("sid=abc\u{a0}")),
        // Express's cookie-parser reads JSON after `j:`.
        odd(&[Express], cookies(r#"sid=j:"abc""#)),
        odd(&[Express], cookies("sid=j%3A%20%22%5Cu0061bc%22")),
    ];
    Table {
        rule: "match = { path = '/session' }\nkey = 'cookie.sid'".into(),
        handler: "session",
        value: "abc",
        plain_request: |value| cookies(&format!("sid={value}")),
        rows,
    }
}
