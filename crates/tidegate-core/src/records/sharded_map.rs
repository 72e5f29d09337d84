//! A hash map that never pauses for long to grow.

use std::hash::{BuildHasher, Hash};

use hashbrown::{DefaultHashBuilder, HashTable};

/// How many entries the map has when it splits into shards.
const SHARDS_AT: usize = 4_096;
const TABLES: usize = 1_024;

/// A hash map that splits into many small tables once it is large, so that each resize is short.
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

    /// Calls `change` on the value of `key`, which starts as the default. Removes the entry if
    /// `change` returns false.
    pub(crate) fn update(&mut self, key: K, change: impl FnOnce(&mut V) -> bool) {
        if self.tables.len() == 1 && self.length >= SHARDS_AT {
            let whole = std::mem::replace(
                &mut self.tables,
                (0..TABLES).map(|_| HashTable::new()).collect(),
            );
            for entry in whole.into_iter().flatten() {
                let hash = self.hasher.hash_one(&entry.0);
                let hasher = &self.hasher;
                let index = self.table_of(hash);
                self.tables[index].insert_unique(hash, entry, |(known, _)| hasher.hash_one(known));
            }
        }
        let hash = self.hasher.hash_one(&key);
        let hasher = &self.hasher;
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

    /// Picks a table by the middle bits of `hash`, since each table uses the lowest and the
    /// highest.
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
    fn every_entry_survives_the_split_into_shards() {
        let mut map = ShardedMap::<u32, u32>::default();
        for key in 0..10_000 {
            map.update(key, |value| std::mem::replace(value, key + 1) == 0);
        }
        assert!((0..10_000).all(|key| map.get(&key) == Some(&(key + 1))));
        (0..10_001).for_each(|key| map.update(key, |_| false));
        assert!(map.is_empty() && map.get(&7).is_none());
    }
}
