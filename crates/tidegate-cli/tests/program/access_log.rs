//! The proxy's access log, and its replay.

use std::fs;
use std::process::{Command, Stdio};

use futures_util::future::join_all;
use serde_json::{Value, json};
use tidegate_testkit::{Process, Redis, eventually, free_port};

use crate::client::{get, raw, send, send_from};
use crate::gate::{Gate, folder, run, tidegate};
use crate::site::Site;

const LOGGED: &str = "access_log = 'access.jsonl'\n[admin]\nlisten = 0\n";

/// Rules that read each part of a request. Every secret has `s3cret` in it.
const RULES: &str = "
    [[rule]]\nname = 'address'\nmatch.path = '/address'\nlimit = '5/1h'\nban = '1h'
    except = [{ header.x-partner = 'pass-s3cret' }, { query.sig = 'pass s3cret' }]
    [[rule]]\nname = 'reset'\nmatch.path = '/reset/**'\nkey = 'path'\nsecret = true\nlimit = '2/1h'
    [[rule]]\nname = 'queue'\nmatch.path = '/queue'\nlimit = '2/100ms'\nmax_delay = '1s'\nmax_queue = 3
    [[rule]]\nname = 'bucket'\nmatch.path = '/bucket'\nalgorithm = 'token-bucket'\nlimit = '50/1s'\nburst = 3
    [[rule]]\nname = 'token'\nmatch.path = '/token'\nkey = 'bearer'\nlimit = '2/1h'
    [[rule]]\nname = 'header'\nmatch = { path = '/header', header.x-plan = 'free' }\nkey = 'header.x-api-key'\nlimit = '2/1h'
    [[rule]]\nname = 'cookie'\nmatch.path = '/cookie'\nkey = 'cookie.sid'\nlimit = '2/1h'
    [[rule]]\nname = 'phone'\nmatch = { path = '/sms', query.action = 'send' }\nkey = 'query.phone'\nnormalize = 'phone'\nlimit = '2/1h'
    [[rule]]\nname = 'json'\nmatch.path = '/json'\nkey = 'json.account.name'\nlimit = '2/1h'
    [[rule]]\nname = 'delete'\nmatch = { path = '/thing', method = 'DELETE' }\nlimit = '2/1h'
    [[rule]]\nname = 'login'\nmatch.path = '/login'\nkey = 'form.user'\nlimit = '3/1h'\nreset_on_success = true
    failure.header.tidegate-login = '*wrong*'
    [[rule]]\nname = 'cost'\nmatch.path = '/costs'\nlimit = '20/1h'\ntrue_cost = 'tidegate-cost'\nrefund.status = 500
    [[rule]]\nname = 'slots'\nmatch.path = '/slow'\nkey = 'global'\nalgorithm = 'concurrency'\nlimit = 4
";

fn text_of(gate: &Gate, name: &str) -> String {
    fs::read_to_string(gate.folder.path().join(name)).unwrap_or_default()
}

/// Waits until the log has `count` lines, and returns them.
fn lines(gate: &Gate, count: usize) -> Vec<Value> {
    eventually("the lines are written", || {
        text_of(gate, "access.jsonl").matches('\n').count() >= count
    });
    let lines = parse(&text_of(gate, "access.jsonl"));
    assert_eq!(lines.len(), count);
    lines
}

fn parse(text: &str) -> Vec<Value> {
    text.lines()
        .map(|line| serde_json::from_str(line).unwrap_or_else(|_| panic!("{line}")))
        .collect()
}

/// Sends one of many kinds of request, picked by `number`.
async fn send_varied(gate: &Gate, number: usize) {
    let who = number / 11 % 3;
    let is_odd = number % 2 == 1;
    let secret = format!("s3cret-{who}");
    let bearer = format!("Bearer {secret}");
    let cookie = format!("other=s3cret; sid={secret}");
    let name = if is_odd { format!("S3CRET-{who}") } else { secret.clone() };
    let (line, headers, body): (String, Vec<(&str, &str)>, String) = match number % 11 {
        0 if who == 1 => ("GET /address?sig=pass+s3cret".into(), vec![], String::new()),
        0 if is_odd => ("GET /address".into(), vec![("x-partner", "pass-s3cret")], String::new()),
        0 => (
            "GET /address?s3cret&code=s3cret;s3cret=a&s3cret==".into(),
            vec![("x-partner", "s3cret")],
            String::new(),
        ),
        1 if is_odd => {
            let suffix = if number.is_multiple_of(5) { ".json" } else { "" };
            (format!("GET /reset/{secret}/confirm{suffix}"), vec![], String::new())
        }
        1 => (
            "GET /bucket".into(),
            vec![("referer", "http://u:s3cret@a/reset/s3cret?s3cret")],
            String::new(),
        ),
        2 if is_odd => (format!("GET /token?access_token={secret}"), vec![], String::new()),
        2 => ("GET /token".into(), vec![("authorization", &bearer)], String::new()),
        3 => {
            let plan = if is_odd { "free" } else { "s3cret" };
            ("GET /header".into(), vec![("x-plan", plan), ("x_api_key", &secret)], String::new())
        }
        4 => ("GET /cookie".into(), vec![("cookie", &cookie)], String::new()),
        5 if is_odd => {
            (format!("GET /sms?action=send&phone=%2B86+1380013800{who}"), vec![], String::new())
        }
        5 => ("POST /sms".into(), vec![], format!("action=send&phone=1380013800{who}")),
        6 if number < 20 => {
            ("POST /json".into(), vec![("content-type", "application/json")], "{s3cret".into())
        }
        6 => {
            let body = json!({ "account": { "name": name }, "password": "s3cret" });
            ("POST /json".into(), vec![("content-type", "application/json")], body.to_string())
        }
        7 if is_odd => ("POST /thing".into(), vec![], "_method=delete&note=s3cret".into()),
        7 => ("POST /thing".into(), vec![("x-http-method-override", "DELETE")], String::new()),
        8 => {
            let password = if number % 7 == 1 { "right-s3cret" } else { "wrong-s3cret" };
            (format!("POST /login?{password}"), vec![], format!("user={name}&password=s3cret"))
        }
        9 => (
            format!("GET /costs?{}&4", if number.is_multiple_of(3) { 500 } else { 200 }),
            vec![],
            String::new(),
        ),
        _ => (
            "GET /".into(),
            vec![("authorization", "Basic s3cret"), ("host", "a,s3cret@b")],
            String::new(),
        ),
    };
    send_from(2 + u8::from(number.is_multiple_of(11)), gate.proxy(), &line, &headers, &body).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_replay_gives_the_verdicts_in_the_log_which_has_no_secrets() {
    const SERIAL: usize = 330;
    const PARALLEL: usize = 40;
    let (site, redis) = (Site::start().await, Redis::start());
    let on_redis = format!("[store]\nurl = '{}'\nprefix = 't'\ntimeout = '10s'\n", redis.url());
    for store in ["", &on_redis] {
        let gate = Gate::before(site.address, &format!("{LOGGED}{store}{RULES}"));
        for number in 0..SERIAL {
            send_varied(&gate, number).await;
        }
        for target in ["/bucket", "/slow", "/queue"] {
            join_all((0..PARALLEL).map(|_| get(gate.proxy(), target))).await;
        }

        let logged = lines(&gate, SERIAL + 3 * PARALLEL);
        let text = text_of(&gate, "access.jsonl").to_lowercase();
        let leaks: Vec<_> = text
            .lines()
            .filter(|line| line.contains("s3cret") || line.contains("1380013800"))
            .collect();
        assert!(leaks.is_empty(), "{leaks:?}");

        let (code, printed) = run(gate.folder.path(), &["replay", "access.jsonl", "--decisions"]);
        assert_eq!(code, 0, "{printed}");
        let replayed = parse(&printed);
        assert_eq!(
            replayed.len(),
            logged.iter().filter(|line| line["reason"] != "undecided").count()
        );
        for decision in &replayed {
            let line = &logged[decision["line"].as_u64().unwrap() as usize - 1];
            if line["reason"] == "malformed" {
                assert!(decision["error"].is_string(), "{decision} for {line}");
                continue;
            }
            let verdict = |of: &Value| ["allowed", "reason", "rule"].map(|field| of[field].clone());
            assert_eq!(verdict(decision), verdict(line), "{line}");
        }
        for rule in RULES.split("name = '").skip(1).map(|rest| rest.split_once('\'').unwrap().0) {
            assert!(
                logged.iter().any(|line| line["allowed"] == false && line["rule"] == rule),
                "{rule}"
            );
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_line_tells_what_happened_and_keeps_a_clients_text_as_text() {
    let gate = Gate::before(
        Site::start().await.address,
        &format!("{LOGGED}[[rule]]\nname = 'r'\nlimit = '2/1m'"),
    );
    let agent = "\"},{\"ip\":\"1.2.3.4\"\t\u{9b}2J\u{202e}";
    let answer = send(gate.proxy(), "GET /a?page=2", &[("user-agent", agent)], "").await;
    let mut line = lines(&gate, 1).remove(0);
    assert!(line["time"].as_str().unwrap().parse::<jiff::Timestamp>().is_ok(), "{line}");
    for measured in ["time", "duration_ms", "upstream_ms"] {
        assert!(line.as_object_mut().unwrap().remove(measured).is_some(), "{line}");
    }
    let expected = json!({
        "ip": "127.0.0.1", "method": "GET", "host": "shop.example", "path": "/a?page=***",
        "headers": { "user-agent": agent }, "upstream_status": 200, "status": 200,
        "bytes": answer.text.len(), "allowed": true, "reason": "ok", "rule": "r",
    });
    assert_eq!(line, expected);
    assert!(text_of(&gate, "access.jsonl").bytes().all(|byte| matches!(byte, b' '..=b'~' | b'\n')));

    get(gate.proxy(), "/drops").await;
    let line = lines(&gate, 2).remove(1);
    assert!(line["status"] == 502 && line["upstream_error"] == "no_answer", "{line}");

    let refusal = get(gate.proxy(), "/").await.json();
    let line = lines(&gate, 3).remove(2);
    assert!(
        line["status"] == 429
            && line["reason"] == "limited"
            && line["reference"] == refusal["reference"],
        "{line}"
    );

    raw(gate.proxy(), "GET / HTTP/1.1\r\nConnection: close\r\n\r\n").await;
    let line = lines(&gate, 4).remove(3);
    assert!(line["status"] == 400 && line["reason"] == "undecided", "{line}");
}

#[tokio::test(flavor = "multi_thread")]
async fn logrotate_loses_no_line() {
    let mut gate =
        Gate::before(Site::start().await.address, &format!("{LOGGED}[shutdown]\ndrain = '0s'"));
    let mut rotated = 0;
    for way in ["create", "nocreate", "copytruncate"] {
        get(gate.proxy(), "/").await;
        lines(&gate, 1);
        let config =
            format!("{}/access.jsonl {{\nrotate 9\n{way}\n}}\n", gate.folder.path().display());
        fs::write(gate.folder.path().join("rotate.conf"), config).unwrap();
        let mut logrotate = Command::new("logrotate");
        assert!(
            logrotate
                .args(["-f", "-s", "rotate.state", "rotate.conf"])
                .current_dir(&gate.folder)
                .status()
                .unwrap()
                .success()
        );
        rotated += 1;
    }
    gate.process.signal("USR1");
    get(gate.proxy(), "/last").await;
    gate.process.signal("TERM");
    eventually("the gate ends", || gate.process.exit().is_some());
    assert_eq!(parse(&text_of(&gate, "access.jsonl"))[0]["path"], "/last");
    for number in 1..=rotated {
        assert_eq!(parse(&text_of(&gate, &format!("access.jsonl.{number}"))).len(), 1);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn requests_that_a_stop_cuts_off_have_their_lines() {
    let site = Site::start().await;
    let mut gate =
        Gate::before(site.address, &format!("{LOGGED}[shutdown]\ndrain = '0s'\ngrace = '10ms'"));
    let proxy = gate.proxy();
    let _socket = tokio_tungstenite::connect_async(format!("ws://{proxy}/socket")).await.unwrap();
    for path in ["/held", "/events"] {
        tokio::spawn(async move {
            raw(proxy, &format!("GET {path} HTTP/1.1\r\nHost: a\r\n\r\n")).await
        });
    }
    eventually("the site has them", || site.requests() == 3);
    gate.process.signal("TERM");
    eventually("the gate ends", || gate.process.exit().is_some());
    assert_eq!(parse(&text_of(&gate, "access.jsonl")).len(), 3);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_replay_knows_which_patterns_a_hidden_value_matched() {
    let rules = "[[rule]]\nname = 'token'\nkey = 'bearer'\nlimit = '99/1h'
        [[rule]]\nname = 'agent'\naction = 'deny'\nmatch.header.user-agent = '*bot*'
        [[rule]]\nname = 'test-key'\naction = 'deny'\nmatch.header.authorization = '* test_*'
        [[rule]]\nname = 'export'\naction = 'deny'\nmatch.query.do = { regex = '^x' }
        except.cookie.Plan = 'pro-*'";
    let gate = Gate::before(Site::start().await.address, &format!("{LOGGED}{rules}"));
    let cases = [
        ("GET /", ("user-agent", "GPTBot"), 403),
        ("GET /", ("user-agent", "GPTBot.matches"), 403),
        ("GET /", ("authorization", "Bearer test_s3cret"), 403),
        ("GET /", ("authorization", "Bearer live_s3cret"), 200),
        ("GET /?do=s3cret", ("cookie", "Plan=free-s3cret"), 200),
        ("GET /?do=Xs3cret", ("cookie", "Plan=free-s3cret"), 403),
        ("GET /?do=Xs3cret", ("cookie", "Plan=pro-s3cret"), 200),
        ("GET /?do=Xs3cret", ("cookie", "plan=pro-s3cret"), 403),
        ("GET /?do=x.matches", ("user-agent", "Firefox"), 403),
    ];
    for (line, header, status) in cases {
        assert_eq!(
            send(gate.proxy(), line, &[header], "").await.status,
            status,
            "{line} {header:?}"
        );
    }
    let logged = lines(&gate, cases.len());
    assert!(!text_of(&gate, "access.jsonl").contains("s3cret"));
    let (_, printed) = run(gate.folder.path(), &["replay", "access.jsonl", "--decisions"]);
    let verdicts = |lines: &[Value]| -> Vec<_> {
        lines.iter().map(|line| [line["reason"].clone(), line["rule"].clone()]).collect()
    };
    assert_eq!(verdicts(&parse(&printed)), verdicts(&logged));
}

#[tokio::test(flavor = "multi_thread")]
async fn an_edited_policy_finds_its_listed_secrets_in_the_log() {
    let rule = |name: &str, secret: &str| {
        format!(
            "[[rule]]\nname = '{name}'\nmatch.path = '/{name}'\nlimit = '0/1m'\nexcept.header.x-key = '{secret}'\n"
        )
    };
    let gate =
        Gate::before(Site::start().await.address, &format!("{LOGGED}{}", rule("b", "first")));
    assert_eq!(send(gate.proxy(), "GET /b", &[("x-key", "first")], "").await.status, 200);
    lines(&gate, 1);
    for (policy, is_allowed) in
        [(rule("a", "other") + &rule("b", "first"), true), (rule("b", "second"), false)]
    {
        fs::write(gate.folder.path().join("edited.toml"), policy).unwrap();
        let (_, printed) = run(
            gate.folder.path(),
            &["replay", "access.jsonl", "--decisions", "-c", "edited.toml"],
        );
        assert_eq!(parse(&printed)[0]["allowed"], is_allowed);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_full_disk_costs_only_lines() {
    let gate = Gate::before(
        Site::start().await.address,
        "access_log = '/dev/full'\n[admin]\nlisten = 0\n[metrics]\nlisten = 0",
    );
    assert_eq!(get(gate.proxy(), "/").await.status, 200);
    eventually("status tells of it", || {
        gate.warnings().contains("the access log cannot be written: No space")
    });
    assert_eq!(gate.metric("access_log_lines_lost_total").await, 1);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_reader_that_has_stopped_holds_up_neither_a_request_nor_the_end() {
    let port = free_port();
    let upstream = Site::start().await.address;
    let policy = format!(
        "shutdown.drain = '0s'\nproxy = {{ listen = {port}, upstream = 'http://{upstream}', access_log = '-' }}"
    );
    let files = folder(&[("tidegate.toml", &policy)]);
    let mut gate = Process::spawn(
        tidegate(files.path(), &["serve"]).stdout(Stdio::piped()).stderr(Stdio::null()),
    );
    assert!(gate.wait_for_port(port));
    assert_eq!(get(([127, 0, 0, 1], port).into(), "/").await.status, 200);
    // These are more than the pipe and the queue can take.
    let agent = "\u{e9}".repeat(500);
    for _ in 0..200 {
        let answer = send(
            ([127, 0, 0, 1], port).into(),
            "GET /costs?200&1",
            &[("user-agent", &*agent); 30],
            "",
        )
        .await;
        assert_eq!(answer.status, 200);
    }
    gate.signal("TERM");
    eventually("the gate ends", || gate.exit().is_some());
    let printed = std::io::read_to_string(gate.0.stdout.take().unwrap()).unwrap();
    assert_eq!(parse(printed.lines().next().unwrap())[0]["status"], 200);
}

#[test]
fn a_name_that_is_not_meant_for_a_log_is_an_error() {
    for (name, advice) in [
        ("off", "leave this key out"),
        ("syslog:server=a", "give a file"),
        ("tidegate.toml", "damage"),
    ] {
        let policy = format!("proxy = {{ upstream = 'http://a', access_log = '{name}' }}");
        let (code, said) = run(folder(&[("tidegate.toml", &policy)]).path(), &["check"]);
        assert!(code == 1 && said.contains(advice), "{said}");
    }
}

#[test]
fn a_log_that_cannot_be_opened_is_an_error_at_the_start() {
    let files = folder(&[(
        "tidegate.toml",
        "proxy = { listen = 0, upstream = 'http://a', access_log = 'no/access.jsonl' }",
    )]);
    for command in ["check", "serve"] {
        let (code, said) = run(files.path(), &[command]);
        assert!(code == 1 && said.contains("cannot open the access log no/access.jsonl"), "{said}");
    }
}
