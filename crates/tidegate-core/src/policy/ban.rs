//! A rule's ban policy: how long its bans last, and which requests they cover.

use crate::units::Span;

/// How a rule bans: its `ban`, `ban_scope` and `ban_forget`.
#[derive(Clone, Debug)]
pub(crate) struct BanPolicy {
    /// The length of the ban for each strike. The last one repeats, and `None` has no end.
    pub lengths: Vec<Option<Span>>,
    pub scope: ScopeKind,
    /// How long after a ban ends its strike is forgotten.
    pub forget: Span,
}

/// Which requests a rule's bans cover. Unlike a stored ban's scope, it names no particular host.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum ScopeKind {
    All,
    Rule,
    Host,
}

impl BanPolicy {
    /// Returns when a ban for `strike` that starts `now` ends, and when the strike is forgotten.
    pub(crate) fn ends(&self, strike: usize, now: u64) -> (Option<u64>, Option<u64>) {
        let ends =
            self.lengths[strike.min(self.lengths.len()) - 1].map(|length| now + length.millis());
        let remembered = if self.lengths.len() > 1 { self.forget.millis() } else { 0 };
        (ends, ends.map(|ends| ends + remembered))
    }
}
