//! Clocks that jump under a running gate, or under its Redis.

use std::fs;
use std::process::Command;
use std::time::Duration;

use serde_json::{Value, json};
use tempfile::TempDir;
use tidegate_testkit::{Redis, eventually};

use crate::client::post_json;
use crate::gate::{Gate, folder};

const POLICY: &str = "api.listen = 0\nadmin.listen = 0
    rule = [{ name = 'steady', match.path = '/steady', limit = '1/50ms', ban = '1h' },
            { name = 'hourly', match.path = '/hourly', limit = '1/1h' }]";

/// A clock that a test sets, for the processes that have its environment.
struct FakeClock {
    folder: TempDir,
    environment: [(&'static str, String); 4],
}

/// The library that makes a process go by a fake clock.
pub(crate) fn faketime_library() -> String {
    let library = Command::new("faketime").args(["now", "printenv", "LD_PRELOAD"]).output();
    String::from_utf8(library.expect("scripts/test installs faketime").stdout)
        .unwrap()
        .trim()
        .into()
}

impl FakeClock {
    fn new() -> Self {
        let folder = folder(&[("offset", "+0")]);
        let environment = [
            // Redis's own allocator reads the clock as it starts, which hangs the library. So libc's goes first.
            ("LD_PRELOAD", format!("{} libc.so.6", faketime_library())),
            ("FAKETIME_TIMESTAMP_FILE", folder.path().join("offset").display().to_string()),
            ("FAKETIME_NO_CACHE", "1".into()),
            ("FAKETIME_DONT_FAKE_MONOTONIC", "1".into()),
        ];
        Self { folder, environment }
    }

    fn environment(&self) -> [(&str, &str); 4] {
        self.environment.each_ref().map(|(name, value)| (*name, value.as_str()))
    }

    fn set(&self, offset: &str) {
        fs::write(self.folder.path().join("next"), offset).unwrap();
        fs::rename(self.folder.path().join("next"), self.folder.path().join("offset")).unwrap();
    }
}

async fn check(gate: &Gate, ip: &str, path: &str) -> Value {
    post_json(gate.api(), "/v1/check", json!({ "ip": ip, "path": path })).await.json()
}

async fn nobody_is_banned_or_locked_out(gate: &Gate, clock: &FakeClock) {
    assert_eq!(gate.operate(&["ban", "add", "192.0.2.1", "--for", "30m"]).0, 0);
    let jumps = [("+40d", "960h ahead"), ("+0", "shows the old time again"), ("-1h", "1h back")];
    for (index, (offset, said)) in jumps.into_iter().enumerate() {
        clock.set(offset);
        for _ in 0..3 {
            // This client keeps to its rate by the real clock, so there is no time to inject.
            tokio::time::sleep(Duration::from_millis(100)).await;
            assert_eq!(check(gate, "203.0.113.7", "/steady").await["allowed"], true, "{offset}");
        }
        eventually("the gate says so", || gate.log().contains(said));
        let ban = check(gate, "192.0.2.1", "/").await;
        assert!(
            ban["reason"] == "banned" && ban["retry_after_ms"].as_u64() <= Some(1_800_000),
            "{ban}"
        );
        // Its hit is made during one jump, and read during each later one.
        for client in 0..=index {
            let address = format!("198.51.100.{client}");
            check(gate, &address, "/hourly").await;
            let wait = check(gate, &address, "/hourly").await["retry_after_ms"].as_u64().unwrap();
            assert!((3_500_000..=3_601_000).contains(&wait), "{offset}: {wait}");
        }
    }
    assert!(gate.operate(&["status"]).1.contains("a clock has jumped 2 times"));
}

#[tokio::test]
async fn the_gates_own_clock_jumps() {
    let clock = FakeClock::new();
    let gate = Gate::start(folder(&[("tidegate.toml", POLICY)]), &["serve"], &clock.environment());
    nobody_is_banned_or_locked_out(&gate, &clock).await;
}

#[tokio::test]
async fn the_clock_of_redis_jumps() {
    let clock = FakeClock::new();
    let redis = Redis::start_in(&clock.environment());
    let gate = Gate::serve(&format!("{POLICY}\n{}", redis.store_table("shop")));
    nobody_is_banned_or_locked_out(&gate, &clock).await;

    // The clock is an hour behind. What is written now must not expire when it comes back.
    for client in 0..20 {
        assert_eq!(check(&gate, &format!("198.51.101.{client}"), "/hourly").await["allowed"], true);
    }
    clock.set("+1m");
    for client in 0..20 {
        assert_eq!(
            check(&gate, &format!("198.51.101.{client}"), "/hourly").await["allowed"],
            false
        );
    }
}
