//! Which parts of a request, beyond its key, can bear on what a rule does.

use super::matcher::{Matcher, Strictness};
use super::rule::Rule;

impl Rule {
    /// Whether anything in a request's body can bear on what the rule does with it.
    pub(crate) fn may_read_body(&self) -> bool {
        let reads_a_field = |(matcher, strictness): (&Matcher, Strictness)| {
            matcher.query_names().next().is_some()
                || matcher.depends_on_method_field(strictness)
                || matcher.depends_on_rest_field(strictness)
        };
        self.key.may_read_body() || self.counts_challenges() || self.conditions().any(reads_a_field)
    }

    /// The rule's tables of conditions, with each strictness under which they are tested.
    pub(crate) fn conditions(&self) -> impl Iterator<Item = (&Matcher, Strictness)> {
        let as_sent = self.matcher.iter().filter(|_| self.can_reset_or_refund());
        let own = self.matchers().map(|matcher| (matcher, matcher.strictness));
        own.chain(as_sent.map(|matcher| (matcher, Strictness::AsSent)))
    }

    /// Whether the rule's count can depend on more of a request than its key.
    #[inline]
    pub fn counts_by_request(&self) -> bool {
        self.whens.iter().any(|when| when.matcher.is_some())
    }
}
