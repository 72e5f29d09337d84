//! Seeded damage to valid inputs. `FUZZ_SCALE` multiplies the number of cases, and changes the seed.

use std::panic::{AssertUnwindSafe, catch_unwind};

use fastrand::Rng;

/// Parted by spaces.
const HAZARDS: &str = "0 -1 1e999 NaN 0.0000001 255 256 65536 4294967296 999999999999 \
    9223372036854775807 18446744073709551615 18446744073709551616 9999-12-31 0000-01-01 24:00 366d \
    \0 \n \r \t \" ' \\ \\x \\u \\ud800 % %2f %2e %00 %ff %c3 %25 / // /../ * ** . , ; : :: = & ? # $ ${ @ - + _ \
    [ ] [] { } é İ ß … 中 \u{a0} \u{feff} \u{202e} ｌ 😀";

/// The `seeds` in turn, each damaged in up to four places.
pub fn mutants<'s>(seeds: &'s [&str], cases: usize) -> impl Iterator<Item = Vec<u8>> + 's {
    let scale = std::env::var("FUZZ_SCALE").map_or(1, |scale| scale.parse().unwrap());
    let (mut random, hazards) =
        (Rng::with_seed(scale as u64), HAZARDS.split(' ').collect::<Vec<_>>());
    seeds.iter().cycle().take(cases * scale).map(move |seed| {
        let mut bytes = seed.as_bytes().to_vec();
        for _ in 0..random.choice([1, 1, 1, 2, 2, 4]).unwrap() {
            let start = random.usize(..=bytes.len());
            let word =
                bytes[start..].iter().take_while(|byte| byte.is_ascii_alphanumeric()).count();
            let end = (start + random.choice([0, 0, 1, word, word, 12]).unwrap()).min(bytes.len());
            let other = random.choice(seeds).unwrap().as_bytes();
            let piece = match random.u8(..8) {
                0 => Vec::new(),
                1 => vec![random.u8(..)],
                2 => bytes[start..end].repeat(random.usize(2..200)),
                3 => other
                    .iter()
                    .skip(random.usize(..=other.len()))
                    .take(random.usize(..30))
                    .copied()
                    .collect(),
                _ => random.choice(&hazards).unwrap().as_bytes().to_vec(),
            };
            bytes.splice(start..end, piece);
        }
        bytes
    })
}

/// Fails with the input if `takes` panics, or if it does not take some mutants and turn others down.
pub fn fuzz(seeds: &[&str], cases: usize, mut takes: impl FnMut(&[u8]) -> bool) {
    assert!(seeds.iter().all(|seed| takes(seed.as_bytes())), "the seeds are valid");
    let mut seen = [false; 2];
    for bytes in mutants(seeds, cases) {
        let taken = catch_unwind(AssertUnwindSafe(|| takes(&bytes)));
        seen[usize::from(taken.unwrap_or_else(|_| panic!("on {}", bytes.escape_ascii())))] = true;
    }
    assert_eq!(seen, [true; 2], "some mutants are turned down, and some are taken");
}
