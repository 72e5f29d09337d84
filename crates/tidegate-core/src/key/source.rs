//! The sources of keys, as policies and stored records write them.

use std::str::FromStr;

use super::error::KeyError;
use crate::from_text::deserialize_from_str;
use crate::request::Source;
use crate::request::names::header_name;
use crate::request::text::fold;
use crate::suggestion::name_advice;

deserialize_from_str!(Source: "a key such as \"ip\" or \"header.x-api-key\"");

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
