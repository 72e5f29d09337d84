//! A hash map that never stops for long to grow: past a size, it is many small ones.

use std::hash::{BuildHasher, Hash};

use hashbrown::{DefaultHashBuilder, HashTable};

const SPREADS_AT: usize = 4_096;
const TABLES: usize = 1_024;

#[derive(Debug)]
pub(crate) struct ShardedMap<K, V> {
    tables: Vec<HashTable<(K, V)>>,
    length: usize,
    hasher: DefaultHashBuilder,
}

impl<K: Eq + Hash, V: Default> ShardedMap<K, V> {
    #[inline]
    pub(crate) fn get(&self, key: &K) -> Option<&V> {
        let hash = self.hasher.hash_one(key);
        self.tables[self.table_of(hash)]
            .find(hash, |(known, _)| known == key)
            .map(|(_, value)| value)
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.length == 0
    }

    /// Changes the value, which starts as the default, and keeps it only if `change` says so.
    pub(crate) fn update(&mut self, key: K, change: impl FnOnce(&mut V) -> bool) {
        if self.tables.len() == 1 && self.length >= SPREADS_AT {
            let whole = std::mem::replace(
                &mut self.tables,
                (0..TABLES).map(|_| HashTable::new()).collect(),
            );
            for entry in whole.into_iter().flatten() {
                let (hash, hasher) = (self.hasher.hash_one(&entry.0), &self.hasher);
                let index = self.table_of(hash);
                self.tables[index].insert_unique(hash, entry, |(known, _)| hasher.hash_one(known));
            }
        }
        let (hash, hasher) = (self.hasher.hash_one(&key), &self.hasher);
        let index = self.table_of(hash);
        let table = &mut self.tables[index];
        let before = table.len();
        let mut entry = table
            .entry(hash, |(known, _)| *known == key, |(known, _)| hasher.hash_one(known))
            .or_insert((key, V::default()));
        if !change(&mut entry.get_mut().1) {
            entry.remove();
        }
        self.length = self.length + table.len() - before;
    }

    /// A table itself goes by the lowest and the highest bits.
    #[inline]
    fn table_of(&self, hash: u64) -> usize {
        (hash >> 32) as usize & (self.tables.len() - 1)
    }
}

impl<K, V> Default for ShardedMap<K, V> {
    fn default() -> Self {
        Self { tables: vec![HashTable::new()], length: 0, hasher: DefaultHashBuilder::default() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_keeps_everything_as_it_spreads() {
        let mut map = ShardedMap::<u32, u32>::default();
        for key in 0..10_000 {
            map.update(key, |value| std::mem::replace(value, key + 1) == 0);
        }
        assert!((0..10_000).all(|key| map.get(&key) == Some(&(key + 1))));
        (0..10_001).for_each(|key| map.update(key, |_| false));
        assert!(map.is_empty() && map.get(&7).is_none());
    }
}
