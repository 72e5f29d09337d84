//! Collects statistics on visits. A visit is one client's requests up to a long pause. Only the
//! visits in progress are kept in memory.

use std::collections::{BTreeMap, VecDeque};

use hashbrown::HashMap;
use tidegate_core::request::{Range, normal_path};

const MINUTE: u64 = 60_000;
/// The period of the rules for posts.
pub(super) const POST_PERIOD: u64 = 10 * MINUTE;
/// A visit ends after this long without a request.
const VISIT_TIMEOUT: u64 = 30 * MINUTE;
/// A visit floods a path if it posts to it more often than this, and does little else.
const MAX_HUMAN_POSTS: u64 = 20;
const MAX_PATHS: usize = 10_000;
const MAX_PATHS_PER_VISIT: usize = 16;
const ASSETS: [&str; 14] = [
    "css", "js", "mjs", "png", "jpg", "jpeg", "gif", "svg", "webp", "avif", "ico", "woff", "woff2",
    "ttf",
];
const SCRIPTS: [&str; 6] = [".php", ".asp", ".aspx", ".jsp", ".cgi", ".do"];

#[derive(Default)]
pub(super) struct Traffic {
    visits: HashMap<Range, Visit>,
    next_cleanup: u64,
    stats: VisitStats,
}

/// Statistics on the visits that have ended.
#[derive(Default)]
pub(super) struct VisitStats {
    /// The peak requests per minute of each visit that was not a flood.
    pub peaks: Histogram,
    /// The peak requests per minute of each visit that flooded a path with posts.
    pub flood_peaks: Histogram,
    /// The peak requests per minute of each visit that mostly loaded assets, as a browser does.
    pub browser_peaks: Histogram,
    pub posts: BTreeMap<String, Posts>,
}

/// The posts to one path, and below it.
#[derive(Default)]
pub(super) struct Posts {
    pub all: u64,
    /// How many posts were answered with 401 or 403.
    pub failed: u64,
    /// How many posts were answered with 403.
    pub forbidden: u64,
    /// How many posts were answered with 404 or 405.
    pub unknown: u64,
    /// How many visits flooded this path.
    pub floods: u64,
    /// How many posts came from those visits that flooded this path.
    pub in_floods: u64,
    /// The peak posts per period of each visit that was not a flood.
    pub peaks: Histogram,
}

/// How many visits had each peak rate.
#[derive(Default)]
pub(super) struct Histogram(BTreeMap<u64, u64>);

#[derive(Default)]
struct Visit {
    last: u64,
    requests: u64,
    assets: u64,
    recent: Window,
    posts: Vec<(String, u64, Window)>,
}

/// A sliding window of request counts by second, and the highest total that it has reached.
#[derive(Default)]
struct Window {
    seconds: VecDeque<(u64, u64)>,
    sum: u64,
    peak: u64,
}

impl Traffic {
    pub(super) fn add(
        &mut self,
        time: u64,
        client: Range,
        method: &str,
        target: &str,
        status: Option<u16>,
    ) {
        if time >= self.next_cleanup {
            self.next_cleanup = time + VISIT_TIMEOUT;
            for (_, visit) in self.visits.extract_if(|_, visit| visit.last + VISIT_TIMEOUT <= time)
            {
                self.stats.add(visit);
            }
        }
        let visit = self.visits.entry(client).or_default();
        if visit.requests > 0 && visit.last + VISIT_TIMEOUT <= time {
            self.stats.add(std::mem::take(visit));
        }
        let path = normal_path(target);
        visit.last = time.max(visit.last);
        visit.requests += 1;
        visit.recent.add(time, MINUTE);
        visit.assets += u64::from(
            status.is_none_or(|status| status < 400)
                && path.rsplit_once('.').is_some_and(|(_, end)| ASSETS.contains(&end)),
        );

        let Some(route) = method.eq_ignore_ascii_case("POST").then(|| route(&path)).flatten()
        else {
            return;
        };
        if self.stats.posts.len() >= MAX_PATHS && !self.stats.posts.contains_key(&route) {
            // Scanners post once to each of many paths.
            let rare =
                self.stats.posts.values().map(|posts| posts.all).sum::<u64>() / MAX_PATHS as u64;
            self.stats.posts.retain(|_, posts| posts.all > 2 * rare);
        }
        let posts = self.stats.posts.entry(route.clone()).or_default();
        posts.all += 1;
        posts.failed += u64::from(matches!(status, Some(401 | 403)));
        posts.forbidden += u64::from(status == Some(403));
        posts.unknown += u64::from(matches!(status, Some(404 | 405)));
        if visit.posts.len() < MAX_PATHS_PER_VISIT
            && visit.posts.iter().all(|(known, ..)| *known != route)
        {
            visit.posts.push((route.clone(), 0, Window::default()));
        }
        if let Some((_, count, window)) = visit.posts.iter_mut().find(|(known, ..)| *known == route)
        {
            *count += 1;
            window.add(time, POST_PERIOD);
        }
    }

    pub(super) fn finish(mut self) -> VisitStats {
        for visit in self.visits.into_values() {
            self.stats.add(visit);
        }
        self.stats
    }
}

impl VisitStats {
    fn add(&mut self, visit: Visit) {
        let mut floods = false;
        for (route, count, window) in visit.posts {
            let Some(posts) = self.posts.get_mut(&route) else { continue };
            if window.peak > MAX_HUMAN_POSTS && count * 5 >= visit.requests * 4 {
                posts.floods += 1;
                posts.in_floods += count;
                floods = true;
            } else {
                posts.peaks.add(window.peak);
            }
        }
        if visit.assets * 2 > visit.requests {
            self.browser_peaks.add(visit.recent.peak);
        }
        if floods { &mut self.flood_peaks } else { &mut self.peaks }.add(visit.recent.peak);
    }
}

impl Histogram {
    pub(super) fn visits(&self) -> u64 {
        self.0.values().sum()
    }

    /// Returns the rate that `per_mille` visits in a thousand do not exceed, or 0 if there are
    /// none.
    pub(super) fn percentile(&self, per_mille: u64) -> u64 {
        let wanted = (self.visits() * per_mille).div_ceil(1000);
        let mut seen = 0;
        let reached = self.0.iter().find(|(_, visits)| {
            seen += **visits;
            seen >= wanted
        });
        reached.map_or(0, |(number, _)| *number)
    }

    /// Returns the highest recorded rate that is at most `most`, or 0 if there is none.
    pub(super) fn max_up_to(&self, most: u64) -> u64 {
        self.0.range(..=most).next_back().map_or(0, |(number, _)| *number)
    }

    pub(super) fn merge(&mut self, other: &Self) {
        for (number, visits) in &other.0 {
            *self.0.entry(*number).or_default() += visits;
        }
    }

    fn add(&mut self, number: u64) {
        *self.0.entry(number).or_default() += 1;
    }
}

impl Window {
    fn add(&mut self, time: u64, period: u64) {
        while let Some((_, count)) =
            self.seconds.pop_front_if(|(second, _)| *second * 1000 + period <= time)
        {
            self.sum -= count;
        }
        match self.seconds.back_mut().filter(|(second, _)| *second >= time / 1000) {
            Some((_, count)) => *count += 1,
            None => self.seconds.push_back((time / 1000, 1)),
        }
        self.sum += 1;
        self.peak = self.peak.max(self.sum);
    }
}

/// Turns a path into a pattern that ends at any script name and has `*` for ids. Returns `None` if
/// no pattern can express the path.
fn route(path: &str) -> Option<String> {
    let mut route = String::new();
    for segment in path.split('/').skip(1).take(8) {
        let is_id = segment.bytes().filter(u8::is_ascii_digit).count() * 3 > segment.len()
            && !matches!(segment.as_bytes(), [b'v', _] | b"2fa");
        if segment.is_empty()
            || !(is_id || segment.chars().all(|c| c.is_alphanumeric() || "-_.~".contains(c)))
        {
            return None;
        }
        route.extend(["/", if is_id { "*" } else { segment }]);
        if SCRIPTS.iter().any(|end| segment.ends_with(end)) {
            break;
        }
    }
    Some(route).filter(|route| route.len() <= 200 && route.contains(char::is_alphabetic))
}
