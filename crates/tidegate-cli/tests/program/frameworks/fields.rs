//! Ways to give a handler the field `phone` with the value `555`. The value `111` is a decoy.

use super::application::Framework::{Django, Express, Laravel, Rails};
use super::message::{
    FORM, JSON, MULTIPART, Request, disposition, gzip, multipart, request, utf16le,
};
use super::table::{ALL, NONE, Row, Table, honest, neighbour, odd};

const IN_FORM: &str = "phone=555";
const IN_JSON: &str = r#"{"phone":"555"}"#;

/// The handlers read both the query and the body, so the rows are the same whichever `key` names.
pub(super) fn phone(key: &str) -> Table {
    let plain_request: fn(&str) -> Request = if key.starts_with("query.") {
        |value| request(&format!("POST /sms?phone={value}"))
    } else {
        |value| post().body(FORM, format!("phone={value}"))
    };
    let groups = [in_query(), in_form(), in_json(), in_multipart(), in_query_and_body()];
    Table {
        rule: format!("match = {{ path = '/sms' }}\nkey = '{key}'"),
        handler: "sms",
        value: "555",
        plain_request,
        rows: groups.into_iter().flatten().collect(),
    }
}

fn post() -> Request {
    request("POST /sms")
}

fn in_query() -> Vec<Row> {
    let query = |query: &str| request(&format!("GET /sms?{query}"));
    vec![
        honest(ALL, query("phone=555")),
        neighbour("sms", query("phone=111&telephone=555")),
        odd(ALL, query("%70hone=%3555")),
        odd(&[Django, Laravel, Rails], query("phone=111&phone=555")),
        odd(&[Rails], query("phone=111&a=1;phone=555")),
        odd(&[Rails], query("phone=555;a=1")),
        odd(&[Laravel], query("phone=111&phone%00a=555")),
        odd(&[Laravel], query("phone=111&+phone=555")),
        odd(&[Rails], query("phone=111&[phone]=555")),
        odd(&[Rails], query("phone=111&]phone]]=555")),
        // Laravel trims values.
        odd(&[Laravel], query("phone=%0B555%00")),
        // Django decodes the query in the body's character set, even with no body.
        odd(
            &[Django],
            query("+AHA-hone=+ADUANQA1-").header("Content-Type", "text/plain; charset=utf-7"),
        ),
        odd(
            &[Django],
            query("phone=+ADUANQA1-").header("Content-Type", "text/plain; charset*=utf-8''utf-%37"),
        ),
    ]
}

fn in_form() -> Vec<Row> {
    let form = |body: &str| post().body(FORM, body);
    vec![
        honest(ALL, form(IN_FORM)),
        odd(ALL, form("%70hone=%3555")),
        odd(&[Django, Laravel, Rails], form("phone=111&phone=555")),
        odd(NONE, form("phone=111&a=1;phone=555")),
        odd(&[Laravel], form("phone=111&phone%00a=555")),
        odd(&[Laravel, Rails], form("phone=111& phone=555")),
        odd(&[Express, Rails], form("[phone]=555")),
        odd(&[Express], form("[phone]a=555")),
        odd(&[Rails], form("phone=111&phone]=555")),
        odd(&[Express], form("phone[]=555")),
        odd(&[Laravel, Rails], form("phone=555\0")),
        odd(&[Express], form("\u{feff}phone=555")),
        odd(&[Express], post().header("Content-Encoding", "gzip").body(FORM, gzip(IN_FORM))),
        odd(&[Express, Rails], request("GET /sms").body(FORM, IN_FORM)),
        odd(&[Rails], post().untyped_body(IN_FORM)),
        odd(&[Rails], post().body("multipart/form-data", IN_FORM)),
        odd(&[Rails], post().body("multipart/related", IN_FORM)),
        odd(&[Laravel, Rails], post().body(&format!("{FORM},text/plain"), IN_FORM)),
    ]
}

/// Django reads no JSON by itself.
fn in_json() -> Vec<Row> {
    let json = |body: &str| post().body(JSON, body);
    let reading_json = &[Express, Laravel, Rails];
    vec![
        honest(reading_json, json(IN_JSON)),
        honest(reading_json, json(r#"{"phone":555}"#)),
        odd(reading_json, json(r#"{"\u0070hone":"\u003555"}"#)),
        odd(reading_json, json(r#"{"phone":"111","phone":"555"}"#)),
        odd(reading_json, request("GET /sms").body(JSON, IN_JSON)),
        odd(&[Express, Laravel], json(r#"{"phone":5.55e2}"#)),
        odd(&[Express, Laravel], json(r#"{"phone":555.00000000000000001}"#)),
        // PHP prints a float with 14 digits.
        odd(&[Laravel], json(r#"{"phone":555.000000000001}"#)),
        odd(&[Express], json(r#"{"phone":[["555"]]}"#)),
        odd(&[Express], json(&format!("\u{feff}{IN_JSON}"))),
        odd(&[Express], post().body("application/json; charset=utf-16le", utf16le(IN_JSON))),
        odd(&[Laravel], post().body("image/png; a=/json", IN_JSON)),
        odd(
            &[Laravel],
            post().body(&format!("{FORM}; a=+json"), r#"{"a":"&phone=111&","phone":"555"}"#),
        ),
        // Ruby's parser takes comments and unknown escapes, and Rails has other names for the type.
        odd(&[Rails], json(r#"{"phone":"111","\phone":"555"}"#)),
        odd(&[Rails], post().body("text/x-json", format!("/**/{IN_JSON}"))),
        odd(&[Rails], post().body("application/jsonrequest", format!("/**/{IN_JSON}"))),
    ]
}

fn in_multipart() -> Vec<Row> {
    let named = disposition("name=\"phone\"");
    let part = |headers: &str| post().body(MULTIPART, multipart(&[(headers, "555")]));
    let usual = multipart(&[(&named, "555")]);
    let base64 = multipart(&[(&format!("{named}\r\nContent-Transfer-Encoding: base64"), "NTU1")]);
    let utf16 = multipart(&[(
        &format!("{named}\r\nContent-Type: text/plain; charset=utf-16le"),
        "5\x005\x005\0",
    )]);
    vec![
        honest(ALL, part(&named)),
        odd(ALL, part(&disposition("name=phone"))),
        odd(&[Laravel], part(&disposition("name='phone'"))),
        odd(&[Django], part(&disposition("name=\" phone \""))),
        odd(&[Django], part(&disposition("name*=utf-8''%70hone"))),
        odd(&[Rails], part(&disposition(r#"name="\phone""#))),
        odd(&[Django, Laravel, Rails], part(&disposition("name=\"a\"; name=\"phone\""))),
        odd(&[Rails], part(&disposition("name=\"a; name=phone;\""))),
        odd(&[Laravel], part(&disposition("name=\"ph\r\none\""))),
        odd(&[Django, Express], part(&disposition("name=\"phone\"; filename=\"\""))),
        odd(&[Rails], part("Content-ID: phone")),
        odd(&[Rails], part("X-Content-Disposition: a; name=phone")),
        odd(&[Django], post().body(MULTIPART, base64)),
        odd(&[Express], post().body(MULTIPART, utf16)),
        odd(&[Laravel], post().body(MULTIPART, usual.replace("\r\n", "\n"))),
        odd(&[Rails], post().body("multipart/mixed; boundary=cut", usual.as_str())),
        odd(&[Laravel, Rails], post().body("multipart/form-data; xboundary=cut", usual.as_str())),
    ]
}

/// Rails prefers the query, and the others the body.
fn in_query_and_body() -> Vec<Row> {
    let with_query = |phone: &str| request(&format!("POST /sms?phone={phone}"));
    vec![
        honest(ALL, with_query("555").body(FORM, IN_FORM)),
        odd(ALL, with_query("555").body(JSON, "{}")),
        odd(&[Rails], with_query("555").body(FORM, "phone=111")),
        odd(&[Django, Rails], with_query("555").body(JSON, r#"{"phone":"111"}"#)),
        odd(&[Django, Express, Laravel], with_query("111").body(FORM, IN_FORM)),
        odd(&[Express, Laravel], with_query("111").body(JSON, IN_JSON)),
    ]
}
