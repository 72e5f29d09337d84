//! Reloads certificates and authorities when their files change.

use std::error::Error;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use jiff::Timestamp;
use parking_lot::Mutex;

use super::authorities::Authorities;
use super::error::TlsError;
use super::identity::Identity;
use crate::file_stamp::{Stamps, stamps};

const RETRY_INTERVAL: Duration = Duration::from_secs(1);

/// All the certificates and authorities of a proxy.
#[derive(Debug, Default)]
pub(crate) struct Certificates(Mutex<Vec<Followed>>);

#[derive(Debug)]
struct Followed {
    source: Source,
    /// The stamps of its files at the last poll.
    polled_stamps: Stamps,
    /// The stamps of its files when they were last read.
    loaded_stamps: Stamps,
    /// Why the files, as they are now, are not in use.
    problem: Option<String>,
    /// When to try them again, since a failure to read them may pass.
    retry_at: Option<Instant>,
}

#[derive(Debug)]
enum Source {
    Identity(Arc<Identity>),
    Authorities(Arc<Authorities>),
}

impl Certificates {
    pub(crate) fn add_identity(&self, identity: Arc<Identity>) {
        self.add(Source::Identity(identity));
    }

    pub(crate) fn add_authorities(&self, authorities: Arc<Authorities>) {
        if authorities.file.is_some() {
            self.add(Source::Authorities(authorities));
        }
    }

    fn add(&self, source: Source) {
        let polled_stamps = stamps(source.files());
        let loaded_stamps = polled_stamps.clone();
        self.0.lock().push(Followed {
            source,
            polled_stamps,
            loaded_stamps,
            problem: None,
            retry_at: None,
        });
    }

    /// Reloads the files that have changed and then stayed the same since the last call. If a reload
    /// `is_requested`, it does not wait for that.
    pub(crate) fn follow(&self, is_requested: bool) {
        for followed in self.0.lock().iter_mut() {
            let stamps = stamps(followed.source.files());
            let is_settled = stamps == followed.polled_stamps;
            let is_due = stamps != followed.loaded_stamps
                || followed.retry_at.is_some_and(|time| time <= Instant::now());
            if is_due && (is_settled || is_requested) {
                followed.loaded_stamps.clone_from(&stamps);
                followed.reload();
            }
            followed.polled_stamps = stamps;
        }
    }

    /// Returns the certificates that the proxy shows to its clients.
    pub(crate) fn identities(&self) -> Vec<Arc<Identity>> {
        let all = self.0.lock();
        let identities = all.iter().filter_map(|followed| match &followed.source {
            Source::Identity(identity) => Some(identity.clone()),
            Source::Authorities(_) => None,
        });
        identities.collect()
    }

    /// Returns warnings about files that could not be reloaded, and certificates that expire soon.
    pub(crate) fn warnings(&self) -> Vec<String> {
        let mut warnings: Vec<_> =
            self.0.lock().iter().filter_map(|followed| followed.problem.clone()).collect();
        let now = Timestamp::now();
        warnings
            .extend(self.identities().iter().filter_map(|identity| identity.expiry_warning(now)));
        warnings.dedup();
        warnings
    }
}

impl Followed {
    fn reload(&mut self) {
        let reloaded = match &self.source {
            Source::Identity(identity) => identity.reload(),
            Source::Authorities(authorities) => authorities.reload(),
        };
        let earlier = std::mem::replace(&mut self.problem, reloaded.err().as_ref().map(describe));
        self.retry_at = self.problem.is_some().then(|| Instant::now() + RETRY_INTERVAL);
        match &self.problem {
            Some(_) if self.problem == earlier => {}
            Some(problem) => tracing::warn!("{problem}"),
            None => tracing::info!("reloaded {}", self.source.files()[0].display()),
        }
    }
}

impl Source {
    fn files(&self) -> Vec<&Path> {
        match self {
            Self::Identity(identity) => vec![&identity.files.cert, &identity.files.key],
            Self::Authorities(authorities) => authorities.file.as_deref().into_iter().collect(),
        }
    }
}

fn describe(error: &TlsError) -> String {
    let cause = error.source().map(|cause| format!(": {cause}")).unwrap_or_default();
    format!("keeping the last good certificate: {error}{cause}")
}
