//! One call of `decide.lua`: its packed argument, and its packed reply.

use hashbrown::HashMap;
use redis::Cmd;
use tidegate_core::charge::Op;
use tidegate_core::counter::{Reading, Shape, Terms};

use super::layout;
use super::layout::{Field, Layout, Place};
use super::receipts::CallId;
use super::scripts::DECIDE;
use crate::steady_time::GREATEST_STEP;
use crate::store::wrappers::{BatchItem, BatchReply};

/// The call's times, on the store's clock.
pub(super) struct Times {
    /// The time to go by, in place of Redis's own.
    pub given: Option<u64>,
    /// Whether the time is given because Redis's clock has jumped.
    pub ignores_jump: bool,
    /// No later than the store's time now. A script goes by it if it may not ask for the time.
    pub now: u64,
    /// From then on, the call must write nothing.
    pub deadline: u64,
}

/// What `decide.lua` returns.
pub(super) struct Reply {
    /// It has no readings if the call was not on time.
    pub batch: BatchReply,
    /// Whether its time was read from Redis's clock, and is not the node's own estimate.
    pub is_time_read: bool,
}

struct ShardFields {
    shard: usize,
    fields: Vec<Field>,
}

/// Packs `decisions` into a call. Each is a list of charges.
pub(super) fn encode<'i>(
    decisions: impl Iterator<Item = &'i [BatchItem<Place>]>,
    layout: &Layout,
    shard_count: u16,
    times: &Times,
    id: &CallId,
) -> Cmd {
    // Lua counts from 1, so an index here is a length after a push.
    let mut shards: Vec<ShardFields> = Vec::new();
    let mut shard_indexes = vec![0; shard_count.into()];
    let mut slots = HashMap::<&Field, usize>::with_capacity(decisions.size_hint().0);
    let mut terms: Vec<&Terms> = Vec::new();
    let mut charges = Packer(Vec::with_capacity(decisions.size_hint().0 * 16));
    for items in decisions {
        for (index, item) in items.iter().enumerate() {
            let shard = item.place.shard(shard_count);
            if shard_indexes[shard] == 0 {
                // The first field that the script reads is the call's fence.
                let fields = if shards.is_empty() { vec![id.fence] } else { Vec::new() };
                shards.push(ShardFields { shard, fields });
                shard_indexes[shard] = shards.len();
            }
            let slot = *slots.entry(&item.place.field).or_insert_with(|| {
                let fields = &mut shards[shard_indexes[shard] - 1].fields;
                fields.push(item.place.field);
                fields.len()
            });
            let known = terms.iter().position(|known| **known == item.terms);
            if known.is_none() {
                terms.push(&item.terms);
            }
            let (op, since) = match item.op {
                Op::Charge => (0, None),
                Op::Look | Op::Read => (1, None),
                Op::Try => (2, None),
                Op::Force => (3, None),
                Op::Claim(at) => (4, Some(at)),
                Op::TakeBack(at) => (5, Some(at)),
                Op::Clear => (6, Some(0)),
                Op::Backdate(at) => (7, Some(at)),
            };
            charges.0.extend([u8::from(index + 1 < items.len()), op]);
            charges.shorts([
                shard_indexes[shard],
                slot,
                known.map_or(terms.len(), |known| known + 1),
            ]);
            charges.doubles([item.cost]);
            if let Some(since) = since {
                charges.doubles([since]);
            }
        }
    }

    let mut body = Packer(Vec::new());
    // A clock that shows less than this has jumped back.
    let mut earliest = times.now.saturating_sub(GREATEST_STEP);
    for terms in &terms {
        let (shape, details) = match &terms.shape {
            Shape::Sliding { slice } => (0, [*slice, 0, 0]),
            Shape::Fixed => (1, [0; 3]),
            // Lua knows no time zones, so it gets the two windows that the call can fall in.
            Shape::Calendar(calendar) => {
                let window = calendar.window(times.now);
                earliest = window.start.max(earliest);
                let next_end =
                    if times.deadline > window.end { calendar.window(window.end).end } else { 0 };
                (2, [window.start, window.end, next_end])
            }
            Shape::Tokens { fill } => (3, [*fill, 0, 0]),
        };
        body.0.push(shape);
        body.doubles([terms.capacity, terms.count, terms.period]);
        body.doubles(details);
    }
    let mut invocation =
        DECIDE.call(&shards.iter().map(|fields| layout.key(fields.shard)).collect::<Vec<_>>());
    for ShardFields { shard, fields } in &shards {
        body.0.extend(layout::slack(*shard).to_le_bytes());
        body.shorts([fields.len()]);
        body.0.extend(fields.as_flattened());
    }
    let mut head = Packer(Vec::new());
    head.doubles([times.given.unwrap_or(0), times.now, earliest, times.deadline]);
    head.shorts([shard_count.into(), terms.len(), times.ignores_jump.into()]);
    invocation.arg([head.0, body.0, charges.0].concat()).arg(&id.receipt);
    invocation
}

/// Unpacks a reply.
pub(super) fn decode(reply: &[u8]) -> Option<Reply> {
    let number = |bytes: [u8; 8]| f64::from_le_bytes(bytes) as u64;
    let (is_time_read, numbers) = reply.split_first()?;
    let (now, readings) = numbers.as_chunks::<8>().0.split_first()?;
    let readings = readings.as_chunks::<4>().0.iter().map(move |numbers| {
        let [used, stamp, ends, carry] = numbers.map(number);
        Reading { used, stamp, ends, carry, ..Reading::default() }
    });
    let batch = BatchReply { now: number(*now), readings: readings.collect() };
    Some(Reply { batch, is_time_read: *is_time_read == 1 })
}

/// Writes what Lua's `struct.unpack` reads.
pub(super) struct Packer(pub Vec<u8>);

impl Packer {
    pub(super) fn shorts<const N: usize>(&mut self, numbers: [usize; N]) {
        self.0.extend(numbers.map(|number| (number as u16).to_le_bytes()).as_flattened());
    }

    pub(super) fn doubles<const N: usize>(&mut self, numbers: [u64; N]) {
        self.0.extend(numbers.map(|number| (number as f64).to_le_bytes()).as_flattened());
    }
}
