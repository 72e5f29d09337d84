//! `tidegate suggest`: a policy from a log's traffic.

use clap::Args;
use tidegate_core::request::Range;

use super::flags::LogFlags;
use crate::output::print_line;

#[derive(Args)]
#[command(after_help = "\
Example:
  tidegate suggest /var/log/nginx/access.log* > tidegate.toml")]
pub(super) struct Suggest {
    #[command(flatten)]
    logs: LogFlags,
    /// Proxies whose X-Forwarded-For in the log is believed [default: private addresses]
    #[arg(long, value_name = "RANGE,...", value_delimiter = ',')]
    trusted_proxies: Vec<Range>,
    /// Report as JSON: the policy, and its replay
    #[arg(long)]
    json: bool,
}

impl Suggest {
    pub(super) fn run(self) -> anyhow::Result<()> {
        let suggestion = tidegate_replay::suggest(self.logs.into(), self.trusted_proxies)?;
        if self.json {
            print_line(serde_json::to_string(&suggestion)?)?;
        } else {
            print_line(suggestion.policy.trim_end())?;
        }
        Ok(())
    }
}
