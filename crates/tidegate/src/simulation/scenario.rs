//! What a seed decides: the policy, the faults, the restarts and reloads, and the clients.

use std::fmt;
use std::time::Duration;

use fastrand::Rng;
use tidegate_core::policy::Policy;

use crate::files::parse_policy;
use crate::store::simulated::{Fault, FaultKind};

/// For how long clients arrive. No fault lasts beyond it.
pub(super) const LENGTH: Duration = Duration::from_secs(5);
pub(super) const USERS: usize = 4;
/// The period of the rule `rate`. The other rules count for longer than the simulation lasts.
pub(super) const RATE_PERIOD: Duration = Duration::from_secs(1);
const ARRIVALS: usize = 200;

pub(super) struct Scenario {
    pub seed: u64,
    pub nodes: usize,
    pub shards: usize,
    /// `quota` and `site` count costs, `rate` requests, `logins` failures, and `slots` requests in flight.
    pub rules: [RulePlan; 5],
    pub faults: Vec<Fault>,
    /// What happens to which node, in order.
    pub events: Vec<(Duration, usize, Event)>,
    pub arrivals: Vec<Arrival>,
}

pub(super) struct RulePlan {
    pub name: &'static str,
    pub paths: &'static [&'static str],
    pub is_global: bool,
    /// The count under each of two policies.
    pub counts: [u64; 2],
    pub on_outage: &'static str,
    /// Whether it takes the true cost from the response, and refunds a 500.
    pub settles_costs: bool,
    pub is_a_bucket: bool,
    period: &'static str,
    settings: String,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Event {
    /// The node gets the other policy.
    Reload,
    /// The node is killed, and another takes its place.
    Restart,
}

/// One request, and how it will end if it is admitted.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Arrival {
    pub at: Duration,
    pub node: usize,
    pub user: usize,
    pub path: &'static str,
    pub cost: u64,
    pub lasts: Duration,
    pub status: u16,
    pub true_cost: u64,
    pub manner: Manner,
}

/// How a client deals with the fleet.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Manner {
    /// It settles its attempt itself, as the tower layer does.
    Settles,
    /// It reports its ticket to one node until that works, and then once more to the next node.
    Reports { node: usize },
    /// It goes away if it has no verdict after this long.
    HangsUp(Duration),
}

impl Scenario {
    pub(super) fn new(seed: u64) -> Self {
        let rng = &mut Rng::with_seed(seed);
        let (nodes, shards) = (rng.usize(1..=4), pick(rng, &[1, 3]));
        let event = |rng: &mut Rng| {
            let event = pick(rng, &[Event::Reload, Event::Reload, Event::Restart]);
            (moment(rng), rng.usize(..nodes), event)
        };
        let mut events: Vec<_> = (0..rng.usize(0..=3)).map(|_| event(rng)).collect();
        events.sort_by_key(|(at, ..)| *at);
        Self {
            seed,
            nodes,
            shards,
            rules: rules(rng),
            faults: (0..rng.usize(0..=6)).map(|_| fault(rng, nodes, shards)).collect(),
            events,
            arrivals: (0..ARRIVALS).map(|_| arrival(rng, nodes)).collect(),
        }
    }

    /// The first or the second policy.
    pub(super) fn policy(&self, version: usize) -> Policy {
        parse_policy(&self.policy_text(version)).unwrap()
    }

    fn policy_text(&self, version: usize) -> String {
        let table = |rule: &RulePlan| {
            let RulePlan { name, paths, on_outage, period, settings, .. } = rule;
            let key = if rule.is_global { "global" } else { "attr.user" };
            let costs =
                if rule.settles_costs { "true_cost = 'x-cost'\nrefund.status = 500\n" } else { "" };
            format!(
                "[[rule]]\nname = '{name}'\nkey = '{key}'\nmatch.path = {paths:?}\nlimit = '{}{period}'\n\
                 on_outage = '{on_outage}'\n{costs}{settings}\n",
                rule.counts[version]
            )
        };
        self.rules.iter().map(table).collect()
    }
}

impl RulePlan {
    pub(super) fn delays(&self) -> bool {
        self.settings.contains("max_delay")
    }
}

impl fmt::Display for Scenario {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { nodes, shards, faults, events, .. } = self;
        write!(f, "{nodes} nodes, {shards} shards\n{}{faults:#?}\n{events:?}", self.policy_text(0))
    }
}

fn rules(rng: &mut Rng) -> [RulePlan; 5] {
    const WINDOWS: [&str; 4] = ["sliding-window", "sliding-log", "fixed-window", "calendar-window"];
    let rule = |rng: &mut Rng, name, paths, most: u64, period, settings: String| RulePlan {
        name,
        paths,
        is_global: false,
        counts: [(); 2].map(|()| rng.u64(most / 4 + 1..=most)),
        on_outage: pick(rng, &["local", "local", "local", "local", "allow", "deny"]),
        settles_costs: false,
        is_a_bucket: settings.contains("token-bucket"),
        period,
        settings,
    };
    // A reload that changes the width of a sliding window's slices can cost a refund, so none does here.
    let buckets = pick(rng, &["buckets = 1\n", "buckets = 1000\n"]);
    let algorithm = |name: &str| {
        format!("algorithm = '{name}'\n{}", if name == "sliding-window" { buckets } else { "" })
    };
    let quota = |rng: &mut Rng, name, paths, most: u64| {
        let most = most / pick(rng, &[1, 4]);
        let settings =
            algorithm(if rng.usize(..5) == 0 { "token-bucket" } else { pick(rng, &WINDOWS) });
        RulePlan { settles_costs: rng.bool(), ..rule(rng, name, paths, most, "/1w", settings) }
    };
    let penalty =
        |rng: &mut Rng| pick(rng, &["ban = '300ms'\n", "ban = '300ms'\nban_scope = 'rule'\n", ""]);
    let delay = |rng: &mut Rng| pick(rng, &["", "", "max_delay = '150ms'\n"]);
    let rate = algorithm("sliding-log")
        + pick(rng, &["ban = '300ms'\n", "ban = '300ms'\n", "max_delay = '150ms'\n"]);
    let logins = algorithm(pick(rng, &WINDOWS)) + "failure.status = 401\n" + penalty(rng);
    let slots = algorithm("concurrency") + "lease = '1h'\n" + delay(rng);
    [
        quota(rng, "quota", &["/api", "/page"], 50),
        RulePlan { is_global: true, ..quota(rng, "site", &["/api"], 160) },
        rule(rng, "rate", &["/page", "/login"], 10, "/1s", rate),
        rule(rng, "logins", &["/login"], 7, "/1d", logins),
        RulePlan { is_global: rng.bool(), ..rule(rng, "slots", &["/api", "/login"], 8, "", slots) },
    ]
}

fn fault(rng: &mut Rng, nodes: usize, shards: usize) -> Fault {
    use FaultKind::{Down, DropsCalls, LosesReplies, Pause};
    // An early fault finds the counts unused, so the shares decide.
    let start = moment(rng) / pick(rng, &[1, 1, 10]);
    let length = Duration::from_millis(pick(rng, &[20, 80, 150, 300, 1_500, 4_000]));
    Fault {
        kind: pick(rng, &[Down, DropsCalls, LosesReplies, LosesReplies, Pause]),
        during: start..LENGTH.min(start + length),
        node: rng.bool().then(|| rng.usize(..nodes)),
        shard: rng.bool().then(|| rng.usize(..shards)),
    }
}

fn arrival(rng: &mut Rng, nodes: usize) -> Arrival {
    let path = pick(rng, &["/api", "/page", "/login"]);
    let hangs_up = Manner::HangsUp(Duration::from_millis(rng.u64(0..8)));
    let reports = Manner::Reports { node: rng.usize(..nodes) };
    Arrival {
        at: moment(rng),
        node: rng.usize(..nodes),
        user: rng.usize(..USERS),
        path,
        cost: if path == "/api" { rng.u64(1..=2) } else { 1 },
        lasts: Duration::from_millis(pick(rng, &[0, 5, 40, 250])),
        status: pick(rng, &[200, 200, 200, 401, 500]),
        true_cost: rng.u64(0..=3),
        manner: if rng.usize(..30) == 0 {
            hangs_up
        } else {
            pick(rng, &[Manner::Settles, reports])
        },
    }
}

fn moment(rng: &mut Rng) -> Duration {
    Duration::from_millis(rng.u64(..LENGTH.as_millis() as u64))
}

fn pick<T: Copy>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())]
}
