//! Wildcards, regular expressions and cookies in `match` and `except`.

use crate::rig::{Rig, client, headers};

/// Opens a policy whose one rule has these `conditions`, and refuses all that it applies to.
async fn closed(conditions: &str) -> Rig {
    Rig::open(&format!("[[rule]]\nname = 'r'\nlimit = '0/1m'\n{conditions}")).await
}

async fn assert_applies_by_header(rig: &Rig, name: &str, cases: &[(&[&str], bool)]) {
    for (values, applies) in cases {
        let pairs: Vec<_> = values.iter().map(|value| (name, *value)).collect();
        assert_eq!(!rig.allows(client().headers(&headers(&pairs))).await, *applies, "{values:?}");
    }
}

async fn assert_applies_by_target(rig: &Rig, applies: bool, targets: &[&str]) {
    for target in targets {
        assert_eq!(!rig.allows(client().method("GET").path(target)).await, applies, "{target}");
    }
}

#[tokio::test]
async fn one_list_may_have_exact_values_wildcards_and_expressions() {
    let rig =
        closed(r"match.header.user-agent = ['Exact', '*bot*', 'a\*', { regex = '^curl/\d' }]")
            .await;
    let cases: [(&[&str], _); _] = [
        (&["Exact"], true),
        (&["exact"], false),
        (&["Mozilla (GPTBot/1.2)"], true),
        (&["a*"], true),
        (&["ab"], false),
        (&["curl/8.5"], true),
        (&["Curl/8.5"], false),
        (&["Firefox", "BOT"], true),
        (&[], false),
    ];
    assert_applies_by_header(&rig, "user-agent", &cases).await;
}

#[tokio::test]
async fn an_exception_needs_every_value_to_match() {
    let rig = closed("except.header.x-team = 'blue-*'").await;
    let cases: [(&[&str], _); _] = [(&["blue-1"], false), (&["blue-1", "red"], true), (&[], true)];
    assert_applies_by_header(&rig, "x-team", &cases).await;
}

#[tokio::test]
async fn a_cookie_matches_in_any_spelling_and_lets_off_only_as_written() {
    let matching = closed("match.cookie.Plan = 'free*'").await;
    let cases: [(&[&str], _); _] = [
        (&["a=1; Plan=free"], true),
        (&["a=1 Plan=free"], true),
        (&["plan=\"%66ree-trial\""], true),
        (&["Plan=pro", "Plan=free"], true),
        (&["Plan=pro; other=free"], false),
    ];
    assert_applies_by_header(&matching, "cookie", &cases).await;

    for conditions in ["except.cookie.SID = true", "match.cookie.SID = false"] {
        let cases: [(&[&str], _); _] = [
            (&["a=1; SID=x"], false),
            (&["sid=x"], true),
            (&["%53ID=x"], true),
            (&["SID="], true),
            (&["SID=x; SID="], true),
            (&[], true),
        ];
        assert_applies_by_header(&closed(conditions).await, "cookie", &cases).await;
    }
}

#[tokio::test]
async fn a_query_pattern_sees_the_folded_value() {
    let rig = closed("match.query.do = ['Export*', { regex = '^(Diff|Straße)$' }]").await;
    assert_applies_by_target(
        &rig,
        true,
        &["/?do=EXPORT_pdf", "/?Do=+%64iff", "/?do=a&do=diff", "/?do=Stra%C3%9Fe"],
    )
    .await;
    assert_applies_by_target(&rig, false, &["/?do=diffs", "/?other=export", "/"]).await;
}

#[tokio::test]
async fn a_path_expression_is_met_by_every_spelling_of_a_path() {
    let rig = closed(
        r"match.path = [{ regex = '^/Users/\d+/$' }, { regex = '^/blog/wp-json/wp/v\d/users' }]",
    )
    .await;
    let spellings = [
        "/users/7",
        "/USERS/7/",
        "//users/%37?a",
        "/x/../users/7",
        "/users/7.json",
        "/index.php/users/7",
        "/blog/?rest_route=/wp/v2/users",
    ];
    assert_applies_by_target(&rig, true, &spellings).await;
    assert_applies_by_target(&rig, false, &["/users/me", "/users/7/posts", "/?a=/users/7"]).await;
}

#[tokio::test]
async fn a_path_expression_lets_off_only_a_plain_path() {
    let rig = closed(r"except.path = { regex = '^/static/' }").await;
    assert_applies_by_target(&rig, false, &["/static/a.css"]).await;
    let others = ["/STATIC/a", "/static/../admin", "/static/%2e%2e/admin", "/admin?/static/"];
    assert_applies_by_target(&rig, true, &others).await;
}

#[tokio::test]
async fn a_path_expression_is_tried_in_a_policy_that_is_large_enough_to_be_indexed() {
    let others =
        (0..20).map(|n| format!("[[rule]]\nname = 'r{n}'\nmatch.path = '/p{n}'\nlimit = '9/1m'\n"));
    let conditions = r"match.path = ['/a', { regex = '\.git' }]";
    let rig = closed(&format!("{conditions}\n{}", others.collect::<String>())).await;
    assert_applies_by_target(&rig, true, &["/a", "/p1/.git/config"]).await;
    assert_applies_by_target(&rig, false, &["/p1"]).await;
}
