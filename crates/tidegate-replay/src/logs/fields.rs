//! What a named field of a log means. nginx's variables and the keys of JSON logs share the names.

use std::borrow::Cow;

use tidegate_core::policy::Need;

use super::entry::Draft;
use super::line_error::LineError;
use super::scan::{address, last_address};
use super::time::TimeParser;

/// The meaning of a named field. A `u8` is a rank: if a line has several fields with the same
/// meaning, the lowest rank wins.
#[derive(Clone, Debug, PartialEq)]
pub(super) enum Field {
    Time(u8),
    Peer(u8),
    RequestLine,
    Method,
    Host(u8),
    Target(u8),
    Query,
    Status,
    /// The request's duration. The number is how many milliseconds one unit is.
    Duration(f64),
    Body,
    Cost,
    User,
    Forwarded(u8),
    Header(String),
    ResponseHeader(String),
}

/// Collects the values of one line that several fields may supply, or that must be combined.
#[derive(Default)]
pub(super) struct Line<'l> {
    time: BestRanked<'l>,
    peer: BestRanked<'l>,
    host: BestRanked<'l>,
    target: BestRanked<'l>,
    forwarded: BestRanked<'l>,
    query: Option<Cow<'l, [u8]>>,
    request: Option<Cow<'l, [u8]>>,
    method: Option<Cow<'l, [u8]>>,
}

/// The value with the lowest rank so far. A blank value ranks last.
#[derive(Default)]
struct BestRanked<'l>(Option<(u8, Cow<'l, [u8]>)>);

impl Field {
    pub(super) fn named(name: &str) -> Option<Self> {
        let name = if name.bytes().any(|byte| byte.is_ascii_uppercase()) {
            name.to_ascii_lowercase().into()
        } else {
            Cow::from(name)
        };
        Some(match &*name {
            "startutc" | "start_time" | "msec" | "ts" => Self::Time(0),
            "time" | "time_iso8601" | "time_local" | "startlocal" | "timestamp" | "@timestamp" => {
                Self::Time(1)
            }
            "ip" | "remote_addr" | "remote_ip" | "clientaddr" | "downstream_remote_address" => {
                Self::Peer(0)
            }
            "realip_remote_addr" | "proxy_protocol_addr" | "client_ip" => Self::Peer(1),
            "request" => Self::RequestLine,
            "method" | "request_method" | "requestmethod" => Self::Method,
            "host" | "http_host" | "requesthost" | ":authority" | "authority" => Self::Host(0),
            "server_name" | "vhost" => Self::Host(1),
            "request_uri" | "requestpath" | "x-envoy-origin-path" => Self::Target(0),
            "path" | "uri" | "document_uri" => Self::Target(1),
            "args" | "query_string" => Self::Query,
            "status" | "downstreamstatus" | "response_code" => Self::Status,
            "request_time" => Self::Duration(1000.0),
            "duration_ms" => Self::Duration(1.0),
            "body" | "request_body" => Self::Body,
            "cost" => Self::Cost,
            "remote_user" | "clientusername" | "user_id" => Self::User,
            "http_x_forwarded_for"
            | "x-forwarded-for"
            | "x_forwarded_for"
            | "request_x-forwarded-for" => Self::Forwarded(0),
            "proxy_add_x_forwarded_for" | "clienthost" => Self::Forwarded(1),
            "user-agent" | "user_agent" => Self::Header("user-agent".into()),
            "body_bytes_sent" | "size" | "downstreamcontentsize" => {
                Self::ResponseHeader("content-length".into())
            }
            name => {
                let after = |prefixes: &[&str]| {
                    prefixes.iter().find_map(|prefix| name.strip_prefix(prefix)).map(String::from)
                };
                after(&["http_", "request_"]).map(Self::Header).or_else(|| {
                    after(&["sent_http_", "upstream_http_", "downstream_"])
                        .map(Self::ResponseHeader)
                })?
            }
        })
    }
}

impl<'l> Line<'l> {
    pub(super) fn add(&mut self, field: &Field, value: Cow<'l, [u8]>, draft: &mut Draft) {
        match field {
            Field::Time(rank) => self.time.offer(*rank, value),
            Field::Peer(rank) => self.peer.offer(*rank, value),
            Field::Host(rank) => self.host.offer(*rank, value),
            Field::Target(rank) => self.target.offer(*rank, value),
            Field::Forwarded(rank) => self.forwarded.offer(*rank, value),
            Field::Query => self.query = Some(value),
            Field::RequestLine => self.request = Some(value),
            Field::Method => self.method = Some(value),
            Field::Status => draft.status(&value),
            Field::Duration(unit) => draft.duration(&value, *unit),
            Field::Body => draft.put(|need| *need == Need::Body, || value),
            Field::Cost => draft.cost(&value),
            Field::User if is_blank(&value) => {}
            Field::User => draft.attr("user", &value),
            Field::Header(name) => draft.header(name, || value),
            Field::ResponseHeader(name) => draft.response_header(name, || value),
        }
    }

    /// Writes the collected values to `draft`. Only Tidegate's own format may leave out the client.
    pub(super) fn finish(
        self,
        is_tidegate_format: bool,
        time_parser: &mut TimeParser,
        draft: &mut Draft,
    ) -> Result<(), LineError> {
        draft.time = Some(
            self.time
                .value()
                .and_then(|time| time_parser.read(time))
                .ok_or(LineError::UnreadableTime)?,
        );
        draft.peer = match self.peer.value().filter(|peer| !is_blank(peer)) {
            None if is_tidegate_format => None,
            Some(peer) if is_tidegate_format => Some(address(peer).ok_or(LineError::NoClient)?),
            peer => Some(
                peer.and_then(address)
                    .or_else(|| last_address(self.forwarded.value()?))
                    .ok_or(LineError::NoClient)?,
            ),
        };
        match (&self.request, self.target.value()) {
            (Some(request), _) => draft.request_line(request),
            (None, Some(path)) => {
                match self.query.filter(|query| !is_blank(query) && !path.contains(&b'?')) {
                    Some(query) => draft.target(&[path, b"?", &query].concat()),
                    None => draft.target(path),
                }
            }
            (None, None) => {}
        }
        if let Some(method) = self.method
            && self.request.is_none()
        {
            draft.method(&method);
        }
        if let Some(host) = self.host.value() {
            draft.put(|need| *need == Need::Host, || host);
        }
        if let Some(list) = self.forwarded.value() {
            draft.forwarded(list);
        }
        Ok(())
    }
}

impl<'l> BestRanked<'l> {
    fn offer(&mut self, rank: u8, value: Cow<'l, [u8]>) {
        let rank = if is_blank(&value) { u8::MAX } else { rank };
        if self.0.as_ref().is_none_or(|(best, _)| rank < *best) {
            self.0 = Some((rank, value));
        }
    }

    fn value(&self) -> Option<&[u8]> {
        self.0.as_ref().map(|(_, value)| &**value)
    }
}

fn is_blank(value: &[u8]) -> bool {
    matches!(value, b"" | b"-")
}
