//! What each release stored opens whole. `tests/samples` has a folder for each format, never to be changed.
//!
//! A run also leaves samples of the present format in `target/tmp`, for when that is new.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use flate2::Compression;
use flate2::read::GzDecoder;
use flate2::write::GzEncoder;
use serde::{Deserialize, Serialize};
use tidegate::{KeyLimit, Period, Reason, Report, SubjectAttrs, Trail};
use tidegate_testkit::Redis;

use crate::rig::{ALGORITHMS, MINUTE, Rig, client, from, wait};

const RULES: &str = "
    { name = 'login', match.path = '/login', failure = true, limit = '2/1h', ban = ['30m', '2h'] },
    { name = 'slots', match.path = '/slots', algorithm = 'concurrency', limit = 1, lease = '1h' },
    { name = 'r', match.path = '/r', key = 'attr.user', limit = '1/1h', when = [{ match.attr.plan = 'pro', limit = 2 }, { signal.load = '> 1', limit = 3 }] }";
/// Enough for a log to have chunks.
const HITS: u64 = 300;

/// What clients were given.
#[derive(Serialize, Deserialize)]
struct Given {
    ticket: String,
    code: String,
}

async fn open(store: &str) -> Rig {
    let rules = ALGORITHMS.map(|name| {
        format!(
            "{{ name = '{name}', match.path = '/all', algorithm = '{name}', limit = '1000/1mo' }},"
        )
    });
    Rig::open(&format!("rule = [{}{RULES}]\n{store}\nkeep_traffic = true", rules.concat())).await
}

async fn store_some(store: &str) -> Given {
    let rig = open(store).await;
    for hit in 0..HITS {
        assert!(rig.at(hit).allows(client().path("/all")).await);
    }
    let guess = || from("192.0.2.1").path("/login");
    rig.at(MINUTE).fail(2, guess()).await;
    let code = rig.check(guess()).await.reference().unwrap().to_string();
    let ticket = rig.ticket(client().path("/slots")).await.to_string();
    let operator = rig.limiter.operator("ana").because("a sample");
    operator.ban(&["198.51.100.0/24", "attr.user=mallory"], None).await.unwrap();
    operator
        .set_limits("r", &[KeyLimit::new(["alice"], 7, Some(Duration::from_secs(3600)))])
        .await
        .unwrap();
    let plan = SubjectAttrs {
        subject: "attr.user=bob".into(),
        attrs: [("plan".into(), "pro".into())].into(),
    };
    operator.set_attrs(&[plan]).await.unwrap();
    operator.set_signal("load", 2.0, None).await.unwrap();
    rig.limiter.close().await.unwrap();
    Given { ticket, code }
}

async fn find_it_all(store: &str, given: Given) {
    let rig = open(store).await;
    let traffic = rig.at(2 * MINUTE).limiter.traffic(Period::Day).await;
    assert_eq!(traffic.rules["sliding-log"].admitted.iter().sum::<u64>(), HITS);
    assert_eq!(rig.limiter.why(&given.code).await.unwrap().bans.len(), 1);
    let usage = rig.check(client().path("/all").cost(0)).await;
    let remaining: Vec<u64> =
        usage.standings().iter().map(|standing| standing.remaining()).collect();
    assert_eq!(remaining, [1_000 - HITS; 5]);

    find_the_records(&rig).await;
    for (trail, entries) in [(Trail::Operators, 5), (Trail::Rules, 1)] {
        assert_eq!(rig.limiter.audit(trail, None, 99).await.unwrap().items.len(), entries);
    }
    assert!(!rig.allows(client().path("/slots")).await);
    rig.report(&given.ticket.parse().unwrap(), Report::Success).await.unwrap();
    assert!(rig.allows(client().path("/slots")).await);
    let again = rig.at(40 * MINUTE).check(from("192.0.2.1").path("/login")).await;
    assert_eq!(wait(&again), 120 * MINUTE, "the failures and the strike are kept");
}

async fn find_the_records(rig: &Rig) {
    assert_eq!(wait(&rig.at(2 * MINUTE).check(from("192.0.2.1")).await), 29 * MINUTE);
    assert_eq!(rig.reason(from("198.51.100.9")).await, Reason::Banned);
    assert_eq!(rig.reason(client().attr("user", "mallory")).await, Reason::Banned);
    for (user, count) in [("alice", 7), ("bob", 2), ("carol", 3)] {
        assert_eq!(rig.limit(client().path("/r").attr("user", user)).await, count);
    }
}

/// Keeps a sample of the present format. Returns it and those of the releases.
fn samples(name: &str, data: &[u8], given: &Given) -> Vec<(Vec<u8>, Given)> {
    let present = Path::new(env!("CARGO_TARGET_TMPDIR")).join(name);
    fs::create_dir_all(&present).unwrap();
    fs::write(present.join("given.json"), serde_json::to_string(given).unwrap()).unwrap();
    let mut file =
        GzEncoder::new(File::create(present.join("data.gz")).unwrap(), Compression::best());
    file.write_all(data).and_then(|()| file.finish()).unwrap();

    let released =
        fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/samples").join(name));
    let read = |folder: PathBuf| {
        let mut data = Vec::new();
        GzDecoder::new(File::open(folder.join("data.gz")).unwrap()).read_to_end(&mut data).unwrap();
        (data, serde_json::from_slice(&fs::read(folder.join("given.json")).unwrap()).unwrap())
    };
    released.unwrap().map(|folder| folder.unwrap().path()).chain([present]).map(read).collect()
}

#[tokio::test]
async fn state_folders() {
    let folder = tempfile::tempdir().unwrap();
    let store = format!("[store]\nstate_dir = '{}'", folder.path().display());
    let (given, file) = (store_some(&store).await, folder.path().join("tidegate.redb"));
    for (data, given) in samples("state", &fs::read(&file).unwrap(), &given) {
        fs::write(&file, data).unwrap();
        find_it_all(&store, given).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn saved_copies_of_a_fleet() {
    let (mut redis, folder) = (Redis::start(), tempfile::tempdir().unwrap());
    let store = format!("{}state_dir = '{}'", redis.store_table("sample"), folder.path().display());
    let given = store_some(&store).await;
    let file = fs::read_dir(&folder).unwrap().next().unwrap().unwrap().path();
    redis.kill();
    for (data, _) in samples("fleet", &fs::read(&file).unwrap(), &given) {
        fs::write(&file, &data).unwrap();
        find_the_records(&Rig { expects_outage: true, ..open(&store).await }).await;

        fs::write(&file, String::from_utf8(data).unwrap().replace("ana", "anb")).unwrap();
        assert_eq!(open(&store).await.limiter.ban_count(), 0, "a damaged copy is not trusted");
    }
}

/// The data is each key with its `DUMP`, as JSON. Later servers restore those of earlier ones.
#[tokio::test]
async fn redis_data() {
    let redis = Redis::start();
    let given = store_some(&redis.store_table("sample")).await;
    let dump = |key: String| (redis.query::<Vec<u8>>(&["DUMP", &key]), key);
    let dumps: Vec<_> = redis.query::<Vec<String>>(&["KEYS", "*"]).into_iter().map(dump).collect();
    for (data, given) in samples("redis", &serde_json::to_vec(&dumps).unwrap(), &given) {
        let redis = Redis::start();
        let mut connection = redis::Client::open(redis.url()).unwrap().get_connection().unwrap();
        for (dump, key) in serde_json::from_slice::<Vec<(Vec<u8>, String)>>(&data).unwrap() {
            redis::cmd("RESTORE").arg(key).arg(0).arg(dump).exec(&mut connection).unwrap();
        }
        find_it_all(&redis.store_table("sample"), given).await;
    }
}
