//! Finds the rules that can match a request, so that rules for other paths and hosts cost it
//! nothing.

use hashbrown::HashMap;
use smallvec::SmallVec;

use super::rule::Rule;
use crate::request::facts::Facts;

/// Up to this many rules, trying each is quicker than using the index.
const MAX_UNINDEXED: usize = 8;

/// The indexes of a policy's rules, grouped by the path or host that they need.
#[derive(Clone, Debug, Default)]
pub(crate) struct RuleIndex {
    /// Rules by the whole segments that all paths of one of their patterns start with.
    by_path: HashMap<String, Vec<u16>>,
    longest_path: usize,
    by_host: HashMap<String, Vec<u16>>,
    /// The rules that must be tried for every request.
    everywhere: Vec<u16>,
}

impl RuleIndex {
    pub(super) fn new(rules: &[Rule]) -> Self {
        let mut index = Self::default();
        for (number, rule) in (0..).zip(rules) {
            let matcher = rule.matcher.as_ref().filter(|_| rules.len() > MAX_UNINDEXED);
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
            for key in keys {
                map.entry_ref(key).or_default().push(number);
            }
        }
        index.longest_path = index.by_path.keys().map(String::len).max().unwrap_or(0);
        index
    }

    /// Returns the indexes of the rules that may match a request, in the order of the file.
    /// `buffer` is used if they come from several lists.
    #[inline]
    pub(crate) fn candidates<'i>(
        &'i self,
        facts: &Facts<'_>,
        buffer: &'i mut SmallVec<u16, 16>,
    ) -> &'i [u16] {
        if self.by_path.is_empty() && self.by_host.is_empty() {
            return &self.everywhere;
        }
        buffer.extend_from_slice_copy(&self.everywhere);
        buffer.extend(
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
            buffer.extend(ends.filter_map(|end| self.by_path.get(&path[..end])).flatten().copied());
        }
        buffer.sort_unstable();
        buffer.dedup();
        buffer
    }
}

/// Returns whether one of `stems` is empty or already has a rule. Where many hosts have a rule for
/// one path, indexing by host narrows the search more.
fn is_shared(by_path: &HashMap<String, Vec<u16>>, stems: &[&str]) -> bool {
    stems.iter().any(|stem| stem.is_empty() || by_path.contains_key(*stem))
}
