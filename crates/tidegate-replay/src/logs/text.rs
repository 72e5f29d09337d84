//! Logs with space-separated fields. Detects a line's format, and parses Envoy's and AWS ALB's.

use memchr::memchr;
use tidegate_core::policy::Need;

use super::common;
use super::entry::Draft;
use super::line_error::LineError;
use super::scan::{Fields, address, last_address, unescaped};
use super::time::TimeParser;

/// Removes the time, the stream name and the flag that container runtimes put before each line.
#[inline]
pub(super) fn without_runtime_prefix(line: &[u8]) -> &[u8] {
    let after_time =
        line.get(10).filter(|byte| **byte == b'T').and_then(|_| Some(&line[memchr(b' ', line)?..]));
    after_time
        .and_then(|rest| rest.strip_prefix(b" stdout F ").or(rest.strip_prefix(b" stderr F ")))
        .unwrap_or(line)
}

#[inline]
pub(super) fn parse(
    line: &[u8],
    time_parser: &mut TimeParser,
    draft: &mut Draft,
) -> Result<(), LineError> {
    match line {
        [b'[', b'0'..=b'9', _, _, _, b'-', ..] => envoy(line, time_parser, draft),
        [b'a'..=b'z' | b'A'..=b'Z', ..]
            if Fields(line)
                .nth(1)
                .is_some_and(|time| time.get(10) == Some(&b'T') && time.ends_with(b"Z")) =>
        {
            load_balancer(line, time_parser, draft)
        }
        _ => common::parse(line, time_parser, draft),
    }
}

/// Parses Envoy's default format, or Istio's, which has more fields in the middle and at the end.
fn envoy(line: &[u8], time_parser: &mut TimeParser, draft: &mut Draft) -> Result<(), LineError> {
    let fields: Vec<&[u8]> = Fields(line).collect();
    let [time, request, status, rest @ ..] = &fields[..] else { return Err(LineError::NoClient) };
    draft.time = Some(
        time_parser
            .read(time.get(1..time.len() - 1).unwrap_or_default())
            .ok_or(LineError::UnreadableTime)?,
    );
    let sizes = rest
        .iter()
        .position(|field| field.iter().all(u8::is_ascii_digit) && !field.is_empty())
        .unwrap_or(rest.len());
    let [_, sent, duration, _, forwarded, agent, _, host, more @ ..] = &rest[sizes..] else {
        return Err(LineError::NoClient);
    };
    // The default format has no peer, but Envoy has added that to the list.
    draft.peer = Some(
        more.get(4)
            .and_then(|peer| address(peer))
            .or_else(|| last_address(forwarded))
            .ok_or(LineError::NoClient)?,
    );
    draft.request_line(request);
    draft.status(status);
    draft.duration(duration, 1.0);
    draft.put(|need| *need == Need::Host, || host);
    draft.response_header("content-length", || sent);
    draft.forwarded(forwarded);
    draft.header("user-agent", || unescaped(agent));
    Ok(())
}

fn load_balancer(
    line: &[u8],
    time_parser: &mut TimeParser,
    draft: &mut Draft,
) -> Result<(), LineError> {
    let fields: Vec<&[u8]> = Fields(line).take(14).collect();
    let [_, time, _, client, _, _, duration, _, status, _, _, sent, request, agent] = fields[..]
    else {
        return Err(LineError::NoClient);
    };
    draft.time = Some(time_parser.read(time).ok_or(LineError::UnreadableTime)?);
    // An IPv6 client has no brackets before its port.
    draft.peer = Some(
        client
            .iter()
            .rposition(|byte| *byte == b':')
            .and_then(|colon| address(&client[..colon]))
            .ok_or(LineError::NoClient)?,
    );
    draft.request_line(request);
    // The target is a whole URL.
    draft.mark_present(|need| *need == Need::Host);
    draft.status(status);
    draft.duration(duration, 1000.0);
    draft.response_header("content-length", || sent);
    draft.header("user-agent", || unescaped(agent));
    Ok(())
}
