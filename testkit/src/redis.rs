//! A Redis server. `REDIS_SERVER` names another program than `redis-server`, such as Valkey's.

use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use redis::FromRedisValue;
use tempfile::TempDir;

use crate::process::{Process, eventually, free_port};

/// An empty Redis that keeps nothing on disk.
pub struct Redis {
    /// The server.
    pub process: Process,
    /// Its port.
    pub port: u16,
    folder: TempDir,
}

impl Redis {
    /// Starts one.
    pub fn start() -> Self {
        Self::start_with(&[])
    }

    /// Starts one with further options.
    pub fn start_with(options: &[&str]) -> Self {
        let folder = TempDir::new().unwrap();
        let (process, port) = Process::serve(|port| command(port, &folder, options));
        Self { process, port, folder }
    }

    /// Starts one with further environment variables.
    pub fn start_in(environment: &[(&str, &str)]) -> Self {
        let folder = TempDir::new().unwrap();
        let (process, port) = Process::serve(|port| {
            let mut server = command(port, &folder, &[]);
            server.envs(environment.iter().copied());
            server
        });
        Self { process, port, folder }
    }

    /// Starts a cluster of one node that has every slot, and waits until it serves.
    pub fn start_with_all_slots(options: &[&str]) -> Self {
        let bus = free_port().to_string();
        let cluster = [
            "--cluster-enabled",
            "yes",
            "--cluster-port",
            &bus,
            "--cluster-announce-ip",
            "127.0.0.1",
        ];
        let redis = Self::start_with(&[&cluster, options].concat());
        redis.query::<()>(&["CLUSTER", "ADDSLOTSRANGE", "0", "16383"]);
        eventually("the cluster serves", || {
            redis.query::<String>(&["CLUSTER", "INFO"]).contains("cluster_state:ok")
        });
        redis
    }

    /// Starts one that can be stopped with `SIGSTOP`, and stays stopped until the test resumes it.
    ///
    /// When the shell that started the tests exits, the kernel resumes every stopped process in
    /// their process group. So this server has a group of its own. Ctrl-C does not reach that
    /// group, so `setpriv` has the server killed when the calling thread ends.
    pub fn start_freezable() -> Self {
        let folder = TempDir::new().unwrap();
        let (process, port) = Process::serve(|port| {
            let server = command(port, &folder, &[]);
            let mut wrapped = Command::new("setpriv");
            wrapped.args(["--pdeathsig", "KILL"]).arg(server.get_program()).args(server.get_args());
            wrapped.current_dir(&folder).stdout(Stdio::null()).process_group(0);
            wrapped
        });
        Self { process, port, folder }
    }

    /// Kills the server. [`restart`](Self::restart) brings it back.
    pub fn kill(&mut self) {
        self.process.0.kill().unwrap();
        self.process.0.wait().unwrap();
    }

    /// Starts a killed server again on the same port: empty, unless it was told to `SAVE`.
    pub fn restart(&mut self) {
        self.process = Process::spawn(&mut command(self.port, &self.folder, &[]));
        assert!(self.process.wait_for_port(self.port));
    }

    /// Its URL.
    pub fn url(&self) -> String {
        format!("redis://127.0.0.1:{}", self.port)
    }

    /// Its [`store_table`].
    pub fn store_table(&self, prefix: &str) -> String {
        store_table(&self.url(), prefix)
    }

    /// Runs a command.
    pub fn query<T: FromRedisValue>(&self, words: &[&str]) -> T {
        query(self.port, words)
    }

    /// The number after `label` in `INFO`, or 0 if it is not there.
    pub fn info(&self, label: &str) -> f64 {
        let info: String = self.query(&["INFO", "all"]);
        let value = info.lines().find_map(|line| line.strip_prefix(label));
        value.map_or(0.0, |value| value.split(',').next().unwrap().trim().parse().unwrap())
    }

    /// How many counters and chunks of counters Tidegate has stored.
    pub fn counter_fields(&self) -> usize {
        let keys: Vec<String> = self.query(&["KEYS", "*:counters:*"]);
        let fields =
            keys.iter().flat_map(|key| self.query::<Vec<(Vec<u8>, Vec<u8>)>>(&["HGETALL", key]));
        let is_fence = |value: &[u8]| value[6..].iter().all(|byte| *byte == 0);
        fields.filter(|(field, value)| [14, 18].contains(&field.len()) && !is_fence(value)).count()
    }
}

/// A policy's `[store]` table, with a timeout that a busy test machine cannot reach.
pub fn store_table(url: &str, prefix: &str) -> String {
    format!("[store]\nurl = '{url}'\nprefix = '{prefix}'\ntimeout = '20s'\n")
}

pub(crate) fn program() -> String {
    std::env::var("REDIS_SERVER").unwrap_or("redis-server".into())
}

pub(crate) fn query<T: FromRedisValue>(port: u16, words: &[&str]) -> T {
    let mut connection =
        redis::Client::open(("127.0.0.1", port)).unwrap().get_connection().unwrap();
    redis::cmd(words[0]).arg(&words[1..]).query(&mut connection).unwrap()
}

fn command(port: u16, folder: &TempDir, options: &[&str]) -> Command {
    let mut command = Command::new(program());
    command.args(["--bind", "127.0.0.1", "--save", "", "--port", &port.to_string()]).args(options);
    command.current_dir(folder).stdout(Stdio::null());
    command
}
