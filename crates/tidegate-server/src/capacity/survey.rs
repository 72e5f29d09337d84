//! Chooses which connections and streams to close when a resource runs short.
//!
//! First go those that keep the gate waiting, beginning with the clients that have most of them.
//! Any other is closed only to make room for a client that holds less than half as much.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::time::Duration;

use tidegate_core::request::Range;

/// How long a connection or stream may keep the gate waiting before it can be closed for room.
const PATIENCE: Duration = Duration::from_millis(500);
/// A client's idle connections share the patience, but each gets at least this much.
const MIN_PATIENCE: Duration = Duration::from_millis(50);
/// While heavy clients cause the shortage, a light one loses only connections idle for this long.
const LONG_IDLE: Duration = Duration::from_secs(2);

/// What a connection or stream wants from its client, and for how long it has waited.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Wait {
    /// It is waiting for the rules or the site.
    None,
    /// It is waiting for a socket, so the site has not seen it.
    ForSocket,
    /// It has no request open: it is silent, idle, or in the middle of a request's head.
    ForRequest(Duration),
    /// It is this far behind in sending or taking a body, or it is a quiet WebSocket.
    ForTransfer(Duration),
}

/// How much of the resource one connection or stream holds.
pub(super) struct Holding<T> {
    pub occupant: T,
    pub client: Option<Range>,
    pub amount: usize,
    /// How much more it is waiting for, or has borrowed from another resource.
    pub awaited: usize,
    pub wait: Wait,
}

/// Who held one resource at one moment.
pub(super) struct Survey<T> {
    /// A client that holds more than this is heavy.
    light_share: usize,
    shares: HashMap<Range, Share>,
    /// The holdings that have kept the gate waiting too long. The first to close is last.
    expendable: Vec<T>,
    /// The other holdings that wait for their clients or for a socket. The first to close is last.
    waiting: Vec<Surplus<T>>,
    /// The holdings that wait for the rules or the site. The first to close is last.
    busy: Vec<Surplus<T>>,
}

/// A holding that can be closed for a client that holds far less.
struct Surplus<T> {
    occupant: T,
    /// What its client still holds when its turn to close comes.
    level: usize,
}

/// What one client holds.
#[derive(Clone, Copy, Default)]
struct Share {
    /// All that it holds or is waiting for.
    total: usize,
    /// How much of that is held by connections and streams that wait for the client.
    waiting_amount: usize,
    /// How many such connections and streams it has.
    waiting_count: u32,
}

impl Wait {
    /// Returns whichever of two waits is the better reason to keep a connection open.
    pub(super) fn livelier(self, other: Self) -> Self {
        std::cmp::min_by_key(self, other, |wait| wait.idleness())
    }

    /// Orders waits from the one that is hardest to give up.
    fn idleness(self) -> (bool, Option<Duration>) {
        (self != Self::None, self.duration())
    }

    fn duration(self) -> Option<Duration> {
        match self {
            Self::None | Self::ForSocket => None,
            Self::ForRequest(waited) | Self::ForTransfer(waited) => Some(waited),
        }
    }
}

impl Share {
    fn add<T>(&mut self, holding: &Holding<T>) {
        self.total += holding.amount + holding.awaited;
        if holding.wait.duration().is_some() {
            self.waiting_amount += holding.amount;
            self.waiting_count += 1;
        }
    }
}

impl<T> Survey<T> {
    pub(super) fn new(holdings: Vec<Holding<T>>, light_share: usize) -> Self {
        let mut shares: HashMap<Range, Share> = HashMap::new();
        let mut total = 0;
        for holding in &holdings {
            total += holding.amount + holding.awaited;
            if let Some(client) = holding.client {
                shares.entry(client).or_default().add(holding);
            }
        }
        let heavy_totals =
            shares.values().map(|share| share.total).filter(|held| *held > light_share);
        let is_caused_by_heavy_clients = heavy_totals.sum::<usize>() > total / 2;

        let mut ranked = Vec::new();
        let mut others = Vec::new();
        for holding in holdings.into_iter().filter(|holding| holding.amount > 0) {
            let share = holding.client.map_or(
                Share { total: 0, waiting_amount: holding.amount, waiting_count: 1 },
                |client| shares[&client],
            );
            let is_heavy = share.total > light_share;
            let is_protected = is_caused_by_heavy_clients && !is_heavy;
            let is_expendable = match holding.wait {
                Wait::None | Wait::ForSocket => false,
                Wait::ForRequest(waited) if is_protected => waited >= LONG_IDLE,
                Wait::ForRequest(waited) => {
                    waited >= MIN_PATIENCE.max(PATIENCE / share.waiting_count)
                }
                Wait::ForTransfer(waited) => !is_protected && waited >= PATIENCE,
            };
            if is_expendable {
                let waited = holding.wait.duration().unwrap_or_default();
                let waste = share.waiting_amount as u128 * waited.as_millis();
                ranked.push(((!is_protected, waste), holding.occupant));
            } else {
                others.push(holding);
            }
        }
        ranked.sort_unstable_by_key(|(rank, _)| *rank);
        let expendable = ranked.into_iter().map(|(_, occupant)| occupant).collect();

        others.sort_by_key(|holding| Reverse(holding.wait.idleness()));
        let mut levels: HashMap<Range, usize> =
            shares.iter().map(|(client, share)| (*client, share.total)).collect();
        let (mut waiting, mut busy) = (Vec::new(), Vec::new());
        for Holding { occupant, client, amount, wait, .. } in others {
            let Some(level) = client.and_then(|client| levels.get_mut(&client)) else { continue };
            let list = if wait == Wait::None { &mut busy } else { &mut waiting };
            list.push(Surplus { occupant, level: *level });
            *level -= amount;
        }
        waiting.sort_unstable_by_key(|surplus| surplus.level);
        busy.sort_unstable_by_key(|surplus| surplus.level);
        Self { light_share, shares, expendable, waiting, busy }
    }

    /// Counts an `amount` that `client` asks for, and returns what it held or had asked for before.
    pub(super) fn note_claim(&mut self, client: Option<Range>, amount: usize) -> usize {
        let Some(client) = client else { return 0 };
        let share = self.shares.entry(client).or_default();
        share.total += amount;
        share.total - amount
    }

    /// Counts an `amount` that `client` has given back.
    pub(super) fn note_release(&mut self, client: Range, amount: usize) {
        if let Some(share) = self.shares.get_mut(&client) {
            share.total = share.total.saturating_sub(amount);
        }
    }

    /// Returns what `client` holds or is waiting for.
    pub(super) fn held_by(&self, client: Option<Range>) -> usize {
        client.and_then(|client| self.shares.get(&client)).map_or(0, |share| share.total)
    }

    /// Takes the next of the holdings that have kept the gate waiting too long.
    pub(super) fn take_expendable(&mut self) -> Option<T> {
        self.expendable.pop()
    }

    /// Takes a holding of the client that holds most, if that is over twice the `claimed` amount.
    /// Only a heavy client loses one that is busy.
    pub(super) fn take_from_heaviest(&mut self, claimed: usize) -> Option<T> {
        let twice = 2 * claimed;
        let level_above = |list: &[Surplus<T>], margin| {
            list.last().map(|surplus| surplus.level).filter(|level| *level > twice + margin)
        };
        let waiting = level_above(&self.waiting, self.light_share.div_ceil(16));
        let busy = level_above(&self.busy, self.light_share);
        let list =
            if waiting >= busy { waiting.map(|_| &mut self.waiting)? } else { &mut self.busy };
        list.pop().map(|surplus| surplus.occupant)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LIGHT_SHARE: usize = 16;

    fn client(number: u8) -> Option<Range> {
        Some(Range::of_client([192, 0, 2, number].into()))
    }

    fn idle(millis: u64) -> Wait {
        Wait::ForRequest(Duration::from_millis(millis))
    }

    fn stalled(millis: u64) -> Wait {
        Wait::ForTransfer(Duration::from_millis(millis))
    }

    /// Surveys groups of connections: the number of their client, how many, and their wait.
    fn survey(groups: impl IntoIterator<Item = (u8, usize, Wait)>) -> Survey<u8> {
        let holdings = groups.into_iter().flat_map(|(number, count, wait)| {
            let holding = move || Holding {
                occupant: number,
                client: client(number),
                amount: 1,
                awaited: 0,
                wait,
            };
            std::iter::repeat_with(holding).take(count)
        });
        Survey::new(holdings.collect(), LIGHT_SHARE)
    }

    fn all_expendable(survey: &mut Survey<u8>) -> Vec<u8> {
        std::iter::from_fn(|| survey.take_expendable()).collect()
    }

    #[test]
    fn a_heavy_clients_silent_connections_go_before_a_visitors_older_ones() {
        let mut survey = survey([
            (1, 100, idle(60)),
            (2, 1, idle(60_000)),
            (3, 1, idle(1_000)),
            (4, 1, stalled(2_000)),
        ]);
        assert_eq!(all_expendable(&mut survey), [[1].repeat(100), vec![2]].concat());
    }

    #[test]
    fn a_crowd_of_stalled_clients_goes_before_a_busy_office() {
        let crowd = (10..110).map(|number| (number, 1, stalled(600)));
        let mut survey = survey(crowd.chain([(1, 50, Wait::None), (1, 2, idle(100))]));
        let closed = all_expendable(&mut survey);
        assert!(closed.len() == 100 && !closed.contains(&1), "{closed:?}");
    }

    #[test]
    fn a_busy_connection_is_closed_only_for_a_client_that_holds_far_less() {
        let mut survey = survey([(1, 60, Wait::None), (2, 30, Wait::None), (3, 6, Wait::None)]);
        assert_eq!(survey.take_expendable(), None);
        assert_eq!(
            [60, 30, 6].map(|claimed| survey.take_from_heaviest(claimed)),
            [None, None, Some(1)]
        );

        let for_newcomers: Vec<_> = std::iter::from_fn(|| survey.take_from_heaviest(0)).collect();
        assert_eq!(for_newcomers.len(), (59 - LIGHT_SHARE) + (30 - LIGHT_SHARE));
        assert!(!for_newcomers.contains(&3));
    }

    #[test]
    fn in_a_spike_of_busy_visitors_nobody_is_closed() {
        let mut survey = survey((0..200).map(|number| (number, 2, Wait::None)));
        assert_eq!((survey.take_expendable(), survey.take_from_heaviest(0)), (None, None));
    }

    #[test]
    fn a_clients_claims_since_the_survey_count_as_held_until_it_gives_them_back() {
        let mut survey = survey([(1, 30, Wait::None)]);
        assert_eq!([survey.note_claim(client(2), 9), survey.note_claim(client(2), 1)], [0, 9]);
        survey.note_release(client(2).unwrap(), 9);
        assert_eq!(survey.held_by(client(2)), 1);
    }

    #[test]
    fn a_crowd_with_a_few_connections_each_makes_room_for_a_newcomer_and_not_for_its_own() {
        let mut survey = survey((0..200).map(|number| (number, 4, Wait::ForSocket)));
        assert_eq!((survey.take_expendable(), survey.take_from_heaviest(5)), (None, None));
        assert!(survey.take_from_heaviest(1).is_some());
    }
}
