//! The flags that several commands share.

use std::path::PathBuf;

use clap::Args;
use tidegate_core::units::Span;
use tidegate_replay::Logs;
use tidegate_server::admin::messages::ListQuery;

#[derive(Args)]
pub(super) struct LogFlags {
    /// Access logs, plain or gzip, in any order; - is standard input
    #[arg(value_name = "LOG", required = true)]
    logs: Vec<PathBuf>,
    /// For an nginx format of your own: its log_format string, or @FILE with the directive
    #[arg(long, value_name = "FORMAT")]
    log_format: Option<String>,
    /// How far out of order a line may be, and still be put in its place
    #[arg(long, value_name = "TIME", default_value = "1h")]
    late_allowance: Span,
}

#[derive(Args)]
pub(super) struct ReasonFlag {
    /// Why, for the audit trail
    #[arg(long, default_value = "", hide_default_value = true)]
    pub reason: String,
}

#[derive(Args)]
pub(super) struct PageFlags {
    /// How many to show, up to 1000
    #[arg(long, value_name = "N", default_value_t = 100, value_parser = clap::value_parser!(u16).range(1..=1000))]
    limit: u16,
    /// Where to go on from, as the page before says
    #[arg(long, value_name = "PLACE")]
    after: Option<String>,
    /// Show only those that contain this text
    #[arg(long, value_name = "TEXT")]
    search: Option<String>,
}

impl From<LogFlags> for Logs {
    fn from(flags: LogFlags) -> Self {
        Self {
            files: flags.logs,
            log_format: flags.log_format,
            late_allowance: flags.late_allowance,
        }
    }
}

impl From<PageFlags> for ListQuery {
    fn from(page: PageFlags) -> Self {
        Self {
            after: page.after,
            q: page.search,
            limit: Some(page.limit.into()),
            ..Self::default()
        }
    }
}
