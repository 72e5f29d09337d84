//! The parts of a request as rules read them, each worked out when it is first needed.

use std::borrow::Cow;
use std::cell::OnceCell;
use std::net::IpAddr;

use http::header::{COOKIE, HOST};
use percent_encoding::percent_decode_str;

use super::body;
use super::body::Fields;
use super::clients::Clients;
use super::conventions::{METHOD_FIELD, METHOD_HEADERS, REST_FIELD, REST_PREFIX, TOKEN_FIELD};
use super::cookie::cookie_value;
use super::credentials::{first_token, may_name_a_password, only_opens_handshake, tokens_in};
use super::error::RequestError;
use super::names::{header_values, is_field_at, is_header_named, is_named};
use super::parsed_body::ParsedBody;
use super::parts::Request;
use super::path::{NormalPath, Target};
use super::route::Routes;
use super::source::Source;
use super::text::{fold, lossless_text, normal_host};

/// A request as rules read it. Names passed to its methods must already be [folded](fold).
pub(crate) struct Facts<'r> {
    pub method: Option<&'r str>,
    pub client: Option<IpAddr>,
    /// What a trusted proxy wrote in place of the client's address, if that is no address.
    pub unreadable_address: Option<&'r [u8]>,
    /// The names and values of the attr records that apply to the request.
    pub attached: Vec<(&'r str, &'r str)>,
    pub parsed_body: Option<&'r ParsedBody>,
    /// Set if the caller has named one rule and given its key, in place of describing a request.
    pub named: Option<&'r NamedRule<'r>>,
    request: &'r Request<'r>,
    /// Many requests need none of these, so they cost nothing until one is asked for.
    derived: OnceCell<Derived<'r>>,
}

/// The parts of a request that take work to read.
#[derive(Default)]
struct Derived<'r> {
    target: OnceCell<Target<'r>>,
    path: OnceCell<NormalPath<'r>>,
    routes: OnceCell<Box<Routes<'r>>>,
    host: OnceCell<Option<Cow<'r, str>>>,
    query: OnceCell<Fields<'r>>,
}

/// A rule that a caller has named, and the key that it has given.
pub(crate) struct NamedRule<'r> {
    /// The rule's place in its policy.
    pub index: usize,
    /// The source and the value of each part of the key.
    pub values: &'r [(&'r Source, &'r str)],
}

impl<'r> Facts<'r> {
    #[inline(always)]
    pub(crate) fn new(request: &'r Request<'_>, clients: &Clients) -> Self {
        let found = request.peer.map(|peer| clients.search(peer, request.headers));
        Self {
            method: request.method,
            client: found.map(|(client, _)| client),
            unreadable_address: found.and_then(|(_, entry)| entry),
            attached: Vec::new(),
            parsed_body: request.parsed_body,
            named: None,
            request,
            derived: OnceCell::new(),
        }
    }

    /// Whether the request was sent with this method.
    pub(crate) fn is_method(&self, name: &str) -> bool {
        self.method.is_some_and(|method| method.eq_ignore_ascii_case(name))
    }

    /// Returns the methods that a framework may use in place of the one that was sent.
    ///
    /// Frameworks take `_method` from a `POST`. WordPress's REST API takes it from the query of any
    /// request: set `in_any_query` for that.
    pub(crate) fn method_overrides(&self, in_any_query: bool) -> Vec<String> {
        let mut methods = Vec::new();
        for (name, value) in self.request.headers.into_iter().flatten() {
            if METHOD_HEADERS.iter().any(|known| is_header_named(name.as_str(), known)) {
                methods.extend(lossless_text(value.as_bytes()).split(',').map(String::from));
            }
        }
        let is_post = self.is_method("POST");
        if in_any_query || is_post {
            methods.extend(self.rare_field(METHOD_FIELD, "method", is_post).map(String::from));
        }
        // Ruby's upper case of `ſ` is `S`.
        let methods = methods.iter().map(|method| fold(method).to_uppercase());
        methods.filter(|method| !method.is_empty()).collect()
    }

    /// Whether the request has a body, as far as its caller has said.
    pub(crate) fn has_body(&self) -> bool {
        self.request.streaming
            || !self.request.body.is_empty()
            || self.header("content-length").any(|length| length != "0")
            || self.header("transfer-encoding").next().is_some()
    }

    /// Returns whether the request is known to have no password or token in `Authorization`.
    pub(crate) fn has_no_credentials(&self) -> bool {
        // With no headers at all, the caller has not told what the request had.
        self.request.headers.is_some_and(|headers| !headers.is_empty())
            && self.header("authorization").all(|value| only_opens_handshake(&value))
    }

    /// Returns whether the request has a method and content type that a login form could have.
    pub(crate) fn may_send_a_login_form(&self) -> bool {
        let updates = self.is_method("PUT") || self.is_method("PATCH");
        self.may_be_post() || (updates && self.has_content_type(&["form", "json"]))
    }

    /// Whether the request may have a password in a login form, which some sites also answer with
    /// a 401 that asks for Basic credentials.
    pub(crate) fn may_send_a_password(&self) -> bool {
        let is_unread_form = || {
            self.has_body()
                && (self.has_content_type(&["form", "multipart", "json", "text/plain"])
                    || self.header("content-type").next().is_none())
        };
        let in_body = self.parsed_body.and_then(|body| body.may_name_a_password);
        self.may_send_a_login_form()
            && (in_body.unwrap_or_else(is_unread_form)
                || may_name_a_password(self.sent_query().as_bytes()))
    }

    /// Whether PHP may read the request's body as a form.
    pub(crate) fn may_post_a_form(&self) -> bool {
        self.may_be_post()
            && (self.has_content_type(&["form"]) || self.header("content-type").next().is_none())
    }

    fn may_be_post(&self) -> bool {
        self.method.is_none() || self.is_method("POST")
    }

    fn has_content_type(&self, words: &[&str]) -> bool {
        let mut types = self.header("content-type").map(|value| value.to_ascii_lowercase());
        types.any(|value| words.iter().any(|word| value.contains(word)))
    }

    /// Returns the normalized path.
    pub(crate) fn path(&self) -> Option<&NormalPath<'r>> {
        self.sent_path().map(|sent| self.derived().path.get_or_init(|| NormalPath::new(sent)))
    }

    /// Returns the path exactly as it was sent.
    pub(crate) fn sent_path(&self) -> Option<&'r str> {
        self.target().map(|target| target.path)
    }

    /// Returns the other paths whose handler a framework may run, or `None` if there can be none.
    #[inline]
    pub(crate) fn routes(&self) -> Option<&Routes<'r>> {
        let sent = self
            .sent_path()
            .filter(|sent| memchr::memchr3(b'.', b'%', b'@', sent.as_bytes()).is_some())?;
        let normal = self.path()?;
        let only_fetches = self.method.is_none() || self.is_method("GET") || self.is_method("HEAD");
        Some(
            self.derived().routes.get_or_init(|| Box::new(Routes::new(sent, normal, only_fetches))),
        )
    }

    /// The REST paths that the request names in WordPress's `rest_route`, as paths under
    /// `/wp-json`.
    pub(crate) fn rest_routes(&self) -> impl Iterator<Item = String> {
        let in_body = self.parsed_body.is_some() && self.may_post_a_form();
        let routes = self.rare_field(REST_FIELD, "route", in_body);
        routes.map(|route| {
            NormalPath::new(&format!("{REST_PREFIX}/{}", route.trim())).path.into_owned()
        })
    }

    /// The values of a `path` key: the request's own path, and each that it may be routed to.
    pub(crate) fn path_keys(&self) -> impl Iterator<Item = Cow<'_, str>> {
        let unsuffixed = self.routes().and_then(|routes| routes.without_format.as_ref());
        let normal = self.path().into_iter().chain(unsuffixed).map(|normal| &*normal.path);
        let rewritten = self.routes().into_iter().flat_map(|routes| &routes.rewritten);
        let paths = normal.chain(rewritten.map(String::as_str)).map(Cow::Borrowed);
        paths.chain(self.rest_routes().map(Cow::Owned))
    }

    /// Returns the normalized host: from an absolute target, or else the caller, or else `Host`.
    pub(crate) fn host(&self) -> Option<&str> {
        let host = self.derived().host.get_or_init(|| {
            let absolute = self.target().and_then(|target| target.authority);
            let header = || self.request.headers?.get(HOST)?.to_str().ok();
            absolute.or(self.request.host).or_else(header).map(normal_host)
        });
        host.as_deref()
    }

    /// Returns the values of a header, under any spelling of its name.
    pub(crate) fn header(&self, name: &str) -> impl Iterator<Item = Cow<'r, str>> {
        header_values(self.request.headers, name)
    }

    /// Whether there is a header of exactly this name.
    pub(crate) fn has_header(&self, name: &str) -> bool {
        self.request.headers.is_some_and(|headers| headers.contains_key(name))
    }

    /// Every bearer token that a framework may find in the request.
    pub(crate) fn bearer(&self) -> Vec<String> {
        let mut tokens = self.header_tokens();
        // Beside a token in a header, one in the body is data, such as a token for another service.
        let in_fields = self.rare_field(TOKEN_FIELD, "token", tokens.is_empty());
        tokens.extend(in_fields.map(|value| first_token(value).into()));
        tokens
    }

    /// The bearer tokens in the request's `Authorization` headers.
    pub(crate) fn header_tokens(&self) -> Vec<String> {
        let lines: smallvec::SmallVec<_, 1> = self.header("authorization").collect();
        // A server hands a repeated header to the site as one, joined by commas.
        let joined = (lines.len() > 1).then(|| Cow::Owned(lines.join(", ")));
        let tokens = lines.iter().chain(&joined).flat_map(|line| tokens_in(line));
        tokens.filter(|token| !token.is_empty()).map(String::from).collect()
    }

    /// Returns the decoded values of a cookie, under any spelling of its name.
    pub(crate) fn cookie(&self, name: &str) -> Vec<String> {
        let mut values = Vec::new();
        for line in self.header("cookie") {
            // Python's `SimpleCookie` also parts cookies at spaces.
            let spaced = line.split(';').map(str::trim).filter(|piece| {
                piece.contains([' ', '\t'])
                    && piece.split_ascii_whitespace().all(|word| word.contains('='))
            });
            let cookies = line.split(';').chain(spaced.flat_map(str::split_ascii_whitespace));
            let cookies = cookies.filter_map(|cookie| cookie.split_once('='));
            let named = cookies.filter(|(given, _)| {
                is_field_at(&percent_decode_str(given).decode_utf8_lossy(), &[name])
            });
            values.extend(named.map(|(_, value)| cookie_value(value)));
        }
        values
    }

    /// Returns whether there is a cookie of exactly this name, in a header that is spelt `Cookie`.
    pub(crate) fn has_cookie(&self, name: &str) -> bool {
        let lines = self.request.headers.into_iter().flat_map(|headers| headers.get_all(COOKIE));
        let mut cookies = lines.flat_map(|line| line.as_bytes().split(|byte| *byte == b';'));
        cookies.any(|cookie| {
            cookie
                .trim_ascii_start()
                .strip_prefix(name.as_bytes())
                .is_some_and(|rest| rest.starts_with(b"="))
        })
    }

    /// Returns whether the request comes from the access log, with stand-ins for its secrets.
    pub(crate) fn is_redacted(&self) -> bool {
        self.request.is_redacted
    }

    /// Returns the values of an attr: the caller's first, and then those from records.
    #[inline]
    pub(crate) fn attr(&self, name: &str) -> impl Iterator<Item = &'r str> {
        let attrs = self.request.attrs.iter().chain(&self.attached);
        attrs.filter(move |(given, _)| is_named(given, name)).map(|(_, value)| *value)
    }

    /// Returns the value of an attr if it is the request's only one, and is spelt exactly as `name`.
    #[inline(always)]
    pub(crate) fn only_attr(&self, name: &str) -> Option<&'r str> {
        match self.request.attrs[..] {
            [(given, value)] if given == name && self.attached.is_empty() => Some(value),
            _ => None,
        }
    }

    /// The values of a query field, under any spelling of its name.
    pub(crate) fn query(&self, name: &str) -> impl Iterator<Item = &str> {
        self.query_fields()
            .filter(move |(given, _)| is_field_at(given, &[name]))
            .map(|(_, value)| value)
    }

    /// The values of a query field, and of the body's field of that name, which Rails, Laravel and
    /// PHP's `$_REQUEST` merge with it.
    pub(crate) fn merged_query(&self, name: &str) -> impl Iterator<Item = &str> {
        self.query(name).chain(self.body_field(name))
    }

    /// The names of the query's fields as every framework reads them, split at `&` alone.
    pub(crate) fn plain_query_names(&self) -> impl Iterator<Item = Cow<'r, str>> {
        form_urlencoded::parse(self.sent_query().as_bytes()).map(|(name, _)| name)
    }

    /// The values of a `query` key.
    pub(crate) fn query_key(&self, name: &str) -> Result<impl Iterator<Item = &str>, RequestError> {
        self.check_query_charset()?;
        Ok(self.merged_query(name))
    }

    /// The values of a `form` or `json` key: those at `path` in the body, and in the query.
    pub(crate) fn body_key(
        &self,
        path: &[String],
    ) -> Result<impl Iterator<Item = &str>, RequestError> {
        self.check_query_charset()?;
        let in_body = self.parsed_body.map_or(Ok(&[][..]), |body| body.values_at(path))?;
        let in_query = self.query_fields().filter(move |(name, _)| is_field_at(name, path));
        Ok(in_body.iter().map(String::as_str).chain(in_query.map(|(_, value)| value)))
    }

    /// Fails if `Content-Type` names a character set such as UTF-16, since Django decodes the query
    /// in it.
    fn check_query_charset(&self) -> Result<(), RequestError> {
        let is_plain = self.sent_query().is_empty()
            || self.header("content-type").all(|value| body::is_like_ascii(&value));
        if is_plain { Ok(()) } else { Err(RequestError::EncodedBody) }
    }

    /// The values of a field that few requests have: in the query, and in the body if `in_body`.
    /// The query is parsed only if it has escapes or `word`, which is in every spelling of the
    /// name.
    fn rare_field(&self, name: &str, word: &str, in_body: bool) -> impl Iterator<Item = &str> {
        let query = self.sent_query();
        let in_query = (query.contains('%') || query.contains(word)).then(|| self.query(name));
        in_query.into_iter().flatten().chain(self.body_field(name).filter(move |_| in_body))
    }

    /// Returns the values of a field in the body. A rule that reads one must ask for it in its body
    /// plan, or it would find the field only when another rule asks.
    fn body_field(&self, name: &str) -> impl Iterator<Item = &str> {
        let fields = self.parsed_body.into_iter().flat_map(|body| &body.fields);
        fields.filter(move |field| field.name == name).map(|field| field.value.as_str())
    }

    #[inline]
    fn derived(&self) -> &Derived<'r> {
        self.derived.get_or_init(Derived::default)
    }

    #[inline]
    fn target(&self) -> Option<Target<'r>> {
        self.request.target.map(|sent| *self.derived().target.get_or_init(|| Target::parse(sent)))
    }

    fn sent_query(&self) -> &'r str {
        self.target().map_or("", |target| target.query)
    }

    fn query_fields(&self) -> impl Iterator<Item = (&str, &str)> {
        let fields = self.derived().query.get_or_init(|| {
            let query = self.sent_query();
            let parse = |text: &'r str| form_urlencoded::parse(text.as_bytes());
            // Rack also splits a query at `;`.
            let at_semicolons = query
                .split('&')
                .filter(|field| field.contains(';'))
                .flat_map(|field| field.split(';'));
            parse(query).chain(at_semicolons.flat_map(parse)).collect()
        });
        fields.iter().map(|(name, value)| (&**name, &**value))
    }
}
