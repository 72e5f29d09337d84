//! Suggests a policy from the traffic in access logs.

mod addresses;
mod advice;
mod traffic;

use std::fs::File;
use std::io;
use std::path::Path;

use serde::Serialize;
use tempfile::NamedTempFile;
use tidegate_core::policy::Need;
use tidegate_core::request::Range;

use crate::error::Error;
use crate::logs::{Logs, WantedFields};
use crate::replay::{NamedPolicy, Summary, replay};
use addresses::Addresses;
use advice::Advice;
use traffic::Traffic;

/// A suggested policy. It serializes to the output of `tidegate suggest --json`.
#[derive(Serialize)]
pub struct Suggestion {
    /// The policy as TOML, with a comment that explains each rule.
    pub policy: String,
    /// Reasons to doubt the suggestion, such as a very short log.
    pub warnings: Vec<String>,
    /// What the policy would have done to the requests in the logs.
    pub replay: Summary,
}

/// Suggests a policy whose limits leave room for the ordinary visitors in `logs`.
///
/// `X-Forwarded-For` is believed from `trusted_proxies` or, if that is empty, from private addresses.
pub fn suggest(mut logs: Logs, trusted_proxies: Vec<Range>) -> Result<Suggestion, Error> {
    // The logs are read twice, and a pipe can be read only once.
    let mut copies = Vec::new();
    for log in logs.files.iter_mut().filter(|log| is_pipe(log)) {
        let copy = copy_to_temporary_file(log).map_err(Error::CopyPipe)?;
        *log = copy.path().into();
        copies.push(copy);
    }

    let forwarded = Need::Header("x-forwarded-for".into());
    let wanted_fields = WantedFields::new([forwarded.clone()]);
    let mut addresses = Addresses::new(trusted_proxies);
    let mut traffic = Traffic::default();
    logs.read(&wanted_fields, |entry, _| {
        if let Some(peer) = entry.peer {
            let method = entry.text(&wanted_fields, &Need::Method).unwrap_or_default();
            let target = entry.text(&wanted_fields, &Need::Target).unwrap_or_default();
            let client = addresses.client(peer, entry.text(&wanted_fields, &forwarded).as_deref());
            traffic.add(entry.time, client, &method, &target, entry.status);
        }
        Ok(())
    })?;

    let advice = Advice::new(traffic.finish(), &addresses).ok_or(Error::NoClients)?;
    let policy = tidegate::parse_policy(&advice.policy(None))?;
    let policy = NamedPolicy { name: "the suggested policy".into(), policy };
    let summary = replay(&logs, policy, None, |_| Ok(()))?;
    Ok(Suggestion {
        policy: advice.policy(Some(&summary)),
        warnings: advice.warnings,
        replay: summary,
    })
}

fn is_pipe(log: &Path) -> bool {
    log == "-" || log.metadata().is_ok_and(|file| !file.is_file() && !file.is_dir())
}

fn copy_to_temporary_file(log: &Path) -> io::Result<NamedTempFile> {
    let mut copy = tempfile::Builder::new().prefix("piped-").tempfile()?;
    if log == "-" {
        io::copy(&mut io::stdin(), &mut copy)?;
    } else {
        io::copy(&mut File::open(log)?, &mut copy)?;
    }
    Ok(copy)
}
