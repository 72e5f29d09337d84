//! The rules that a listener cannot enforce by itself, each with its remedy.

use super::Policy;
use super::needs::Need;
use super::rule::Rule;
use crate::key::Source;

impl Policy {
    /// Forward-auth and Envoy's service see no body and no response.
    pub fn notes(&self) -> Vec<String> {
        let blind =
            [self.api.as_ref().map(|_| "forward-auth"), self.envoy.as_ref().map(|_| "Envoy")];
        let blind = blind.into_iter().flatten().collect::<Vec<_>>().join(" or ");
        let mut notes = Vec::new();
        // Forward-auth has no attrs of its own, so such a rule is for the site's own calls.
        let is_the_sites = |rule: &Rule| {
            self.envoy.is_none()
                && rule
                    .matcher
                    .iter()
                    .any(|matcher| matcher.needs().any(|need| matches!(need, Need::Attr(_))))
        };
        for rule in self.rules.iter().filter(|rule| !blind.is_empty() && !is_the_sites(rule)) {
            let behind = |listener: &str, note: String| {
                format!("behind {listener}, rule {:?} {note}", rule.name)
            };
            notes.extend(rule.without_body_or_response().map(|note| behind(&blind, note.into())));
            notes.extend(
                self.envoy
                    .iter()
                    .flat_map(|_| rule.behind_envoy())
                    .map(|note| behind("Envoy", note)),
            );
        }
        notes
    }
}

impl Rule {
    fn without_body_or_response(&self) -> impl Iterator<Item = &'static str> {
        let notes = [
            (
                self.key.reads_body(),
                "never finds its key, which is in the body: use the proxy, or match it on an attr that the site sends to /v1/check with `body`",
            ),
            (
                self.key.sources().any(|source| matches!(source, Source::Query(_)))
                    || self.matchers().any(|matcher| {
                        matcher.query_names().next().is_some()
                            || matcher.depends_on_method_field(matcher.strictness)
                            || matcher.names_rest_path()
                    }),
                "sees no body, where Rails, Laravel and PHP also look for `_method` and for the fields of the query: for such a site, use the proxy",
            ),
            (
                self.failures.is_some(),
                "sees no failures: have the site send them to /v1/report, or use the proxy",
            ),
            (
                self.counts_slots(),
                "takes no slots: use the proxy, or match it on an attr that the site sends to /v1/check",
            ),
            (
                self.true_cost.is_some(),
                "charges only its estimate: have the site send the rest to /v1/report",
            ),
            (
                !self.refunds.is_empty(),
                "gives nothing back: use the proxy, or match it on an attr that the site sends to /v1/check",
            ),
        ];
        notes.into_iter().filter(|(applies, _)| *applies).map(|(_, note)| note)
    }

    fn behind_envoy(&self) -> Vec<String> {
        let headers = self
            .needs()
            .into_iter()
            .filter_map(|need| if let Need::Header(name) = need { Some(name) } else { None });
        let entries = headers.map(|name| {
            format!("sees the header {name} only if Envoy sends a descriptor entry header.{name}")
        });
        entries
            .chain(self.delay.map(|_| {
                "refuses instead of holding, since Envoy does not wait: use the proxy".into()
            }))
            .collect()
    }
}
