//! JSON Lines: Tidegate's own, and those of Caddy, Traefik, Envoy and nginx.

use std::borrow::Cow;
use std::fmt;

use serde::Deserialize;
use serde::de::{Deserializer, MapAccess, Visitor};
use serde_json::value::RawValue;
use tidegate_core::policy::Need;

use super::entry::{Draft, HAS_PASSWORD};
use super::fields::{Field, Line};
use super::gate::Handling;
use super::line_error::LineError;
use super::scan::lossy;
use super::text;
use super::time::TimeParser;

const TIDEGATE_FIELDS: [&str; 12] = [
    "time",
    "status",
    "ip",
    "method",
    "host",
    "path",
    "headers",
    "attrs",
    "body",
    "cost",
    "response_headers",
    "duration_ms",
];
/// Caddy logs every header, but hides the values of these.
const REDACTED: [&str; 3] = ["authorization", "cookie", "proxy-authorization"];

/// An object's members in order, with their values still as JSON.
#[derive(Default)]
struct Members<'l>(Vec<(Text<'l>, &'l RawValue)>);

#[derive(Deserialize)]
struct Text<'l>(#[serde(borrow)] Cow<'l, str>);

pub(super) fn parse(
    line: &[u8],
    time_parser: &mut TimeParser,
    draft: &mut Draft,
) -> Result<(), LineError> {
    let line = lossy(line);
    let members: Members<'_> = serde_json::from_str(&line).map_err(|_| LineError::InvalidJson)?;
    // Docker keeps each line that a container prints inside an object of its own.
    if let Some((printed, _)) = members.get("log").zip(members.get("stream")) {
        let is_string = printed.get().starts_with('"');
        let printed = scalar(printed);
        // Each level of nesting doubles the escapes, so this recursion cannot go deep.
        let parse = if printed.starts_with(b"{") && is_string { parse } else { text::parse };
        return parse(printed.trim_ascii(), time_parser, draft);
    }
    if members.get("logger").is_some_and(|logger| !scalar(logger).starts_with(b"http.log.access")) {
        return Err(LineError::NotAccessLog);
    }

    let is_tidegate_format = members
        .0
        .iter()
        .all(|(name, _)| TIDEGATE_FIELDS.iter().any(|own| name.0.eq_ignore_ascii_case(own)));
    if members.get("cost").is_some_and(|cost| {
        !scalar(cost).strip_suffix(b".0").unwrap_or(&scalar(cost)).iter().all(u8::is_ascii_digit)
    }) {
        return Err(LineError::InvalidCost);
    }
    let mut gathered = Line::default();
    gather(&members, &mut gathered, draft);
    if let Some(request) = members.get("request").and_then(Members::of) {
        gather(&request, &mut gathered, draft);
        draft.mark_present(|need| matches!(need, Need::Header(name) | Need::ResponseHeader(name) if !REDACTED.contains(&name.as_str())));
    }
    gathered.finish(is_tidegate_format, time_parser, draft)?;
    note_handling(&members, draft);
    // Tidegate's format lists every header, so a header that they leave out was not sent.
    draft.mark_present(|need| {
        is_tidegate_format && matches!(need, Need::Header(_)) && members.get("headers").is_some()
    });
    Ok(())
}

/// Reads what the gate did with a request, if the line is from its access log.
fn note_handling(members: &Members<'_>, draft: &mut Draft) {
    let Some(reason) = members.get("allowed").and(members.get("reason")).map(scalar) else {
        return;
    };
    let upstream_status = members.get("upstream_status").map(scalar);
    let upstream_error = members.get("upstream_error").map(scalar);
    draft.handling = Handling::of(
        &reason,
        upstream_error.as_deref(),
        upstream_status.is_some(),
        members.get("delayed_ms").is_some(),
    );
    if let Some(status) = upstream_status {
        draft.status(&status);
    }
    let response_time = members.get("upstream_ms").and_then(|millis| millis.get().parse().ok());
    draft.response_time = response_time.unwrap_or(0);
    // The log has all that the gate's rules read, so what a line leaves out was not there.
    draft.mark_present(|need| {
        matches!(need, Need::Header(_) | Need::ResponseHeader(_) | Need::Body | Need::Host)
    });
}

fn gather<'l>(members: &Members<'l>, line: &mut Line<'l>, draft: &mut Draft) {
    // `duration` is in seconds for Caddy, milliseconds for Envoy and nanoseconds for Traefik.
    let duration_unit = if members.get("ts").is_some() {
        1e3
    } else if members.get("start_time").is_some() {
        1.0
    } else {
        1e-6
    };
    for (Text(name), value) in &members.0 {
        let Some(inner) = Members::of(value).filter(|_| name != "body") else {
            let field = if name.eq_ignore_ascii_case("duration") {
                Some(Field::Duration(duration_unit))
            } else {
                Field::named(name)
            };
            if let Some(field) = field {
                let value = scalar(value);
                if *value != *b"REDACTED" {
                    line.add(&field, value, draft);
                }
            }
            continue;
        };
        let group = name.to_ascii_lowercase();
        for (Text(name), values) in &inner.0 {
            let values = || {
                serde_json::from_str(values.get())
                    .unwrap_or_else(|_| vec![*values])
                    .into_iter()
                    .map(scalar)
            };
            match group.as_str() {
                "headers" => {
                    for value in values().filter(|value| **value != *b"REDACTED") {
                        draft.header(name, || value);
                    }
                }
                "resp_headers" | "response_headers" => {
                    for value in values() {
                        draft.response_header(name, || value);
                    }
                }
                "attrs" => {
                    for value in values() {
                        draft.attr(name, &value);
                    }
                }
                _ => {}
            }
            if group == "headers" && name.eq_ignore_ascii_case("authorization") {
                draft.header(HAS_PASSWORD, || "1");
            }
        }
    }
}

/// Returns a string's text, or any other value as it is written. Null gives an empty slice.
fn scalar(value: &RawValue) -> Cow<'_, [u8]> {
    // Check the first character, since a failed parse is far slower than the rest of the line.
    if !value.get().starts_with(['"', 'n']) {
        return value.get().as_bytes().into();
    }
    match serde_json::from_str::<Option<Text<'_>>>(value.get()) {
        Ok(Some(Text(Cow::Borrowed(text)))) => text.as_bytes().into(),
        Ok(Some(Text(Cow::Owned(text)))) => text.into_bytes().into(),
        Ok(None) => Cow::default(),
        Err(_) => value.get().as_bytes().into(),
    }
}

impl<'l> Members<'l> {
    fn of(value: &'l RawValue) -> Option<Self> {
        value.get().starts_with('{').then(|| serde_json::from_str(value.get()).ok())?
    }

    fn get(&self, wanted: &str) -> Option<&'l RawValue> {
        self.0.iter().find(|(name, _)| name.0.eq_ignore_ascii_case(wanted)).map(|(_, value)| *value)
    }
}

impl<'l> Deserialize<'l> for Members<'l> {
    fn deserialize<D: Deserializer<'l>>(input: D) -> Result<Self, D::Error> {
        input.deserialize_map(Self::default())
    }
}

impl<'l> Visitor<'l> for Members<'l> {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'l>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some(member) = map.next_entry()? {
            self.0.push(member);
        }
        Ok(self)
    }
}
