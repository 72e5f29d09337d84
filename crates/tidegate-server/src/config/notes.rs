//! Notes on the rules that a listener cannot enforce by itself.

use tidegate_core::policy::{Need, Policy, Rule};

use super::settings::ServerSettings;

/// Returns a note, with its remedy, on each rule that forward-auth or Envoy's service cannot fully
/// enforce. Neither of them sees a request's body or its response.
pub fn notes(policy: &Policy, server: &ServerSettings) -> Vec<String> {
    let listeners = match (&server.api, &server.envoy) {
        (Some(_), Some(_)) => "forward-auth or Envoy",
        (Some(_), None) => "forward-auth",
        (None, Some(_)) => "Envoy",
        (None, None) => return Vec::new(),
    };
    let mut notes = Vec::new();
    for rule in policy.rules() {
        // Forward-auth has no attrs of its own, so such a rule is for the site's calls to /v1/check.
        if server.envoy.is_none() && rule.matches_on_attr() {
            continue;
        }
        let name = rule.name();
        for note in notes_without_body_or_response(rule) {
            notes.push(format!("behind {listeners}, rule {name:?} {note}"));
        }
        if server.envoy.is_some() {
            for note in envoy_notes(rule) {
                notes.push(format!("behind Envoy, rule {name:?} {note}"));
            }
        }
    }
    notes
}

fn notes_without_body_or_response(rule: &Rule) -> Vec<&'static str> {
    let mut notes = Vec::new();
    if rule.has_key_in_body() {
        notes.push(
            "never finds its key, which is in the body: use the proxy, or match it on an attr that \
             the site sends to /v1/check with `body`",
        );
    }
    if rule.depends_on_body_fields() {
        notes.push(
            "sees no body, where Rails, Laravel and PHP also look for `_method` and for the fields \
             of the query: for such a site, use the proxy",
        );
    }
    if rule.counts_failures() {
        notes.push("sees no failures: have the site send them to /v1/report, or use the proxy");
    }
    if rule.counts_slots() {
        notes.push(
            "takes no slots: use the proxy, or match it on an attr that the site sends to \
             /v1/check",
        );
    }
    if rule.has_true_cost() {
        notes.push("charges only its estimate: have the site send the rest to /v1/report");
    }
    if rule.has_refunds() {
        notes.push(
            "gives nothing back: use the proxy, or match it on an attr that the site sends to \
             /v1/check",
        );
    }
    notes
}

fn envoy_notes(rule: &Rule) -> Vec<String> {
    let mut notes = Vec::new();
    for need in rule.needs() {
        if let Need::Header(name) = need {
            notes.push(format!(
                "sees the header {name} only if Envoy sends a descriptor entry header.{name}"
            ));
        }
    }
    if rule.delay().is_some() {
        notes.push("refuses instead of holding, since Envoy does not wait: use the proxy".into());
    }
    notes
}
