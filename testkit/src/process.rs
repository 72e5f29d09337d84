//! Child processes and ports.

use std::net::{TcpListener, TcpStream};
use std::process::{Child, Command, ExitStatus};
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::{Duration, Instant};

/// A child process that is killed when dropped.
pub struct Process(pub Child);

/// A loopback port that was free a moment ago.
///
/// Each is given once, from below the range that the system picks from. One of those could go to
/// another test's server or connection before its own server starts, or while that is killed.
pub fn free_port() -> u16 {
    const FIRST: u32 = 10_000;
    const COUNT: u32 = 22_000;
    static TAKEN: AtomicU32 = AtomicU32::new(0);
    // Test programs that run at once start far apart.
    let start = std::process::id() % COUNT * 4_999;
    (0..COUNT)
        .map(|_| (FIRST + (start + TAKEN.fetch_add(1, Relaxed)) % COUNT) as u16)
        .find(|port| TcpListener::bind(("127.0.0.1", *port)).is_ok())
        .expect("a loopback port is free")
}

/// Waits for something that another process does.
#[track_caller]
pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < Duration::from_secs(30), "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(5));
    }
}

impl Process {
    /// Starts `command`.
    pub fn spawn(command: &mut Command) -> Self {
        let program = command.get_program().to_owned();
        let child = command.spawn();
        Self(child.unwrap_or_else(|error| {
            panic!("cannot run {program:?} (scripts/test installs it): {error}")
        }))
    }

    /// Starts a server on a free port, and on another if something else takes that one first.
    pub fn serve(mut command: impl FnMut(u16) -> Command) -> (Self, u16) {
        for _ in 0..5 {
            let port = free_port();
            let mut process = Self::spawn(&mut command(port));
            if process.wait_for_port(port) {
                return (process, port);
            }
        }
        panic!("{:?} does not start", command(0));
    }

    /// Waits until `port` takes connections. False if the process ends instead.
    pub fn wait_for_port(&mut self, port: u16) -> bool {
        eventually("a server listens", || {
            self.exit().is_some() || TcpStream::connect(("127.0.0.1", port)).is_ok()
        });
        self.exit().is_none()
    }

    /// Sends a signal, such as `TERM` or `STOP`.
    pub fn signal(&self, name: &str) {
        let kill = format!("kill -{name} {}", self.0.id());
        assert!(Command::new("sh").args(["-c", &kill]).status().unwrap().success());
    }

    /// The most memory that the process has had resident at one time, in bytes.
    pub fn peak_memory(&self) -> usize {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.0.id())).unwrap();
        let kibibytes = status.split_once("VmHWM:").unwrap().1.split_whitespace().next().unwrap();
        kibibytes.parse::<usize>().unwrap() << 10
    }

    /// How the process ended, if it has.
    pub fn exit(&mut self) -> Option<ExitStatus> {
        self.0.try_wait().unwrap()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        // It may have ended already.
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}
