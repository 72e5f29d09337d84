//! Access logs, read as one stream of requests in time order.

mod common;
mod entry;
mod fields;
mod gate;
mod json;
mod line_error;
mod lines;
mod parser;
mod reader;
mod report;
mod scan;
mod sorter;
mod template;
mod text;
mod time;

pub(crate) use entry::{Entry, HAS_PASSWORD, WantedFields};
pub(crate) use gate::Handling;
pub use reader::Logs;
pub(crate) use report::ReadReport;
pub(crate) use scan::lossy;
