//! Seeded properties over generated policies and traffic.

use http::{HeaderMap, StatusCode};
use proptest::prelude::*;
use proptest::sample::select;
use proptest::strategy::ValueTree;
use proptest::test_runner::{Config, RngAlgorithm, TestRng, TestRunner};
use tidegate::{Reason, Report, Request, RequestError, Verdict};

use crate::rig::{ALGORITHMS, Rig, Store, from};

on_each_store!(
    a_shadow_rule_changes_no_other_verdict,
    explain_and_why_agree_with_the_next_decision
);

const KEYS: [&str; 5] = ["'ip'", "'attr.user'", "['ip', 'attr.user']", "'global'", "'subnet'"];
/// Options under which what a rule does next follows from the client's keys and its plan.
const PLAIN_OPTIONS: [&str; 11] = [
    "",
    "cost = 2",
    "ban = '90s'",
    "action = 'flag'",
    "failure = true",
    "failure = true\nban = ['1m', '5m']",
    "when = { match.attr.plan = 'pro', limit = 6 }",
    "when = [{ match.attr.plan = 'free', scale = 0.5 }, { match.ip = '192.0.2.1', limit = 5 }]",
    "match.ip = '192.0.2.1'",
    "except.ip = '192.0.2.2'",
    "refund = true",
];
const OTHER_OPTIONS: [&str; 10] = [
    "except.path = '/a'",
    "match.path = '/wp-json/**'",
    "match = { method = 'POST', path = '/a' }\nrefund = true",
    "true_cost = true",
    "true_cost = true\ncost = 2\nmatch.path = '/a'",
    "match = { method = 'DELETE', path = '/a' }",
    "failure = true\nlast_chance = true\nreset_on_success = true",
    "on_missing = 'deny'",
    "on_missing = 'skip'\nmatch.query.x = true",
    "on_outage = 'deny'\nban = 'forever'\nban_scope = 'rule'",
];
const BODIES: [&str; 6] =
    ["", "", "_method=DELETE&x=1", "access_token=t&rest_route=/x", r#"{"user": "a"}"#, "{broken"];

#[derive(Clone, Debug)]
struct Step {
    /// Milliseconds since the step before.
    elapsed: u64,
    address: &'static str,
    user: &'static str,
    plan: &'static str,
    path: &'static str,
    body: &'static str,
    cost: Option<u64>,
    status: u16,
}

impl Step {
    fn request(&self) -> Request<'static> {
        let request = from(self.address).method("POST").path(self.path).body(self.body.as_bytes());
        let request = request.attr("user", self.user).attr("plan", self.plan);
        self.cost.into_iter().fold(request, Request::cost)
    }

    /// Decides the request and reports its response. Returns the verdict and any refusal that follows.
    async fn run(&self, rig: &Rig) -> Result<(Verdict, Option<Verdict>), RequestError> {
        let verdict = rig.limiter.check(&self.request()).await?;
        let no_headers = HeaderMap::new();
        let response = Report::Response(StatusCode::from_u16(self.status).unwrap(), &no_headers);
        let refusal = match verdict.ticket() {
            Some(ticket) => rig.report(ticket, response.costing(1)).await.unwrap(),
            None => None,
        };
        Ok((verdict, refusal))
    }
}

/// A rule without its name.
fn rule(keys: Vec<&'static str>, options: Vec<&'static str>) -> impl Strategy<Value = String> {
    (select(&ALGORITHMS[..]), 0..5, select(keys), select(options)).prop_map(
        |(algorithm, count, key, options)| {
            format!("algorithm = '{algorithm}'\nlimit = '{count}/1m'\nkey = {key}\n{options}\n")
        },
    )
}

fn any_rule() -> impl Strategy<Value = String> {
    rule(
        [&KEYS[..], &["'json.user'", "'query.x'", "'bearer'", "'query.access_token'", "'path'"]]
            .concat(),
        [&PLAIN_OPTIONS[..], &OTHER_OPTIONS].concat(),
    )
}

fn named(rules: &[String]) -> String {
    rules
        .iter()
        .enumerate()
        .map(|(index, rule)| format!("[[rule]]\nname = 'r{index}'\n{rule}"))
        .collect()
}

fn steps() -> impl Strategy<Value = Vec<Step>> {
    let client = (
        select(&["192.0.2.1", "192.0.2.2"][..]),
        select(&["a", "a", "b", ""][..]),
        select(&["free", "pro"][..]),
    );
    let message =
        (select(&["/a", "/b?x=1"][..]), select(&BODIES[..]), prop::option::weighted(0.3, 0..4u64));
    let step =
        (select(&[0, 300, 2_000, 31_000][..]), client, message, select(&[200, 401, 500][..]));
    let step = step.prop_map(|(elapsed, (address, user, plan), (path, body, cost), status)| Step {
        elapsed,
        address,
        user,
        plan,
        path,
        body,
        cost,
        status,
    });
    prop::collection::vec(step, 25)
}

/// The same cases in every run. A store in memory is quick enough for more of them.
pub(crate) fn cases<T: std::fmt::Debug>(
    store: &Store,
    strategy: impl Strategy<Value = T>,
) -> Vec<T> {
    let mut runner = TestRunner::new_with_rng(
        Config::default(),
        TestRng::deterministic_rng(RngAlgorithm::ChaCha),
    );
    let count = if store.is_memory() { 300 } else { 25 };
    (0..count).map(|_| strategy.new_tree(&mut runner).unwrap().current()).collect()
}

/// All that a client or its site learns from a verdict, but for a refusal's code.
fn effect(verdict: &Verdict) -> impl PartialEq + std::fmt::Debug + use<> {
    let flagged: Vec<String> = verdict.flagged().map(String::from).collect();
    (
        verdict.reason(),
        verdict.rule().map(String::from),
        verdict.retry_after(),
        verdict.standings().to_vec(),
        flagged,
    )
}

async fn a_shadow_rule_changes_no_other_verdict(store: &Store) {
    let mut shadow_refusals = 0;
    for (rules, shadow, goes_first, steps) in
        cases(store, (prop::collection::vec(any_rule(), 1..4), any_rule(), any::<bool>(), steps()))
    {
        let (rules, shadow) =
            (named(&rules), format!("[[rule]]\nname = 'trial'\nshadow = true\n{shadow}"));
        let both = if goes_first { format!("{shadow}{rules}") } else { format!("{rules}{shadow}") };
        let (plain, shadowed) = (store.open(&rules).await, store.open(&both).await);
        let mut now = 0;
        for step in &steps {
            now += step.elapsed;
            let results = [step.run(plain.at(now)).await, step.run(shadowed.at(now)).await];
            shadow_refusals +=
                results[1].iter().flat_map(|(verdict, _)| verdict.shadow_refused()).count();
            let [without, with] = results.map(|result| {
                result.map(|(verdict, refusal)| (effect(&verdict), refusal.as_ref().map(effect)))
            });
            assert_eq!(with, without, "at {now}, {step:?}\n{both}");
        }
    }
    assert!(shadow_refusals > 10, "{shadow_refusals}");
}

async fn explain_and_why_agree_with_the_next_decision(store: &Store) {
    for (rules, steps) in cases(store, (prop::collection::vec(any_rule(), 1..4), steps())) {
        let rules = named(&rules);
        let (rig, mut now) = (store.open(&rules).await, 0);
        for step in &steps {
            now += step.elapsed;
            let explained = rig.at(now).limiter.explain(&step.request()).await;
            let explained = explained
                .map(|explanation| effect(&explanation.verdict))
                .map_err(|error| error.to_string());
            let decided = step
                .run(&rig)
                .await
                .map(|(verdict, _)| effect(&verdict))
                .map_err(|error| error.to_string());
            assert_eq!(explained, decided, "at {now}, {step:?}\n{rules}");
        }
    }

    // `why` is given one key, so here that is all that rules count by.
    let mut answers = [0; 3];
    for (key, client) in [
        ("'ip'", (|step| step.address.into()) as fn(&Step) -> String),
        ("'attr.user'", |_| "attr.user=a".into()),
    ] {
        let rule = rule(
            vec![key, key, "'global'"],
            PLAIN_OPTIONS
                .into_iter()
                .filter(|option| key == "'ip'" || !option.contains(".ip"))
                .collect(),
        );
        for (rules, steps) in cases(store, (prop::collection::vec(rule, 1..3), steps())) {
            let rules = named(&rules);
            let (rig, mut now) = (store.open(&rules).await, 0);
            for step in steps {
                let step = Step { user: "a", cost: None, ..step };
                now += step.elapsed;
                let found = rig.at(now).limiter.why(&client(&step)).await.unwrap();
                let is_refused = step.run(&rig).await.unwrap().0.reason() != Reason::Ok;
                match found.depends_on.as_deref() {
                    Some(deciding) => assert_eq!(deciding, "attr.plan"),
                    None => assert_eq!(
                        found.blocked, is_refused,
                        "at {now}, {step:?}\n{rules}\n{found:#?}"
                    ),
                }
                answers[if found.depends_on.is_some() { 2 } else { usize::from(found.blocked) }] +=
                    1;
            }
        }
    }
    assert!(
        answers.iter().all(|count| *count > 0) && answers[2] * 5 < answers[0] + answers[1],
        "{answers:?}"
    );
}
