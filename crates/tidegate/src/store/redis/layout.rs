//! Where a counter lives in Redis. All of this is stored format, version 1.

use smallvec::SmallVec;
use tidegate_core::charge::Charge;
use tidegate_core::key::Key;
use tidegate_core::policy::StoreSettings;

/// The field of a shard that has the format's version and the number of shards.
pub(super) const META: &str = "meta";
pub(super) const CLUSTER_SLOTS: usize = 16_384;

/// A digest of the key, with the charge's tag mixed in. 14 bytes are the most that fit Redis's
/// smallest string, and 112 bits are beyond anyone who would aim at another client's counter.
pub(super) type Field = [u8; 14];

/// The names of the keys under one prefix.
pub(super) struct Layout {
    /// The hash of counters of each shard.
    shard_keys: Vec<String>,
    digest_key: [u8; 32],
    /// A hash of the records, by id.
    pub records: String,
    /// A sorted set of the records that expire.
    pub expiries: String,
    /// A stream of the latest changes to the records.
    pub changes: String,
    /// A stream of what operators did.
    pub operators_trail: String,
    /// A stream of what rules did.
    pub rules_trail: String,
    /// A hash of the nodes that are alive.
    pub nodes: String,
    /// A hash of the fleet's random secrets.
    pub secrets: String,
    /// What the keys of the traffic's figures start with, their format's version last.
    pub traffic: String,
    /// The stream that other systems write to.
    pub inbox: String,
    /// A key that exists while one node is reading the inbox.
    pub inbox_lease: String,
}

/// A counter's field, and what picks its shard.
#[derive(Clone, Copy)]
pub(super) struct Place {
    pub field: Field,
    pub spread: u32,
}

impl Place {
    pub(super) fn shard(self, shards: u16) -> usize {
        (self.spread % u32::from(shards)) as usize
    }
}

impl Layout {
    pub(super) fn new(prefix: &str) -> Self {
        let tags = hash_tags().into_iter().enumerate();
        // One script uses these together, so they share a slot.
        let live = |name| format!("{prefix}:{{live}}:{name}");
        Self {
            nodes: live("nodes"),
            secrets: live("secrets"),
            traffic: live("traffic:1"),
            inbox: format!("{prefix}:inbox"),
            inbox_lease: live("inbox-lease"),
            records: live("records"),
            expiries: live("expiries"),
            changes: live("changes"),
            operators_trail: live("audit:operators"),
            rules_trail: live("audit:rules"),
            shard_keys: tags
                .map(|(shard, tag)| format!("{prefix}:counters:{shard}:{{{tag}}}"))
                .collect(),
            // It depends on nothing in Redis, so nodes still agree after Redis restarts empty.
            digest_key: blake3::derive_key("Tidegate counter digest 1", prefix.as_bytes()),
        }
    }

    /// Returns the key of the hash that has the counters of `shard`.
    pub(super) fn key(&self, shard: usize) -> &str {
        &self.shard_keys[shard]
    }

    /// Returns where the counters of `key` are, before a charge's tag is mixed in. The key alone
    /// picks the shard, so a client's counters under several rules lie together.
    pub(super) fn place_of_key(&self, key: &Key) -> Place {
        let digest = blake3::keyed_hash(&self.digest_key, key.as_bytes());
        let (field, rest) = digest.as_bytes().split_first_chunk().expect("a digest has 32 bytes");
        Place { field: *field, spread: u32::from_le_bytes([rest[0], rest[1], rest[2], rest[3]]) }
    }

    /// Returns where the counter of each charge is.
    pub(super) fn places(&self, charges: &[Charge<'_>]) -> SmallVec<Place, 3> {
        let mut places = SmallVec::new();
        for of_one_key in charges.chunk_by(|a, b| a.key == b.key) {
            let Place { field, spread } = self.place_of_key(&of_one_key[0].key);
            for tag in of_one_key.iter().map(|charge| charge.tag().to_le_bytes()) {
                places.push(Place {
                    field: std::array::from_fn(|index| field[index] ^ tag[index]),
                    spread,
                });
            }
        }
        places
    }
}

/// Returns how long a shard outlives its last value, in milliseconds. Shards differ in this, so
/// that Redis never has to drop them all at once.
pub(super) fn slack(shard: usize) -> u32 {
    10_000 + 500 * (shard as u32 % 64)
}

/// Returns the number of shards in a `META` value.
pub(super) fn recorded_shards(meta: &[u8]) -> Option<u16> {
    match meta {
        [1, low, high, ..] => Some(u16::from_le_bytes([*low, *high])),
        _ => None,
    }
}

/// Returns for each shard the least number that Cluster hashes into the shard's own stretch of
/// slots. Stretches go in bit-reversed order, so any number of shards spreads evenly.
fn hash_tags() -> Vec<u32> {
    let shards = usize::from(StoreSettings::MAX_SHARDS);
    let mut tags = vec![None; shards];
    let mut tag = 0;
    let mut missing = shards;
    while missing > 0 {
        let stretch = slot(tag) / (CLUSTER_SLOTS / shards);
        let shard = stretch.reverse_bits() >> (usize::BITS - shards.ilog2());
        if tags[shard].is_none() {
            tags[shard] = Some(tag);
            missing -= 1;
        }
        tag += 1;
    }
    tags.into_iter().flatten().collect()
}

/// Returns the Cluster slot of a key: that of its hash tag, if it has one.
pub(super) fn slot_of(key: &str) -> u16 {
    let tag =
        key.split_once('{').and_then(|(_, rest)| rest.split_once('}')).map_or(key, |(tag, _)| tag);
    crc16::State::<crc16::XMODEM>::calculate(tag.as_bytes()) % CLUSTER_SLOTS as u16
}

fn slot(tag: u32) -> usize {
    slot_of(&tag.to_string()).into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sixteen_shards_spread_evenly_over_the_slots() {
        // The check value in the Cluster specification.
        assert_eq!(slot(123_456_789), 0x31c3);
        let mut sixteenths: Vec<usize> =
            hash_tags()[..16].iter().map(|tag| slot(*tag) / 1024).collect();
        sixteenths.sort_unstable();
        assert_eq!(sixteenths, (0..16).collect::<Vec<_>>());
    }
}
