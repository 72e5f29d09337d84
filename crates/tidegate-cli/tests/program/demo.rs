//! `tidegate demo`, in a real browser too.

use futures_util::future::join_all;
use tidegate_testkit::Redis;

use crate::browser::browse;
use crate::client::{get, send};
use crate::gate::Gate;

#[tokio::test]
async fn the_fourth_visit_is_refused_on_either_store() {
    let redis = Redis::start();
    for store in ["memory", &redis.url()] {
        let demo = Gate::with_flags(&["demo", "--listen", "0", "--store", store]);
        for visit in 1..=3 {
            assert!(get(demo.proxy(), "/").await.text.contains("Who are you?"));
            let page = get(demo.proxy(), "/?user=alice").await.text;
            assert!(
                page.contains("Hello, alice!") && page.contains(&format!("visit {visit} of 3")),
                "{page}"
            );
        }
        assert_eq!(
            [
                get(demo.proxy(), "/?user=ALICE").await.status,
                get(demo.proxy(), "/?user=bob").await.status
            ],
            [429, 200]
        );
    }
    assert_eq!(redis.counter_fields(), 2);
}

#[tokio::test]
async fn a_browser_sees_its_name_as_text_and_then_the_refusal_page() {
    let demo = Gate::with_flags(&["demo", "--listen", "0"]);
    let target = "/?user=%3Cscript%3Edocument.write(6*7)%3C/script%3E";
    let page = browse(&format!("http://{}{target}", demo.proxy()));
    assert!(
        page.contains("<h1>Hello, &lt;script&gt;document.write(6*7)")
            && page.contains("visit 1 of 3"),
        "{page}"
    );
    assert_eq!(
        [get(demo.proxy(), target).await.status, get(demo.proxy(), target).await.status],
        [200, 200]
    );
    assert!(
        browse(&format!("http://{}{target}", demo.proxy())).contains("<h1>Too Many Requests</h1>")
    );
}

#[tokio::test]
async fn bursts_round_an_edge_pass_a_fixed_window_and_not_a_sliding_log() {
    let page = get(Gate::with_flags(&["demo", "--listen", "0"]).proxy(), "/edge").await.text;
    assert!(page.contains("fixed-window</code><td>●<td>●●●●<td>●●●●●<td>10"), "{page}");
    assert!(page.contains("sliding-log</code><td>●<td>●●●●<td>●○○○○<td>6"), "{page}");
}

#[tokio::test]
async fn five_wrong_passwords_ban_from_the_whole_demo_until_the_printed_command_lifts_it() {
    let demo = Gate::with_flags(&["demo", "--listen", "0"]);
    let login = async |form| send(demo.proxy(), "POST /login", &[], form).await.status;
    assert!(get(demo.proxy(), "/login").await.text.contains("type=\"password\""));
    assert_eq!(login("password=tide").await, 200);
    assert_eq!(join_all(["password=x"; 5].map(login)).await, [401; 5]);
    assert_eq!(login("password=tide").await, 429);
    assert!(browse(&format!("http://{}/", demo.proxy())).contains("You are blocked for now"));

    let token = demo
        .log()
        .split_once("TIDEGATE_ADMIN_TOKEN=")
        .unwrap()
        .1
        .lines()
        .next()
        .unwrap()
        .to_owned();
    assert_eq!(demo.operate(&["ban", "remove", "127.0.0.1", "--token", &token]).0, 0);
    assert_eq!(login("password=x").await, 401);
}
