//! The command line.

mod bulk;
mod check;
mod explain;
mod init;
mod operate;
mod remote;
pub(crate) mod serve;
mod tune;
pub(crate) mod wording;

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand, ValueEnum};
use clap_complete::Shell;
use serde::Serialize;
use tidegate::{Policy, PolicyError};
use tidegate_core::request::printable;
use tracing_subscriber::filter::{LevelFilter, Targets};

use crate::demo::Demo;
use crate::logging::{Log, LogFormat};
use crate::replay::Replay;
use crate::suggest::Suggest;

const DEFAULT_FILE: &str = "tidegate.toml";
pub(crate) const STARTER_POLICY: &str = include_str!("init.toml");

/// A rate limiter and abuse gate for websites and APIs.
#[derive(Parser)]
#[command(
    name = "tidegate",
    version,
    after_help = "\
Examples:
  tidegate demo
  tidegate serve --upstream http://127.0.0.1:3000 --limit 100/1m
  tidegate init && tidegate check && tidegate serve
  tidegate ban add 203.0.113.7 --for 30m --reason scraping"
)]
pub(crate) struct Cli {
    /// The policy file [default: tidegate.toml]
    #[arg(short, long, global = true, value_name = "FILE")]
    config: Option<PathBuf>,
    /// How to write the log, which goes to standard error
    #[arg(
        long,
        global = true,
        value_enum,
        default_value = "text",
        env = "TIDEGATE_LOG",
        value_name = "FORMAT",
        hide_short_help = true
    )]
    log: LogFormat,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run a sample site behind a real gate
    #[command(after_help = "\
Example:
  tidegate demo --play")]
    Demo(Demo),
    /// Write a short, commented policy file
    Init,
    /// Validate the policy, and say each rule in plain words
    #[command(after_help = "\
Example:
  tidegate check -c /etc/tidegate/tidegate.toml")]
    Check(check::Check),
    /// Run the listeners that the policy names, or one proxy from flags alone
    #[command(after_help = "\
Examples:
  tidegate serve -c /etc/tidegate/tidegate.toml
  tidegate serve --upstream http://127.0.0.1:3000 --limit 100/1m
  tidegate serve --upstream http://127.0.0.1:3000 --limit 100/1m --store redis://127.0.0.1 --prefix shop")]
    Serve(serve::Serve),
    /// Say which rules match a request, which count applies and why; charges nothing
    Explain(explain::Explain),
    /// Say what the policy would have done to the requests in access logs
    Replay(Replay),
    /// Write a policy from the traffic in access logs
    Suggest(Suggest),
    #[command(flatten)]
    Operate(operate::Operate),
    /// Print the JSON Schema of a policy file, or a listener's OpenAPI document
    #[command(after_help = "\
Example:
  tidegate schema > tidegate.schema.json")]
    Schema {
        #[arg(value_enum, default_value = "policy")]
        of: SchemaOf,
    },
    /// Print completions for a shell
    #[command(after_help = "\
Example:
  tidegate completions bash > ~/.local/share/bash-completion/completions/tidegate")]
    Completions { shell: Shell },
}

#[derive(Clone, Copy, ValueEnum)]
enum SchemaOf {
    Policy,
    Api,
    Admin,
}

/// The `-c` flag.
pub(crate) struct PolicyFile(Option<PathBuf>);

impl Cli {
    pub(crate) fn run(self) -> anyhow::Result<ExitCode> {
        let file = PolicyFile(self.config);
        match self.command {
            Command::Check(check) => return check.run(&file),
            Command::Operate(operate) => return runtime()?.block_on(operate.run(&file)),
            Command::Explain(explain) => runtime()?.block_on(explain.run(&file)),
            Command::Init => init::run(&file),
            Command::Replay(replay) => replay.run(&file),
            Command::Suggest(suggest) => suggest.run(),
            Command::Schema { of } => Ok(say(format_args!("{:#}", of.document()))?),
            Command::Completions { shell } => Ok(say(completions(shell))?),
            Command::Demo(demo) => runtime()?.block_on(demo.run()),
            Command::Serve(serve) => runtime()?.block_on(serve.run(&file)),
        }?;
        Ok(ExitCode::SUCCESS)
    }

    pub(crate) fn start_log(&self) -> io::Result<Log> {
        // The demo's own clients would scroll its instructions away.
        let is_playing = matches!(&self.command, Command::Demo(demo) if demo.play);
        let quiet = ["tidegate::refusals", "tidegate::bans"]
            .into_iter()
            .filter(|_| is_playing)
            .map(|target| (target, LevelFilter::OFF));
        let filter = Targets::new().with_default(LevelFilter::INFO).with_targets(quiet);
        Log::start(self.log, filter)
    }
}

impl SchemaOf {
    fn document(self) -> serde_json::Value {
        match self {
            Self::Policy => Policy::schema().into(),
            Self::Api => crate::api::spec::document(),
            Self::Admin => crate::admin::document(),
        }
    }
}

impl PolicyFile {
    /// Whether none is named, and there is none here.
    pub(crate) fn is_absent(&self) -> bool {
        self.0.is_none() && !self.path().exists()
    }

    pub(crate) fn path(&self) -> &Path {
        self.0.as_deref().unwrap_or(Path::new(DEFAULT_FILE))
    }

    fn load(&self) -> Result<Policy, PolicyError> {
        if self.is_absent() {
            let advice =
                "there is no such file here: write one with `tidegate init`, or name one with -c";
            return Err(PolicyError::new(Some(self.path()), advice));
        }
        tidegate::load_policy(self.path())
    }
}

/// Prints a line. A reader such as `head` may leave early, which is no error.
pub(crate) fn say(text: impl std::fmt::Display) -> io::Result<()> {
    match writeln!(io::stdout(), "{text}") {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        result => result,
    }
}

/// Prints a reply as JSON, or else in these lines. Clients choose some of their text, so nothing
/// in them can steer a terminal.
pub(crate) fn show<T: Serialize>(
    reply: &T,
    json: bool,
    lines: impl FnOnce(&T) -> Vec<String>,
) -> anyhow::Result<()> {
    match json {
        true => Ok(say(serde_json::to_string(reply)?)?),
        false => {
            Ok(say(lines(reply).iter().map(|line| printable(line)).collect::<Vec<_>>().join("\n"))?)
        }
    }
}

fn completions(shell: Shell) -> String {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "tidegate", &mut script);
    String::from_utf8_lossy(&script).into()
}

/// On one core, handing work between threads only costs.
fn runtime() -> io::Result<tokio::runtime::Runtime> {
    match std::thread::available_parallelism().map_or(1, usize::from) {
        1 => tokio::runtime::Builder::new_current_thread().enable_all().build(),
        _ => tokio::runtime::Builder::new_multi_thread().enable_all().build(),
    }
}
