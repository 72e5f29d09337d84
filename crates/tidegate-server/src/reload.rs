//! Puts the policy file in force again when it changes, or on SIGHUP.
//!
//! It looks at what the paths lead to ten times a second. Unlike file notifications, that sees
//! every way of replacing a file: in place, by a rename, or by Kubernetes' swap of a symlink.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use tidegate::{Policy, supervise_thread};
use tokio::signal::unix::Signal;

use crate::gate::Gate;

const LOOK: Duration = Duration::from_millis(100);
/// A file that has lost every rule is more likely half written than meant.
const DOUBT: Duration = Duration::from_secs(3);
/// A bad policy may have failed for want of a file that is not being watched.
const RETRY: Duration = Duration::from_secs(1);

/// For each file, what changes when it does; `None` if it is missing.
type Stamps = Vec<Option<[i128; 4]>>;

struct Watcher {
    gate: Arc<Gate>,
    file: PathBuf,
    /// As they were at the last look, and since when.
    seen: (Stamps, Instant),
    /// As they were when the policy was last read, if it has been read since the start.
    read: Option<Stamps>,
    try_again: Option<Instant>,
}

pub(crate) fn watch(gate: Arc<Gate>, file: &Path, mut hangup: Signal) -> std::io::Result<()> {
    let (hung_up, signals) = mpsc::channel();
    tokio::spawn(async move { while hangup.recv().await.is_some() && hung_up.send(()).is_ok() {} });
    let mut watcher = Watcher {
        gate,
        file: file.into(),
        seen: (Vec::new(), Instant::now()),
        read: None,
        try_again: None,
    };
    std::thread::Builder::new().name("tidegate-reload".into()).spawn(move || {
        supervise_thread("reload", || {
            loop {
                match signals.recv_timeout(LOOK) {
                    Ok(()) => watcher.reload(true),
                    Err(RecvTimeoutError::Timeout) => watcher.look(),
                    Err(RecvTimeoutError::Disconnected) => return,
                }
            }
        });
    })?;
    Ok(())
}

impl Watcher {
    /// A change is read once it has stood still from one look to the next.
    fn look(&mut self) {
        let stamps = self.stamps();
        if stamps != self.seen.0 {
            self.seen = (stamps, Instant::now());
        } else if self.read.as_ref() != Some(&stamps)
            || self.try_again.is_some_and(|time| time <= Instant::now())
        {
            self.reload(false);
        }
    }

    fn reload(&mut self, asked: bool) {
        let (stamps, running) = (self.stamps(), self.gate.limiter.policy());
        let loaded = tidegate::load_policy(&self.file);
        if self.stamps() != stamps {
            return;
        }
        let is_news =
            asked || self.read.as_ref().is_some_and(|read| read.first() != stamps.first());
        self.read = Some(stamps);
        self.try_again = Some(Instant::now() + RETRY);
        let mut policy = match loaded {
            Ok(policy) if policy.has_listener() => policy,
            Ok(_) => return self.refuse(format!("{}: it names no listener", self.file.display())),
            Err(error) => {
                return self.refuse(error.to_string().lines().next().unwrap_or_default().into());
            }
        };
        if policy.rules().is_empty()
            && !running.rules().is_empty()
            && !asked
            && self.seen.1.elapsed() < DOUBT
        {
            return;
        }
        self.try_again = None;
        let kept = keep_what_is_open(&mut policy, &running);
        let trouble = (!kept.is_empty())
            .then(|| format!("the changes to {} need a restart", kept.join(" and ")));
        let changed = policy.fingerprint() != running.fingerprint();
        let warnings = if changed { policy.warnings() } else { Vec::new() };
        self.gate.limiter.set_policy(policy);
        self.report(trouble);
        if is_news || changed {
            self.gate.successful_reloads.fetch_add(1, Relaxed);
            warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
            tracing::info!("reloaded {}", self.file.display());
        }
    }

    fn refuse(&self, cause: String) {
        let is_new = self.report(Some(format!("keeping the last good policy: {cause}")));
        self.gate.failed_reloads.fetch_add(is_new.into(), Relaxed);
    }

    /// True if it is a new trouble.
    fn report(&self, trouble: Option<String>) -> bool {
        let earlier = std::mem::replace(&mut *self.gate.reload_problem.lock(), trouble.clone());
        self.gate.limiter.set_trouble(trouble.clone());
        trouble
            .filter(|trouble| earlier.as_ref() != Some(trouble))
            .inspect(|trouble| tracing::warn!("{trouble}"))
            .is_some()
    }

    fn stamps(&self) -> Stamps {
        let stamp = |path: &PathBuf| {
            let file = path.metadata().ok()?;
            Some([
                file.ino().into(),
                file.size().into(),
                file.ctime().into(),
                file.ctime_nsec().into(),
            ])
        };
        [&self.file].into_iter().chain(self.gate.limiter.policy().files()).map(stamp).collect()
    }
}

/// Keeps the tables that cannot change in a running gate, and names those that the file changed.
/// A listener's table stays whole: its token must not go while it is still on a public address.
fn keep_what_is_open(new: &mut Policy, running: &Policy) -> Vec<&'static str> {
    fn keep<T: Clone>(new: &mut T, running: &T, same: impl Fn(&T, &T) -> bool) -> bool {
        let differs = !same(new, running);
        if differs {
            new.clone_from(running);
        }
        differs
    }
    let tables = [
        ("[store]", keep(&mut new.store, &running.store, PartialEq::eq)),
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
