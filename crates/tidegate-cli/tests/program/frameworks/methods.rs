//! Ways to make a framework take a POST for a DELETE.

use super::application::Framework::{self, Express, Laravel, Rails};
use super::message::{
    FORM, JSON, MULTIPART, Request, disposition, gzip, multipart, request, utf16le,
};
use super::table::{ALL, NONE, Row, Table, honest, neighbour, odd};

/// Django has no method override.
const OVERRIDING: &[Framework] = &[Express, Laravel, Rails];

const IN_FORM: &str = "_method=DELETE";
const IN_JSON: &str = r#"{"_method":"DELETE"}"#;

pub(super) fn delete() -> Table {
    let plain = vec![honest(ALL, request("DELETE /x")), neighbour("upload", post())];
    let groups =
        [plain, in_headers(), in_query(), in_form(), in_json(), in_multipart(), after_padding()];
    Table {
        rule: "match = { method = 'DELETE', path = '/x' }".into(),
        handler: "delete",
        value: "",
        plain_request: |_| request("DELETE /x"),
        rows: groups.into_iter().flatten().collect(),
    }
}

fn post() -> Request {
    request("POST /x")
}

fn in_headers() -> Vec<Row> {
    let usual = "X-HTTP-Method-Override";
    vec![
        honest(OVERRIDING, post().header(usual, "DELETE")),
        honest(&[Express], post().header("X-HTTP-Method", "DELETE")),
        honest(&[Express], post().header("X-Method-Override", "DELETE")),
        odd(OVERRIDING, post().header(usual, "delete")),
        odd(&[Express], post().header(usual, "DELETE , PUT")),
        odd(&[Express], post().header(usual, "DELETE").header(usual, "PUT")),
        odd(&[Laravel, Rails], post().header("X_HTTP_Method_Override", "DELETE")),
        odd(&[Laravel], post().header("X.HTTP.Method.Override", "DELETE")),
        // The frameworks disagree on which of two overrides wins.
        odd(&[Laravel], post().header(usual, "DELETE").body(FORM, "_method=PUT")),
        odd(&[Express, Rails], post().header(usual, "PUT").body(FORM, IN_FORM)),
        odd(NONE, request("GET /x").header(usual, "DELETE")),
    ]
}

fn in_query() -> Vec<Row> {
    vec![
        honest(&[Express, Laravel], request("POST /x?_method=DELETE")),
        neighbour("upload", request("POST /x?payment_method=DELETE")),
        odd(&[Express, Laravel], request("POST /x?%5Fmethod=%64elete")),
        odd(&[Express], request("POST /x?_method=DELETE&_method=PUT")),
        odd(&[Laravel], request("POST /x?_method=PUT&_method=DELETE")),
        // PHP drops a name's leading spaces, cuts it at a NUL, and turns its dots into underscores.
        odd(&[Laravel], request("POST /x?+_method=DELETE")),
        odd(&[Laravel], request("POST /x?_method%00a=DELETE")),
        odd(&[Laravel], request("POST /x?.method=DELETE")),
        odd(NONE, request("POST /x?[method=DELETE")),
        // Laravel trims values.
        odd(&[Laravel], request("POST /x?_method=+DELETE%00")),
    ]
}

fn in_form() -> Vec<Row> {
    let form = |body: &str| post().body(FORM, body);
    vec![
        honest(OVERRIDING, form("a=1&_method=delete")),
        neighbour("upload", form("payment_method=DELETE&note=_method%3DDELETE")),
        odd(OVERRIDING, form("%5F%6Dethod=%44ELETE")),
        odd(OVERRIDING, form(IN_FORM).chunked()),
        odd(&[Laravel], form(".method=DELETE")),
        odd(&[Laravel], form("_method%00a=DELETE")),
        odd(&[Laravel, Rails], form("a=1& _method=DELETE")),
        odd(&[Express, Rails], form("[_method]=DELETE")),
        odd(&[Express], form("[_method]a=DELETE")),
        odd(&[Rails], form("]_method]]=DELETE")),
        odd(&[Express], form("_method[]=DELETE")),
        odd(&[Express], form("_method[0]=DELETE")),
        odd(&[Laravel, Rails], form("_method=DELETE\0")),
        odd(&[Laravel], form("_method=+%0BDELETE%00%0A")),
        odd(&[Express], form("\u{feff}_method=DELETE")),
        odd(&[Express], post().header("Content-Encoding", "gzip").body(FORM, gzip(IN_FORM))),
        odd(&[Laravel, Rails], post().header("Content-Encoding", "gzip").body(FORM, IN_FORM)),
        // Other types under which a body is read as a form.
        odd(&[Rails], post().untyped_body(IN_FORM)),
        odd(&[Rails], post().body("multipart/form-data", IN_FORM)),
        odd(&[Rails], post().body("multipart/mixed", IN_FORM)),
        odd(&[Laravel, Rails], post().body(&format!("{FORM},text/plain"), IN_FORM)),
        odd(&[Laravel], post().body(&format!("{FORM} a"), IN_FORM)),
        odd(OVERRIDING, post().body(&FORM.to_uppercase(), IN_FORM)),
    ]
}

fn in_json() -> Vec<Row> {
    let json = |body: &str| post().body(JSON, body);
    vec![
        honest(&[Express, Laravel], json(IN_JSON)),
        neighbour("upload", json(r#"{"note":"_method=DELETE","payment_method":"DELETE"}"#)),
        odd(&[Express, Laravel], json(r#"{"\u005fmethod" : "\u0044ELETE"}"#)),
        odd(&[Express, Laravel], json(r#"{"_method":"PUT","_method":"DELETE"}"#)),
        odd(&[Laravel], json(r#"{"_method":" DELETE\u0000"}"#)),
        odd(&[Express], json(r#"{"_method":["DELETE"]}"#)),
        odd(&[Express], json(&format!("\u{feff}{IN_JSON}"))),
        odd(&[Express], post().header("Content-Encoding", "gzip").body(JSON, gzip(IN_JSON))),
        odd(&[Express], post().body("application/json; charset=utf-16le", utf16le(IN_JSON))),
        // Laravel reads JSON if `/json` or `+json` is anywhere in the type.
        odd(&[Laravel], post().body("application/vnd.api+json", IN_JSON)),
        odd(&[Laravel], post().body("image/png; a=/json", IN_JSON)),
        odd(&[Laravel], post().body(&format!("{FORM}; a=+json"), IN_JSON)),
    ]
}

fn in_multipart() -> Vec<Row> {
    let part = |headers: &str| post().body(MULTIPART, multipart(&[(headers, "DELETE")]));
    let usual = multipart(&[(&disposition("name=\"_method\""), "DELETE")]);
    vec![
        honest(OVERRIDING, post().body(MULTIPART, usual.as_str())),
        odd(OVERRIDING, part(&disposition("name=_method"))),
        odd(&[Laravel], part(&disposition("name='_method'"))),
        odd(&[Laravel], part(&disposition("name=\".method\""))),
        odd(&[Rails], part(&disposition(r#"name="\_method""#))),
        odd(&[Laravel, Rails], part(&disposition("name=\"a\"; name=\"_method\""))),
        odd(&[Rails], part(&disposition("name=\"a; name=_method;\""))),
        odd(&[Laravel], part(&disposition("name=\"_met\r\nhod\""))),
        odd(&[Rails], part("Content-ID: _method")),
        odd(&[Rails], part("X-Content-Disposition: a; name=_method")),
        odd(&[Laravel], post().body(MULTIPART, usual.replace("\r\n", "\n"))),
        odd(&[Laravel], post().body(MULTIPART, usual.replace("\r\n--cut--\r\n", ""))),
        odd(&[Rails], post().body("multipart/mixed; boundary=cut", usual.as_str())),
        odd(&[Laravel, Rails], post().body("multipart/form-data; xboundary=cut", usual.as_str())),
    ]
}

/// These bodies are larger than the gate holds in memory.
fn after_padding() -> Vec<Row> {
    let padding = "a".repeat(2_000_000);
    let file = disposition("name=\"file\"; filename=\"a.txt\"");
    let field = disposition("name=\"_method\"");
    let upload = multipart(&[(&file, &padding)]);
    let upload_and_override = multipart(&[(&file, &padding), (&field, "DELETE")]);
    vec![
        neighbour("upload", post().body(MULTIPART, upload)),
        neighbour("upload", post().body(FORM, format!("a={padding}"))),
        neighbour("upload", post().body(JSON, format!(r#"{{"a":"{padding}"}}"#))),
        neighbour("upload", post().body("application/octet-stream", padding.as_str())),
        odd(OVERRIDING, post().body(MULTIPART, upload_and_override)),
        odd(OVERRIDING, post().body(FORM, format!("a={padding}&{IN_FORM}"))),
        odd(OVERRIDING, post().body(FORM, format!("a={padding}&{IN_FORM}")).chunked()),
        odd(
            &[Express, Laravel],
            post().body(JSON, format!(r#"{{"a":"{padding}","_method":"DELETE"}}"#)),
        ),
        // The padding is inside the field, where the framework skips it.
        odd(&[Laravel], post().body(FORM, format!("_method={}DELETE", "+".repeat(padding.len())))),
        odd(&[Laravel], post().body(FORM, format!("_method%00{padding}=DELETE"))),
        odd(
            &[Laravel, Rails],
            post().body(FORM, format!("a=1&{}{IN_FORM}", " ".repeat(padding.len()))),
        ),
    ]
}
