//! Which rules can match a request, so that a thousand rules for other paths and hosts cost it nothing.

use hashbrown::HashMap;
use smallvec::SmallVec;

use super::rule::Rule;
use crate::request::facts::Facts;

/// So few rules are quicker to try than to look up.
const FEW: usize = 8;

/// The rules' indexes.
#[derive(Clone, Debug, Default)]
pub(crate) struct RuleIndex {
    /// By the whole segments that all of a pattern's paths start with.
    by_path: HashMap<String, Vec<u16>>,
    longest_path: usize,
    by_host: HashMap<String, Vec<u16>>,
    everywhere: Vec<u16>,
}

impl RuleIndex {
    pub(super) fn new(rules: &[Rule]) -> Self {
        let mut index = Self::default();
        for (number, rule) in (0..).zip(rules) {
            let matcher = rule.matcher.as_ref().filter(|_| rules.len() > FEW);
            let stems: Vec<&str> = matcher
                .iter()
                .flat_map(|matcher| &matcher.paths)
                // WordPress takes a REST path from the query of any path.
                .map(|pattern| pattern.wordpress_folder().map_or(pattern.stem(), |_| ""))
                .collect();
            let hosts: Vec<&str> =
                matcher.iter().flat_map(|matcher| &matcher.hosts).map(String::as_str).collect();
            let (map, keys) = if !hosts.is_empty()
                && !hosts.iter().any(|host| host.contains('*'))
                && (stems.is_empty() || is_shared(&index.by_path, &stems))
            {
                (&mut index.by_host, hosts)
            } else if !stems.is_empty() && !stems.contains(&"") {
                (&mut index.by_path, stems)
            } else {
                index.everywhere.push(number);
                continue;
            };
            keys.into_iter().for_each(|key| map.entry_ref(key).or_default().push(number));
        }
        index.longest_path = index.by_path.keys().map(String::len).max().unwrap_or(0);
        index
    }

    /// In the order of the file. `room` holds them if they have to be gathered.
    #[inline]
    pub(crate) fn candidates<'i>(
        &'i self,
        facts: &Facts<'_>,
        room: &'i mut SmallVec<[u16; 16]>,
    ) -> &'i [u16] {
        if self.by_path.is_empty() && self.by_host.is_empty() {
            return &self.everywhere;
        }
        room.extend_from_slice(&self.everywhere);
        room.extend(
            facts.host().and_then(|host| self.by_host.get(host)).into_iter().flatten().copied(),
        );
        let own = facts.path().into_iter().flat_map(|normal| normal.readings());
        for path in own.chain(facts.routes().into_iter().flat_map(|routes| routes.readings())) {
            let slashes = path
                .bytes()
                .take(self.longest_path + 1)
                .enumerate()
                .filter(|(at, byte)| *byte == b'/' && *at > 0);
            let ends = slashes
                .map(|(at, _)| at)
                .chain((path.len() <= self.longest_path).then_some(path.len()));
            room.extend(ends.filter_map(|end| self.by_path.get(&path[..end])).flatten().copied());
        }
        room.sort_unstable();
        room.dedup();
        room
    }
}

/// Where many hosts have a rule for one path, the host tells more.
fn is_shared(by_path: &HashMap<String, Vec<u16>>, stems: &[&str]) -> bool {
    stems.iter().any(|stem| stem.is_empty() || by_path.contains_key(*stem))
}
