//! `tidegate suggest`: a policy from a log's traffic.

mod addresses;
mod advice;
mod traffic;

use std::io;

use anyhow::Context;
use clap::Args;
use serde_json::json;
use tidegate_core::policy::Need;
use tidegate_core::request::Range;

use crate::commands::say;
use crate::logs::{LogFlags, Wants};
use crate::replay::{Named, replay};
use addresses::Addresses;
use advice::Advice;
use traffic::Traffic;

#[derive(Args)]
#[command(after_help = "\
Example:
  tidegate suggest /var/log/nginx/access.log* > tidegate.toml")]
pub(crate) struct Suggest {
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
    pub(crate) fn run(mut self) -> anyhow::Result<()> {
        // The logs are read twice, and a pipe can be read only once.
        let mut copies = Vec::new();
        for log in self.logs.logs.iter_mut().filter(|log| {
            *log == "-" || log.metadata().is_ok_and(|file| !file.is_file() && !file.is_dir())
        }) {
            let copy = || {
                let mut copy = tempfile::Builder::new().prefix("piped-").tempfile()?;
                if *log == *"-" {
                    io::copy(&mut io::stdin(), &mut copy)
                } else {
                    io::copy(&mut std::fs::File::open(&*log)?, &mut copy)
                }?;
                io::Result::Ok(copy)
            };
            copies.push(copy().context("cannot keep a piped log in a temporary file")?);
            *log = copies[copies.len() - 1].path().into();
        }

        let forwarded = Need::Header("x-forwarded-for".into());
        let wants = Wants::new([forwarded.clone()]);
        let (mut addresses, mut traffic) =
            (Addresses::new(self.trusted_proxies), Traffic::default());
        self.logs.read(&wants, |entry, _| {
            if let Some(peer) = entry.peer {
                let [method, target] = [Need::Method, Need::Target]
                    .map(|need| entry.text(&wants, &need).unwrap_or_default());
                let client = addresses.client(peer, entry.text(&wants, &forwarded).as_deref());
                traffic.add(entry.time, client, &method, &target, entry.status);
            }
            Ok(())
        })?;

        let advice = Advice::new(traffic.finish(), &addresses)
            .context("no request in the log has a client address")?;
        let policy = tidegate::parse_policy(&advice.policy(None))?;
        let summary =
            replay(&self.logs, Named("the suggested policy".into(), policy), None, |_, _| Ok(()))?;
        let policy = advice.policy(Some(&summary));
        Ok(if self.json {
            say(json!({ "policy": policy, "warnings": advice.warnings, "replay": summary }))
        } else {
            say(policy.trim_end())
        }?)
    }
}
