//! Reloads the policy file and the certificates when they change, or on SIGHUP.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use tidegate::supervise::supervise_thread;
use tokio::signal::unix::Signal;

use crate::config::{self, Config, ServerSettings};
use crate::file_stamp::{Stamps, stamps};
use crate::gate::Gate;

const POLL_INTERVAL: Duration = Duration::from_millis(100);
/// How long to wait before applying a file that has lost all its rules, since it is probably only
/// half written.
const EMPTY_POLICY_DELAY: Duration = Duration::from_secs(3);
/// How often an invalid policy is loaded again. It may only lack a file that is not watched.
const RETRY_INTERVAL: Duration = Duration::from_secs(1);

struct Watcher {
    gate: Arc<Gate>,
    file: PathBuf,
    /// The stamps of the policy file, and then of the files that it names, at the last poll.
    polled_stamps: Stamps,
    /// When a poll last found that the stamps had changed.
    changed_at: Instant,
    /// The stamps when the policy was last reloaded, or `None` before the first reload.
    loaded_stamps: Option<Stamps>,
    retry_at: Option<Instant>,
}

/// Starts a thread that reloads `file` into `gate` when it changes, or when `hangup` fires.
pub(crate) fn watch(gate: Arc<Gate>, file: &Path, mut hangup: Signal) -> std::io::Result<()> {
    let (sender, signals) = mpsc::channel();
    tokio::spawn(async move { while hangup.recv().await.is_some() && sender.send(()).is_ok() {} });
    let mut watcher = Watcher {
        gate,
        file: file.into(),
        polled_stamps: Vec::new(),
        changed_at: Instant::now(),
        loaded_stamps: None,
        retry_at: None,
    };
    std::thread::Builder::new().name("tidegate-reload".into()).spawn(move || {
        supervise_thread("reload", || {
            loop {
                let signal = signals.recv_timeout(POLL_INTERVAL);
                watcher.gate.certificates.follow(signal.is_ok());
                match signal {
                    Ok(()) => watcher.reload(true),
                    Err(RecvTimeoutError::Timeout) => watcher.poll(),
                    Err(RecvTimeoutError::Disconnected) => return,
                }
            }
        });
    })?;
    Ok(())
}

impl Watcher {
    /// Reloads the policy once a changed file has stayed the same for two polls in a row.
    fn poll(&mut self) {
        let stamps = self.stamps();
        if stamps != self.polled_stamps {
            self.polled_stamps = stamps;
            self.changed_at = Instant::now();
        } else if self.loaded_stamps.as_ref() != Some(&stamps)
            || self.retry_at.is_some_and(|time| time <= Instant::now())
        {
            self.reload(false);
        }
    }

    fn reload(&mut self, is_requested: bool) {
        let stamps = self.stamps();
        let running = self.gate.limiter.policy();
        let loaded = Config::load(&self.file);
        if self.stamps() != stamps {
            return;
        }
        let was_edited_or_requested = is_requested
            || self
                .loaded_stamps
                .as_ref()
                .is_some_and(|loaded_stamps| loaded_stamps.first() != stamps.first());
        self.loaded_stamps = Some(stamps);
        self.retry_at = Some(Instant::now() + RETRY_INTERVAL);
        let Config { mut policy, mut server } = match loaded {
            Ok(config) if config.server.has_listener() => config,
            Ok(_) => return self.reject(format!("{}: it names no listener", self.file.display())),
            Err(error) => {
                return self.reject(error.to_string().lines().next().unwrap_or_default().into());
            }
        };
        if policy.rules().is_empty()
            && !running.rules().is_empty()
            && !is_requested
            && self.changed_at.elapsed() < EMPTY_POLICY_DELAY
        {
            return;
        }
        self.retry_at = None;
        let mut kept = Vec::new();
        policy.store.needs_state_dir = running.store.needs_state_dir;
        if keep(&mut policy.store, &running.store, PartialEq::eq) {
            kept.push("[store]");
        }
        kept.extend(keep_fixed_tables(&mut server, &self.gate.settings.load()));
        let problem = (!kept.is_empty())
            .then(|| format!("the changes to {} need a restart", kept.join(" and ")));
        let changed = policy.fingerprint() != running.fingerprint();
        let warnings = if changed { config::warnings(&policy, &server) } else { Vec::new() };
        self.gate.limiter.set_policy(policy);
        self.gate.settings.store(Arc::new(server));
        self.set_problem(problem);
        if was_edited_or_requested || changed {
            self.gate.successful_reloads.fetch_add(1, Relaxed);
            for warning in warnings {
                tracing::warn!("{warning}");
            }
            tracing::info!("reloaded {}", self.file.display());
        }
    }

    fn reject(&self, cause: String) {
        let is_new = self.set_problem(Some(format!("keeping the last good policy: {cause}")));
        self.gate.failed_reloads.fetch_add(is_new.into(), Relaxed);
    }

    /// Records why the file is not fully applied, or clears that. Logs a problem that is new, and
    /// returns whether it was.
    fn set_problem(&self, problem: Option<String>) -> bool {
        let earlier = std::mem::replace(&mut *self.gate.reload_problem.lock(), problem.clone());
        self.gate.limiter.set_trouble(problem.clone());
        match problem {
            Some(problem) if earlier.as_ref() != Some(&problem) => {
                tracing::warn!("{problem}");
                true
            }
            _ => false,
        }
    }

    fn stamps(&self) -> Stamps {
        stamps([&self.file].into_iter().chain(&self.gate.settings.load().named_files))
    }
}

/// Copies into `new` the tables that cannot change without a restart, and returns the names of
/// those that differed. A listener's table is kept whole, so that a listener on a public address
/// cannot lose its token.
fn keep_fixed_tables(new: &mut ServerSettings, running: &ServerSettings) -> Vec<&'static str> {
    let tables = [
        ("[proxy]", keep(&mut new.proxy, &running.proxy, PartialEq::eq)),
        ("[metrics]", keep(&mut new.metrics, &running.metrics, PartialEq::eq)),
        ("[webhook]", keep(&mut new.webhook, &running.webhook, PartialEq::eq)),
        (
            "[api]",
            keep(&mut new.api, &running.api, |a, b| {
                a.as_ref().map(|api| api.listen) == b.as_ref().map(|api| api.listen)
            }),
        ),
        (
            "[envoy]",
            keep(&mut new.envoy, &running.envoy, |a, b| {
                a.as_ref().map(|envoy| envoy.listen) == b.as_ref().map(|envoy| envoy.listen)
            }),
        ),
        (
            "[admin]",
            keep(&mut new.admin, &running.admin, |a, b| {
                a.as_ref().map(|admin| admin.listen) == b.as_ref().map(|admin| admin.listen)
            }),
        ),
    ];
    tables.into_iter().filter(|(_, kept)| *kept).map(|(name, _)| name).collect()
}

/// Puts the `running` value in place of the `new` one unless they are the `same`. Returns whether it did.
fn keep<T: Clone>(new: &mut T, running: &T, same: impl Fn(&T, &T) -> bool) -> bool {
    let differs = !same(new, running);
    if differs {
        new.clone_from(running);
    }
    differs
}
