//! What Tidegate's own access log says of a request beyond other logs.

/// How the gate dealt with a request. The order is that in which the requests of one millisecond
/// were decided, since their lines are written only as they end.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Handling {
    /// The line is not from the gate's access log.
    Unknown,
    /// The site answered, and the entry's status is the site's.
    Answered,
    /// The site answered a last chance with a failure, and the gate then refused it.
    AnsweredThenRefused,
    /// The request was admitted, and never reached the site.
    NotSent,
    /// The site may have read the request, and gave no answer.
    NoAnswer,
    /// The request was admitted, and its client broke it off.
    BrokenOff,
    /// The rules could not read the request, and counted it under its address.
    Malformed,
    /// A limit refused the request.
    Limited,
    /// A limit refused the request, and `max_delay` has had its chance.
    LimitedAfterDelay,
    /// The request was refused for another reason, such as a ban that a limit has just started.
    Refused,
    /// The request got no verdict, so a replay leaves it out.
    Undecided,
}

impl Handling {
    const ALL: [Self; 11] = [
        Self::Unknown,
        Self::Answered,
        Self::AnsweredThenRefused,
        Self::NotSent,
        Self::NoAnswer,
        Self::BrokenOff,
        Self::Malformed,
        Self::Limited,
        Self::LimitedAfterDelay,
        Self::Refused,
        Self::Undecided,
    ];

    /// Works the handling out from a line's `reason` and `upstream_error`, and from whether it has
    /// an `upstream_status` and a `delayed_ms`.
    pub(super) fn of(
        reason: &[u8],
        upstream_error: Option<&[u8]>,
        was_answered: bool,
        may_have_waited: bool,
    ) -> Self {
        match (reason, upstream_error) {
            (b"undecided" | b"abandoned", _) => Self::Undecided,
            (b"ok", _) if was_answered => Self::Answered,
            _ if was_answered => Self::AnsweredThenRefused,
            (b"ok", Some(b"not_sent")) => Self::NotSent,
            (b"ok", Some(b"no_answer")) => Self::NoAnswer,
            (b"ok", _) => Self::BrokenOff,
            (b"malformed", _) => Self::Malformed,
            (b"limited", _) if may_have_waited => Self::LimitedAfterDelay,
            (b"limited", _) => Self::Limited,
            _ => Self::Refused,
        }
    }

    pub(super) fn from_index(index: u8) -> Option<Self> {
        Self::ALL.get(usize::from(index)).copied()
    }

    /// Returns its place among the requests of one millisecond.
    pub(super) fn rank(self) -> Self {
        if self.was_refused_at_once() { self } else { Self::Unknown }
    }

    pub(crate) fn was_refused_at_once(self) -> bool {
        self >= Self::Limited
    }
}
