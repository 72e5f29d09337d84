//! Who the client is, and which requests a rule matches.

use tidegate::Reason;

use crate::rig::{Rig, Store, client, from, headers};

on_each_store!(
    an_address_that_carries_an_ipv4_address_counts_as_that,
    cloudfronts_port_is_dropped_and_an_entry_that_is_no_address_is_reported,
    forwarded_ports_are_dropped,
    mapped_addresses_are_ipv4,
    ipv6_counts_by_64_and_subnets_by_24_and_48,
    an_untrusted_peer_is_not_believed,
    spellings_of_a_path_meet_one_counter,
    exceptions_are_strict,
    all_conditions_of_a_match_must_hold,
);

const BEHIND_PROXY: &str = "[clients]\ntrusted_proxies = '10.0.0.0/8'";

/// Under a limit of 1, whether each is a new client.
async fn are_new<const N: usize>(rig: &Rig, addresses: [&str; N]) -> [bool; N] {
    let mut new = [false; N];
    for (new, address) in new.iter_mut().zip(addresses) {
        *new = rig.allows(from(address)).await;
    }
    new
}

async fn forwarded_ports_are_dropped(store: &Store) {
    let rig = store.rule("sliding-window", "2/1m", BEHIND_PROXY).await;
    for (entry, allowed) in [
        ("203.0.113.7:50001", true),
        ("1.2.3.4, 203.0.113.7:50002", true),
        ("203.0.113.7", false),
        ("203.0.113.8", true),
    ] {
        assert_eq!(
            rig.allows(from("10.0.0.1").headers(&headers(&[("x-forwarded-for", entry)]))).await,
            allowed,
            "{entry}"
        );
    }
}

async fn mapped_addresses_are_ipv4(store: &Store) {
    let rig = store.rule("sliding-window", "1/1m", "").await;
    let addresses = ["192.0.2.1", "::ffff:192.0.2.1", "::ffff:c000:201", "::ffff:192.0.2.2"];
    assert_eq!(are_new(&rig, addresses).await, [true, false, false, true]);
    let rig = store.rule("sliding-window", "0/1m", "match = { ip = '192.0.2.1' }").await;
    assert_eq!(are_new(&rig, addresses).await, [false, false, false, true]);
}

async fn ipv6_counts_by_64_and_subnets_by_24_and_48(store: &Store) {
    let rig = store.rule("sliding-window", "1/1m", "").await;
    assert_eq!(
        are_new(&rig, ["2001:db8::1", "2001:db8::ffff:2", "2001:db8:0:1::1"]).await,
        [true, false, true]
    );
    let rig = store.rule("sliding-window", "1/1m", "key = 'subnet'").await;
    assert_eq!(are_new(&rig, ["192.0.2.1", "192.0.2.200", "192.0.3.1"]).await, [true, false, true]);
    assert_eq!(
        are_new(&rig, ["2001:db8::1", "2001:db8:0:1::1", "2001:db8:1::1"]).await,
        [true, false, true]
    );
}

async fn an_untrusted_peer_is_not_believed(store: &Store) {
    for clients in ["", BEHIND_PROXY, &format!("{BEHIND_PROXY}\nheader = 'X-Real-IP'")] {
        let rig = store.rule("sliding-window", "1/1m", clients).await;
        for (claimed, allowed) in [("1.1.1.1", true), ("2.2.2.2", false)] {
            let forged = headers(&[("x-forwarded-for", claimed), ("x-real-ip", claimed)]);
            assert_eq!(rig.allows(client().headers(&forged)).await, allowed);
        }
    }
}

async fn spellings_of_a_path_meet_one_counter(store: &Store) {
    let rig = store
        .rule("sliding-window", "9/1m", "match = { path = '/login' }\nkey = ['ip', 'path']")
        .await;
    let spellings =
        ["/login/", "/LOGIN", "//login", "/%6Cogin", "/x/../login", "http://a.example/login;v=1?x"];
    for (used, path) in (1..).zip(spellings) {
        assert_eq!(rig.check(client().path(path)).await.remaining(), Some(9 - used), "{path}");
    }
    assert_eq!(rig.check(client().path("/login-help")).await.rule(), None);
}

async fn exceptions_are_strict(store: &Store) {
    let rig = store
        .rule(
            "sliding-window",
            "0/1m",
            "except = [{ path = ['/health', '/health/**'] }, { query = { plan = 'pro' } }]",
        )
        .await;
    for path in ["/health", "/health/db?x=1", "/?plan=pro"] {
        assert!(rig.allows(client().path(path)).await, "{path}");
    }
    for path in [
        "/health/../admin",
        "/admin/../health",
        "/health/%2e%2e/admin",
        "/HEALTH",
        "/?plan=pro&plan=free",
    ] {
        assert!(!rig.allows(client().path(path)).await, "{path}");
    }
}

async fn all_conditions_of_a_match_must_hold(store: &Store) {
    let conditions = "[rule.match]
        method = ['get', 'PUT']
        host = '*.Example.com'
        header = { X-Plan = ['free', 'trial'], authorization = false }
        query = { Export = 'CSV' }
        attr = { user = true }";
    let rig = store.rule("sliding-window", "0/1m", conditions).await;
    let usual = headers(&[("x-plan", "trial")]);
    let matching = || {
        client().method("HEAD").host("API.example.com.:443").path("/?a&EXPORT=+csv").headers(&usual)
    };
    assert!(!rig.allows(matching().attr("User", "u")).await);

    let (other_plan, signed_in) =
        (headers(&[("x-plan", "Trial")]), headers(&[("x-plan", "free"), ("authorization", "x")]));
    assert!(rig.allows(matching()).await);
    for request in [
        matching().method("POST"),
        matching().host("example.com"),
        matching().path("/"),
        matching().headers(&other_plan),
        matching().headers(&signed_in),
    ] {
        assert!(rig.allows(request.attr("user", "u")).await);
    }
}

async fn an_address_that_carries_an_ipv4_address_counts_as_that(store: &Store) {
    let rig = store.rule("sliding-window", "1/1m", "").await;
    let as_203_0_113_7 = [
        "64:ff9b::cb00:7107",
        "203.0.113.7",
        "2002:cb00:7107:1::1",
        "2001:0:4136:e378:8000:63bf:34ff:8ef8",
    ];
    assert_eq!(are_new(&rig, as_203_0_113_7).await, [true, false, false, false]);
    assert_eq!(are_new(&rig, ["64:ff9b::cb00:7108", "64:ff9b:1::cb00:7109"]).await, [true, true]);

    let lists = "[clients]\ndeny = ['198.51.100.0/24', '2002:c000::/24']\nallow = '10.0.0.0/8'";
    let rig = store.rule("sliding-window", "0/1m", lists).await;
    rig.limiter.operator("test").ban(&["64:ff9b::cb00:7107"], None).await.unwrap();
    for (address, reason) in [
        ("64:ff9b::c633:6401", Reason::Denied),
        ("2002:c000:201::1", Reason::Denied),
        ("203.0.113.7", Reason::Banned),
        ("64:ff9b::cb00:7107", Reason::Banned),
        ("64:ff9b::cb00:7108", Reason::TooCostly),
        // Nothing proves that a tunnel's 10.0.0.1 is this network's.
        ("2002:a00:1::1", Reason::TooCostly),
    ] {
        assert_eq!(rig.reason(from(address)).await, reason, "{address}");
    }
}

async fn cloudfronts_port_is_dropped_and_an_entry_that_is_no_address_is_reported(store: &Store) {
    let rig = store
        .rule(
            "sliding-window",
            "1/1m",
            &format!("{BEHIND_PROXY}\nheader = 'CloudFront-Viewer-Address'"),
        )
        .await;
    for (entry, is_new) in [
        ("2001:db8:1:1:a:b:c:d:50001", true),
        ("2001:db8:1:2:a:b:c:d:50001", true),
        ("2001:db8:0:1::1:443", true),
        ("2001:db8::1:2:3:4:5:443", false),
        ("192.0.2.1:443", true),
    ] {
        let viewer = headers(&[("cloudfront-viewer-address", entry)]);
        assert_eq!(rig.allows(from("10.0.0.1").headers(&viewer)).await, is_new, "{entry}");
    }
    assert_eq!(rig.limiter.health().unreadable_address, None);
    assert!(
        rig.allows(from("10.0.0.1").headers(&headers(&[("cloudfront-viewer-address", "unknown")])))
            .await
    );
    assert_eq!(rig.limiter.health().unreadable_address.as_deref(), Some("unknown"));
}
