//! The atomic step: does a cost fit, and if so record it.
//!
//! The Redis store has the same step in Lua, and a property test checks that the two agree.

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};

use super::terms::{MAX_FILL, NEWEST, Reading, Shape, Terms};
use crate::units::{MAX_COUNT, SECOND};

/// The usage of one key under one rule. It stores usage, never the limit.
///
/// Its serialized form is part of the state folder's format.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Counter {
    expires: u64,
    /// The newest bucket's stamp, or when tokens were last counted.
    stamp: u64,
    used: u64,
    /// The newest bucket's amount, or the part of a token that has come back.
    part: u64,
    /// The buckets before the newest, oldest first.
    #[expect(clippy::box_collection, reason = "most counters have none, and a box is one word")]
    older: Option<Box<VecDeque<Bucket>>>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
struct Bucket {
    stamp: u64,
    amount: u64,
}

impl Counter {
    /// Forgets what has stopped counting, and reads the rest.
    #[inline(always)]
    pub fn read(&mut self, terms: &Terms, cost: u64, now: u64) -> Reading {
        if now >= self.expires {
            self.clear();
        }
        match &terms.shape {
            Shape::Tokens { .. } => self.read_tokens(terms, now),
            Shape::Sliding { .. } | Shape::Fixed => {
                self.read_tally(terms, cost, now, now, terms.period)
            }
            Shape::Calendar(calendar) => {
                let window = calendar.window(now);
                self.read_tally(terms, cost, now, window.start, window.end - window.start)
            }
        }
    }

    /// Records a `cost` above 0, after the [`read`](Self::read) that gave `reading`.
    #[inline(always)]
    pub fn record(&mut self, terms: &Terms, cost: u64, now: u64, reading: &Reading) {
        let cost = cost.min(MAX_COUNT - reading.used);
        let life = match &terms.shape {
            // A debt beyond the burst takes longer to pay off.
            Shape::Tokens { fill } if reading.used + cost > terms.capacity => {
                let bursts = (reading.used + cost).div_ceil(terms.capacity.max(1));
                fill.saturating_mul(bursts).min(MAX_FILL)
            }
            Shape::Tokens { fill } => *fill,
            Shape::Sliding { .. } | Shape::Fixed => terms.period,
            Shape::Calendar(calendar) => {
                let window = calendar.window(now);
                window.end - window.start
            }
        };
        self.part = match terms.shape {
            Shape::Tokens { .. } => reading.carry,
            Shape::Sliding { slice }
                if self.used > 0 && reading.stamp - reading.stamp % slice > self.stamp =>
            {
                let newest = Bucket { stamp: self.stamp, amount: self.part };
                self.older.get_or_insert_default().push_back(newest);
                cost
            }
            _ => self.part + cost,
        };
        self.used = reading.used + cost;
        self.stamp = reading.stamp;
        self.expires = reading.stamp + life;
    }

    /// Takes back a `cost` that was recorded `at` a time, as far as it still counts. Like
    /// [`record`](Self::record), it follows a `read`.
    #[inline(always)]
    pub fn take_back(&mut self, terms: &Terms, cost: u64, at: u64, reading: &Reading) {
        if reading.used == 0 {
            return;
        }
        match terms.shape {
            Shape::Tokens { .. } => {
                // What has come back since then may have been spent by others.
                let owed = cost.saturating_sub(terms.refilled_in(reading.stamp.saturating_sub(at)));
                (self.used, self.part, self.stamp) =
                    (reading.used.saturating_sub(owed), reading.carry, reading.stamp);
            }

            Shape::Sliding { slice } => self.take_from_slice(cost, at, slice),
            // A later window owes nothing to an earlier one.
            Shape::Fixed | Shape::Calendar(_) if self.stamp > at => {}
            Shape::Fixed | Shape::Calendar(_) => {
                self.used = self.used.saturating_sub(cost);
                self.part = self.used;
            }
        }
        if self.used == 0 {
            *self = Self::default();
        }
    }

    /// Records a `cost` as if that had been done `at` an earlier time, as far as it would still count.
    /// Like [`record`](Self::record), it follows a `read`.
    pub fn backdate(&mut self, terms: &Terms, cost: u64, at: u64, now: u64, reading: &Reading) {
        let at = at.min(now);
        let mut cost = cost.min(MAX_COUNT - reading.used);
        let stamp = match terms.shape {
            Shape::Tokens { .. } => {
                // A debt would refuse for longer than if the hits had been refused at their time.
                let tokens_left = terms.capacity.saturating_sub(reading.used);
                cost = cost.saturating_sub(terms.refilled_in(reading.stamp - at)).min(tokens_left);
                reading.stamp
            }
            Shape::Calendar(calendar) if at < calendar.window(now).start => return,
            Shape::Calendar(_) => reading.stamp,
            _ if now >= at + terms.period || cost == 0 => return,
            // A fixed window starts with its first hit.
            Shape::Fixed => at.min(reading.stamp),
            Shape::Sliding { slice } if at < self.stamp => {
                return self.add_to_slice(cost, at, slice);
            }
            Shape::Sliding { .. } => at,
        };
        if cost > 0 {
            self.record(terms, cost, now, &Reading { stamp, ..*reading });
        }
    }

    /// Returns the time and the amount of each bucket, oldest first. Backdating those to an empty
    /// counter gives it the same usage.
    pub fn into_hits(mut self, terms: &Terms, now: u64) -> Vec<(u64, u64)> {
        let used = self.read(terms, 0, now).used;
        let newest = match terms.shape {
            _ if used == 0 => return Vec::new(),
            Shape::Tokens { .. } | Shape::Calendar(_) => (now, used),
            Shape::Sliding { .. } | Shape::Fixed => (self.stamp, self.part),
        };
        let older = self.older.iter().flat_map(|older| older.iter());
        older.map(|bucket| (bucket.stamp, bucket.amount)).chain([newest]).collect()
    }

    /// Returns a copy without as much of the newest usage as is `in_flight`.
    pub fn without(&self, in_flight: &Self) -> Self {
        let mut rest = self.clone();
        if rest.older.is_some() {
            rest.take_from_slice(in_flight.used, NEWEST, 1);
        } else {
            rest.used = rest.used.saturating_sub(in_flight.used);
            rest.part = rest.part.min(rest.used);
        }
        if rest.used == 0 { Self::default() } else { rest }
    }

    /// Whether the newest hit is dated after `now` by over a second, and by over a twentieth of the time
    /// for which it counts. Then the clock has been set back, and the counter would refuse for too long.
    #[inline(always)]
    pub fn is_dated_ahead(&self, now: u64) -> bool {
        self.stamp > now && self.stamp - now > SECOND.max(self.life() / 20)
    }

    /// For how long the newest hit counts.
    #[inline(always)]
    pub fn life(&self) -> u64 {
        self.expires - self.stamp
    }

    /// When the counter becomes empty.
    pub fn expires(&self) -> u64 {
        self.expires
    }

    /// The memory that the counter takes beyond its own size.
    #[inline(always)]
    pub fn heap_bytes(&self) -> usize {
        self.older.as_ref().map_or(0, |older| {
            size_of::<VecDeque<Bucket>>() + older.capacity() * size_of::<Bucket>()
        })
    }

    #[inline(never)]
    fn clear(&mut self) {
        *self = Self::default();
    }

    /// Adds a `cost` from before the newest hit.
    fn add_to_slice(&mut self, cost: u64, at: u64, slice: u64) {
        self.used += cost;
        let shares_slice = |stamp: u64| stamp / slice == at / slice;
        let index = self
            .older
            .as_ref()
            .map_or(0, |older| older.partition_point(|bucket| bucket.stamp < at));
        match self.older.as_mut().and_then(|older| older.get_mut(index)) {
            Some(later) if shares_slice(later.stamp) => return later.amount += cost,
            None if shares_slice(self.stamp) => return self.part += cost,
            _ => {}
        }
        let older = self.older.get_or_insert_default();
        match index.checked_sub(1).map(|before| &mut older[before]) {
            Some(earlier) if shares_slice(earlier.stamp) => {
                *earlier = Bucket { stamp: at, amount: earlier.amount + cost };
            }
            _ => older.insert(index, Bucket { stamp: at, amount: cost }),
        }
    }

    fn take_from_slice(&mut self, mut cost: u64, at: u64, slice: u64) {
        let mut buckets = self.older.take().unwrap_or_default();
        buckets.push_back(Bucket { stamp: self.stamp, amount: self.part });
        let sharing = match buckets.partition_point(|bucket| bucket.stamp < at) {
            _ if at == NEWEST => 0..buckets.len(),
            index
                if buckets.get(index).is_some_and(|bucket| bucket.stamp / slice == at / slice) =>
            {
                index..index + 1
            }
            _ => 0..0,
        };
        for index in sharing.rev() {
            let taken = cost.min(buckets[index].amount);
            (cost, self.used) = (cost - taken, self.used - taken);
            buckets[index].amount -= taken;
            if buckets[index].amount > 0 {
                break;
            }
            buckets.remove(index);
        }
        if let Some(newest) = buckets.pop_back() {
            self.expires -= self.stamp - newest.stamp;
            (self.stamp, self.part) = (newest.stamp, newest.amount);
        }
        self.older = Some(buckets).filter(|older| !older.is_empty());
    }

    #[inline(always)]
    fn read_tokens(&self, terms: &Terms, now: u64) -> Reading {
        // A clock that steps back brings no tokens until it has caught up.
        let stamp = now.max(self.stamp);
        let period = u128::from(terms.period);
        let carry = self.part.min(terms.period - 1);
        let credit = u128::from(stamp - self.stamp) * u128::from(terms.count) + u128::from(carry);
        if credit >= u128::from(self.used) * period {
            return Reading { used: 0, stamp, ends: stamp, carry: 0, ..Reading::default() };
        }
        // A wide division is slow, and within a millisecond there is nothing to divide.
        let (tokens, carry) = match u64::try_from(credit) {
            Ok(credit) if credit < terms.period => (0, credit),
            Ok(credit) => (credit / terms.period, credit % terms.period),
            Err(_) => ((credit / period) as u64, (credit % period) as u64),
        };
        Reading { used: self.used - tokens, stamp, ends: self.expires, carry, ..Reading::default() }
    }

    #[inline(always)]
    fn read_tally(&mut self, terms: &Terms, cost: u64, now: u64, hit: u64, period: u64) -> Reading {
        // A shorter period applies at once, and a longer one revives nothing.
        let life = period.min(self.life());
        if now >= self.stamp + life {
            self.clear();
            return Reading {
                used: 0,
                stamp: hit,
                ends: hit + period,
                carry: 0,
                ..Reading::default()
            };
        }
        let mut freeing = self.stamp;
        if let Some(older) = &mut self.older {
            while let Some(oldest) = older.pop_front_if(|oldest| now >= oldest.stamp + life) {
                self.used -= oldest.amount;
            }
            let mut excess = terms.excess(self.used, cost);
            for bucket in older.iter() {
                if bucket.amount >= excess {
                    freeing = bucket.stamp;
                    break;
                }
                excess -= bucket.amount;
            }
        }
        let stamp =
            if matches!(terms.shape, Shape::Fixed) { self.stamp } else { hit.max(self.stamp) };
        Reading { used: self.used, stamp, ends: freeing + life, carry: 0, ..Reading::default() }
    }
}
