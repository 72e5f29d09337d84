//! What HTTP front ends share: Tidegate's own responses, and reading a body within limits.

mod answer;
mod error_pages;
mod read;
mod rejection;
mod wording;

pub(crate) use answer::status_of;
pub use answer::{Audience, HTML, JSON, whole};
pub use read::{BodyLimits, BodyMemory, read_body};
pub use rejection::Rejection;
pub use wording::{Language, page, wait_in_words};
