//! Requests that a gate and a site could read differently, and other ways round a rule.

use futures_util::FutureExt;
use tidegate::{Reason, Report, RequestError, parse_policy};
use tidegate_testkit::Redis;

use crate::rig::{Rig, client, from, headers};

async fn rule(keys: &str) -> Rig {
    Rig::open(&format!("[[rule]]\nname = 'r'\nlimit = '1/1h'\n{keys}")).await
}

#[tokio::test]
async fn a_success_resets_neither_of_two_accounts() {
    let rig = Rig::open("rule = [{ name = 'r', key = 'query.user', failure = true, reset_on_success = true, limit = '2/1h' }]").await;
    let guess = || client().path("/?user=victim");
    rig.fail(1, guess()).await;
    assert!(
        rig.attempt(client().path("/?user=victim&user=me"), Report::Success).await.is_allowed()
    );
    rig.fail(1, guess()).await;
    assert_eq!(rig.reason(guess()).await, Reason::Limited);
}

#[tokio::test]
async fn a_body_that_parsers_disagree_on_is_turned_away() {
    let rig = Rig::open("rule = [{ name = 'r', key = 'form.user', limit = '9/1h' }]").await;
    let multipart = headers(&[("content-type", "multipart/form-data; boundary=X")]);
    for (head, is_read) in [
        ("name=\"user\"; filename=\"surname=a.txt\"", true),
        ("a=\" name=x\"; name=\"user\"", false),
        ("name=\"x\"; NAME = \"user\"", false),
        ("name=\"x\"; name*=utf-8''user", false),
        ("name=\"x\"\r\nContent-Disposition: form-data; name=\"user\"", false),
        ("name=\"user\"\r\nContent-Type: text/plain; charset=utf-16le", false),
    ] {
        let body =
            format!("--X\r\nContent-Disposition: form-data; {head}\r\n\r\nalice\r\n--X--\r\n");
        let verdict = rig.limiter.check(&client().headers(&multipart).body(body.as_bytes())).await;
        assert_eq!(verdict.is_ok(), is_read, "{head}");
    }
    let wide: Vec<u8> = "\u{feff}{\"user\":1}".encode_utf16().flat_map(u16::to_le_bytes).collect();
    assert!(matches!(
        rig.limiter.check(&client().body(&wide)).await,
        Err(RequestError::EncodedBody)
    ));
}

#[tokio::test]
async fn the_spellings_of_php_and_wsgi_count() {
    let rig = rule("key = 'query.user_name'\nmatch.path = '/api/*/login'").await;
    assert!(rig.allows(client().path("/api/1/login?user_name=a")).await);
    for target in
        ["/api/1/login?user.name=a", "/api/1/login?user+name=a", "/api%2F..%2Flogin?user[name=a"]
    {
        assert!(!rig.allows(from("192.0.2.1").path(target)).await, "{target}");
    }
}

#[tokio::test]
async fn an_exception_needs_its_own_name() {
    let rig = rule("except = [{ query.dry_run = 'yes' }, { header.x-internal = true }]").await;
    let (right, wrong) = (headers(&[("X-Internal", "1")]), headers(&[("x_internal", "1")]));
    assert_eq!(rig.passes(2).await, 1);
    assert!(
        rig.allows(client().path("/?dry_run=yes")).await
            && rig.allows(client().headers(&right)).await
    );
    for request in
        [client().path("/?dry_run[]=yes"), client().path("/?dry.run=yes"), client().headers(&wrong)]
    {
        assert!(!rig.allows(request).await);
    }
}

#[tokio::test]
async fn a_phone_number_counts_within_its_tenant_from_any_address() {
    let rig = rule("key = ['attr.tenant', 'query.phone']\nnormalize = 'phone'").await;
    let send = |address, tenant| from(address).attr("tenant", tenant).path("/?phone=138-0013-8000");
    assert!(
        rig.allows(send("192.0.2.1", "acme")).await && rig.allows(send("192.0.2.1", "other")).await
    );
    assert!(!rig.allows(send("192.0.2.2", "acme")).await);
    assert!(parse_policy("rule = [{ name = 'r', limit = '1/1h', key = ['form.a', 'form.b'], normalize = 'phone' }]").is_err());
}

#[tokio::test]
async fn a_secret_of_a_form_is_one_in_json_too() {
    let rig = rule("key = 'json.pin'\nban = '1h'\n[[rule]]\nname = 's'\nkey = 'form.pin'\nsecret = true\nlimit = '9/1h'").await;
    for _ in 0..2 {
        drop(rig.check(client().body(b"pin=top-secret-value")).await);
    }
    assert!(!rig.bans().await[0].subject.contains("top-secret"));
}

#[tokio::test]
async fn an_attempt_has_no_ticket_to_settle_twice() {
    let attempt = rule("refund = true").await.limiter.attempt(&client()).await.unwrap();
    assert!(attempt.awaits_outcome() && attempt.verdict().ticket().is_none());
}

#[tokio::test]
async fn a_request_that_is_dropped_on_its_way_to_redis_keeps_no_slot() {
    let redis = Redis::start();
    let rules = "rule = [{ name = 'r', algorithm = 'concurrency', limit = 1 }, { name = 'all', limit = '99/1h' }]";
    let rig = Rig::open(&format!("{rules}\n{}", redis.store_table("shop"))).await;
    assert!(rig.limiter.attempt(&client()).now_or_never().is_none());
    for round_trip in 0.. {
        let usage = rig.check(client().cost(0)).await;
        if usage.standings().iter().map(|standing| standing.remaining()).eq([1, 98]) {
            break;
        }
        assert!(round_trip < 1_000, "{usage:?}");
    }
}
