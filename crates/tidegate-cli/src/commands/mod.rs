//! The command line.

mod bulk;
mod check;
mod explain;
mod flags;
mod init;
mod operate;
mod policy_file;
mod remote;
mod replay;
mod serve;
mod suggest;
mod tune;
mod wording;

use std::io;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand, ValueEnum};
use clap_complete::Shell;
use tidegate_server::config::Config;
use tracing_subscriber::filter::{LevelFilter, Targets};

use crate::demo::Demo;
use crate::logging::{Log, LogFormat};
use crate::output::print_line;
use policy_file::PolicyFile;
use replay::Replay;
use suggest::Suggest;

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

impl Cli {
    pub(crate) fn run(self) -> anyhow::Result<ExitCode> {
        let file = PolicyFile::new(self.config);
        match self.command {
            Command::Check(check) => return check.run(&file),
            Command::Operate(operate) => return runtime()?.block_on(operate.run(&file)),
            Command::Explain(explain) => runtime()?.block_on(explain.run(&file)),
            Command::Init => init::run(&file),
            Command::Replay(replay) => replay.run(&file),
            Command::Suggest(suggest) => suggest.run(),
            Command::Schema { of } => Ok(print_line(format_args!("{:#}", of.document()))?),
            Command::Completions { shell } => Ok(print_line(completions(shell))?),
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
            Self::Policy => Config::schema().into(),
            Self::Api => tidegate_server::api::document(),
            Self::Admin => tidegate_server::admin::document(),
        }
    }
}

fn completions(shell: Shell) -> String {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "tidegate", &mut script);
    String::from_utf8_lossy(&script).into()
}

/// Builds the async runtime. On one core it is single-threaded, since more threads only add
/// overhead.
fn runtime() -> io::Result<tokio::runtime::Runtime> {
    match std::thread::available_parallelism().map_or(1, usize::from) {
        1 => tokio::runtime::Builder::new_current_thread().enable_all().build(),
        _ => tokio::runtime::Builder::new_multi_thread().enable_all().build(),
    }
}
