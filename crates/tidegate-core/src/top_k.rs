//! Finds the most frequent of very many keys, in bounded memory.

use std::cmp::Reverse;
use std::hash::Hash;

use hashbrown::HashMap;

/// Counts how often each key occurs, and keeps a note of type `N` with each.
///
/// When it has twice `size` keys, it drops the less frequent half. A count can therefore be too
/// low, but never too high.
#[derive(Debug)]
pub struct TopK<K, N = ()> {
    counts: HashMap<K, (u64, N)>,
    size: usize,
    has_forgotten: bool,
}

impl<K: Eq + Hash, N> TopK<K, N> {
    /// Creates a counter that keeps at least the `size` most frequent keys.
    pub fn new(size: usize) -> Self {
        Self { counts: HashMap::new(), size, has_forgotten: false }
    }

    /// Adds `count` to the count of `key`, and returns its note. `first` makes the note for a new
    /// key.
    pub fn add(&mut self, key: K, count: u64, first: impl FnOnce() -> N) -> &mut N {
        if self.counts.len() >= 2 * self.size {
            let mut all: Vec<_> = self.counts.drain().collect();
            all.select_nth_unstable_by_key(self.size, |(_, (count, _))| Reverse(*count));
            self.counts.extend(all.into_iter().take(self.size));
            self.has_forgotten = true;
        }
        let (total, note) = self.counts.entry(key).or_insert_with(|| (0, first()));
        *total += count;
        note
    }

    /// Returns how many different keys were added, or `None` if some have been dropped.
    pub fn exact_len(&self) -> Option<usize> {
        (!self.has_forgotten).then_some(self.counts.len())
    }

    /// Returns up to `most` keys with their counts and notes, the most frequent first. Keys with
    /// equal counts are ordered by `rank`.
    pub fn top<R: Ord>(self, most: usize, rank: impl Fn(&K, &N) -> R) -> Vec<(K, u64, N)> {
        let mut all: Vec<_> =
            self.counts.into_iter().map(|(key, (count, note))| (key, count, note)).collect();
        all.sort_by_cached_key(|(key, count, note)| (Reverse(*count), rank(key, note)));
        all.truncate(most);
        all
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_frequent_key_outlasts_any_number_of_rare_ones() {
        let mut leaders = TopK::new(10);
        for rare in 1..100_000 {
            leaders.add(if rare % 5 == 0 { 0 } else { rare }, 1, || ());
            assert!(leaders.counts.len() <= 20);
        }
        assert_eq!(leaders.exact_len(), None);
        assert_eq!(leaders.top(1, |_, ()| ()), [(0, 19_999, ())]);
    }
}
