//! `tidegate replay`: what a policy would have done to the requests in a log.

use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use clap::Args;
use serde::Serialize;
use tidegate::Verdict;
use tidegate_core::config::SERVER_TABLES;
use tidegate_replay::{
    Error, Logs, NamedPolicy, ReplayedRequest, caveats, html_report, is_html_report, replay,
    text_report,
};
use tidegate_server::config::Config;

use super::flags::LogFlags;
use super::init::STARTER_POLICY;
use super::policy_file::PolicyFile;
use crate::output::{print_line, print_reply};

#[derive(Args)]
#[command(after_help = "\
It reads the common and combined formats, the logs of Caddy, Traefik, Envoy and AWS ALB, and JSON Lines.

Examples:
  tidegate replay /var/log/nginx/access.log* --html report.html
  tidegate replay access.log -c proposed.toml --against tidegate.toml")]
pub(super) struct Replay {
    #[command(flatten)]
    logs: LogFlags,
    /// The policy to compare with: says whom yours refuses and that one admits, and the reverse
    #[arg(long, value_name = "OTHER.toml")]
    against: Option<PathBuf>,
    /// Also write the report as one HTML file, with charts
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    /// Report as JSON
    #[arg(long)]
    json: bool,
    /// Print the decision on each request instead, as JSON Lines
    #[arg(long, conflicts_with = "json")]
    decisions: bool,
}

/// One line of the output of `--decisions`.
#[derive(Serialize)]
struct Decided<'d> {
    #[serde(skip_serializing_if = "Option::is_none")]
    file: Option<String>,
    line: u64,
    #[serde(flatten)]
    reply: Reply<'d>,
}

#[derive(Serialize)]
#[serde(untagged)]
enum Reply<'d> {
    Verdict(&'d Verdict),
    Error { allowed: bool, error: String },
}

impl Replay {
    pub(super) fn run(self, file: &PolicyFile) -> anyhow::Result<()> {
        let policy = if file.is_absent() {
            NamedPolicy {
                name: "the starter policy, since there is no tidegate.toml here".into(),
                policy: tidegate::parse_policy(STARTER_POLICY)?,
            }
        } else {
            load(file.path())?
        };
        let other = self.against.as_deref().map(load).transpose()?;
        if let Some(page) = &self.html {
            check_replaceable(page)?;
        }

        let logs = Logs::from(self.logs);
        let mut output = BufWriter::new(io::stdout().lock());
        let result = replay(&logs, policy, other, |request| {
            if self.decisions { print_decision(&logs, &request, &mut output) } else { Ok(()) }
        });
        let flushed =
            result.and_then(|summary| output.flush().map(|()| summary).map_err(Error::Output));
        let summary = match flushed {
            Err(Error::Output(error)) if error.kind() == io::ErrorKind::BrokenPipe => return Ok(()),
            summary => summary?,
        };
        if self.decisions {
            for line in caveats(&summary) {
                eprintln!("{line}");
            }
        } else {
            print_reply(&summary, self.json, text_report)?;
        }
        let Some(page) = &self.html else { return Ok(()) };
        // Check again, since another file may have appeared there during a long replay.
        check_replaceable(page)?;
        std::fs::write(page, html_report(&summary))
            .with_context(|| format!("cannot write {}", page.display()))?;
        if !self.json && !self.decisions {
            print_line(format!("\nWrote {}.", page.display()))?;
        }
        Ok(())
    }
}

fn print_decision(
    logs: &Logs,
    request: &ReplayedRequest<'_>,
    output: &mut impl Write,
) -> io::Result<()> {
    let file = (logs.files.len() > 1).then(|| logs.files[request.file_index].display().to_string());
    let reply = match request.verdict {
        Ok(verdict) => Reply::Verdict(verdict),
        Err(error) => Reply::Error { allowed: false, error: error.to_string() },
    };
    serde_json::to_writer(&mut *output, &Decided { file, line: request.line, reply })?;
    output.write_all(b"\n")
}

/// Fails if writing to `page` would overwrite a file that is not an earlier report.
fn check_replaceable(page: &Path) -> anyhow::Result<()> {
    ensure!(
        !page.is_file() || is_html_report(page),
        "--html takes the file to write, and {} is there already and is not a report, so it is left as it is",
        page.display()
    );
    Ok(())
}

fn load(file: &Path) -> anyhow::Result<NamedPolicy> {
    // A replay has its own store and no listeners, so their variables need not be set.
    let is_used = |table: &str| table != "store" && !SERVER_TABLES.contains(&table);
    let policy = Config::load_tables(file, is_used)?.policy;
    Ok(NamedPolicy { name: file.display().to_string(), policy })
}
