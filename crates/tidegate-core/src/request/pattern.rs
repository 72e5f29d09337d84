//! The path patterns of `match` and `except`.

use percent_encoding::percent_decode_str;
use regex::RegexSet;

use super::conventions::REST_PREFIX;
use super::expression::{self, ExpressionError};
use super::glob::{glob, glob_text};
use super::path::{NormalPath, is_normal, is_plain};

/// A path pattern, in which `*` is any text within a segment and `**` is any number of segments,
/// or else a regular expression.
#[derive(Clone, Debug)]
pub(crate) struct PathPattern {
    written: String,
    /// What every matching path starts with.
    head: String,
    /// The pattern's segments. Empty if there is no wildcard, in which case `head` is the whole
    /// path.
    segments: Vec<String>,
    /// Whether the only wildcard is a final `/**`.
    is_subtree: bool,
    /// Where in `head` the prefix of WordPress's REST API starts, if it is there.
    rest_prefix_at: Option<usize>,
    /// For a loose pattern, a copy that keeps the case and the trailing slash that were written.
    as_written: Option<Box<PathPattern>>,
    /// If there is one, it decides alone, and `head` and `segments` are empty.
    expression: Option<Box<PathExpression>>,
}

#[derive(Clone, Debug)]
struct PathExpression {
    regex: RegexSet,
    /// Whether it is for normalized paths, which have lost their case and any trailing slash.
    is_loose: bool,
    /// If it names WordPress's REST API, the folder that WordPress is in.
    wordpress_folder: Option<String>,
}

/// Why some text is not a path pattern. Each variant has that text.
#[derive(Debug, thiserror::Error)]
pub(crate) enum PatternError {
    /// The pattern starts with neither `/` nor `**`. Add the slash.
    #[error("the path {0:?} must start with \"/\"")]
    Relative(String),
    /// The pattern has a query or a fragment. Use a `query` condition.
    #[error("the path {0:?} has a query: match that with `query = {{ ... }}`")]
    HasQuery(String),
    /// The pattern has a framework's placeholder, such as `:id`. Write `*`.
    #[error("{0:?} looks like a route: write `*` for a segment that varies")]
    RouteSyntax(String),
    /// A `**` shares its segment with other text. Put slashes round it.
    #[error("`**` in {0:?} must be a whole segment, as in \"/api/**\"")]
    PartialDoubleStar(String),
    /// An `except` pattern is ambiguous or not ASCII. Write it plainly, percent-encoded.
    #[error(
        "{0:?} can never hold: `except` compares the path as sent (so write it \
         percent-encoded), and ignores one with dot segments, doubled slashes, `;` or an \
         encoded separator"
    )]
    NeverMatches(String),
}

impl PathPattern {
    /// Parses a pattern for `match`, which compares normalized paths.
    pub(crate) fn loose(written: &str) -> Result<Self, PatternError> {
        let as_written = Self::new(written, &percent_decode_str(written).decode_utf8_lossy())?;
        let loose = Self::new(written, &NormalPath::new(written).path)?;
        Ok(Self { as_written: Some(Box::new(as_written)), ..loose })
    }

    /// Parses a pattern for `except`, which compares paths as they were sent.
    pub(crate) fn strict(written: &str) -> Result<Self, PatternError> {
        let pattern = Self::new(written, written)?;
        if !is_plain(written) || !written.is_ascii() {
            return Err(PatternError::NeverMatches(written.into()));
        }
        Ok(pattern)
    }

    /// Compiles a regular expression, which is for `match` if it `is_loose`, and otherwise for `except`.
    pub(crate) fn regex(written: &str, is_loose: bool) -> Result<Self, ExpressionError> {
        if written.strip_prefix('^').is_some_and(|rest| rest.starts_with(char::is_alphanumeric)) {
            return Err(ExpressionError::NoLeadingSlash);
        }
        let is_folder = |start: &&str| {
            start.starts_with('/') && regex::escape(start).replace("\\-", "-") == *start
        };
        let wordpress_folder = written.split_once(REST_PREFIX).map(|(start, _)| {
            start.strip_prefix('^').filter(is_folder).unwrap_or_default().to_lowercase()
        });
        let regex = expression::compile(written, is_loose)?;
        Ok(Self {
            written: format!("a path that matches the regex {written}"),
            head: String::new(),
            segments: Vec::new(),
            is_subtree: false,
            rest_prefix_at: None,
            as_written: is_loose.then(|| Self::regex(written, false).map(Box::new)).transpose()?,
            expression: Some(Box::new(PathExpression { regex, is_loose, wordpress_folder })),
        })
    }

    fn new(written: &str, compared: &str) -> Result<Self, PatternError> {
        if !written.starts_with('/') && !written.starts_with("**") {
            return Err(PatternError::Relative(written.into()));
        }
        if written.contains(['?', '#']) {
            return Err(PatternError::HasQuery(written.into()));
        }
        if written.contains("/:") || written.contains(['{', '<']) {
            return Err(PatternError::RouteSyntax(written.into()));
        }
        let (head, segments) = match compared.split_once('*') {
            Some((head, _)) => {
                (head.trim_end_matches('/'), segments(compared).map(String::from).collect())
            }
            None => (compared, Vec::<String>::new()),
        };
        if segments.iter().any(|segment| segment.contains("**") && segment != "**") {
            return Err(PatternError::PartialDoubleStar(written.into()));
        }
        let is_subtree = !head.is_empty() && compared.strip_prefix(head) == Some("/**");
        Ok(Self {
            written: written.into(),
            head: head.into(),
            segments,
            is_subtree,
            rest_prefix_at: head.find(REST_PREFIX),
            as_written: None,
            expression: None,
        })
    }

    /// Returns whether any reading of the path fits.
    pub(crate) fn matches(&self, normal: &NormalPath<'_>) -> bool {
        self.fits(&normal.path) || normal.others.iter().any(|path| self.fits(path))
    }

    /// Returns whether every reading of the path fits.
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

    /// Returns whether more than one path may fit.
    pub(crate) fn has_wildcard(&self) -> bool {
        !self.segments.is_empty() || self.expression.is_some()
    }

    /// If the pattern is for WordPress's REST API, the folder that WordPress is in.
    pub(crate) fn wordpress_folder(&self) -> Option<&str> {
        match &self.expression {
            Some(expression) => expression.wordpress_folder.as_deref(),
            None => self.rest_prefix_at.map(|at| &self.head[..at]),
        }
    }

    /// Whether every path that fits `other` fits this too.
    pub(crate) fn covers(&self, other: &Self) -> bool {
        if !other.has_wildcard() {
            return self.fits(&other.head);
        }
        if other.expression.is_some() {
            return self.written == other.written || self.segments == ["**"];
        }
        let fits = |ours: &String, theirs: &String| theirs != "**" && glob_text(ours, theirs);
        !self.segments.is_empty()
            && glob(&self.segments, other.segments.iter(), |part| part == "**", fits)
    }

    /// Returns whether some path may fit both patterns. It can be wrong only by returning true.
    pub(crate) fn may_overlap(&self, other: &Self) -> bool {
        match (self.has_wildcard(), other.has_wildcard()) {
            (false, _) => other.fits(&self.head),
            (_, false) => self.fits(&other.head),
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
        if let Some(expression) = &self.expression {
            return expression.is_found_in(path);
        }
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

impl PathExpression {
    fn is_found_in(&self, path: &str) -> bool {
        self.regex.is_match(path)
            || (self.is_loose && !path.ends_with('/') && self.regex.is_match(&[path, "/"].concat()))
    }
}

fn segments(path: &str) -> impl Iterator<Item = &str> + Clone {
    path.strip_prefix('/').unwrap_or(path).split('/')
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::request::path::Target;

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
    fn exceptions_apply_only_for_plain_paths() {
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
