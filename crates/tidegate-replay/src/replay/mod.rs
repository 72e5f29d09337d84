//! Works out what a policy would have done to the requests in access logs.

mod html;
mod player;
mod request;
mod run;
mod summary;
mod tables;
mod tally;
mod text;
mod timeline;

pub use html::{html_report, is_html_report};
pub use player::NamedPolicy;
pub use run::{ReplayedRequest, replay};
pub use summary::Summary;
pub use text::{cautions, text_report};
