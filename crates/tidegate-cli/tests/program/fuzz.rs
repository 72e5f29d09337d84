//! No damage to a log or to its format makes the program panic.

use tidegate_testkit::{fuzz, mutants};

use crate::gate::{folder, run};

const POLICY: &str = "clients.trusted_proxies = '10.0.0.1'\nrule = [
    { name = 'a', key = ['host', 'header.user-agent'], limit = '9/1m', true_cost = 'Content-Length' },
    { name = 'b', key = 'query.a', match.method = 'POST', failure = true, limit = '2/1m', ban = '1h' },
    { name = 'c', key = 'attr.user', algorithm = 'concurrency', limit = 2 },
    { name = 'd', algorithm = 'calendar-window', limit = '5/1d', when = { between = '09:00-17:00', limit = 3 } }]";
const LINES: [&str; 7] = [
    r#"shop.test:443 192.0.2.1, 10.0.0.1 - bob [07/Jan/2030:11:00:00 +0100] "POST /login?a=b HTTP/1.1" 401 9 "-" "x \x22y\"" "198.51.100.1""#,
    r#"2030-01-07T10:00:00.5+01:00 stdout F [2030-01-07T10:00:00.000Z] "GET /a HTTP/2" 200 - 0 9 5 4 "192.0.2.1" "x" "id" "shop.test" "10.0.0.9:80""#,
    r#"h2 2030-01-07T10:00:00.000000Z app/lb/1 192.0.2.1:4711 10.0.0.9:80 0.0 0.1 0.0 401 401 5 9 "POST https://shop.test:443/login HTTP/2.0" "x" - -"#,
    r#"{"ts":1894010400.5,"logger":"http.log.access","status":401,"duration":0.25,"request":{"remote_ip":"10.0.0.1","method":"POST","host":"a","uri":"/?a=b","headers":{"X-Forwarded-For":["192.0.2.1"]}}}"#,
    r#"{"ClientHost":"192.0.2.1","StartUTC":"2030-01-07T10:00:00Z","DownstreamStatus":401,"Duration":5000,"RequestMethod":"POST","RequestPath":"/login"}"#,
    r#"{"time":1894010400,"ip":"2001:db8::1","cost":3,"attrs":{"user":"a"},"headers":{"user-agent":"x"}}"#,
    r#"{"log":"192.0.2.1 - - [07/Jan/2030:10:00:00 +0000] \"GET / HTTP/1.0\" 200 1\n","stream":"stdout"}"#,
];
const FORMAT: &str = r#"log_format a '$remote_addr [$time_local] $msec "$request" ${status} $request_time $http_x_forwarded_for';"#;
const FORMATTED: &str = r#"10.0.0.1 [07/Jan/2030:10:00:00 +0000] 1894010400.000 "POST /?a=b HTTP/1.1" 401 0.004 9.9.9.9, 192.0.2.1"#;

#[test]
fn logs() {
    let folder = folder(&[("tidegate.toml", POLICY), ("format", FORMAT)]);
    for (seeds, flags) in [(&LINES[..], &[][..]), (&[FORMATTED], &["--log-format", "@format"])] {
        let lines: Vec<Vec<u8>> = mutants(seeds, 5_000).collect();
        std::fs::write(folder.path().join("a.log"), lines.join(&b'\n')).unwrap();
        for command in [&["replay", "a.log", "--html", "a.html"][..], &["suggest", "a.log"]] {
            let (code, said) = run(folder.path(), &[command, flags].concat());
            assert_eq!(code, 0, "{said}");
        }
    }
}

#[test]
fn log_formats() {
    let folder = folder(&[("tidegate.toml", POLICY), ("a.log", FORMATTED)]);
    fuzz(&[FORMAT], 60, |format| {
        std::fs::write(folder.path().join("format"), format).unwrap();
        let (code, said) = run(folder.path(), &["replay", "a.log", "--log-format", "@format"]);
        assert!(code <= 1, "{said}");
        code == 0
    });
}
