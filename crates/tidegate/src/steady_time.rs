//! A clock's time without its jumps.
//!
//! A clock that jumps often comes back. So a jump is ignored at first, and the time goes on as
//! measured by the process's monotonic clock. A jump that lasts is followed.

use std::sync::atomic::{AtomicBool, AtomicI64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use jiff::SignedDuration;
use parking_lot::Mutex;

/// The greatest step of a clock that is followed at once, in milliseconds.
pub(crate) const GREATEST_STEP: u64 = 500;
/// For how long a jump is ignored.
const IGNORED_FOR: Duration = Duration::from_secs(60);

/// An estimate of one clock's time, which each reading of that clock corrects.
pub(crate) struct SteadyTime {
    /// What to call the clock in the log.
    name: String,
    origin: Instant,
    /// The time at `origin`, in microseconds. It is the least that the readings allow.
    offset: AtomicI64,
    /// Whether the clock has been read, and no jump is being ignored.
    is_in_step: AtomicBool,
    state: Mutex<State>,
}

/// What a clock has done since the process started.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Jumps {
    /// How often it has jumped. Coming back from a jump that was being ignored does not count.
    pub count: u64,
    /// Whether a jump is being ignored now.
    pub is_ignoring: bool,
    /// The latest jump back that was followed.
    pub set_back: Option<SetBack>,
}

/// A jump back that has been followed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct SetBack {
    pub followed: Instant,
    /// By how many milliseconds.
    pub by: u64,
}

#[derive(Default)]
struct State {
    /// `None` until the clock has been read.
    offsets: Option<Offsets>,
    ignored: Option<IgnoredJump>,
    jumps: Jumps,
}

/// The offsets that are possible. A reading takes time, so it does not give just one.
#[derive(Clone, Copy)]
struct Offsets {
    least: i64,
    most: i64,
}

#[derive(Clone, Copy)]
struct IgnoredJump {
    offsets: Offsets,
    noticed: Instant,
}

enum News {
    Jumped(i64),
    CameBack,
    Followed(i64),
}

impl SteadyTime {
    /// Until the clock is first read, its time is taken to be `guess`.
    pub(crate) fn new(name: String, guess: u64) -> Self {
        Self {
            name,
            origin: Instant::now(),
            offset: (guess.cast_signed() * 1000).into(),
            is_in_step: false.into(),
            state: Mutex::default(),
        }
    }

    /// Returns the time at `instant`, in milliseconds since 1970.
    pub(crate) fn at(&self, instant: Instant) -> u64 {
        (self.micros_since_origin(instant) + self.offset.load(Relaxed)).max(0) as u64 / 1000
    }

    /// Whether [`at`](Self::at) gives the time that the clock itself shows.
    pub(crate) fn is_in_step(&self) -> bool {
        self.is_in_step.load(Relaxed)
    }

    pub(crate) fn jumps(&self) -> Jumps {
        let state = self.state.lock();
        Jumps { is_ignoring: state.ignored.is_some(), ..state.jumps }
    }

    /// Notes that the clock showed `time` at some moment between `asked` and `answered`.
    pub(crate) fn observe(&self, time: u64, asked: Instant, answered: Instant) {
        let micros = time.cast_signed() * 1000;
        let seen = Offsets {
            least: micros - self.micros_since_origin(answered),
            most: micros + 1000 - self.micros_since_origin(asked),
        };
        if self.is_in_step() && (seen.least..=seen.most).contains(&self.offset.load(Relaxed)) {
            return;
        }
        self.update(|state| state.observe(seen, asked, answered));
    }

    /// Follows a jump ahead without waiting, since other nodes go by that time already.
    #[cfg(feature = "redis")]
    pub(crate) fn follow_jump_ahead(&self) {
        self.update(|state| {
            let jump = state.ignored.filter(|jump| state.size_of(jump.offsets) > 0)?;
            Some(state.follow(jump.offsets, Instant::now()))
        });
    }

    fn update(&self, change: impl FnOnce(&mut State) -> Option<News>) {
        let mut state = self.state.lock();
        let news = change(&mut state);
        if let Some(offsets) = state.offsets {
            self.offset.store(offsets.least, Relaxed);
            self.is_in_step.store(state.ignored.is_none(), Relaxed);
        }
        drop(state);
        let name = &self.name;
        match news {
            Some(News::Jumped(size)) => tracing::warn!(
                "{name} has jumped {}; Tidegate keeps to the old time, unless the jump lasts a minute",
                in_words(size)
            ),
            Some(News::CameBack) => tracing::info!("{name} shows the old time again"),
            Some(News::Followed(size)) => {
                tracing::warn!(
                    "{name} is still {}, and Tidegate now takes that time for right",
                    in_words(size)
                );
            }
            None => {}
        }
    }

    fn micros_since_origin(&self, instant: Instant) -> i64 {
        let ahead = instant.duration_since(self.origin).as_micros() as i64;
        ahead - self.origin.duration_since(instant).as_micros() as i64
    }
}

impl State {
    fn observe(&mut self, seen: Offsets, asked: Instant, answered: Instant) -> Option<News> {
        // A reading from before the jump may arrive after one that has shown it.
        if self.ignored.is_some_and(|jump| asked < jump.noticed) {
            return None;
        }
        let known = self.offsets.get_or_insert(seen);
        if known.is_near(seen) {
            known.narrow(seen);
            return self.ignored.take().map(|_| News::CameBack);
        }
        match self.ignored.as_mut().filter(|jump| jump.offsets.is_near(seen)) {
            Some(jump) => {
                jump.offsets.narrow(seen);
                let IgnoredJump { offsets, noticed } = *jump;
                (answered >= noticed + IGNORED_FOR).then(|| self.follow(offsets, answered))
            }
            None => {
                self.ignored = Some(IgnoredJump { offsets: seen, noticed: answered });
                self.jumps.count += 1;
                Some(News::Jumped(self.size_of(seen)))
            }
        }
    }

    fn follow(&mut self, offsets: Offsets, now: Instant) -> News {
        let size = self.size_of(offsets);
        if size < 0 {
            self.jumps.set_back = Some(SetBack { followed: now, by: size.unsigned_abs() });
        }
        (self.offsets, self.ignored) = (Some(offsets), None);
        News::Followed(size)
    }

    /// By how many milliseconds `offsets` are ahead of those in use.
    fn size_of(&self, offsets: Offsets) -> i64 {
        self.offsets.map_or(0, |known| (offsets.least - known.least) / 1000)
    }
}

impl Offsets {
    fn is_near(self, other: Self) -> bool {
        let step = GREATEST_STEP.cast_signed() * 1000;
        other.least <= self.most + step && self.least <= other.most + step
    }

    /// Keeps the offsets that `seen` allows too or, if there are none, the nearest that it does allow.
    fn narrow(&mut self, seen: Self) {
        self.least = self.least.max(seen.least).min(seen.most);
        self.most = self.most.min(seen.most).max(seen.least);
    }
}

impl Jumps {
    /// What this clock and `other` have done together.
    pub(crate) fn and(self, other: Self) -> Self {
        Self {
            count: self.count + other.count,
            is_ignoring: self.is_ignoring || other.is_ignoring,
            set_back: self.set_back.max(other.set_back),
        }
    }
}

fn in_words(millis: i64) -> String {
    let length = SignedDuration::from_secs((millis.abs() + 500) / 1000);
    format!("{length:#} {}", if millis > 0 { "ahead" } else { "back" })
}

#[cfg(test)]
mod tests {
    use super::*;

    const START: u64 = 1_900_000_000_000;
    const HOUR: i64 = 3_600_000;

    /// Reads a clock that is off by `error`, so many `seconds` after the start. Returns by how much
    /// the steady time is then off.
    fn read(time: &SteadyTime, seconds: u64, error: i64) -> i64 {
        let instant = time.origin + Duration::from_secs(seconds);
        let truth = START + seconds * 1000;
        time.observe(truth.saturating_add_signed(error), instant, instant);
        time.at(instant).cast_signed() - truth.cast_signed()
    }

    fn started() -> SteadyTime {
        let time = SteadyTime::new("the clock".into(), 0);
        assert_eq!(read(&time, 0, 0), 0);
        time
    }

    #[test]
    fn a_jump_that_comes_back_changes_nothing() {
        for error in [40 * 24 * HOUR, -HOUR] {
            let time = started();
            assert_eq!([read(&time, 1, error), read(&time, 59, error)], [0, 0]);
            assert!(!time.is_in_step());
            assert_eq!([read(&time, 60, 0), read(&time, 200, 0)], [0, 0]);
            assert!(time.is_in_step());
            assert_eq!(time.jumps(), Jumps { count: 1, ..Jumps::default() });
        }
    }

    #[test]
    fn a_jump_that_lasts_a_minute_is_followed() {
        let time = started();
        assert_eq!([read(&time, 1, HOUR), read(&time, 61, HOUR)], [0, HOUR]);
        assert_eq!(time.jumps().set_back, None);
        assert_eq!([read(&time, 62, -HOUR), read(&time, 122, -HOUR)], [HOUR, -HOUR]);
        assert_eq!(time.jumps().set_back.unwrap().by.cast_signed(), 2 * HOUR);
    }

    #[test]
    fn a_small_step_and_a_slow_reading_are_no_jumps() {
        let time = SteadyTime::new("the clock".into(), 0);
        time.observe(START, time.origin, time.origin + Duration::from_secs(5));
        assert_eq!([read(&time, 6, 0), read(&time, 7, 400)], [0, 400]);
        time.observe(
            START + 8_400,
            time.origin + Duration::from_secs(8),
            time.origin + IGNORED_FOR,
        );
        assert_eq!(time.at(time.origin), START + 400);
        assert_eq!(time.jumps().count, 0);
    }
}
