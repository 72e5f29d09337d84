//! What about a valid policy may still surprise.

use http::{HeaderMap, StatusCode};

use crate::policy::failure::{MOVED_PAGE, ResponseMatcher};
use crate::policy::matcher::Matcher;
use crate::policy::{Mode, Policy, Rule};
use crate::request::Source;

const USUAL_METHODS: [&str; 8] =
    ["GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS", "QUERY"];

/// Returns what is valid in `policy` but probably not meant, each with its remedy.
pub fn warnings(policy: &Policy) -> Vec<String> {
    warnings_with(policy, |_| None, |_| None)
}

/// Returns the [`warnings`] about `policy`, together with those of a front end that cannot supply
/// a header or an attr that a rule reads.
///
/// Each function returns what to say of one rule, as a sentence that continues the rule's name.
pub fn warnings_with(
    policy: &Policy,
    header_warning: impl Fn(&Rule) -> Option<String>,
    attr_warning: impl Fn(&Rule) -> Option<String>,
) -> Vec<String> {
    let mut warnings = Vec::new();
    if policy.rules.is_empty() {
        warnings.push("there is no [[rule]], so every request passes".to_owned());
    }
    if let Some(proxy) = policy.clients.denied_proxy() {
        warnings.push(format!(
            "clients.deny covers {proxy}, which is in trusted_proxies, so that proxy's own \
             requests, such as its health checks, get a 403: take private ranges out of the deny \
             list, or put the proxy's address in clients.allow"
        ));
    }
    let address_rules: Vec<&Rule> = policy
        .rules
        .iter()
        .filter(|rule| rule.key.is_address() && rule.mode == Mode::Refuse && !rule.denies)
        .collect();
    for rule in &policy.rules {
        let of_rule = key_warnings(rule, &address_rules)
            .into_iter()
            .chain(success_warnings(rule))
            .chain(csrf_warning(rule))
            .chain(header_warning(rule))
            .chain(cost_warning(rule))
            .chain(match_warnings(rule))
            .chain(attr_warning(rule))
            .chain(penalty_warnings(rule));
        warnings.extend(of_rule.map(|warning| format!("rule {:?} {warning}", rule.name)));
    }
    warnings
}

/// Warns of a key that a client can abuse. `address_rules` are the rules that refuse by address.
fn key_warnings(rule: &Rule, address_rules: &[&Rule]) -> Vec<String> {
    let key = &rule.key;
    let mut warnings = Vec::new();
    if key.can_be_invented() && !address_rules.iter().any(|other| covers(other, rule)) {
        warnings.push(format!(
            "counts by {key}, which a client can invent, and no rule on the client's address \
             stands behind it: add one with key = \"ip\" for the same requests"
        ));
    }
    if lets_strangers_lock_out(rule) {
        if key.sources().all(|source| matches!(source, Source::Host | Source::Path)) {
            warnings.push(format!(
                "counts by {key}, so one stranger can lock everyone out: add \"ip\" to its key"
            ));
        } else {
            warnings.push(format!(
                "lets a stranger lock an account's owner out, by sending their {key}: add \"ip\" \
                 to its key, or keep its count high and its ban short"
            ));
        }
    }
    if rule.resets_on_success() && key.is_address() {
        warnings.push(
            "resets an address on success, so a guesser who signs in to an account of their own \
             between guesses is never stopped: add the account to its key"
                .into(),
        );
    }
    warnings
}

fn csrf_warning(rule: &Rule) -> Option<String> {
    punishes_csrf_refusals(rule).then(|| {
        "takes a 403 to a POST for a failure, but Django and others also answer a failed CSRF \
         check with 403, so another site could get its visitors banned or throttled here: make \
         `failure` name only how your site answers a wrong password, such as { status = 401 }, or \
         a header beside the 403"
            .into()
    })
}

fn cost_warning(rule: &Rule) -> Option<String> {
    let cost = rule.cost;
    let capacity = rule.terms.capacity;
    (rule.limit.count > 0 && cost > capacity)
        .then(|| format!("costs {cost} but admits at most {capacity}, so it refuses every request"))
}

fn match_warnings(rule: &Rule) -> Vec<String> {
    let mut warnings = Vec::new();
    if rule.denies && rule.matchers().all(Matcher::is_empty) {
        warnings.push("denies every request: give it a `match` or an `except`".into());
    }
    for matcher in rule.matcher.iter().chain(&rule.exceptions) {
        if matcher.addresses.as_ref().is_some_and(|addresses| addresses.is_empty()) {
            warnings.push("names a file with no address in it".into());
        }
        for method in &matcher.methods {
            if !USUAL_METHODS.contains(&method.as_str()) {
                warnings.push(format!("names the unusual method {method}: is it misspelt?"));
            }
        }
    }
    warnings
}

fn penalty_warnings(rule: &Rule) -> Vec<String> {
    let mut warnings = Vec::new();
    let first_ban = rule.ban_policy.as_ref().and_then(|ban_policy| ban_policy.lengths[0]);
    if first_ban.is_some_and(|length| length.millis() < rule.terms.period) && rule.limit.count > 0 {
        warnings.push(
            "has a ban shorter than its period: a client that tries again as soon as the ban ends \
             is banned again"
                .into(),
        );
    }
    if rule.counts_slots() && (rule.ban_policy.is_some() || rule.throttle.is_some()) {
        warnings.push(
            "counts requests in flight, which earn no ban or throttle: put those in another rule"
                .into(),
        );
    }
    warnings
}

/// A warning for each entry of `success` that can never be a sign-in.
fn success_warnings(rule: &Rule) -> Vec<String> {
    let Some(failures) = &rule.failures else { return Vec::new() };
    let warning = |success: &ResponseMatcher| {
        if failures.failure_responses.iter().any(|failure| includes(failure, success)) {
            Some(format!(
                "has a `success` ({success}) that is also a `failure`, so every such sign-in counts as a failure: \
                 name a status or a header that tells the two apart"
            ))
        } else if is_only_a_moved_page(success) {
            Some(format!(
                "has a `success` ({success}) that is never a sign-in, since sites answer 301, 307 and 308 without \
                 reading the password: name the status of a sign-in, such as 302, or a header that it has"
            ))
        } else {
            None
        }
    };
    failures.success_responses.iter().filter_map(warning).collect()
}

/// Whether a form that another site makes a browser post can earn a ban or a throttle.
fn punishes_csrf_refusals(rule: &Rule) -> bool {
    let mut methods = rule.matcher.iter().flat_map(|matcher| &matcher.methods);
    let mut failure_responses =
        rule.failures.iter().flat_map(|failures| &failures.failure_responses);
    (rule.ban_policy.is_some() || rule.throttle.is_some())
        && methods.any(|method| method == "POST")
        && failure_responses
            .any(|matcher| matcher.matches(StatusCode::FORBIDDEN, &HeaderMap::new()))
}

/// Whether `rule` surely applies wherever `other` does.
fn covers(rule: &Rule, other: &Rule) -> bool {
    let matches = match (&rule.matcher, &other.matcher) {
        (Some(ours), Some(theirs)) => ours.covers(theirs),
        (ours, _) => ours.as_ref().is_none_or(|ours| ours.is_empty()),
    };
    let overlaps =
        |exception| other.matcher.as_ref().is_none_or(|theirs| theirs.may_share_paths(exception));
    matches
        && rule.exceptions.iter().all(|exception| {
            !overlaps(exception) || other.exceptions.iter().any(|theirs| theirs.covers(exception))
        })
}

/// Whether a stranger can send the rule's whole key, and so get its owner refused. That is not so
/// for a token or a cookie. It is so for an attr or a header only in a rule that counts failures.
fn lets_strangers_lock_out(rule: &Rule) -> bool {
    let fails = rule.failures.is_some();
    let is_open = |source: &Source| {
        source.is_typed()
            || matches!(source, Source::Host | Source::Path)
            || (fails && matches!(source, Source::Attr(_) | Source::Header(_)))
    };
    (fails || rule.bans()) && rule.mode == Mode::Refuse && rule.key.sources().all(is_open)
}

/// Whether every response that matches `other` surely matches `matcher` too.
fn includes(matcher: &ResponseMatcher, other: &ResponseMatcher) -> bool {
    matcher.headers.iter().all(|header| other.headers.contains(header))
        && each_status(other).all(|status| each_status(matcher).any(|own| own == status))
}

/// Whether `matcher` names no header, and no status but 301, 307 and 308.
fn is_only_a_moved_page(matcher: &ResponseMatcher) -> bool {
    matcher.headers.is_empty() && each_status(matcher).all(|status| MOVED_PAGE.contains(&status))
}

/// The statuses that a response may have and match `matcher`.
fn each_status(matcher: &ResponseMatcher) -> impl Iterator<Item = u16> {
    let any = matcher.statuses.is_empty().then_some(100..=599);
    matcher.statuses.iter().cloned().chain(any).flatten()
}
