//! Programs that follow the manual and the rustdoc examples of version 0.1.0.
//!
//! Users have written such programs, so they must go on compiling and passing. If a change breaks
//! one of these tests, mend the library and leave the test as it is. They use no name that version
//! 0.1.0 lacks, and they pass on that version too.

mod layer;
mod limiter;
mod operating;
mod settling;

type Outcome = Result<(), Box<dyn std::error::Error>>;

const PER_USER: &str = "rule = [{ name = 'per-user', key = 'attr.user', limit = '3/1m' }]";
