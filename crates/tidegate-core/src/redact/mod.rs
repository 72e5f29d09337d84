//! Copies of a request and its response that have no secrets in them, for an access log.
//!
//! The policy decides such a copy as it decided the original. A value that a key reads becomes a
//! pseudonym, which is the same for all of its spellings. A value that a condition lists stays,
//! unless it may be a secret: it then becomes a short tag. Other values are left out.

mod request;
mod response;
mod value;

pub use request::{RedactedHead, Redactor};
pub use response::response_headers;
pub use value::restore_listed_secrets;
