//! The state file after a crash, and when it is damaged.

use std::fs;
use std::path::Path;

use tempfile::TempDir;
use tidegate::{CounterName, Report, Request, Trail};

use crate::rig::{ALGORITHMS, Rig, client, from, until};

const FILE: &str = "tidegate.redb";
const CLIENT: &[&str] = &["203.0.113.7"];

async fn open(rules: &str, folder: &Path) -> Rig {
    Rig::open(&format!("{rules}\n[store]\nstate_dir = '{}'", folder.display())).await
}

/// Starts a node from what the one that runs in `folder` would leave if it were killed now.
async fn after_a_crash(rules: &str, folder: &TempDir) -> (Rig, TempDir) {
    let copy = TempDir::new().unwrap();
    fs::copy(folder.path().join(FILE), copy.path().join(FILE)).unwrap();
    (open(rules, copy.path()).await, copy)
}

#[tokio::test(flavor = "multi_thread")]
async fn a_crash_keeps_the_usage_of_long_periods_and_nothing_that_was_in_flight() {
    let quotas = ALGORITHMS
        .map(|name| format!("{{ name = '{name}', algorithm = '{name}', limit = '1000/1mo' }},"));
    let rules = format!(
        "rule = [{} {{ name = 'r', match.path = '/login', failure = true, limit = '5/10m' }},
         {{ name = 'slots', match.path = '/login', algorithm = 'concurrency', limit = 9, lease = '1h' }},
         {{ name = 'brief', limit = '1000/9m' }}]",
        quotas.concat()
    );
    let folder = TempDir::new().unwrap();
    let node = open(&rules, folder.path()).await;
    node.fail(2, client().path("/login")).await;
    let ticket = node.ticket(client().path("/login")).await;
    for used in [500, 700] {
        let more = used - node.usage_of("brief", CLIENT).await.unwrap().0;
        assert!(node.allows(client().cost(more)).await);
        until("the usage is on disk", async || {
            let (next, _folder) = after_a_crash(&rules, &folder).await;
            next.usage_of("sliding-log", CLIENT).await == Some((used, 0))
        })
        .await;
    }

    let (next, _folder) = after_a_crash(&rules, &folder).await;
    for rule in ALGORITHMS {
        assert_eq!(next.usage_of(rule, CLIENT).await, Some((700, 0)), "{rule}");
    }
    assert_eq!(next.usage().await, (2, 0));
    for rule in ["slots", "brief"] {
        assert_eq!(next.usage_of(rule, CLIENT).await, Some((0, 0)), "{rule}");
    }
    assert!(next.report(&ticket, Report::Success).await.is_err());

    let counter = CounterName { rule: "r".into(), key: vec![CLIENT[0].into()], ip: None };
    node.limiter.operator("ana").reset(&counter).await.unwrap();
    let (next, _folder) = after_a_crash(&rules, &folder).await;
    assert_eq!(next.usage().await, (0, 0), "a reset is on disk when it is answered");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_crash_after_a_flood_keeps_the_quotas_of_other_rules() {
    let rules = "rule = [{ name = 'flooded', match.path = '/flood', limit = '5/1h' },
                         { name = 'r', match.path = '/r', key = 'attr.k', limit = '1000/1mo' }]";
    let folder = TempDir::new().unwrap();
    let open_capped = async |folder: &Path| {
        Rig::open(&format!(
            "{rules}\n[store]\nmax_memory = '1MiB'\nstate_dir = '{}'",
            folder.display()
        ))
        .await
    };
    let node = open_capped(folder.path()).await;
    let customers = || (0..200).map(|customer| customer.to_string());
    for wave in 1..=2u32 {
        for address in wave << 16..(wave << 16) + 20_000 {
            assert!(
                node.limiter
                    .check(&Request::new().ip(address.to_be_bytes()).path("/flood"))
                    .await
                    .is_ok()
            );
        }
        for customer in customers() {
            assert!(node.allows(client().path("/r").attr("k", &customer)).await);
        }
        until("every customer's usage is on disk", async || {
            let copy = TempDir::new().unwrap();
            fs::copy(folder.path().join(FILE), copy.path().join(FILE)).unwrap();
            let next = open_capped(copy.path()).await;
            for customer in customers() {
                if next.usage_of("r", &[&customer]).await != Some((wave.into(), 0)) {
                    return false;
                }
            }
            true
        })
        .await;
    }
}

#[tokio::test]
async fn a_damaged_file_is_named_and_kept_aside_unless_nothing_of_it_is_lost() {
    let rules = "rule = [{ name = 'r', limit = '9/1d' }]";
    let folder = TempDir::new().unwrap();
    let node = open(rules, folder.path()).await;
    assert_eq!(node.passes(3).await, 3);
    for last in 0..40 {
        node.limiter.operator("ana").ban(&[format!("192.0.2.{last}")], None).await.unwrap();
    }
    let (bans, crashed) = (node.bans().await, fs::read(folder.path().join(FILE)).unwrap());
    node.limiter.close().await.unwrap();
    drop(node);
    let stopped = fs::read(folder.path().join(FILE)).unwrap();

    let mut rng = fastrand::Rng::with_seed(1);
    for whole in [stopped, crashed] {
        let edited = |edit: &dyn Fn(&mut Vec<u8>)| {
            let mut bytes = whole.clone();
            edit(&mut bytes);
            bytes
        };
        let used_pages: Vec<usize> =
            (0..whole.len()).step_by(4096).filter(|at| whole[*at..*at + 64] != [0; 64]).collect();
        let cut = [0, 1, 100, 4096, whole.len() / 2, whole.len() - 1]
            .map(|length| whole[..length].to_vec());
        let zeroed = used_pages.iter().map(|at| edited(&|bytes| bytes[*at..*at + 4096].fill(0)));
        let in_pages: Vec<usize> = used_pages.iter().map(|at| at + rng.usize(..64)).collect();
        let changed =
            (0..320).step_by(3).chain(in_pages).map(|at| edited(&|bytes| bytes[at] ^= 0x11));
        let mut noticed = 0;
        for (case, bytes) in cut.into_iter().chain(zeroed).chain(changed).enumerate() {
            let folder = TempDir::new().unwrap();
            fs::write(folder.path().join(FILE), &bytes).unwrap();
            let node = open(rules, folder.path()).await;
            let Some(loss) = node.limiter.health().damaged_state else {
                assert!(node.bans().await == bans, "case {case} has changed the bans in silence");
                assert_eq!(
                    node.limiter.audit(Trail::Operators, None, 99).await.unwrap().items.len(),
                    40
                );
                continue;
            };
            noticed += 1;
            let files = fs::read_dir(&folder).unwrap().map(|file| file.unwrap().path());
            let aside = files.into_iter().find(|file| !file.ends_with(FILE)).unwrap();
            assert!(loss.contains(aside.to_str().unwrap()) && loss.contains("backup"), "{loss}");
            assert_eq!(fs::read(aside).unwrap().len(), bytes.len());
            assert!(node.allows(from("192.0.2.1")).await);
        }
        assert!(noticed > 20, "{noticed}");
    }
}
