//! The parts of a request as rules read them, each worked out when it is first needed.

use std::borrow::Cow;
use std::cell::OnceCell;
use std::net::IpAddr;

use http::HeaderMap;
use http::header::{CONTENT_ENCODING, CONTENT_TYPE, HOST};
use percent_encoding::percent_decode_str;

use super::body::{self, Fields};
use super::path::{NormalPath, Target};
use super::text::{self, is_field_at, is_header_named, is_named, lossless_text};
use super::{Clients, Request, RequestError};

/// Names that are passed in must be folded already.
pub(crate) struct Facts<'r> {
    pub method: Option<&'r str>,
    pub client: Option<IpAddr>,
    sent_host: Option<&'r str>,
    target: Option<Target<'r>>,
    headers: Option<&'r HeaderMap>,
    attrs: &'r [(&'r str, &'r str)],
    /// The attrs that operators have attached.
    pub attached: Vec<(&'r str, &'r str)>,
    body: &'r [u8],
    streaming: bool,
    path: OnceCell<NormalPath<'r>>,
    host: OnceCell<Option<Cow<'r, str>>>,
    query: OnceCell<Fields<'r>>,
    form: OnceCell<Result<Fields<'r>, RequestError>>,
}

impl<'r> Facts<'r> {
    #[inline]
    pub(crate) fn new(request: &'r Request<'_>, clients: &Clients) -> Self {
        Self {
            method: request.method,
            sent_host: request.host,
            headers: request.headers,
            attrs: &request.attrs,
            attached: Vec::new(),
            body: request.body,
            streaming: request.streaming,
            client: request.peer.map(|peer| clients.client(peer, request.headers)),
            target: request.target.map(Target::parse),
            path: OnceCell::new(),
            host: OnceCell::new(),
            query: OnceCell::new(),
            form: OnceCell::new(),
        }
    }

    /// Whether the request has neither of the places where a password is sent.
    pub(crate) fn is_bare(&self) -> bool {
        let has_length = self.header("content-length").any(|length| length != "0");
        let has = |name| self.header(name).next().is_some();
        // With no headers at all, the caller has not told what the request had.
        let is_described = self.headers.is_some_and(|headers| !headers.is_empty());
        is_described
            && !self.streaming
            && self.body.is_empty()
            && !has_length
            && !has("transfer-encoding")
            && !has("authorization")
    }

    pub(crate) fn path(&self) -> Option<&NormalPath<'r>> {
        self.sent_path().map(|sent| self.path.get_or_init(|| NormalPath::new(sent)))
    }

    pub(crate) fn sent_path(&self) -> Option<&'r str> {
        self.target.map(|target| target.path)
    }

    pub(crate) fn host(&self) -> Option<&str> {
        let host = self.host.get_or_init(|| {
            let absolute = self.target.and_then(|target| target.authority);
            let header = || self.headers?.get(HOST)?.to_str().ok();
            absolute.or(self.sent_host).or_else(header).map(text::host)
        });
        host.as_deref()
    }

    pub(crate) fn header(&self, name: &str) -> impl Iterator<Item = Cow<'r, str>> {
        let headers = self.headers.into_iter().flatten();
        headers
            .filter(move |(given, _)| is_header_named(given.as_str(), name))
            .map(|(_, value)| lossless_text(value.as_bytes().trim_ascii()))
    }

    pub(crate) fn bearer(&self) -> impl Iterator<Item = String> {
        self.header("authorization").filter_map(|value| {
            let mut words = value.split_ascii_whitespace();
            let (scheme, token) = words.next().zip(words.next())?;
            scheme.eq_ignore_ascii_case("bearer").then(|| token.trim_matches('"').to_owned())
        })
    }

    /// Sites unquote and decode a cookie, so each spelling of it is one value.
    pub(crate) fn cookie(&self, name: &str) -> Vec<String> {
        let decode = |text: &str| lossless_text(&Cow::from(percent_decode_str(text))).into_owned();
        let mut values = Vec::new();
        for line in self.header("cookie") {
            let cookies = line.split(';').filter_map(|cookie| cookie.split_once('='));
            let named = cookies.filter(|(given, _)| is_named(&decode(given), name));
            values.extend(named.map(|(_, value)| decode(value.trim().trim_matches('"'))));
        }
        values
    }

    pub(crate) fn query(&self, name: &str) -> impl Iterator<Item = &str> {
        self.query_fields()
            .filter(move |(given, _)| is_field_at(given, &[name]))
            .map(|(_, value)| value)
    }

    pub(crate) fn query_fields(&self) -> impl Iterator<Item = (&str, &str)> {
        let query = self.target.map_or("", |target| target.query);
        let fields = self.query.get_or_init(|| form_urlencoded::parse(query.as_bytes()).collect());
        fields.iter().map(|(name, value)| (&**name, &**value))
    }

    /// Under this very name.
    pub(crate) fn has_header(&self, name: &str) -> bool {
        self.headers.is_some_and(|headers| headers.contains_key(name))
    }

    #[inline]
    pub(crate) fn attr(&self, name: &str) -> impl Iterator<Item = &'r str> {
        let attrs = self.attrs.iter().chain(&self.attached);
        attrs.filter(move |(given, _)| is_named(given, name)).map(|(_, value)| *value)
    }

    /// The values at `path` in the body, read both as a form and as JSON: many sites take either.
    pub(crate) fn in_body(&self, path: &[String]) -> Result<Vec<String>, RequestError> {
        if self.body.is_empty() {
            return Ok(Vec::new());
        }
        let content_type = self.content_type()?;
        let fields = self.form.get_or_init(|| body::form_fields(&content_type, self.body));
        let fields = fields.as_ref().map_err(RequestError::clone)?.iter();
        let mut values = body::json_values(&content_type, self.body, path)?;
        values.extend(
            fields.filter(|(name, _)| is_field_at(name, path)).map(|(_, value)| value.to_string()),
        );
        Ok(values)
    }

    fn content_type(&self) -> Result<Cow<'r, str>, RequestError> {
        let mut types = self.header(CONTENT_TYPE.as_str());
        let content_type = types.next().unwrap_or_default();
        if types.any(|other| other != content_type) {
            let cause = "it has two Content-Type headers".into();
            return Err(RequestError::MalformedBody { format: "HTTP", cause });
        }
        let mut encodings = self.header(CONTENT_ENCODING.as_str());
        if encodings.any(|name| !name.eq_ignore_ascii_case("identity"))
            || !body::is_like_ascii(&content_type)
        {
            return Err(RequestError::EncodedBody);
        }
        Ok(content_type)
    }
}
