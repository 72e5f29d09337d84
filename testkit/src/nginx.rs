//! An nginx server.

use std::process::Command;

use tempfile::TempDir;

use crate::process::Process;

/// One nginx process, with no master, so that killing it leaves nothing.
pub struct Nginx {
    /// The server.
    pub process: Process,
    /// Its port.
    pub port: u16,
    _folder: TempDir,
}

impl Nginx {
    /// Starts one with these directives in its `http` block and its one `server` block.
    pub fn start(http: &str, server: &str) -> Self {
        Self::with_files(http, server, &[])
    }

    /// Starts one like [`Nginx::start`], with these files (name and text) for `include` to find.
    pub fn with_files(http: &str, server: &str, files: &[(&str, &str)]) -> Self {
        Self::listening("", http, server, files)
    }

    /// Starts one like [`Nginx::with_files`], with these `options` in its `listen` directive.
    pub fn listening(options: &str, http: &str, server: &str, files: &[(&str, &str)]) -> Self {
        let folder = TempDir::new().unwrap();
        for (name, text) in files {
            std::fs::write(folder.path().join(name), text).unwrap();
        }
        let temporary = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
            .map(|kind| format!("{kind}_temp_path {kind};"))
            .concat();
        let (process, port) = Process::serve(|port| {
            let config = format!(
                "daemon off; master_process off; pid nginx.pid; error_log stderr crit;
                 events {{ worker_connections 4096; }}
                 http {{ access_log off; keepalive_requests 1000000000; {temporary} {http}
                         server {{ listen 127.0.0.1:{port} {options}; {server} }} }}"
            );
            std::fs::write(folder.path().join("nginx.conf"), config).unwrap();
            let mut command = Command::new("nginx");
            command.args(["-e", "stderr", "-c", "nginx.conf", "-p"]).arg(folder.path());
            command
        });
        Self { process, port, _folder: folder }
    }
}
