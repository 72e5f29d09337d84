//! The headers of a response that rules read, without their secrets.

use http::header::{LOCATION, WWW_AUTHENTICATE};
use http::{HeaderMap, HeaderName};

use super::value::HIDDEN;
use crate::policy::Policy;
use crate::request::glob_text;

/// The words of `WWW-Authenticate` that tell a step of a handshake from a failure.
const CHALLENGE_WORDS: [&str; 6] = ["basic", "bearer", "digest", "negotiate", "ntlm", "stale=true"];

/// Returns headers that the rules of `policy` judge as they judge `headers`. A value that may be a
/// secret is replaced by the patterns of the policy that it fits.
pub fn response_headers<'p>(policy: &'p Policy, headers: &HeaderMap) -> Vec<(&'p str, String)> {
    let mut redacted = Vec::new();
    for (name, patterns) in &policy.read_fields().response {
        for value in headers.get_all(name) {
            let value = String::from_utf8_lossy(value.as_bytes());
            let shown = safe_part(policy, name, &value);
            let fits = |pattern: &str, text: &str| glob_text(pattern, &text.to_lowercase());
            let lost =
                patterns.iter().filter(|pattern| fits(pattern, &value) && !fits(pattern, &shown));
            let lost: Vec<_> = lost.cloned().collect();
            redacted.extend([shown].into_iter().chain(lost).map(|text| (name.as_str(), text)));
        }
    }
    redacted
}

fn safe_part(policy: &Policy, name: &HeaderName, value: &str) -> String {
    if name == LOCATION {
        // A failure rule asks only whether the client is sent back to the login.
        let failure_rules = policy.rules().iter().filter(|rule| rule.counts_failures());
        let leads_back =
            failure_rules.flat_map(|rule| &rule.matcher).any(|matcher| matcher.has_path_of(value));
        match value.find(['?', '#', ';']) {
            _ if !leads_back || policy.read_fields().has_secret_path => HIDDEN.into(),
            Some(end) => format!("{}?{HIDDEN}", &value[..end]),
            None => value.into(),
        }
    } else if name == WWW_AUTHENTICATE {
        let words = value.split([' ', ',']).map(|word| word.to_ascii_lowercase().replace('"', ""));
        words.filter(|word| CHALLENGE_WORDS.contains(&word.as_str())).collect::<Vec<_>>().join(", ")
    } else if value.trim().parse::<u64>().is_ok() {
        value.into()
    } else {
        HIDDEN.into()
    }
}
