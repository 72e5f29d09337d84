//! Where in a request a part of a key comes from.

use std::fmt;

/// The part of a request that one part of a key is read from, such as `header.x-api-key`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Source {
    Ip,
    Subnet,
    Global,
    Host,
    Path,
    Bearer,
    Header(String),
    Query(String),
    Cookie(String),
    Form(String),
    Json(Vec<String>),
    Attr(String),
}

impl Source {
    pub(crate) fn is_address(&self) -> bool {
        matches!(self, Self::Ip | Self::Subnet)
    }

    pub(crate) fn is_in_body(&self) -> bool {
        self.body_path().is_some()
    }

    /// Returns the names that lead to the value of a `form` or `json` source.
    pub(crate) fn body_path(&self) -> Option<&[String]> {
        match self {
            Self::Form(name) => Some(std::slice::from_ref(name)),
            Self::Json(path) => Some(path),
            _ => None,
        }
    }

    /// Returns the names that lead to the value of a `query`, `form` or `json` source. All three
    /// read both the query and the body.
    pub(crate) fn field_path(&self) -> Option<&[String]> {
        match self {
            Self::Query(name) => Some(std::slice::from_ref(name)),
            _ => self.body_path(),
        }
    }

    /// Returns a form that is equal for sources that read the same values, such as `form.a` and
    /// `json.a`.
    pub(crate) fn canonical(&self) -> Self {
        if let Self::Form(name) = self { Self::Json(vec![name.clone()]) } else { self.clone() }
    }

    /// Returns whether a rule's `normalize` applies to this source.
    pub(crate) fn is_text(&self) -> bool {
        !self.is_address() && !matches!(self, Self::Global | Self::Host | Self::Path)
    }

    /// Returns whether people type this source's values by hand. Such values are folded by default.
    pub(crate) fn is_typed(&self) -> bool {
        self.is_in_body() || matches!(self, Self::Query(_))
    }

    /// Returns whether this source's values are secrets even in a rule without `secret = true`.
    pub(crate) fn is_secret(&self) -> bool {
        matches!(self, Self::Bearer | Self::Header(_) | Self::Cookie(_))
    }
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Ip => f.write_str("ip"),
            Self::Subnet => f.write_str("subnet"),
            Self::Global => f.write_str("global"),
            Self::Host => f.write_str("host"),
            Self::Path => f.write_str("path"),
            Self::Bearer => f.write_str("bearer"),
            Self::Header(name) => write!(f, "header.{name}"),
            Self::Query(name) => write!(f, "query.{name}"),
            Self::Cookie(name) => write!(f, "cookie.{name}"),
            Self::Form(name) => write!(f, "form.{name}"),
            Self::Json(path) => write!(f, "json.{}", path.join(".")),
            Self::Attr(name) => write!(f, "attr.{name}"),
        }
    }
}
