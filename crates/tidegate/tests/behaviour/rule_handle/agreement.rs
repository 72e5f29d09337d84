//! A seeded property: `check_key` decides as `check` does.
//!
//! In memory and while there are no records, `check_key` takes a shortcut that makes no plan. The
//! cases have runs both with and without records, so both of its paths are compared.

use std::collections::BTreeSet;
use std::fmt::Debug;
use std::time::Duration;

use http::HeaderMap;
use proptest::prelude::*;
use proptest::sample::select;
use tidegate::{KeyLimit, Reason, Report, Request, Verdict};

use super::handle;
use crate::properties::cases;
use crate::rig::{ALGORITHMS, Rig, Store, headers};

on_each_store!(check_key_gives_the_verdicts_of_check);

const KEYS: [&[&str]; 8] = [
    &["attr.user"],
    &["ip"],
    &["subnet"],
    &["global"],
    &["host"],
    &["header.x-user"],
    &["ip", "attr.user"],
    &["header.x-user", "subnet"],
];
const OPTIONS: [&str; 18] = [
    "",
    "",
    "",
    "cost = 2",
    "ban = '90s'",
    "ban = ['1m', '5m']\nban_scope = 'rule'",
    "ban = '90s'\nban_scope = 'host'",
    "action = 'flag'",
    "shadow = true",
    "failure = true",
    "failure = true\nban = '90s'\nlast_chance = true\nreset_on_success = true",
    "true_cost = true",
    "refund = true",
    "when = { match.attr.user = 'a', limit = 6 }",
    "when = { between = '00:01-00:03', scale = 0.5 }",
    "except.ip = '192.0.2.2'",
    "on_missing = 'skip'",
    "on_missing = 'deny'",
];
const LISTS: [&str; 4] = ["", "", "", "clients = { allow = '192.0.2.2', deny = '2001:db8::/32' }"];

#[derive(Clone, Debug)]
struct Step {
    /// Milliseconds since the step before.
    elapsed: u64,
    address: &'static str,
    user: &'static str,
    cost: Option<u64>,
    fails: bool,
    /// What an operator does first.
    change: Option<Change>,
}

#[derive(Clone, Copy, Debug)]
enum Change {
    Override,
    BanUser,
    BanAddress,
}

impl Step {
    /// The value of each of the `sources` in a key.
    fn values(&self, sources: &[&str]) -> Vec<&'static str> {
        let has_address = sources.iter().any(|source| ["ip", "subnet"].contains(source));
        let value = |source: &&str| match *source {
            "ip" | "subnet" => self.address,
            // With neither its key nor an address, `check` skips a rule and `check_key` does not.
            _ if self.user.is_empty() && !has_address => "a",
            _ => self.user,
        };
        sources.iter().map(value).collect()
    }

    /// Decides a request that carries nothing but the key.
    async fn check(&self, rig: &Rig, sources: &[&str]) -> Verdict {
        let values = self.values(sources);
        let header = sources.iter().position(|source| *source == "header.x-user");
        let sent = header.map_or_else(HeaderMap::new, |part| headers(&[("x-user", values[part])]));
        let mut request = Request::new().headers(&sent);
        for (source, value) in sources.iter().zip(values) {
            request = match *source {
                "ip" | "subnet" => request.ip(value.parse::<std::net::IpAddr>().unwrap()),
                "attr.user" => request.attr("user", value),
                "host" => request.host(value),
                _ => request,
            };
        }
        if let Some(cost) = self.cost {
            request = request.cost(cost);
        }
        rig.check(request).await
    }

    async fn check_key(&self, rig: &Rig, sources: &[&str]) -> Verdict {
        match self.cost {
            Some(cost) => handle(rig).check_key_with_cost(self.values(sources), cost).await,
            None => handle(rig).check_key(self.values(sources)).await,
        }
    }

    async fn make_change(&self, rig: &Rig) {
        let operator = rig.limiter.operator("test");
        let length = Some(Duration::from_secs(40));
        match self.change {
            Some(Change::Override) => {
                let whole_rule = KeyLimit::new(None::<&str>, 3, length);
                operator.set_limits("r", &[whole_rule]).await.unwrap();
            }
            Some(Change::BanUser) => {
                operator.ban(&["attr.user=a", "header.x-user=a", "host=a"], length).await.unwrap();
            }
            Some(Change::BanAddress) => {
                operator.ban(&[self.address], length).await.unwrap();
            }
            None => {}
        }
    }

    /// Settles the ticket of `verdict`, if it has one, and returns any refusal that follows.
    async fn settle(&self, rig: &Rig, verdict: &Verdict) -> Option<Verdict> {
        let report = if self.fails { Report::Failure } else { Report::Success };
        rig.report(verdict.ticket()?, report.costing(2)).await.unwrap()
    }
}

fn steps() -> impl Strategy<Value = Vec<Step>> {
    let step = (
        select(&[0, 0, 300, 2_000, 31_000][..]),
        select(&["192.0.2.1", "192.0.2.1", "192.0.2.2", "2001:db8::1"][..]),
        select(&["a", "a", "b", ""][..]),
        prop::option::weighted(0.3, 0..6u64),
        any::<bool>(),
        prop::option::weighted(
            0.03,
            select(&[Change::Override, Change::BanUser, Change::BanAddress][..]),
        ),
    );
    let step = step.prop_map(|(elapsed, address, user, cost, fails, change)| Step {
        elapsed,
        address,
        user,
        cost,
        fails,
        change,
    });
    prop::collection::vec(step, 40)
}

/// All that a caller learns from a verdict, but for the random text of its ticket and its code.
fn effect(verdict: &Verdict) -> impl PartialEq + Debug + use<> {
    let mut reply = serde_json::to_value(verdict).unwrap();
    let mut written = HeaderMap::new();
    verdict.write_headers(&mut written);
    written.remove("tidegate-reference");
    for field in ["ticket", "reference"] {
        reply[field] = reply.get(field).is_some().into();
    }
    (reply, written, verdict.standings().to_vec())
}

async fn check_key_gives_the_verdicts_of_check(store: &Store) {
    let algorithms = [&ALGORITHMS[..], &["concurrency"]].concat();
    let rule = (select(algorithms), 0..6, select(&KEYS[..]), select(&OPTIONS[..]));
    let mut reasons_seen = BTreeSet::new();
    for ((algorithm, count, sources, options), lists, steps) in
        cases(store, (rule, select(&LISTS[..]), steps()))
    {
        let limit = if algorithm == "concurrency" {
            format!("limit = '{count}'")
        } else {
            format!("limit = '{count}/1m'\n{options}")
        };
        let policy = format!(
            "{lists}\n[[rule]]\nname = 'r'\nalgorithm = '{algorithm}'\nkey = {sources:?}\n{limit}"
        );
        let by_request = store.open(&policy).await;
        let by_key = store.open(&policy).await;

        let mut now = 0;
        for (index, step) in steps.iter().enumerate() {
            now += step.elapsed;
            step.make_change(by_request.at(now)).await;
            step.make_change(by_key.at(now)).await;
            let expected = step.check(&by_request, sources).await;
            let verdict = step.check_key(&by_key, sources).await;
            assert_eq!(effect(&verdict), effect(&expected), "{policy}\n{:#?}", &steps[..=index]);
            reasons_seen.insert(verdict.reason().name());

            // Some tickets are never settled, so that slots and reservations add up.
            if index % 3 > 0 {
                assert_eq!(
                    step.settle(&by_key, &verdict).await.as_ref().map(effect),
                    step.settle(&by_request, &expected).await.as_ref().map(effect),
                    "{policy}\n{:#?}",
                    &steps[..=index]
                );
            }
        }
    }
    for reason in [Reason::Ok, Reason::Limited, Reason::Banned, Reason::TooCostly, Reason::Denied] {
        assert!(reasons_seen.contains(reason.name()), "no case was {reason:?}");
    }
}
