//! Turns traffic statistics into rules, and writes those as a policy file.

use std::cmp::Reverse;

use tidegate_core::units::Span;

use super::addresses::Addresses;
use super::traffic::{POST_PERIOD, Posts, VisitStats};
use crate::replay::Summary;
use crate::wording::{counted, grouped};

/// A limit is this many times what ordinary visits reach.
const HEADROOM: u64 = 2;
const MIN_PER_MINUTE: u64 = 60;
const MIN_POSTS: u64 = 10;
/// A visit that is no browser's is ordinary up to this many requests a minute, or more where
/// most visits send more.
const PLAUSIBLE_PER_MINUTE: u64 = 100;
const MAX_POST_RULES: usize = 10;
const COMMENT_WIDTH: usize = 98;
const LOGIN_WORDS: [&str; 22] = [
    "login",
    "logon",
    "signin",
    "signup",
    "register",
    "auth",
    "authenticate",
    "oauth",
    "session",
    "sessions",
    "token",
    "password",
    "passwd",
    "forgot",
    "otp",
    "totp",
    "2fa",
    "mfa",
    "sms",
    "verify",
    "sso",
    "xmlrpc",
];

pub(super) struct Advice {
    pub warnings: Vec<String>,
    trusted_proxies: Vec<String>,
    rules: Vec<Rule>,
}

struct Rule {
    name: String,
    why: String,
    keys: String,
}

impl Advice {
    /// Chooses rules for the traffic. Returns `None` if there were no visits.
    pub(super) fn new(mut stats: VisitStats, addresses: &Addresses) -> Option<Self> {
        // If most visits post steadily, that is normal for this site and not a flood.
        let floods_are_usual = stats.flood_peaks.visits() >= stats.peaks.visits().max(3);
        if floods_are_usual || stats.peaks.visits() == 0 {
            stats.peaks.merge(&stats.flood_peaks);
        }
        let visits = Some(stats.peaks.visits()).filter(|visits| *visits > 0)?;
        let plausible = PLAUSIBLE_PER_MINUTE
            .max((10 * stats.peaks.percentile(500)).min(2 * stats.peaks.percentile(900)));
        let ordinary = stats
            .peaks
            .max_up_to(plausible.min(stats.peaks.percentile(999)))
            .max(stats.browser_peaks.percentile(990));
        let mut rules = vec![Rule {
            name: "per-address".into(),
            why: format!(
                "Of {}, the busiest that looks ordinary sent {} in a minute.",
                counted(visits, "visit"),
                counted(ordinary, "request")
            ),
            keys: format!("limit = \"{}/1m\"", rounded(MIN_PER_MINUTE.max(HEADROOM * ordinary))),
        }];

        let mut posts: Vec<_> = stats.posts.iter().collect();
        posts.sort_by_key(|(_, posts)| Reverse(posts.all));
        for mut rule in posts
            .into_iter()
            .filter_map(|(route, posts)| post_rule(route, posts, floods_are_usual))
            .take(MAX_POST_RULES)
        {
            if rules.iter().any(|other| other.name == rule.name) {
                rule.name += &format!("-{}", rules.len());
            }
            rules.push(rule);
        }
        let few = (visits < 100).then(|| {
            format!(
                "The log has only {}, so these limits are a rough guess.",
                counted(visits, "visit")
            )
        });
        Some(Self {
            warnings: addresses.warning().into_iter().chain(few).collect(),
            trusted_proxies: addresses.trusted_proxies(),
            rules,
        })
    }

    /// Writes the policy as TOML. With the `summary` of its replay, comments say what it would have
    /// refused.
    pub(super) fn policy(&self, summary: Option<&Summary>) -> String {
        let mut parts: Vec<String> =
            summary.map(|summary| comment(&outcome(summary))).into_iter().collect();
        parts.extend(self.warnings.iter().map(|warning| comment(&format!("Warning: {warning}"))));
        parts.push("# [proxy]\n# upstream = \"http://127.0.0.1:3000\"\n".into());
        if !self.trusted_proxies.is_empty() {
            parts.push(format!(
                "[clients]\n# These forward clients in the log.\ntrusted_proxies = {:?}\n",
                self.trusted_proxies
            ));
        }
        for (index, Rule { name, why, keys }) in self.rules.iter().enumerate() {
            let figures = summary.and_then(|summary| summary.rules[index].figures.as_ref());
            let result = figures.map_or(String::new(), |figures| {
                let over = figures.refused + figures.shadow_refused;
                format!(
                    " This would have refused {} of {}.",
                    grouped(over),
                    grouped(over + figures.admitted)
                )
            });
            parts.push(format!(
                "{}[[rule]]\nname = \"{name}\"\n{keys}\n",
                comment(&format!("{why}{result}"))
            ));
        }
        parts.join("\n")
    }
}

/// Returns a rule for posts to `route` if it looks like a login: by its name, by how often posts
/// fail, or because it is flooded.
fn post_rule(route: &str, posts: &Posts, floods_are_usual: bool) -> Option<Rule> {
    let words: Vec<&str> =
        route.split(|c: char| !c.is_alphanumeric()).filter(|word| !word.is_empty()).collect();
    // Only the words after the last id count, so /sessions/*/events is not a login.
    let last_words: Vec<&str> = route
        .rsplit('*')
        .find(|part| part.len() > 1)
        .unwrap_or(route)
        .split(|c: char| !c.is_alphanumeric())
        .collect();
    let pairs = last_words.array_windows().map(|[first, second]| format!("{first}{second}"));
    let is_named = last_words
        .iter()
        .map(|word| (*word).to_owned())
        .chain(pairs)
        .any(|word| LOGIN_WORDS.contains(&word.as_str()));
    let fails = posts.failed >= MIN_POSTS && posts.failed * 2 >= posts.all;
    let is_flooded = !floods_are_usual && posts.in_floods * 2 >= posts.all;
    if !(is_named || fails || is_flooded) || (posts.unknown == posts.all && posts.floods == 0) {
        return None;
    }

    let ordinary = posts.peaks.max_up_to(
        posts.peaks.percentile(950).min(MIN_POSTS.max(10 * posts.peaks.percentile(500))),
    );
    let mut why = format!("{} went to {route}", counted(posts.all, "post"));
    why += if is_named { ", which looks like a login." } else { "." };
    if posts.floods > 0 {
        why += &format!(
            " {} of them came from {} that did little else.",
            grouped(posts.in_floods),
            counted(posts.floods, "visit")
        );
    }
    if ordinary > 0 {
        why += &format!(
            " Ordinary visits sent up to {ordinary} in {}.",
            Span::from_millis(POST_PERIOD)
        );
    }
    let mut keys = format!("match = {{ method = \"POST\", path = \"{route}/**\" }}\n");
    if fails {
        let unauthorized = posts.failed - posts.forbidden;
        if unauthorized >= posts.forbidden {
            why += &format!(" {} were answered 401, and only those count.", grouped(unauthorized));
            keys += "failure = { status = 401 }\n";
        } else {
            why += &format!(
                " {} were answered 401 or 403, and only those count. If the site also answers a failed CSRF check \
         with 403, add no ban: other sites can make their visitors fail that check.",
                grouped(posts.failed)
            );
            keys += "failure = { status = [401, 403] }\n";
        }
    }
    keys += &format!(
        "limit = \"{}/{}m\"",
        rounded(MIN_POSTS.max(HEADROOM * ordinary)),
        POST_PERIOD / 60_000
    );
    if is_named || fails || posts.peaks.visits() >= posts.floods {
        keys += "\n# ban = \"30m\"";
    } else {
        why += " Few others use it, so it may be a webhook or a service of yours: remove `shadow` if it is not.";
        keys += "\nshadow = true";
    }
    let name = words
        .iter()
        .filter(|word| word.is_ascii() && **word != "php")
        .copied()
        .collect::<Vec<_>>()
        .join("-");
    Some(Rule {
        name: if name.is_empty() { "posts".into() } else { name[..name.len().min(60)].into() },
        why,
        keys,
    })
}

fn outcome(summary: &Summary) -> String {
    let top = summary
        .most_refused
        .top
        .iter()
        .take(5)
        .map(|client| format!("{} ({})", client.client, grouped(client.requests)));
    let top = top.collect::<Vec<_>>().join(", ");
    format!(
        "Suggested from {} requests, {} to {}. It would have refused {}{}{top}.{} `tidegate replay` shows the details.",
        grouped(summary.requests),
        summary.first.strftime("%F %R"),
        summary.last.strftime("%F %R UTC"),
        grouped(summary.refused),
        if top.is_empty() { "" } else { "; the most refused clients are " },
        if summary.read_report.unparsed > 0 {
            format!(" It leaves out {}.", counted(summary.read_report.unparsed, "unparsed line"))
        } else {
            String::new()
        },
    )
}

/// Rounds up to a number that a person would pick, such as 150 for 123.
fn rounded(count: u64) -> u64 {
    count.next_multiple_of(10u64.pow(count.ilog10()) / 2)
}

fn comment(text: &str) -> String {
    let mut lines = vec!["#".to_owned()];
    for word in text.split(' ') {
        match lines.last_mut().filter(|line| line.len() + word.len() < COMMENT_WIDTH) {
            Some(line) => line.extend([" ", word]),
            None => lines.push(format!("# {word}")),
        }
    }
    lines.join("\n") + "\n"
}
