//! Reduces the many spellings of a path to one.

use std::borrow::Cow;

use percent_encoding::percent_decode_str;

/// A request target, taken apart.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Target<'a> {
    /// The host and port, which only an absolute-form target has.
    pub authority: Option<&'a str>,
    pub path: &'a str,
    pub query: &'a str,
}

/// A path after decoding, merging slashes, resolving dots, and dropping case, `;parameters` and
/// a trailing slash.
#[derive(Debug)]
pub(crate) struct NormalPath<'a> {
    pub path: Cow<'a, str>,
    /// The path as other sites may read it. Sites disagree on whether `%2F` and `\` separate
    /// segments, and some resolve no dots. A rule matches if any reading does.
    pub others: Vec<String>,
}

impl<'a> Target<'a> {
    #[inline]
    pub(crate) fn parse(target: &'a str) -> Self {
        let (path, query) =
            match memchr::memchr2(b'?', b'#', target.as_bytes()).map(|at| target.split_at(at)) {
                Some((path, rest)) => {
                    (path, rest.split('#').next().and_then(|query| query.get(1..)).unwrap_or(""))
                }
                None => (target, ""),
            };
        let absolute = if path.starts_with('/') { None } else { path.split_once("://") };
        let Some((_scheme, rest)) = absolute else { return Self { authority: None, path, query } };
        let (authority, path) = rest.find('/').map_or((rest, "/"), |at| rest.split_at(at));
        Self { authority: Some(authority), path, query }
    }
}

impl<'a> NormalPath<'a> {
    /// Returns the normalized path, followed by its other readings.
    pub(crate) fn readings(&self) -> impl Iterator<Item = &str> {
        [&*self.path].into_iter().chain(self.others.iter().map(String::as_str))
    }

    pub(crate) fn new(sent: &'a str) -> Self {
        if is_normal(sent)
            || (is_plain(sent)
                && !sent.bytes().any(|byte| matches!(byte, b'%' | b'A'..=b'Z' | 0x80..)))
        {
            let path = sent.strip_suffix('/').filter(|path| !path.is_empty()).unwrap_or(sent);
            return Self { path: path.into(), others: Vec::new() };
        }
        let path = resolve(decode(sent).split(['/', '\\']).map(without_parameters));
        let unsplit = |segment| decode(segment).replace('/', "%2f");
        let as_sent = sent.split('/').filter(|segment| !segment.is_empty());
        let literal = as_sent.clone().flat_map(|segment| ["/".into(), unsplit(segment)]).collect();
        let split = decode(sent)
            .split('/')
            .filter(|segment| !segment.is_empty())
            .flat_map(|segment| ["/", segment])
            .collect();
        let mut others =
            vec![resolve(as_sent.map(without_parameters).map(unsplit)), literal, split];
        others.retain(|other| *other != path && !other.is_empty());
        Self { path: path.into(), others }
    }
}

/// Returns true, in one pass, for most paths that need no normalizing.
#[inline]
pub(super) fn is_normal(path: &str) -> bool {
    let is_odd = |[before, byte]: &[u8; 2]| {
        matches!(byte, b'%' | b';' | b'\\' | b'A'..=b'Z' | 0x80..)
            | ((*before == b'/') & matches!(byte, b'/' | b'.'))
    };
    path.starts_with('/')
        && !path.as_bytes().array_windows().fold(false, |any, pair| any | is_odd(pair))
}

/// Whether every site reads the same segments in `path`.
pub(super) fn is_plain(path: &str) -> bool {
    path.starts_with(['/', '*'])
        && !path.contains("//")
        && !path.contains([';', '\\'])
        && !path.split('/').any(|segment| matches!(segment, "." | ".."))
        && !has_escape(path, &["2f", "5c", "2e", "3b", "25", "00"])
        && path != "*"
}

fn has_escape(path: &str, codes: &[&str]) -> bool {
    let mut escapes = path.split('%').skip(1).filter_map(|rest| rest.get(..2));
    escapes.any(|escape| codes.iter().any(|code| escape.eq_ignore_ascii_case(code)))
}

fn decode(text: &str) -> String {
    percent_decode_str(text).decode_utf8_lossy().to_lowercase()
}

fn without_parameters(segment: &str) -> &str {
    segment.split_once(';').map_or(segment, |(name, _)| name)
}

/// Joins `segments` into a path, applying `.` and `..` and dropping empty segments.
fn resolve(segments: impl Iterator<Item = impl AsRef<str>>) -> String {
    let mut path = String::new();
    for segment in segments {
        match segment.as_ref() {
            "" | "." => {}
            ".." => path.truncate(path.rfind('/').unwrap_or(0)),
            segment => path.extend(["/", segment]),
        }
    }
    if path.is_empty() { "/".into() } else { path }
}

/// Returns the path of a request's target, normalized as it is for `match`.
pub fn normal_path(target: &str) -> Cow<'_, str> {
    NormalPath::new(Target::parse(target).path).path
}
