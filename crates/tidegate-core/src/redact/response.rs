//! The headers of a response that rules read, without their secrets.

use http::header::{LOCATION, WWW_AUTHENTICATE};
use http::{HeaderMap, HeaderName};

use super::HIDDEN;
use crate::policy::Policy;
use crate::request::glob_text;

/// Returns headers that the rules of `policy` judge as they judge `headers`. A value that may be a
/// secret is replaced by the patterns of the policy that it fits.
pub fn response_headers<'p>(policy: &'p Policy, headers: &HeaderMap) -> Vec<(&'p str, String)> {
    let mut redacted = Vec::new();
    for (name, patterns) in &policy.read_fields().response {
        for value in headers.get_all(name) {
            let value = String::from_utf8_lossy(value.as_bytes());
            let shown = safe_part(name, &value);
            let fits = |pattern: &str, text: &str| glob_text(pattern, &text.to_lowercase());
            let lost =
                patterns.iter().filter(|pattern| fits(pattern, &value) && !fits(pattern, &shown));
            let lost: Vec<_> = lost.cloned().collect();
            redacted.extend([shown].into_iter().chain(lost).map(|text| (name.as_str(), text)));
        }
    }
    redacted
}

fn safe_part(name: &HeaderName, value: &str) -> String {
    let is_cost = value.trim().parse::<u64>().is_ok() && name.as_str() != "set-cookie";
    if name == LOCATION {
        value.find(['?', '#']).map_or(value.into(), |end| format!("{}?{HIDDEN}", &value[..end]))
    } else if is_cost || name == WWW_AUTHENTICATE {
        value.into()
    } else {
        HIDDEN.into()
    }
}
