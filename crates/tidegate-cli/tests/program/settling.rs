//! Slots, true costs and refunds, through the proxy and the API.

use http_body_util::BodyExt;
use serde_json::json;
use tidegate_testkit::{Redis, free_port};

use crate::client::{connect, get, over_http1, post_json, request, until};
use crate::gate::Gate;
use crate::site::Site;

#[tokio::test(flavor = "multi_thread")]
async fn a_slot_is_held_to_the_end_of_its_response_on_every_node() {
    let (site, redis) = (Site::start().await, Redis::start());
    let policy = format!(
        "[[rule]]\nname = 'r'\nalgorithm = 'concurrency'\nlimit = 1\n{}",
        redis.store_table("shop")
    );
    let gates = [(); 2].map(|()| Gate::before(site.address, &policy));
    for gate in gates.iter().cycle().take(100) {
        assert_eq!(
            get(gate.proxy(), "/").await.status,
            200,
            "a client never meets its own last request"
        );
    }

    let mut events =
        over_http1(connect(gates[0].proxy()).await, request("GET /events", &[], "")).await;
    site.release(1);
    events.frame().await.unwrap().unwrap();
    let refused = get(gates[1].proxy(), "/").await;
    assert_eq!((refused.status, refused.number("retry-after")), (429, 1));
    drop(events);
    until("a hang-up frees it", async || get(gates[1].proxy(), "/").await.status == 200).await;

    // While the site still works, a hang-up frees nothing.
    let (before, held) = (site.requests(), tokio::spawn(get(gates[0].proxy(), "/held")));
    until("the site has it", async || site.requests() > before).await;
    held.abort();
    assert_eq!(get(gates[1].proxy(), "/").await.status, 429);
    site.release(1);
    until("its answer frees it", async || get(gates[1].proxy(), "/").await.status == 200).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn the_slots_of_a_killed_node_come_back_by_themselves() {
    let (site, redis) = (Site::start().await, Redis::start());
    let policy = format!(
        "[[rule]]\nname = 'r'\nalgorithm = 'concurrency'\nlimit = 1\nlease = '3s'\n{}",
        redis.store_table("shop")
    );
    let [doomed, other] = [(); 2].map(|()| Gate::before(site.address, &policy));
    let _events = over_http1(connect(doomed.proxy()).await, request("GET /events", &[], "")).await;
    drop(doomed);
    assert_eq!(get(other.proxy(), "/").await.status, 429);
    until("the lease ends", async || get(other.proxy(), "/").await.status == 200).await;
}

#[tokio::test]
async fn the_proxy_settles_by_the_response() {
    let site = Site::start().await;
    let rule = "[admin]\nlisten = 0\n[[rule]]\nname = 'r'\nlimit = '100/1h'\ncost = 10\ntrue_cost = true\nrefund = { status = ['5xx'] }";
    let gate = Gate::before(site.address, rule);
    let used =
        |gate: &Gate| gate.ask(&["usage", "r", "--key", "127.0.0.1"])["used"].as_u64().unwrap();
    for (target, total) in [
        ("/costs?200&3", 3),
        ("/costs?503&50", 3),
        ("/costs?200&many", 13),
        ("/", 23),
        ("/costs?404&200", 223),
    ] {
        assert!(!get(gate.proxy(), target).await.headers.contains_key("tidegate-cost"));
        assert_eq!(used(&gate), total, "{target}");
    }
    assert_eq!(get(gate.proxy(), "/").await.status, 429);

    let gate = Gate::before(([127, 0, 0, 1], free_port()).into(), rule);
    assert_eq!((get(gate.proxy(), "/").await.status, used(&gate)), (502, 0));
}

#[tokio::test]
async fn a_ticket_takes_the_true_cost_and_frees_the_slot() {
    let gate = Gate::serve("api.listen = 0\nrule = [{ name = 'tokens', limit = '1000/1h', true_cost = true },
        { name = 'slots', algorithm = 'concurrency', limit = 1 }, { name = 'calls', limit = '50/1h' }]");
    let check = async |cost: u64| {
        post_json(gate.api(), "/v1/check", json!({ "ip": "192.0.2.1", "cost": cost })).await.json()
    };
    let ticket = check(900).await["ticket"].clone();
    assert_eq!(check(1).await["rule"], "slots");
    for status in [200, 409] {
        assert_eq!(
            post_json(gate.api(), "/v1/report", json!({ "ticket": ticket, "cost": 100 }))
                .await
                .status,
            status
        );
    }
    assert_eq!(
        post_json(gate.api(), "/v1/report", json!({ "ip": "192.0.2.1", "cost": 200 })).await.json()
            ["settled"],
        true
    );
    assert_eq!(
        (&check(701).await["remaining"], &check(700).await["allowed"]),
        (&json!(700), &json!(true))
    );
}
