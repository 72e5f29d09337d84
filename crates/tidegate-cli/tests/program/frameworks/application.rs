//! Runs the applications in `tests/frameworks/`, whose README lists their routes.

use std::fs::{self, File};
use std::net::SocketAddr;
use std::path::Path;
use std::process::Command;

use tempfile::TempDir;
use tidegate_testkit::{Process, free_port};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Framework {
    Django,
    Express,
    Laravel,
    Rails,
}

/// A running application. It stops when dropped.
pub(crate) struct Application {
    pub(super) framework: Framework,
    pub address: SocketAddr,
    server: Process,
    _scratch: TempDir,
}

impl Application {
    pub(super) fn start(framework: Framework) -> Self {
        Self::with_options(framework, "")
    }

    /// The Django application, with further `options` for gunicorn.
    pub(crate) fn gunicorn(options: &str) -> Self {
        Self::with_options(Framework::Django, options)
    }

    fn with_options(framework: Framework, options: &str) -> Self {
        let port = free_port();
        let address = SocketAddr::from(([127, 0, 0, 1], port));
        let (folder, program, arguments) = match framework {
            Framework::Django => (
                "django",
                "gunicorn",
                format!("--bind {address} --workers 1 --preload --no-control-socket wsgi"),
            ),
            Framework::Express => ("express", "node", format!("app.mjs {port}")),
            Framework::Laravel => ("laravel", "php", format!("-S {address} index.php")),
            Framework::Rails => {
                ("rails", "puma", format!("--bind tcp://{address} --environment production"))
            }
        };

        let scratch = TempDir::new().unwrap();
        let log_path = scratch.path().join("log");
        let log = File::create(&log_path).unwrap();
        let mut command = Command::new(program);
        command
            .args(options.split_whitespace().chain(arguments.split(' ')))
            .current_dir(
                Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/frameworks").join(folder),
            )
            .env("PYTHONDONTWRITEBYTECODE", "1")
            .env("TMPDIR", scratch.path())
            .stdout(log.try_clone().unwrap())
            .stderr(log);
        let mut server = Process::spawn(&mut command);
        assert!(server.wait_for_port(port), "{}", fs::read_to_string(log_path).unwrap());
        Self { framework, address, server, _scratch: scratch }
    }
}

/// Killing gunicorn would leave its worker running, so it is asked to stop.
impl Drop for Application {
    fn drop(&mut self) {
        if self.framework == Framework::Django && self.server.exit().is_none() {
            self.server.signal("TERM");
            let _ = self.server.0.wait();
        }
    }
}
