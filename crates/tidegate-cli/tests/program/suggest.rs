//! `tidegate suggest`.

use serde_json::Value;

use crate::gate::{folder, run};
use crate::replay::line;

/// Browsers that each load a page of so many `assets`, and of which some post a form once.
fn visitors(assets: u64) -> String {
    let visit = |visitor: u64| {
        let (client, start) = (format!("198.18.{visitor}.1"), visitor * 10);
        let loads: String = (0..assets)
            .map(|asset| line(&client, start + 1, &format!("GET /a{asset}.css"), 200))
            .collect();
        let post = visitor.is_multiple_of(10).then(|| {
            line(&client, start + 9, "POST /gateway.php", 200)
                + &line(&client, start + 9, "POST /comment/17", 200)
        });
        line(&client, start, "GET /", 200) + &loads + &post.unwrap_or_default()
    };
    (0..200).map(visit).collect()
}

fn suggested(log: &str) -> (String, Value) {
    let folder = folder(&[("a.log", log)]);
    let mut reply: Value =
        serde_json::from_str(&run(folder.path(), &["suggest", "a.log", "--json"]).1).unwrap();
    std::fs::write(
        folder.path().join("tidegate.toml"),
        run(folder.path(), &["suggest", "a.log"]).1,
    )
    .unwrap();
    assert_eq!(run(folder.path(), &["check"]).0, 0);
    (reply["policy"].as_str().unwrap().into(), reply["replay"].take())
}

#[test]
fn floods_and_scrapers_are_refused_and_visitors_are_not() {
    let flood = (0..600).map(|second| {
        line("203.0.113.1", second * 2, &format!("POST //gateway.php/{second}"), 200)
    });
    let scraper =
        (0..2_000).map(|page| line("203.0.113.2", page / 20, &format!("GET /item/{page}"), 200));
    let guesser =
        (0..100).map(|second| line("203.0.113.3", second * 5, "POST /users/sign_in", 401));
    let attacks: String = flood.chain(scraper).chain(guesser).collect();
    for (assets, limit) in [(5, "60/1m"), (140, "300/1m")] {
        let (policy, replay) = suggested(&(visitors(assets) + &attacks));
        let refused: Vec<&str> = replay["most_refused"]["top"]
            .as_array()
            .unwrap()
            .iter()
            .map(|client| client["client"].as_str().unwrap())
            .collect();
        assert_eq!(refused, ["203.0.113.2", "203.0.113.1", "203.0.113.3"], "{policy}");
        for part in
            [limit, "/gateway.php/**", "/users/sign_in/**\" }\nfailure", "refused 580 of 620"]
        {
            assert!(policy.replace("\n# ", " ").contains(part), "{part} {policy}");
        }
        assert!(!policy.contains("comment") && !policy.contains("Warning"), "{policy}");
    }
}

#[test]
fn a_webhook_is_only_watched_and_an_api_keeps_its_usual_rate() {
    let hook: String = (0..300)
        .map(|second| line("203.0.113.1", second * 4, "POST /hooks/payments", 200))
        .collect();
    let (policy, replay) = suggested(&(visitors(5) + &hook));
    assert!(policy.contains("shadow = true") && replay["refused"] == 0, "{policy}");

    let api: String = (0..6_000)
        .map(|call| line(&format!("198.18.{}.1", call % 10), call / 50, "POST /v1/events", 200))
        .collect();
    let (policy, replay) = suggested(&api);
    assert!(policy.contains("600/1m") && replay["refused"] == 0, "{policy}");
}

#[test]
fn it_says_when_the_addresses_are_a_proxys() {
    let behind = |peer: &str| {
        (0..200)
            .map(|client| {
                line(peer, client, "GET /", 200).replace('\n', &format!(" \"198.18.{client}.1\"\n"))
            })
            .collect::<String>()
    };
    let (policy, replay) = suggested(&behind("10.0.0.5"));
    assert!(
        policy.contains("trusted_proxies = [\"10.0.0.5\"]")
            && !policy.contains("Warning")
            && replay["refused"] == 0,
        "{policy}"
    );
    let cdn: String = (0..200)
        .map(|edge| line(&format!("198.18.{}.{edge}", edge % 3), edge, "GET /", 200))
        .collect();
    for log in [behind("203.0.113.5"), line("10.0.0.5", 0, "GET /", 200), cdn] {
        assert!(suggested(&log).0.contains("The addresses look like a proxy's"));
    }
}
