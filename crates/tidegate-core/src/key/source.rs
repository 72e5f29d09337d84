//! Where in a request a part of a key comes from.

use std::fmt;
use std::str::FromStr;

use super::error::KeyError;
use crate::from_text::deserialize_from_str;
use crate::request::names::header_name;
use crate::request::text::fold;
use crate::suggestion::name_advice;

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

deserialize_from_str!(Source: "a key such as \"ip\" or \"header.x-api-key\"");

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

impl serde::Serialize for Source {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl FromStr for Source {
    type Err = KeyError;

    fn from_str(text: &str) -> Result<Self, KeyError> {
        const KINDS: [&str; 12] = [
            "ip",
            "subnet",
            "global",
            "host",
            "path",
            "bearer",
            "header.NAME",
            "query.NAME",
            "cookie.NAME",
            "form.NAME",
            "json.NAME",
            "attr.NAME",
        ];
        let folded = fold(text);
        let (kind, name) = folded.split_once('.').unwrap_or((&folded, ""));
        let kind = kind.trim();
        let name = name.trim().to_owned();
        Ok(match (kind, name.is_empty()) {
            ("ip", true) => Self::Ip,
            ("subnet", true) => Self::Subnet,
            ("global", true) => Self::Global,
            ("host", true) => Self::Host,
            ("path", true) => Self::Path,
            ("bearer", true) => Self::Bearer,
            ("header", false) => Self::Header(header_name(&name)?.to_string()),
            ("query", false) => Self::Query(name),
            ("cookie", false) => Self::Cookie(name),
            ("form", false) => Self::Form(name),
            ("attr", false) => Self::Attr(name),
            ("json", false) if !name.split('.').any(str::is_empty) => {
                Self::Json(name.split('.').map(String::from).collect())
            }
            _ => {
                let shape = if name.is_empty() { kind.to_owned() } else { format!("{kind}.NAME") };
                return Err(KeyError::UnknownSource {
                    text: text.into(),
                    advice: name_advice(&shape, &KINDS),
                });
            }
        })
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
