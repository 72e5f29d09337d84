//! Replays access logs through a Tidegate policy, and suggests a policy from their traffic.
//!
//! ```no_run
//! use tidegate_replay::{Logs, NamedPolicy, replay, text_report};
//!
//! let logs = Logs { files: vec!["access.log".into()], log_format: None, late_allowance: "1h".parse()? };
//! let policy = NamedPolicy { name: "proposed".into(), policy: tidegate::load_policy("proposed.toml")? };
//! let summary = replay(&logs, policy, None, |_| Ok(()))?;
//! println!("{}", text_report(&summary).join("\n"));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod error;
mod logs;
mod replay;
mod suggest;
mod wording;

pub use error::{Error, LogFormatError};
pub use logs::Logs;
pub use replay::{
    NamedPolicy, ReplayedRequest, Summary, caveats, html_report, is_html_report, replay,
    text_report,
};
pub use suggest::{Suggestion, suggest};
