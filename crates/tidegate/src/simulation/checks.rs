//! What must hold at the end of every simulation.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::time::Duration;

use futures_util::future::join_all;
use tidegate_core::charge::{Charge, CounterKind, Op};
use tidegate_core::policy::Policy;
use tidegate_core::request::Request;

use super::clients::{Visit, user_name};
use super::fleet::{Fleet, TICK};
use super::scenario::{Arrival, Event, RATE_PERIOD, RulePlan, Scenario, USERS};
use crate::engine::Caller;
use crate::store::simulated::{Fault, FaultKind, TIMEOUT};

/// For how long a node may still have work to do for a visit, or after a fault.
const AFTERMATH: Duration = TIMEOUT.saturating_mul(3);

/// One counter, and the visits that its rule has matched.
struct Counted<'s> {
    fleet: &'s Fleet,
    policy: &'s Policy,
    rule: &'s RulePlan,
    /// `None` under a global rule.
    user: Option<usize>,
    visits: Vec<&'s Visit>,
}

pub(super) async fn check_all(fleet: &Fleet, visits: &[Visit]) {
    let policy = &fleet.scenario.policy(0);
    for rule in &fleet.scenario.rules {
        let users = if rule.is_global { vec![None] } else { (0..USERS).map(Some).collect() };
        for user in users {
            let matches = |Arrival { path, user: own, .. }: &Arrival| {
                rule.paths.contains(path) && user.is_none_or(|user| user == *own)
            };
            let visits = visits.iter().filter(|visit| matches(&visit.arrival)).collect();
            let counted = Counted { fleet, policy, rule, user, visits };
            counted.admissions_keep_to_the_bound();
            counted.a_node_that_is_cut_off_admits_only_its_share();
            counted.each_hit_is_counted_once_and_nothing_leaks();
            counted.bans_wait_for_the_whole_count();
        }
    }
    the_fleet_is_exact_again(fleet).await;
}

impl Counted<'_> {
    fn admissions_keep_to_the_bound(&self) {
        let scenario = &self.fleet.scenario;
        if self.rule.on_outage == "allow" && !scenario.faults.is_empty() {
            return;
        }
        let count = *self.rule.counts.iter().max().unwrap();
        // A node that restarts has a new share. A share is never less than a request's cost.
        let restarts =
            scenario.events.iter().filter(|(.., event)| matches!(event, Event::Restart)).count();
        let has_shares = self.rule.on_outage == "local" && !scenario.faults.is_empty();
        let shares = if has_shares { (scenario.nodes + restarts) as u64 } else { 0 };
        let sharing = if self.rule.name == "logins" { 1 } else { scenario.nodes as u64 };
        let bound = count + shares * count.div_ceil(sharing).max(2);

        let admitted = || self.visits.iter().filter(|visit| visit.is_admitted == Some(true));
        let most_at_a_time = |together: &dyn Fn(&Visit, &Visit) -> bool| {
            admitted()
                .map(|one| admitted().filter(|other| together(one, other)).count() as u64)
                .max()
                .unwrap_or(0)
        };
        let most = match self.rule.name {
            "slots" => most_at_a_time(&|one, other| other.at_the_site().contains(&one.decided)),
            "rate" => most_at_a_time(&|first, other| {
                first.arrival.at <= other.arrival.at
                    && other.decided + TICK < first.arrival.at + RATE_PERIOD
            }),
            _ => admitted().map(|visit| self.reserved(visit).min(self.kept(visit))).sum(),
        };
        assert!(most <= bound, "{} admitted {most}, over the bound of {bound}", self.name());
    }

    fn a_node_that_is_cut_off_admits_only_its_share(&self) {
        let Scenario { faults, nodes, .. } = &self.fleet.scenario;
        let is_plain_quota = matches!(self.rule.name, "quota" | "site") && !self.rule.settles_costs;
        // The end of a pause lets calls through, even during another fault.
        if !is_plain_quota
            || self.rule.on_outage == "allow"
            || faults.iter().any(|fault| fault.kind == FaultKind::Pause)
        {
            return;
        }
        let share = self.rule.counts.iter().max().unwrap().div_ceil(*nodes as u64).max(2);
        for Fault { during, node, .. } in faults.iter().filter(|fault| fault.shard.is_none()) {
            let mut admitted = BTreeMap::<usize, u64>::new();
            for visit in self.visits.iter().filter(|visit| visit.is_admitted == Some(true)) {
                let is_cut_off = node.is_none_or(|node| node == visit.arrival.node)
                    && during.start + TIMEOUT <= visit.arrival.at
                    && visit.decided < during.end;
                *admitted.entry(visit.nodes[0]).or_default() +=
                    self.kept(visit) * u64::from(is_cut_off);
            }
            assert!(
                admitted.values().all(|own| *own <= share),
                "{} admitted {admitted:?}, over {share}",
                self.name()
            );
        }
    }

    fn each_hit_is_counted_once_and_nothing_leaks(&self) {
        if self.rule.name == "rate" {
            return;
        }
        let (mut least, mut most, mut in_doubt) = (0, 0, 0);
        for visit in &self.visits {
            let range = self.possible_usage(visit);
            (least, most) = (least + range.start(), most + range.end());
            in_doubt += u64::from(self.is_in_doubt(visit) || visit.is_admitted.is_none());
        }
        // Local usage fills a bucket no further than its burst.
        if self.rule.is_a_bucket && !self.fleet.scenario.faults.is_empty() {
            let charged: u64 =
                self.visits.iter().map(|visit| self.reserved(visit).max(self.kept(visit))).sum();
            least *= u64::from(self.rule.counts.iter().all(|count| charged <= *count));
        }
        let server = &self.fleet.server.counters;
        let used = server.apply_now(&[self.look(CounterKind::Usage)]).readings[0].used;
        assert!(
            (least..=most).contains(&used),
            "{} has {used}, not {least} to {most}",
            self.name()
        );
        let pending = server.apply_now(&[self.look(CounterKind::Pending)]).readings[0].used;
        assert!(pending <= in_doubt, "{} still has {pending} reserved", self.name());

        for number in 0..self.fleet.scenario.nodes {
            let node = self.fleet.node(number);
            let store = &node.engine.store;
            assert_eq!(store.shared.as_ref().unwrap().local.unsent_counters(), 0);
            let local = store.memory.apply_now(&[self.look(CounterKind::Usage)]).readings[0].used;
            let left_by_design = if self.rule.name == "logins" { in_doubt } else { 0 };
            assert!(
                local <= left_by_design,
                "{} still has {local} in the memory of node {number}",
                self.name()
            );
        }
    }

    fn bans_wait_for_the_whole_count(&self) {
        let (count, bans) = (*self.rule.counts.iter().min().unwrap(), self.fleet.bans.lock());
        let own = bans.iter().filter(|(_, ban)| {
            ban.rule.as_deref() == Some(self.rule.name)
                && self.user.is_some_and(|user| ban.subject.contains(&user_name(user)))
        });
        for (at, _) in own {
            let earlier = self.visits.iter().filter(|visit| visit.arrival.at <= *at);
            let earned = if self.rule.name == "rate" {
                // A ban starts once all shards have answered or timed out, which may be well after its reading.
                let faults = &self.fleet.scenario.faults;
                let is_late = faults.iter().any(|Fault { during, .. }| {
                    (during.start..during.end + AFTERMATH).contains(at)
                });
                let read_from = at.saturating_sub(if is_late { AFTERMATH } else { TICK });
                // A call that has timed out can still arrive when a pause ends.
                let counts_until = |visit: &Visit| self.latest_arrival(visit) + RATE_PERIOD + TICK;
                // A refused request counts only until it is taken back.
                let may_count = |visit: &Visit| {
                    visit.is_admitted != Some(false)
                        || self.meets_a_fault(visit)
                        || read_from <= visit.decided
                };
                let counted =
                    earlier.filter(|visit| read_from <= counts_until(visit) && may_count(visit));
                counted.map(|visit| self.tries(visit)).sum::<u64>() - 1
            } else {
                earlier
                    .map(|visit| self.kept(visit) * u64::from(visit.is_admitted == Some(true)))
                    .sum()
            };
            assert!(earned >= count, "{} banned at {at:?}, after {earned} of {count}", self.name());
        }
    }

    /// What `visit` may have left in the store.
    fn possible_usage(&self, visit: &Visit) -> RangeInclusive<u64> {
        let (reserved, kept) = (self.reserved(visit), self.kept(visit));
        match visit.is_admitted {
            _ if self.is_in_doubt(visit) => 0..=kept.max(reserved * self.tries(visit)),
            // A client that goes away keeps its charges, apart from its slots.
            None => 0..=if self.rule.name == "slots" { 0 } else { reserved },
            Some(true) => kept..=kept,
            Some(false) => 0..=0,
        }
    }

    /// Whether a node has crashed that may still have had work to do for `visit`.
    fn is_in_doubt(&self, visit: &Visit) -> bool {
        let all_nodes = self.fleet.all_nodes.lock();
        let mut crashes = visit.nodes.iter().filter_map(|id| *all_nodes[*id].crashed_at.lock());
        crashes.any(|crash| self.meets_a_fault(visit) || crash < visit.ended + AFTERMATH)
    }

    /// How many of the calls for `visit` can have timed out. Under `max_delay` it is decided more than once,
    /// and each such call counts in the store until its node has resolved it.
    fn tries(&self, visit: &Visit) -> u64 {
        let mut rules = self.fleet.scenario.rules.iter();
        let can_be_delayed =
            rules.any(|rule| rule.delays() && rule.paths.contains(&visit.arrival.path));
        let timeouts = (visit.decided - visit.arrival.at).as_millis() / TIMEOUT.as_millis();
        if can_be_delayed && self.meets_a_fault(visit) { 1 + timeouts as u64 } else { 1 }
    }

    fn meets_a_fault(&self, visit: &Visit) -> bool {
        self.fleet.scenario.faults.iter().any(|Fault { during, .. }| {
            visit.arrival.at < during.end + AFTERMATH && during.start < visit.ended + AFTERMATH
        })
    }

    /// The latest that the store can have recorded `visit`.
    fn latest_arrival(&self, visit: &Visit) -> Duration {
        let met = self.fleet.scenario.faults.iter().filter(|fault| {
            visit.arrival.at < fault.during.end && fault.during.start <= visit.decided + TIMEOUT
        });
        met.map(|fault| fault.during.end + TIMEOUT).fold(visit.decided + TICK, Duration::max)
    }

    /// What the rule charges `visit` when it admits it. A cost is for the rules that settle one, if any applies.
    fn reserved(&self, visit: &Visit) -> u64 {
        let Arrival { path, cost, .. } = visit.arrival;
        let mut rules = self.fleet.scenario.rules.iter();
        let is_estimate = rules.any(|rule| rule.settles_costs && rule.paths.contains(&path));
        if self.rule.name == "slots" || (is_estimate && !self.rule.settles_costs) {
            1
        } else {
            cost
        }
    }

    /// What the rule keeps of an admitted `visit` once that is settled.
    fn kept(&self, visit: &Visit) -> u64 {
        let Arrival { status, true_cost, .. } = visit.arrival;
        match self.rule.name {
            "slots" => 0,
            "logins" => (status == 401).into(),
            _ if !self.rule.settles_costs => self.reserved(visit),
            _ if status == 500 => 0,
            _ => true_cost,
        }
    }

    fn look(&self, kind: CounterKind) -> Charge<'_> {
        let rule = self.policy.rule(self.rule.name).unwrap();
        let key = self.user.map(|user| rule.key().key(&[user_name(user)], None).unwrap());
        Charge::new(rule, kind, key.unwrap_or_default(), Op::Look, 0, rule.limit().count)
    }

    fn name(&self) -> String {
        format!("the rule {} for {:?}", self.rule.name, self.user.map(user_name))
    }
}

/// A new client that asks all nodes at once gets exactly its count.
async fn the_fleet_is_exact_again(fleet: &Fleet) {
    let scenario = &fleet.scenario;
    let nodes: Vec<_> = (0..scenario.nodes).map(|number| fleet.node(number)).collect();
    nodes.iter().for_each(|node| node.engine.set_policy(scenario.policy(0)));
    let count = scenario
        .rules
        .iter()
        .filter(|rule| rule.paths.contains(&"/page"))
        .map(|rule| rule.counts[0])
        .min();
    let request = Request::new().path("/page").attr("user", "newcomer");
    let asked = nodes
        .iter()
        .cycle()
        .take(30)
        .map(|node| node.engine.decide(&request, Caller::NeverReportsOrWaits, |_| {}));
    let admitted =
        join_all(asked).await.into_iter().filter(|verdict| verdict.as_ref().unwrap().is_allowed());
    assert_eq!(Some(admitted.count() as u64), count);
}
