//! What about a valid policy may still surprise.

use http::{HeaderMap, StatusCode};

use super::Policy;
use super::failure::{MOVED_PAGE, ResponseMatcher};
use super::needs::Need;
use super::rule::{Mode, Rule};
use crate::key::Source;
use crate::request::forwarding::is_forwarding_header;

const USUAL_METHODS: [&str; 8] =
    ["GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS", "QUERY"];

impl Policy {
    /// What is valid but probably not meant, each with its remedy.
    pub fn warnings(&self) -> Vec<String> {
        let mut warnings = Vec::new();
        if self.rules.is_empty() {
            warnings.push("there is no [[rule]], so every request passes".to_owned());
        }
        if let Some(proxy) = self.clients.denied_proxy() {
            warnings.push(format!(
        "clients.deny covers {proxy}, which is in trusted_proxies, so that proxy's own requests, \
         such as its health checks, get a 403: take private ranges out of the deny list, or put the proxy's address in clients.allow"
    ));
        }
        let on_address: Vec<&Rule> = self
            .rules
            .iter()
            .filter(|rule| rule.key.is_address() && rule.mode == Mode::Refuse)
            .collect();
        for rule in &self.rules {
            let mut warn =
                |warning: String| warnings.push(format!("rule {:?} {warning}", rule.name));
            if rule.key.can_be_invented() && !on_address.iter().any(|other| other.covers(rule)) {
                warn(format!(
                    "counts by {}, which a client can invent, and no rule on the client's address \
                     stands behind it: add one with key = \"ip\" for the same requests",
                    rule.key
                ));
            }
            if rule.lets_strangers_lock_out() {
                warn(
                    match rule
                        .key
                        .sources()
                        .all(|source| matches!(source, Source::Host | Source::Path))
                    {
                        true => format!(
                            "counts by {}, so one stranger can lock everyone out: add \"ip\" to its key",
                            rule.key
                        ),
                        false => format!(
                            "lets a stranger lock an account's owner out, by sending their {}: add \"ip\" to its \
                         key, or keep its count high and its ban short",
                            rule.key
                        ),
                    },
                );
            }
            if rule.failures.as_ref().is_some_and(|failures| failures.reset_on_success)
                && rule.key.is_address()
            {
                warn("resets an address on success, so a guesser who signs in to an account of their own \
                      between guesses is never stopped: add the account to its key".into());
            }
            for warning in rule.success_warnings() {
                warn(warning);
            }
            if rule.punishes_csrf_refusals() {
                warn("takes a 403 to a POST for a failure, but Django and others also answer a failed CSRF check with 403, \
                      so another site could get its visitors banned or throttled here: make `failure` name only \
                      how your site answers a wrong password, such as { status = 401 }, or a header beside the 403".into());
            }
            if let Some(header) = rule
                .forwarding_header()
                .filter(|_| self.proxy.is_some() && self.clients.trusted_proxies.is_empty())
            {
                warn(format!(
                    "reads the header {header}, which the proxy removes unless a trusted proxy sent it: set clients.trusted_proxies"
                ));
            }
            if rule.limit.count > 0 && rule.cost > rule.terms.capacity {
                warn(format!(
                    "costs {} but admits at most {}, so it refuses every request",
                    rule.cost, rule.terms.capacity
                ));
            }
            for matcher in rule.matcher.iter().chain(&rule.exceptions) {
                if matcher.addresses.as_ref().is_some_and(|addresses| addresses.is_empty()) {
                    warn("names a file with no address in it".into());
                }
                for method in matcher
                    .methods
                    .iter()
                    .filter(|method| !USUAL_METHODS.contains(&method.as_str()))
                {
                    warn(format!("names the unusual method {method}: is it misspelt?"));
                }
            }
            if self.proxy.is_some()
                && self.admin.is_none()
                && rule.needs().iter().any(|need| matches!(need, Need::Attr(_)))
            {
                warn("reads an attr, which the proxy has only from `tidegate attr`: add an [admin] table".into());
            }
            let first_ban = rule.ban_policy.as_ref().and_then(|ban_policy| ban_policy.lengths[0]);
            if first_ban.is_some_and(|length| length.millis() < rule.terms.period)
                && rule.limit.count > 0
            {
                warn("has a ban shorter than its period: a client that tries again as soon as the ban ends is banned again".into());
            }
            if rule.counts_slots() && (rule.ban_policy.is_some() || rule.throttle.is_some()) {
                warn("counts requests in flight, which earn no ban or throttle: put those in another rule".into());
            }
        }
        warnings
    }
}

impl Rule {
    /// A warning for each entry of `success` that can never be a sign-in.
    fn success_warnings(&self) -> Vec<String> {
        let Some(failures) = &self.failures else { return Vec::new() };
        let warning = |success: &ResponseMatcher| {
            if failures.signs.iter().any(|failure| failure.includes(success)) {
                Some(format!(
                    "has a `success` ({success}) that is also a `failure`, so every such sign-in counts as a failure: \
                     name a status or a header that tells the two apart"
                ))
            } else if success.is_only_a_moved_page() {
                Some(format!(
                    "has a `success` ({success}) that is never a sign-in, since sites answer 301, 307 and 308 without \
                     reading the password: name the status of a sign-in, such as 302, or a header that it has"
                ))
            } else {
                None
            }
        };
        failures.successes.iter().filter_map(warning).collect()
    }

    /// Whether a form that another site makes a browser post can earn a ban or a throttle.
    fn punishes_csrf_refusals(&self) -> bool {
        let mut methods = self.matcher.iter().flat_map(|matcher| &matcher.methods);
        let mut signs = self.failures.iter().flat_map(|failures| &failures.signs);
        (self.ban_policy.is_some() || self.throttle.is_some())
            && methods.any(|method| method == "POST")
            && signs.any(|sign| sign.shows(StatusCode::FORBIDDEN, &HeaderMap::new()))
    }

    /// A header that the rule reads, and that only a proxy may send.
    fn forwarding_header(&self) -> Option<String> {
        self.needs().into_iter().find_map(|need| match need {
            Need::Header(name) if is_forwarding_header(&name) => Some(name),
            _ => None,
        })
    }

    /// Whether this rule surely applies wherever `other` does.
    fn covers(&self, other: &Rule) -> bool {
        let matches = match (&self.matcher, &other.matcher) {
            (Some(ours), Some(theirs)) => ours.covers(theirs),
            (ours, _) => ours.as_ref().is_none_or(|ours| ours.is_empty()),
        };
        let overlaps = |exception| {
            other.matcher.as_ref().is_none_or(|theirs| theirs.may_share_paths(exception))
        };
        matches
            && self.exceptions.iter().all(|exception| {
                !overlaps(exception)
                    || other.exceptions.iter().any(|theirs| theirs.covers(exception))
            })
    }

    /// Tokens and cookies are a stranger's only if stolen, and an attr only where it is a guess.
    fn lets_strangers_lock_out(&self) -> bool {
        let fails = self.failures.is_some();
        let is_open = |source: &Source| {
            source.is_typed()
                || matches!(source, Source::Host | Source::Path)
                || (fails && matches!(source, Source::Attr(_) | Source::Header(_)))
        };
        (fails || self.bans()) && self.mode == Mode::Refuse && self.key.sources().all(is_open)
    }
}

impl ResponseMatcher {
    /// Whether every response that shows `other` surely shows this sign too.
    fn includes(&self, other: &ResponseMatcher) -> bool {
        self.headers.iter().all(|header| other.headers.contains(header))
            && other.each_status().all(|status| self.each_status().any(|own| own == status))
    }

    /// Whether it names no header, and no status but 301, 307 and 308.
    fn is_only_a_moved_page(&self) -> bool {
        self.headers.is_empty() && self.each_status().all(|status| MOVED_PAGE.contains(&status))
    }

    /// The statuses that a response may have and show this sign.
    fn each_status(&self) -> impl Iterator<Item = u16> {
        let any = self.statuses.is_empty().then_some(100..=599);
        self.statuses.iter().cloned().chain(any).flatten()
    }
}
