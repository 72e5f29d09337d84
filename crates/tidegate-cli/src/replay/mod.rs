//! `tidegate replay`: what a policy would have done to the requests in a log.

mod html;
mod player;
mod summary;
mod tally;
mod text;
mod timeline;

use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use anyhow::Context;
use clap::Args;
use serde::Serialize;
use tidegate::{Policy, Verdict};

use crate::commands::{PolicyFile, STARTER_POLICY, say, show};
use crate::logs::{Entry, LogFlags};
use player::{Played, Player, Scratch};
pub(crate) use summary::Summary;
use tally::{Changes, Tally};
pub(crate) use text::{counted, grouped};

/// They bear on no decision, and may name secrets and files that this machine lacks.
const UNUSED_TABLES: [&str; 8] =
    ["store", "proxy", "api", "envoy", "admin", "metrics", "webhook", "shutdown"];

#[derive(Args)]
#[command(after_help = "\
It reads the common and combined formats, the logs of Caddy, Traefik, Envoy and AWS ALB, and JSON Lines.

Examples:
  tidegate replay /var/log/nginx/access.log* --html report.html
  tidegate replay access.log -c proposed.toml --against tidegate.toml")]
pub(crate) struct Replay {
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

/// A policy, and what to call it.
pub(crate) struct Named(pub String, pub Policy);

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
    pub(crate) fn run(self, file: &PolicyFile) -> anyhow::Result<()> {
        let policy = match file.is_absent() {
            true => Named(
                "the starter policy, since there is no tidegate.toml here".into(),
                tidegate::parse_policy(STARTER_POLICY)?,
            ),
            false => load(file.path())?,
        };
        let other = self.against.as_deref().map(load).transpose()?;
        if let Some(page) = &self.html {
            html::check_replaceable(page)?;
        }

        let mut output = BufWriter::new(io::stdout().lock());
        let print = |entry: &Entry<'_>, played: &Played| {
            if self.decisions { self.print(entry, played, &mut output) } else { Ok(()) }
        };
        let summary = match replay(&self.logs, policy, other, print)
            .and_then(|summary| Ok(output.flush().map(|()| summary)?))
        {
            Err(error)
                if error
                    .downcast_ref::<io::Error>()
                    .is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe) =>
            {
                return Ok(());
            }
            summary => summary?,
        };
        if self.decisions {
            text::cautions(&summary).iter().for_each(|line| eprintln!("{line}"));
        } else {
            show(&summary, self.json, text::report)?;
        }
        let Some(page) = &self.html else { return Ok(()) };
        // A long replay leaves time for another file to appear there.
        html::check_replaceable(page)?;
        std::fs::write(page, html::report(&summary))
            .with_context(|| format!("cannot write {}", page.display()))?;
        Ok(if self.json || self.decisions {
            Ok(())
        } else {
            say(format!("\nWrote {}.", page.display()))
        }?)
    }

    fn print(&self, entry: &Entry<'_>, played: &Played, output: &mut impl Write) -> io::Result<()> {
        let logs = &self.logs.logs;
        let file = (logs.len() > 1).then(|| logs[usize::from(entry.file)].display().to_string());
        let reply = played.verdict.as_ref().map_or_else(
            |error| Reply::Error { allowed: false, error: error.to_string() },
            Reply::Verdict,
        );
        serde_json::to_writer(&mut *output, &Decided { file, line: entry.line, reply })?;
        output.write_all(b"\n")
    }
}

pub(crate) fn replay(
    logs: &LogFlags,
    policy: Named,
    other: Option<Named>,
    mut each: impl FnMut(&Entry<'_>, &Played) -> io::Result<()>,
) -> anyhow::Result<Summary> {
    let wants = player::wants([&policy].into_iter().chain(&other).map(|named| &named.1));
    let (mut scratch, mut tally) = (Scratch::default(), Tally::default());
    let (mut player, mut other) =
        (Player::new(policy), other.map(|other| (Player::new(other), Changes::default())));
    let (reading, lacking) = logs.read(&wants, |entry, told| {
        scratch.describe(entry, &wants, |request, past| {
            let played = player.play(request, past, || wants.untold(told))?;
            tally.add(entry, &wants, &played);
            if let Some((other, changes)) = &mut other {
                changes.add(
                    entry,
                    &wants,
                    &played,
                    &other.play(request, past, || wants.untold(told))?,
                );
            }
            Ok(each(entry, &played)?)
        })
    })?;
    Ok(Summary::new(player, tally, other, reading, &lacking, scratch.forwarded))
}

fn load(file: &Path) -> anyhow::Result<Named> {
    Ok(Named(
        file.display().to_string(),
        tidegate::load_some(file, |table| !UNUSED_TABLES.contains(&table))?,
    ))
}
