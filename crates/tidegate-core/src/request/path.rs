//! Paths: one spelling for each, and the patterns that match them.

use std::borrow::Cow;

use percent_encoding::percent_decode_str;

use super::route::REST_PREFIX;
use super::text::{glob, glob_text};

/// A request target, taken apart.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Target<'a> {
    /// Only an absolute-form target has one.
    pub authority: Option<&'a str>,
    pub path: &'a str,
    pub query: &'a str,
}

/// A path after decoding, merging slashes, resolving dots, and dropping case, `;parameters` and
/// a trailing slash.
#[derive(Debug)]
pub(crate) struct NormalPath<'a> {
    pub path: Cow<'a, str>,
    /// Sites disagree on whether `%2F` and `\` part segments, and some resolve no dots. These are
    /// their readings; a rule matches if any does.
    others: Vec<String>,
}

/// A path in which `*` stays within a segment and `**` is any number of segments.
#[derive(Clone, Debug)]
pub(crate) struct PathPattern {
    written: String,
    /// What every matching path starts with.
    head: String,
    /// Empty if there is no wildcard, and `head` is the whole path.
    segments: Vec<String>,
    /// Its only wildcard is a last `/**`.
    is_subtree: bool,
    /// For a loose pattern, the same with the case and the trailing slash that it was written with.
    as_written: Option<Box<PathPattern>>,
}

impl<'a> Target<'a> {
    #[inline]
    pub(crate) fn parse(target: &'a str) -> Self {
        let (path, query) = match target
            .bytes()
            .position(|byte| matches!(byte, b'?' | b'#'))
            .map(|at| target.split_at(at))
        {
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

impl PathPattern {
    /// A pattern for `match`, which compares normal paths.
    pub(crate) fn loose(written: &str) -> Result<Self, String> {
        let as_written = Self::new(written, &percent_decode_str(written).decode_utf8_lossy())?;
        let loose = Self::new(written, &NormalPath::new(written).path)?;
        Ok(Self { as_written: Some(Box::new(as_written)), ..loose })
    }

    /// A pattern for `except`, which compares paths as they were sent.
    pub(crate) fn strict(written: &str) -> Result<Self, String> {
        let pattern = Self::new(written, written)?;
        if !is_plain(written) || !written.is_ascii() {
            return Err(format!(
                "{written:?} can never hold: `except` compares the path as sent (so write it \
                 percent-encoded), and ignores one with dot segments, doubled slashes, `;` or an \
                 encoded separator"
            ));
        }
        Ok(pattern)
    }

    fn new(written: &str, compared: &str) -> Result<Self, String> {
        if !written.starts_with('/') && !written.starts_with("**") {
            return Err(format!("the path {written:?} must start with \"/\""));
        }
        if written.contains(['?', '#']) {
            return Err(format!(
                "the path {written:?} has a query: match that with `query = {{ ... }}`"
            ));
        }
        if written.contains("/:") || written.contains(['{', '<']) {
            return Err(format!(
                "{written:?} looks like a route: write `*` for a segment that varies"
            ));
        }
        let (head, segments) = match compared.split_once('*') {
            Some((head, _)) => {
                (head.trim_end_matches('/'), segments(compared).map(String::from).collect())
            }
            None => (compared, Vec::<String>::new()),
        };
        if segments.iter().any(|segment| segment.contains("**") && segment != "**") {
            return Err(format!("`**` in {written:?} must be a whole segment, as in \"/api/**\""));
        }
        let is_subtree = !head.is_empty() && compared.strip_prefix(head) == Some("/**");
        Ok(Self {
            written: written.into(),
            head: head.into(),
            segments,
            is_subtree,
            as_written: None,
        })
    }

    pub(crate) fn matches(&self, normal: &NormalPath<'_>) -> bool {
        self.fits(&normal.path) || normal.others.iter().any(|path| self.fits(path))
    }

    pub(crate) fn matches_surely(&self, normal: &NormalPath<'_>) -> bool {
        self.fits(&normal.path) && normal.others.iter().all(|path| self.fits(path))
    }

    /// Whether `sent` is spelt as the pattern is, and has only one reading.
    pub(crate) fn matches_as_sent(&self, sent: &str) -> bool {
        let fits = match &self.as_written {
            Some(pattern) => pattern.fits(&percent_decode_str(sent).decode_utf8_lossy()),
            None => self.fits(sent),
        };
        fits && (is_normal(sent) || is_plain(sent))
    }

    pub(crate) fn has_wildcard(&self) -> bool {
        !self.segments.is_empty()
    }

    /// If the pattern is for WordPress's REST API, the folder that WordPress is in.
    pub(crate) fn wordpress_folder(&self) -> Option<&str> {
        self.head.split_once(REST_PREFIX).map(|(folder, _)| folder)
    }

    /// Whether every path that fits `other` fits this too.
    pub(crate) fn covers(&self, other: &Self) -> bool {
        if other.segments.is_empty() {
            return self.fits(&other.head);
        }
        let fits = |ours: &String, theirs: &String| theirs != "**" && glob_text(ours, theirs);
        !self.segments.is_empty()
            && glob(&self.segments, other.segments.iter(), |part| part == "**", fits)
    }

    /// False only if no path fits both.
    pub(crate) fn may_overlap(&self, other: &Self) -> bool {
        match (self.segments.is_empty(), other.segments.is_empty()) {
            (true, _) => other.fits(&self.head),
            (_, true) => self.fits(&other.head),
            _ => self.head.starts_with(&other.head) || other.head.starts_with(&self.head),
        }
    }

    /// The whole segments that every path that fits starts with.
    pub(crate) fn stem(&self) -> &str {
        let wild = self.segments.iter().position(|segment| segment.contains('*'));
        wild.map_or(&self.head, |wild| {
            &self.head[..self.segments[..wild]
                .iter()
                .map(|segment| 1 + segment.len())
                .sum::<usize>()
                .min(self.head.len())]
        })
    }

    pub(crate) fn written(&self) -> &str {
        &self.written
    }

    /// Whether one reading of a path fits.
    pub(crate) fn fits(&self, path: &str) -> bool {
        if self.segments.is_empty() {
            return path == self.head;
        }
        let Some(rest) = path.strip_prefix(&self.head) else { return false };
        if self.is_subtree {
            return rest.is_empty() || rest.starts_with('/');
        }
        glob(
            &self.segments,
            segments(path),
            |part| part == "**",
            |part, item| glob_text(part, item),
        )
    }
}

fn segments(path: &str) -> impl Iterator<Item = &str> + Clone {
    path.strip_prefix('/').unwrap_or(path).split('/')
}

/// True for most paths that need no work, in one pass.
#[inline]
fn is_normal(path: &str) -> bool {
    let is_odd = |[before, byte]: &[u8; 2]| {
        matches!(byte, b'%' | b';' | b'\\' | b'A'..=b'Z' | 0x80..)
            | ((*before == b'/') & matches!(byte, b'/' | b'.'))
    };
    path.starts_with('/')
        && !path.as_bytes().array_windows().fold(false, |any, pair| any | is_odd(pair))
}

/// Whether every site reads the same segments in `path`.
fn is_plain(path: &str) -> bool {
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

#[cfg(test)]
mod tests {
    use super::*;

    fn matches(pattern: &str, target: &str) -> bool {
        PathPattern::loose(pattern).unwrap().matches(&NormalPath::new(Target::parse(target).path))
    }

    #[test]
    fn spellings_of_a_path_agree() {
        for target in [
            "/login/",
            "/LOGIN",
            "//login",
            "/%6Cogin",
            "/x/../login",
            "/../login",
            "/./login/.",
            "/login;jsessionid=1",
            "/x/..;/login",
            "/x/%2e%2E/login",
            "/x%2F..%2Flogin",
            "/x\\..\\login",
            "/login;a%2Fb",
            "/login?next=/x#y",
            "HTTP://example.com/login?a",
            "login",
        ] {
            assert!(matches("/login", target), "{target}");
            assert!(matches("//Login/", target), "{target}");
        }
        for target in ["/login-help", "/login/x", "/x/login", "/", "*", "//example.com/login"] {
            assert!(!matches("/login", target), "{target}");
        }
    }

    #[test]
    fn one_star_is_a_segment_and_two_are_many() {
        assert!(matches("/users/*/posts", "/users/7/posts"));
        assert!(!matches("/users/*/posts", "/users/7/8/posts"));
        assert!(!matches("/users/*", "/users"));
        assert!(matches("/api/**", "/api") && matches("/api/**", "/api/a/b"));
        assert!(!matches("/api/**", "/apiary"));
        assert!(matches("/**", "/") && matches("**/*.php", "/a/b/c.PHP"));
        assert!(matches("/caf\u{e9}/*", "/CAF%C3%89/menu"));
    }

    #[test]
    fn no_reading_of_a_path_escapes() {
        assert!(matches("/api/*/x", "/api/%2e%2e/x") && matches("/files/**", "/files/../x"));
        assert!(matches("/users/*", "/users/a%2Fb"));
        assert!(matches("/api/**", "/api/x%2F..%2F..%2Fy"));
    }

    #[test]
    fn exceptions_hold_only_for_plain_paths() {
        let pattern = PathPattern::strict("/static/**").unwrap();
        assert!(pattern.matches_as_sent("/static/a%20b.css") && pattern.matches_as_sent("/static"));
        for sent in [
            "/static/../admin",
            "/static/%2e%2e/admin",
            "/static/..%2Fadmin",
            "/static//a",
            "/STATIC/a",
            "/static/..;/admin",
            "/static/..\\admin",
            "/static/%252e%252e/admin",
            "/admin/../static/a",
        ] {
            assert!(!pattern.matches_as_sent(sent), "{sent}");
        }
    }
}
