//! The proxy's access log: a line of JSON for each request, which `replay` reads.

mod entry;
mod json_line;
mod output;
mod queue;

pub(crate) use entry::{Entry, LoggedBody};
pub use output::AccessLogError;
pub(crate) use output::check_folder;
pub(crate) use queue::AccessLog;
