//! Works out what a policy would have done to the requests in access logs.

mod html;
mod request;
mod run;
mod runner;
mod summary;
mod tables;
mod tally;
mod text;
mod timeline;

pub use html::{html_report, is_html_report};
pub use run::{ReplayedRequest, replay};
pub use runner::NamedPolicy;
pub use summary::Summary;
pub use text::{caveats, text_report};
