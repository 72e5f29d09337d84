//! `tidegate replay`.

use std::io::Write;

use flate2::write::GzEncoder;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::gate::{folder, run, tidegate};

const ONCE: &str = "rule = [{ name = 'once', limit = '1/1m' }]";

/// A line of the combined format, at so many seconds after 10:00 on one day.
pub(crate) fn line(client: &str, second: u64, request: &str, status: u16) -> String {
    let (hour, minute, second) = (10 + second / 3600, second / 60 % 60, second % 60);
    format!(
        "{client} - - [07/Jan/2030:{hour}:{minute:02}:{second:02} +0000] \"{request} HTTP/1.1\" {status} 512 \"-\" \"Browser/1\"\n"
    )
}

fn visits(seconds: &[u64]) -> String {
    seconds.iter().map(|second| line("192.0.2.1", *second, "GET /", 200)).collect()
}

fn with(policy: &str, log: &str) -> TempDir {
    folder(&[("tidegate.toml", policy), ("a.log", log)])
}

fn printed(folder: &TempDir, arguments: &[&str]) -> Vec<Value> {
    let output = tidegate(folder.path(), &[&["replay"], arguments].concat())
        .env("TZ", "Asia/Tokyo")
        .output()
        .unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout)
        .unwrap()
        .lines()
        .map(|line| serde_json::from_str(line).unwrap())
        .collect()
}

fn summary(folder: &TempDir) -> Value {
    printed(folder, &["a.log", "--json"]).remove(0)
}

fn reasons(folder: &TempDir) -> String {
    let decisions = printed(folder, &["a.log", "--decisions"]);
    decisions
        .iter()
        .map(|decision| format!("{}:{}", decision["line"], decision["reason"].as_str().unwrap()))
        .collect::<Vec<_>>()
        .join(" ")
}

#[test]
fn every_format_tells_the_same_request() {
    let policy = "clients.trusted_proxies = '10.0.0.1'\n[[rule]]\nname = 'r'\nlimit = '1/1m'\nfailure = true\nban = '1h'
        match = { method = 'POST', host = 'shop.test', path = '/login', query.a = 'b', header.user-agent = 'x \"y\"' }";
    let (clf, request) = ("[07/Jan/2030:11:00:00 +0100]", "\"POST /login?a=b HTTP/1.1\"");
    let envoy = format!(
        r#"[2030-01-07T10:00:00.000Z] {request} 401 - 0 9 5 4 "192.0.2.1, 10.0.0.1" "x \"y\"" "id" "shop.test" "10.0.0.9:80""#
    );
    let agent = "x \"y\"";
    let built_in = [
        format!(r#"shop.test 192.0.2.1 10.0.0.1 - - {clf} {request} 401 9 "-" "x \"y\"""#),
        format!(r#"shop.test:443 192.0.2.1 - - {clf} {request} 401 9 "-" "x \"y\"" 0.003 more"#),
        format!(r#"10.0.0.7:80 10.0.0.1 - bob {clf} "POST http://shop.test/login?a=b HTTP/1.1" 401 - "-" "x \x22y\x22" "198.51.100.1, 192.0.2.1""#),
        format!(r#"shop.test 192.0.2.1, 10.0.0.1 - - {clf} {request} 401 9 "-" "x \"y\"""#),
        r#"h2 2030-01-07T10:00:00.000000Z app/lb/1 ::ffff:192.0.2.1:4711 10.0.0.9:80 0.0 0.1 0.0 401 401 5 9 "POST https://shop.test:443/login?a=b HTTP/2.0" "x \"y\"" - -"#.into(),
        format!("2031-01-01T00:00:00.5+01:00 stdout F {envoy}"),
        json!({ "log": format!("{envoy}\n"), "stream": "stdout", "time": "2031-01-01T00:00:00Z" }).to_string(),
        json!({ "ts": 1_894_010_400.0, "logger": "http.log.access", "status": 401, "request": { "remote_ip": "10.0.0.1", "method": "POST", "host": "shop.test", "uri": "/login?a=b", "headers": { "User-Agent": [agent], "X-Forwarded-For": ["192.0.2.1"] } } }).to_string(),
        json!({ "ClientAddr": "10.0.0.1:1", "ClientHost": "192.0.2.1", "StartUTC": "2030-01-07T10:00:00Z", "time": "2031-01-01T00:00:00Z", "DownstreamStatus": 401, "RequestMethod": "POST", "RequestHost": "shop.test", "RequestPath": "/login?a=b", "request_User-Agent": agent }).to_string(),
        json!({ "start_time": "2030-01-07T10:00:00Z", "downstream_remote_address": "192.0.2.1:1", "response_code": 401, "method": "POST", ":authority": "shop.test", "x-envoy-origin-path": "/login?a=b", "user-agent": agent, "x-forwarded-for": null }).to_string(),
        json!({ "time": 1_894_010_400, "ip": "192.0.2.1", "status": 401, "method": "POST", "host": "shop.test", "path": "/login?a=b", "headers": { "user-agent": agent } }).to_string(),
    ];
    let custom = [
        (
            "$remote_user\t$time_iso8601,$remote_addr,$http_x_forwarded_for,$request,$status,$host,$http_user_agent",
            "\t2030-01-07T10:00:00Z,10.0.0.1,9.9.9.9, 192.0.2.1,POST /login?a=b HTTP/1.1,401,shop.test,x \"y\"",
        ),
        (
            "$time_local $http_x_forwarded_for $remote_addr $request $status $host|$http_user_agent",
            r#"07/Jan/2030:10:00:00 +0000 1.1.1.1, 192.0.2.1 10.0.0.1 POST /login?a=b HTTP/1.1 401 shop.test|x \x22y\x22"#,
        ),
        (
            "log_format j escape=json '{\"t\":$msec,\"c\":\"$remote_addr\",'\n '\"u\":\"$http_user_agent\",\"r\":\"$request_method $host$uri$is_args$args\",\"s\":${status}}';",
            r#"{"t":1894010400.000,"c":"192.0.2.1","u":"x \"y\"","r":"POST shop.test/login?a=b","s":401}"#,
        ),
    ];
    let cases = built_in
        .iter()
        .map(|line| (vec![], line.as_str()))
        .chain(custom.map(|(format, line)| (vec!["--log-format", format], line)));
    for (flags, line) in cases {
        let summary = printed(
            &with(policy, &format!("{line}\n{line}")),
            &[&["a.log", "--json"], &flags[..]].concat(),
        )
        .remove(0);
        let ban = &summary["first_bans"][0];
        assert_eq!(
            (&ban["subject"], &ban["started"]),
            (&json!("192.0.2.1"), &json!("2030-01-07T10:00:00Z")),
            "{line}"
        );
    }
}

#[test]
fn late_lines_give_the_result_of_the_sorted_file_and_later_ones_are_reported() {
    assert_eq!(reasons(&with(ONCE, &visits(&[600, 0, 601, 600]))), "2:ok 1:ok 4:limited 3:limited");
    let summary = summary(&with(ONCE, &visits(&[7_200, 0, 3_600])));
    assert_eq!(
        (&summary["requests"], &summary["late"], &summary["late_lines"][0]["line"]),
        (&json!(3), &json!(1), &json!(2))
    );
}

#[test]
fn files_are_merged_whatever_their_order_and_may_be_gzip_or_piped() {
    let (old, new): (Vec<u64>, Vec<u64>) =
        ((0..20_000).step_by(10).collect(), (20_000..40_000).step_by(10).collect());
    let folder = with(ONCE, &visits(&new));
    let mut zipped = GzEncoder::new(Vec::new(), flate2::Compression::fast());
    zipped.write_all(visits(&old).as_bytes()).unwrap();
    let zipped = zipped.finish().unwrap();
    std::fs::write(folder.path().join("old"), &zipped).unwrap();
    let piped = std::fs::File::open(folder.path().join("old")).unwrap();
    let output =
        tidegate(folder.path(), &["replay", "a.log", "-", "--json"]).stdin(piped).output().unwrap();
    let summary: Value = serde_json::from_slice(&output.stdout).unwrap();
    assert_eq!(
        (&summary["requests"], &summary["allowed"], &summary["late"]),
        (&json!(4_000), &json!(667), &json!(0))
    );

    std::fs::write(folder.path().join("cut.gz"), &zipped[..zipped.len() / 2]).unwrap();
    let (code, said) = run(folder.path(), &["replay", "cut.gz"]);
    assert!(code == 1 && said.contains("cannot read cut.gz after line"), "{said}");
}

#[test]
fn odd_lines_are_requests_or_shown_by_number_and_no_request_is_an_error() {
    let not_http = "192.0.2.2 - - [07/Jan/2030:10:00:00 +0000] \"\\x16\\x03\" 400 0\r\n";
    let folder = with(ONCE, "");
    let long = "x".repeat(5 << 20);
    let log = [
        b"\xef\xbb\xbf",
        not_http.as_bytes(),
        b"\r\njunk \x1b[2J\r\n",
        long.as_bytes(),
        b"\n192.0.2.2 - - [07/Jan/2030:10:00:01 +0000] \"GET /\xff HTTP/1.1\" 200 0 \"-\" \"cut",
    ];
    std::fs::write(folder.path().join("a.log"), log.concat()).unwrap();
    assert_eq!(reasons(&folder), "1:ok 5:limited");
    let said = run(folder.path(), &["replay", "a.log"]).1;
    assert!(
        said.contains("a.log line 3: it has no time")
            && said.contains("line 4: it is longer than")
            && !said.contains('\x1b'),
        "{said}"
    );

    for (log, cause) in [("junk\n", "no line is a request"), ("", "there are no lines in a.log")] {
        let (code, said) = run(with(ONCE, log).path(), &["replay", "a.log"]);
        assert!(code == 1 && said.contains(cause), "{said}");
    }
}

#[test]
fn a_rule_that_needs_what_the_log_lacks_is_named_and_no_live_state_is_touched() {
    let policy = "store = { url = 'redis://127.0.0.1:1', prefix = 'p' }\nadmin.token = '${UNSET}'
        rule = [{ name = 'keys', key = 'header.x-api-key', on_missing = 'deny', limit = '1/1m' }, { name = 'all', except.host = 'a.test', limit = '2/1m', ban = '1h' }]";
    let folder = with(policy, &visits(&[0, 1, 2]));
    let summary = summary(&folder);
    assert_eq!(
        summary["rules"][0],
        json!({ "name": "keys", "limit": "1 per minute", "lacks": ["the header x-api-key"], "replayed": false })
    );
    assert_eq!(
        (&summary["rules"][1]["lacks"], &summary["refused"], &summary["bans"]),
        (&json!(["the host"]), &json!(1), &json!(1))
    );
    assert!(
        run(folder.path(), &["replay", "a.log"])
            .1
            .contains("not replayed: needs the header x-api-key")
    );
    assert_eq!(std::fs::read_dir(folder.path()).unwrap().count(), 2);
}

#[test]
fn statuses_settle_and_delays_and_slots_follow_the_logs_clock() {
    let logins: String = [401, 200, 401, 200, 200]
        .into_iter()
        .zip(0..)
        .map(|(status, second)| line("192.0.2.1", second, "POST /", status))
        .collect();
    assert_eq!(
        reasons(&with(
            "rule = [{ name = 'r', failure = true, limit = '2/1m', ban = '1h' }]",
            &logins
        )),
        "1:ok 2:ok 3:ok 4:banned 5:banned"
    );
    assert_eq!(
        reasons(&with(
            "rule = [{ name = 'r', failure = true, limit = '1/1m', last_chance = true }]",
            &logins
        )),
        "1:ok 2:ok 3:limited 4:limited 5:limited"
    );
    let smoothed =
        "rule = [{ name = 'r', algorithm = 'token-bucket', limit = '1/1s', max_delay = '2s' }]";
    assert_eq!(
        reasons(&with(smoothed, &visits(&[0, 0, 0, 0, 1, 1]))),
        "1:ok 2:ok 3:ok 4:limited 5:ok 6:limited"
    );
    let slow = [0, 1, 2]
        .map(|time| {
            format!(
                "{}\n",
                json!({ "time": time + 1, "attrs": { "user": "a" }, "duration_ms": 1_500 })
            )
        })
        .concat();
    assert_eq!(
        reasons(&with(
            "rule = [{ name = 'r', key = 'attr.user', algorithm = 'concurrency', limit = 1 }]",
            &slow
        )),
        "1:ok 2:limited 3:ok"
    );
}

#[test]
fn two_policies_are_compared_and_the_page_keeps_text_as_text() {
    let log = visits(&[0, 1]) + &line("192.0.2.2", 2, "GET /?user=<script>", 200).repeat(4);
    let other = "rule = [{ name = 'old', match.ip = '192.0.2.1', limit = '1/1m' }]";
    let folder = folder(&[
        ("a.log", &log),
        ("old.toml", other),
        ("tidegate.toml", "rule = [{ name = 'new', key = 'query.user', limit = '2/1m' }]"),
    ]);
    let against =
        printed(&folder, &["a.log", "--against", "old.toml", "--json", "--html", "r.html"])
            .remove(0)["against"]
            .take();
    let top =
        |side: &str| (against[side]["top"][0]["client"].clone(), against[side]["requests"].clone());
    assert_eq!(
        [top("newly_refused"), top("newly_admitted")],
        [(json!("query.user=<script>"), json!(2)), (json!("192.0.2.1"), json!(1))]
    );

    let page = crate::browser::browse(&format!("file://{}/r.html", folder.path().display()));
    assert!(
        page.contains("query.user=&lt;script&gt;")
            && page.contains("<svg")
            && !page.contains("<script")
            && !page.contains("http"),
        "{page}"
    );
    assert_eq!(run(folder.path(), &["replay", "--html", "a.log", "a.log"]).0, 1);
}
