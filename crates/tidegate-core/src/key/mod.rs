//! Keys, which say whose counter a request is charged to, and subjects, which say whom a record is
//! on.

mod error;
mod given;
pub(crate) mod masked;
mod source;
mod spec;
mod subject;
mod value;
pub(crate) mod written;

pub use error::KeyError;

pub use spec::KeySpec;
pub(crate) use spec::Normalize;
pub use subject::Subject;
pub use value::Key;
