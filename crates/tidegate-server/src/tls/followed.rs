//! Reloads certificates and authorities when their files change.

use std::error::Error;
use std::path::Path;
use std::sync::Arc;

use jiff::Timestamp;
use parking_lot::Mutex;

use super::authorities::Authorities;
use super::error::TlsError;
use super::identity::Identity;
use crate::file_stamp::{Stamps, stamps};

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
        self.0.lock().push(Followed { source, polled_stamps, loaded_stamps, problem: None });
    }

    /// Reloads the files that have changed and then stayed the same since the last call. If a reload
    /// `is_requested`, it does not wait for that.
    pub(crate) fn follow(&self, is_requested: bool) {
        for followed in self.0.lock().iter_mut() {
            let stamps = stamps(followed.source.files());
            let is_settled = stamps == followed.polled_stamps;
            if stamps != followed.loaded_stamps && (is_settled || is_requested) {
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
        self.problem = reloaded.err().as_ref().map(describe);
        match &self.problem {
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
