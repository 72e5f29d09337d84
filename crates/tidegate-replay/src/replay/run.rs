//! The main loop of a replay.

use std::io;

use tidegate::{RequestError, Verdict};

use super::request::{self, RequestBuffers};
use super::runner::{NamedPolicy, PolicyRunner};
use super::summary::Summary;
use super::tally::{Changes, Tally};
use crate::error::Error;
use crate::logs::{Handling, Logs};

/// One request of a log, and what the policy decided about it.
#[derive(Debug)]
pub struct ReplayedRequest<'a> {
    /// The position of the request's log in [`Logs::files`].
    pub file_index: usize,
    /// The line number in that log, counted from 1.
    pub line: u64,
    /// The limiter's verdict, or why it rejected the request as malformed.
    pub verdict: Result<&'a Verdict, &'a RequestError>,
}

/// Decides every request in `logs` under `policy`, in time order, and summarizes the verdicts.
///
/// With an `other` policy, the summary also says where the two differ. `on_request` is called with
/// each verdict of `policy`; if it fails, the replay ends with [`Error::Output`].
pub fn replay(
    logs: &Logs,
    policy: NamedPolicy,
    other: Option<NamedPolicy>,
    mut on_request: impl FnMut(ReplayedRequest<'_>) -> io::Result<()>,
) -> Result<Summary, Error> {
    let wanted_fields =
        request::fields_read_by([&policy].into_iter().chain(&other).map(|named| &named.policy));
    let mut buffers = RequestBuffers::default();
    let mut tally = Tally::default();
    let logged_policy = policy.policy.clone();
    let mut runner = PolicyRunner::new(policy);
    let mut other = other.map(|other| (PolicyRunner::new(other), Changes::default()));
    let (read_report, lacking) = logs.read(&wanted_fields, |entry, present| {
        if entry.handling == Handling::Undecided {
            return Ok(());
        }
        buffers.with_request(entry, &wanted_fields, &logged_policy, |request, past| {
            let outcome = runner.decide(request, past, || wanted_fields.missing(present))?;
            tally.add(entry, &wanted_fields, &outcome);
            if let Some((other, changes)) = &mut other {
                let theirs = other.decide(request, past, || wanted_fields.missing(present))?;
                changes.add(entry, &wanted_fields, &outcome, &theirs);
            }
            let replayed = ReplayedRequest {
                file_index: entry.file.into(),
                line: entry.line,
                verdict: outcome.verdict.as_ref(),
            };
            on_request(replayed).map_err(Error::Output)
        })
    })?;
    Ok(Summary::new(runner, tally, other, read_report, &lacking, buffers.forwarded))
}
