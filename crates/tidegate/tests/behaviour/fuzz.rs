//! No damage to a policy, a request or an operator's words makes the library panic.

use std::time::Duration;

use futures_util::FutureExt;
use http::{HeaderMap, HeaderName, HeaderValue};
use tidegate::{KeyLimit, Report, Request, Ticket, parse_policy};
use tidegate_testkit::fuzz;

use crate::rig::{Rig, client, from};

const RULES: [&str; 6] = [
    "rule = [{ name = 'r', limit = '100 per 1h30m', buckets = 7, cost = '2', key = ['ip', 'json.a.b'], match = { host = '*.a.test', path = '/a/**/*.php', ip = '203.0.0.0/8' } }]",
    "rule = [{ name = 'r', limit = '1,000/1s', algorithm = 'token-bucket', burst = '5', true_cost = true, refund.status = '500-503', when = { signal.load = '> 5%', scale = '0.5' } }]",
    "timezone = 'Asia/Shanghai'\nrule = [{ name = 'r', limit = '2/1mo', algorithm = 'calendar-window', when = [{ between = '22:00-09:00', days = 'mon-fri', scale = '150%' }, { from = '2030-01-01', until = '2030-11-12 02:00', limit = '1' }] }]",
    "rule = [{ name = 'r', limit = '1/10m', failure = { status = '40x', header.location = '*/login*' }, last_chance = true, ban = ['30m', 'forever'], ban_forget = '2d' }]",
    "rule = [{ name = 'r', limit = '1/1s', algorithm = 'sliding-log', throttle = { rule = 's', limit = '1', for = '15m' } }, { name = 's', limit = '9/1d', algorithm = 'fixed-window', ban = '1h' }]",
    "clients = { allow = '192.0.2.0/24', deny = ['2001:db8::/32'] }\nrule = [{ name = 'r', limit = '2', algorithm = 'concurrency', lease = '10m', refusal.json = '{\"wait\": {{retry_after}}}' }]",
];
const SETTINGS: [&str; 2] = [
    "store = { url = 'rediss+sentinel://user:p%40ss@one:26379,[::1]:2/main/3', prefix = 'p', timeout = '100ms' }",
    "store = { url = 'redis+unix:///run/redis.sock', prefix = 'p', max_memory = '1.5GiB', state_dir = 'a$${b}' }",
];

/// The memory store never waits.
fn at_once<T>(future: impl Future<Output = T>) -> T {
    future.now_or_never().unwrap()
}

fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into()
}

#[test]
fn policies() {
    fuzz(&SETTINGS, 3_000, |bytes| {
        parse_policy(&text(bytes))
            .map(|policy| tidegate_core::config::warnings(&policy))
            .map_err(|error| error.to_string())
            .is_ok()
    });
    let rig = at_once(Rig::open(""));
    at_once(rig.limiter.operator("test").set_signal("load", 1.0, None)).unwrap();
    let mut clients = 0;
    fuzz(&RULES, 6_000, |bytes| {
        let Ok(policy) = parse_policy(&text(bytes)).map_err(|error| error.to_string()) else {
            return false;
        };
        drop(tidegate_core::config::warnings(&policy));
        rig.limiter.set_policy(policy);
        clients += 1;
        let address = std::net::Ipv4Addr::from_bits(203 << 24 | clients);
        let request = || Request::new().ip(address).host("b.a.test").path("/a/b.php");
        for _ in 0..3 {
            drop(at_once(rig.attempt(request(), Report::Failure)));
        }
        at_once(rig.limiter.explain(&request())).is_ok()
    });
}

/// A request is its target, its headers and its body, parted by `|`.
#[test]
fn requests() {
    let seeds = [
        "/a/%2e%2E/B;x=1//c%2Fd\\e?u[0]=%C3%A9+x&u=y#z|host:Shop.test.:443|cookie:a=1; s=\"x%20y\"|authorization:Bearer abc|",
        "http://shop.test/login|forwarded:for=\"[2001:db8::1%eth0]:80\";proto=https, for=_hidden, for=10.0.0.2:1|content-type:application/x-www-form-urlencoded; charset=utf-8|a[b]=%2B86+138-0013-8000+ext.+5&u=x",
        "/login|content-type:application/json|{\"u\": [1.0e2, true, null], \"A\": [{\"b\": \"\\u0030\\u0030 44 (0)20 7946 0958\"}]}",
        "/login|content-type:multipart/form-data; boundary=X|--X\r\nContent-Disposition: form-data; name=\"u\"\r\n\r\nalice\r\n--X--\r\n",
    ];
    let keys = ["path", "host", "subnet", "bearer", "cookie.s", "query.u", "form.u", "json.a.b"];
    let rules = keys.map(|key| {
        format!("[[rule]]\nname = '{key}'\nkey = '{key}'\nlimit = '9/1h'\nexcept.path = '/a/*'\n")
    });
    let rig = at_once(Rig::open(&format!(
        "clients = {{ trusted_proxies = '10.0.0.0/8', header = 'Forwarded' }}\n{}normalize = 'phone'\nmatch.path = '/**/l*n'",
        rules.concat()
    )));
    fuzz(&seeds, 8_000, |bytes| {
        let parts: Vec<&[u8]> = bytes.split(|byte| *byte == b'|').collect();
        let [target, lines @ .., body] = &parts[..] else { return false };
        let header = |line: &&[u8]| {
            let (name, value) = line.split_at(line.iter().position(|byte| *byte == b':')?);
            HeaderName::from_bytes(name).ok().zip(HeaderValue::from_bytes(&value[1..]).ok())
        };
        let (headers, target): (HeaderMap, _) =
            (lines.iter().filter_map(header).collect(), text(target));
        let request = from("10.0.0.1").method("POST").path(&target).headers(&headers).body(body);
        at_once(rig.limiter.check(&request)).is_ok()
            & at_once(rig.limiter.explain(&request)).is_ok()
    });
}

#[test]
fn subjects_counts_codes_and_tickets() {
    let policy = "store.keep_traffic = true\nrule = [{ name = 'r', limit = '1/1h', failure = true }, { name = 's', key = ['ip', 'form.email'], limit = '9/1h', true_cost = true }]";
    let rig = at_once(Rig::open(policy));
    let (operator, minute) = (rig.limiter.operator("test"), Some(Duration::from_secs(60)));
    let ticket = at_once(rig.ticket(client())).to_string();
    let code = at_once(rig.check(client())).reference().unwrap().to_string();

    fuzz(&[&ticket], 3_000, |bytes| {
        let ticket = text(bytes).parse::<Ticket>();
        ticket
            .map(|ticket| at_once(rig.limiter.report(&ticket, Report::Success.costing(3))))
            .is_ok()
    });
    fuzz(&[&code], 500, |bytes| at_once(rig.limiter.why(&text(bytes))).is_ok());
    let subjects = [
        "203.0.113.0/24",
        "[2001:db8::1]",
        "header.x-api-key=k1",
        "ip=192.0.2.1&form.email=a%40example.org",
    ];
    fuzz(&subjects, 2_000, |bytes| {
        let banned = at_once(operator.ban(&[text(bytes)], minute)).is_ok();
        drop(at_once(operator.forgive(&text(bytes))));
        drop(at_once(operator.unban(&text(bytes))));
        banned
    });
    fuzz(&["1,000", "12.5%"], 1_000, |bytes| {
        let limit = KeyLimit::new(["203.0.113.7"], text(bytes), minute);
        at_once(operator.set_limits("r", &[limit])).map(|()| at_once(rig.check(client()))).is_ok()
    });
}
