//! A `tidegate` process.

use std::fs::{self, File};
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};

use tempfile::TempDir;
use tidegate_testkit::{Process, eventually};

use crate::client::get;

const PROGRAM: &str = env!("CARGO_BIN_EXE_tidegate");

pub(crate) struct Gate {
    pub process: Process,
    pub folder: TempDir,
    /// The executable that serves, and that runs the operator's commands.
    program: PathBuf,
}

/// The program, in `folder`.
pub(crate) fn tidegate(folder: &Path, arguments: &[&str]) -> Command {
    command(Path::new(PROGRAM), folder, arguments)
}

fn command(program: &Path, folder: &Path, arguments: &[&str]) -> Command {
    let mut command = Command::new(program);
    command.args(arguments).current_dir(folder);
    command
}

/// A new folder with these files.
pub(crate) fn folder(files: &[(&str, &str)]) -> TempDir {
    let folder = TempDir::new().unwrap();
    for (name, text) in files {
        fs::write(folder.path().join(name), text).unwrap();
    }
    folder
}

/// The exit code, and all that was printed.
pub(crate) fn run(folder: &Path, arguments: &[&str]) -> (i32, String) {
    run_to_end(tidegate(folder, arguments))
}

fn run_to_end(mut command: Command) -> (i32, String) {
    let Output { status, stdout, stderr } = command.output().unwrap();
    (status.code().unwrap(), String::from_utf8([stdout, stderr].concat()).unwrap())
}

impl Gate {
    pub(crate) fn serve(policy: &str) -> Self {
        Self::start(folder(&[("tidegate.toml", policy)]), &["serve"], &[])
    }

    /// Serves `policy` with another build of the program.
    pub(crate) fn serve_with(program: PathBuf, policy: &str) -> Self {
        Self::start_program(program, folder(&[("tidegate.toml", policy)]), &["serve"], &[])
    }

    /// A proxy for `upstream`. The policy goes on in the `[proxy]` table.
    pub(crate) fn before(upstream: SocketAddr, policy: &str) -> Self {
        Self::serve(&format!("[proxy]\nlisten = 0\nupstream = 'http://{upstream}'\n{policy}"))
    }

    /// The same as [`before`](Self::before), in a process that may have so many files open.
    pub(crate) fn with_open_files(count: usize, upstream: SocketAddr, policy: &str) -> Self {
        let policy = format!("[proxy]\nlisten = 0\nupstream = 'http://{upstream}'\n{policy}");
        let arguments = [&format!("--nofile={count}"), PROGRAM, "serve"];
        let gate = Self::start_program(
            "prlimit".into(),
            folder(&[("tidegate.toml", &policy)]),
            &arguments,
            &[],
        );
        Self { program: PROGRAM.into(), ..gate }
    }

    pub(crate) fn with_flags(arguments: &[&str]) -> Self {
        Self::start(folder(&[]), arguments, &[])
    }

    pub(crate) fn start(folder: TempDir, arguments: &[&str], environment: &[(&str, &str)]) -> Self {
        Self::start_program(PROGRAM.into(), folder, arguments, environment)
    }

    fn start_program(
        program: PathBuf,
        folder: TempDir,
        arguments: &[&str],
        environment: &[(&str, &str)],
    ) -> Self {
        let log = File::create(folder.path().join("log")).unwrap();
        let mut command = command(&program, folder.path(), arguments);
        command.envs(environment.iter().copied()).stdout(log.try_clone().unwrap()).stderr(log);
        let mut gate = Self { process: Process::spawn(&mut command), folder, program };
        eventually("the gate is ready", || {
            gate.process.exit().is_some() || gate.log().contains("ready")
        });
        assert!(gate.process.exit().is_none(), "{}", gate.log());
        gate
    }

    pub(crate) fn log(&self) -> String {
        fs::read_to_string(self.folder.path().join("log")).unwrap()
    }

    pub(crate) fn proxy(&self) -> SocketAddr {
        self.listener("proxy")
    }

    pub(crate) fn api(&self) -> SocketAddr {
        self.listener("api")
    }

    /// Runs an operator's command as the owner of the gate's folder.
    pub(crate) fn operate(&self, arguments: &[&str]) -> (i32, String) {
        let admin = self.listener("admin").to_string();
        let arguments = [arguments, &["--admin", &admin]].concat();
        run_to_end(command(&self.program, self.folder.path(), &arguments))
    }

    /// The same, for the JSON of a command that succeeds.
    #[track_caller]
    pub(crate) fn ask(&self, arguments: &[&str]) -> serde_json::Value {
        let (code, said) = self.operate(&[arguments, &["--json"]].concat());
        assert_eq!(code, 0, "{said}");
        serde_json::from_str(&said).unwrap()
    }

    /// The warnings that `status` shows, as one text.
    pub(crate) fn warnings(&self) -> String {
        self.ask(&["status"])["warnings"].to_string()
    }

    /// The value of a metric such as `connections{listener="proxy"}`, from the metrics listener.
    pub(crate) async fn metric(&self, series: &str) -> usize {
        let text = get(self.listener("metrics"), "/metrics").await.text;
        let value = text.lines().find_map(|line| line.strip_prefix(&format!("tidegate_{series} ")));
        value.unwrap_or_else(|| panic!("no {series} in {text}")).parse().unwrap()
    }

    /// Ends the process with a signal, and starts another in its folder.
    pub(crate) fn restart(mut self, signal: &str) -> Self {
        self.process.signal(signal);
        eventually("the gate ends", || self.process.exit().is_some());
        Self::start_program(self.program, self.folder, &["serve"], &[])
    }

    pub(crate) fn listener(&self, name: &str) -> SocketAddr {
        let log = self.log();
        let url = log.split_once(&format!("{name} listening on ")).expect("such a listener").1;
        url.split_once("://").unwrap().1.split([',', '\n']).next().unwrap().parse().unwrap()
    }
}
