//! The dashboard, in real Chromium.

use std::path::Path;

use tidegate_testkit::Redis;

use crate::browser::Browser;
use crate::client::{get, send, send_from};
use crate::gate::Gate;
use crate::site::Site;

const USERS: &str = "[admin]\nlisten = 0\ntoken = 'owner'
    user = [{ name = 'sam', token = 'helps', role = 'support' }, { name = 'vic', token = 'looks', role = 'viewer' }]\n";

#[tokio::test(flavor = "multi_thread")]
async fn an_operator_finds_the_scraper_of_another_node_and_bans_unbans_and_overrides_it() {
    let (site, redis, browser) = (Site::start().await, Redis::start(), Browser::start().await);
    let policy =
        format!("{USERS}[[rule]]\nname = 'pages'\nlimit = '100/1h'\n{}", redis.store_table("shop"));
    let [seen, other] = [(); 2].map(|()| Gate::before(site.address, &policy));
    let visit = async |client| send_from(client, other.proxy(), "GET /", &[], "").await;
    for client in [2, 3].into_iter().chain([9; 30]) {
        visit(client).await;
    }

    // By a name, as through a tunnel.
    browser.open(&format!("http://gate.localhost:{}/", seen.listener("admin").port())).await;
    browser.enter("[name=token]", "wrong\n").await;
    browser.see("That token is not right.").await;
    browser.enter("[name=token]", "owner\n").await;
    browser.see("Admitted 32").await;
    assert_eq!(
        browser.evaluate("document.querySelector('.ranking a').textContent").await,
        "127.0.0.9"
    );

    browser.click("[aria-label='Ban 127.0.0.9']").await;
    browser.enter("dialog [name=reason]", "scraping\n").await;
    browser.see("Banned 127.0.0.9.").await;
    crate::client::until("it is refused", async || visit(9).await.status == 429).await;
    assert_eq!(visit(2).await.status, 200);
    browser.click("[href*='127.0.0.9']").await;
    browser.see("scraping").await;
    browser.click("[aria-label='Unban 127.0.0.9']").await;
    browser.click("dialog .primary").await;
    browser.see("Not blocked").await;

    browser.click("[aria-label='Override 127.0.0.9 pages']").await;
    browser.enter("dialog [name=count]", "500\n").await;
    browser.see("500 · an override for the key").await;
    crate::client::until("it holds", async || visit(9).await.number("x-ratelimit-limit") == 500)
        .await;
    browser.click("[href='#audit']").await;
    browser.see("Set an override").await;
    browser.enter("[name=search]", "SCRAP").await;
    crate::client::until("it is searched", async || {
        browser.evaluate("document.querySelectorAll('tbody tr').length").await == 1
    })
    .await;

    drop(redis);
    browser.see("Redis cannot be used").await;
}

#[tokio::test(flavor = "multi_thread")]
async fn support_forgives_by_a_code_a_viewer_only_looks_and_html_stays_text() {
    let (site, browser) = (Site::start().await, Browser::start().await);
    let gate = Gate::before(
        site.address,
        &format!("{USERS}[[rule]]\nname = 'users'\nkey = 'query.user'\nlimit = '1/1h'\nban = '1h'"),
    );
    let (key, visit) = ("query.user=<img src=x onerror=alert(1)>", async || {
        get(gate.proxy(), "/?user=%3Cimg%20src=x%20onerror=alert(1)%3E").await
    });
    visit().await;
    let code = visit().await.json()["reference"].as_str().unwrap().to_owned();
    let admin = gate.listener("admin");

    browser.open(&format!("http://{admin}/#token=looks")).await;
    for page in ["overview", "bans", "audit/rules", &format!("client/{code}")] {
        browser.open(&format!("http://{admin}/#{page}")).await;
        browser.see(key).await;
        assert_eq!(
            browser.evaluate("document.querySelectorAll('img, .page button').length").await,
            0,
            "{page}"
        );
    }

    browser.open(&format!("http://{admin}/#token=helps")).await;
    browser.see("sam").await;
    assert_eq!(browser.evaluate("location.hash").await, "#overview");
    browser.enter("[name=client]", &format!("{}\n", code.to_lowercase())).await;
    browser.click("[aria-label^=Forgive]").await;
    browser.click("dialog .primary").await;
    browser.see("It is no longer blocked.").await;
    assert_eq!(visit().await.status, 200);

    browser.click("header .plain").await;
    browser.click("[href='#rules']").await;
    browser.see("每个 query.user 值每1小时最多 1 次").await;
    let elsewhere = "performance.getEntriesByType('resource').filter((file) => !file.name.startsWith(location.origin)).length";
    assert_eq!(browser.evaluate(elsewhere).await, 0);

    let foreign = [
        ("authorization", "Bearer owner"),
        ("content-type", "application/json"),
        ("origin", "https://evil.example"),
    ];
    assert_eq!(
        send(admin, "POST /v1/bans", &foreign, r#"{"subjects": ["192.0.2.1"]}"#).await.status,
        403
    );
    assert_eq!(
        send(
            admin,
            "POST /v1/forgive",
            &[("authorization", "Bearer looks"), foreign[1]],
            r#"{"client": "192.0.2.1"}"#
        )
        .await
        .status,
        403
    );
    assert_eq!([get(admin, "/").await.status, get(admin, "/v1/traffic").await.status], [401, 401]);
}

#[tokio::test(flavor = "multi_thread")]
async fn the_demos_link_signs_in_and_its_players_bring_it_to_life() {
    let (demo, browser) =
        (Gate::with_flags(&["demo", "--listen", "0", "--play"]), Browser::start().await);
    tidegate_testkit::eventually("it prints the link", || demo.log().contains("#token="));
    browser
        .open(demo.log().split_whitespace().find(|word| word.contains("#token=")).unwrap())
        .await;
    browser.see("203.0.113.66").await;
    browser.click("[href='#bans']").await;
    browser.see("203.0.113.99").await;
}

#[test]
fn every_text_has_its_chinese_and_no_other() {
    let folder =
        Path::new(env!("CARGO_MANIFEST_DIR")).join("../tidegate-server/src/admin/dashboard");
    let chinese = std::fs::read_to_string(folder.join("chinese.js")).unwrap();
    let scripts = std::fs::read_dir(folder)
        .unwrap()
        .map(|file| file.unwrap().path())
        .filter(|file| !file.ends_with("chinese.js"));
    let code: String = scripts.map(|file| std::fs::read_to_string(file).unwrap()).collect();
    let calls =
        code.match_indices("t(").filter(|(at, _)| !code[..*at].ends_with(char::is_alphanumeric));
    let used: std::collections::BTreeSet<&str> = calls
        .filter_map(|(at, _)| code[at + 2..].trim_start().strip_prefix('"')?.split('"').next())
        .collect();
    let keys = chinese
        .lines()
        .filter_map(|line| line.strip_prefix("  "))
        .filter(|line| !line.starts_with(' '));
    let known = keys
        .map(|line| {
            line.strip_prefix('"')
                .map_or_else(|| line.split(':').next(), |rest| rest.split('"').next())
                .unwrap()
        })
        .collect();
    assert_eq!(used.symmetric_difference(&known).collect::<Vec<_>>(), [&""; 0]);
}
