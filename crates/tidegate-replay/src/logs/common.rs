//! The common and combined log formats, with what servers usually add before and after.

use memchr::{memchr, memchr_iter};
use tidegate_core::policy::Need;

use super::entry::Draft;
use super::line_error::LineError;
use super::scan::{Fields, address, last_address, unescaped};
use super::time::TimeParser;

const MAX_TIME_BYTES: usize = 40;

#[inline]
pub(super) fn parse(
    line: &[u8],
    time_parser: &mut TimeParser,
    draft: &mut Draft,
) -> Result<(), LineError> {
    // An IPv6 address, a syslog prefix or a user's name may have brackets too.
    let mut bracketed = memchr_iter(b'[', line).filter_map(|open| {
        let inside = &line[open + 1..line.len().min(open + MAX_TIME_BYTES)];
        let time = &inside[..memchr(b']', inside).filter(|length| *length > 18)?];
        Some((&line[..open], time_parser.read(time)?, &line[open + time.len() + 2..]))
    });
    let (before, time, after) = bracketed.next().ok_or(LineError::UnreadableTime)?;
    draft.time = Some(time);
    client(before, draft).ok_or(LineError::NoClient)?;

    let mut fields = Fields(after);
    draft.request_line(fields.next().unwrap_or_default());
    let mut rest = || {
        draft.status(fields.next()?);
        let size = fields.next()?;
        draft.response_header("content-length", || size);
        for name in ["referer", "user-agent"] {
            let value = fields.next()?;
            draft.header(name, || unescaped(value));
        }
        let forwarded =
            fields.next().filter(|list| *list == b"-" || last_address(list).is_some())?;
        draft.forwarded(forwarded);
        Some(())
    };
    rest();
    Ok(())
}

/// Parses `[HOST] CLIENT IDENT USER`. The client may be a forwarded list that ends with the peer.
#[inline]
fn client(text: &[u8], draft: &mut Draft) -> Option<()> {
    if let Some(peer) = text.strip_suffix(b" - - ").and_then(address) {
        draft.peer = Some(peer);
        return Some(());
    }
    let mut fields = Fields(text);
    let mut previous = &[][..];
    let mut field = fields.next()?;
    let mut skipped = 0;
    let mut peer = loop {
        match address(field.strip_suffix(b",").unwrap_or(field)).or_else(|| last_address(field)) {
            Some(peer) => break peer,
            None => (previous, field, skipped) = (field, fields.next()?, skipped + 1),
        }
    };
    let start = text.len() - fields.0.len() - field.len().min(text.len() - fields.0.len());
    let mut is_list = field.contains(&b',');
    let mut end = text.len() - fields.0.len();
    // An address before the peer is a forwarded client, unless its port shows it to be a virtual host.
    while let Some(next) = fields.next() {
        let Some(nearer) = last_address(next.strip_suffix(b",").unwrap_or(next)) else { break };
        if field.ends_with(b",") {
            (is_list, end) = (true, text.len() - fields.0.len());
        } else if !field.contains(&b':') || !field.contains(&b'.') {
            is_list = true;
        } else {
            (previous, skipped) = (field, skipped + 1);
        }
        (peer, field) = (nearer, next);
    }
    draft.peer = Some(peer);
    if skipped == 1 {
        draft.put(|need| *need == Need::Host, || previous);
    }
    if is_list {
        draft.header("x-forwarded-for", || text[start.saturating_sub(1)..end].trim_ascii());
    }
    let user = fields.0.trim_ascii();
    if !matches!(user, b"" | b"-") {
        draft.attr("user", user);
    }
    Some(())
}
