//! What rules read of a body. It is parsed once, before any lock is taken.

use std::borrow::Cow;

use http::HeaderMap;
use http::header::{CONTENT_ENCODING, CONTENT_TYPE};

use super::body;
use super::credentials::may_name_a_password;
use super::error::RequestError;
use super::names::header_values;
use super::scanner::{Field, FieldScanner, WantedField};

/// The keys and fields in one request's body.
#[derive(Debug)]
pub struct ParsedBody {
    /// The paths of the `form` and `json` keys that were looked for.
    paths: Vec<Vec<String>>,
    /// The values at each of those paths.
    values: Result<Vec<Vec<String>>, RequestError>,
    /// The fields that a framework may merge with the query's.
    pub(crate) fields: Vec<Field>,
    /// Whether the body may have a password. `None` if no rule asked, or the body is unreadable.
    pub(crate) may_name_a_password: Option<bool>,
    /// Why the request is malformed, whichever rules it matches.
    pub(crate) error: Option<RequestError>,
}

impl ParsedBody {
    /// Reads a whole `body` for the keys at `paths`, and for the `wanted` fields.
    pub(crate) fn parse(
        headers: Option<&HeaderMap>,
        body: &[u8],
        paths: Vec<Vec<String>>,
        wanted: &[WantedField],
        looks_for_password: bool,
    ) -> Self {
        let values = if paths.is_empty() {
            Ok(Vec::new())
        } else {
            plain_content_type(headers)
                .and_then(|content_type| body::values_at(&paths, &content_type, body))
        };
        let is_readable = looks_for_password && plain_content_type(headers).is_ok();
        let may_name_a_password = is_readable.then(|| may_name_a_password(body));
        let mut parsed = Self { paths, values, may_name_a_password, ..Self::partial(&[]) };
        if let Some(mut scanner) = FieldScanner::for_body(headers, body, wanted) {
            parsed.error = scanner.scan(body, true).err();
            parsed.fields = scanner.fields().to_vec();
        }
        parsed
    }

    /// Describes a body that is still arriving, in which `fields` have been found so far.
    pub fn partial(fields: &[Field]) -> Self {
        Self {
            paths: Vec::new(),
            values: Ok(Vec::new()),
            fields: fields.to_vec(),
            may_name_a_password: None,
            error: None,
        }
    }

    /// Describes a body that a rule needs, but that was too large, too slow or broken.
    pub fn unread() -> Self {
        let error = RequestError::UnreadBody;
        Self { values: Err(error.clone()), error: Some(error), ..Self::partial(&[]) }
    }

    /// Returns about how many bytes of memory its values take.
    pub fn size(&self) -> usize {
        let values = self.values.iter().flatten().flatten();
        let texts = values.chain(self.fields.iter().map(|field| &field.value));
        texts.map(|text| size_of::<String>() + text.capacity()).sum()
    }

    /// Returns the values of the `form` or `json` key at `path`.
    pub(crate) fn values_at(&self, path: &[String]) -> Result<&[String], RequestError> {
        let values = self.values.as_ref().map_err(RequestError::clone)?;
        Ok(self.paths.iter().position(|known| known == path).map_or(&[], |index| &values[index]))
    }
}

/// Returns the body's content type. Fails if the body is encoded so that its keys would not be
/// found.
fn plain_content_type(headers: Option<&HeaderMap>) -> Result<Cow<'_, str>, RequestError> {
    let mut types = header_values(headers, CONTENT_TYPE.as_str());
    let content_type = types.next().unwrap_or_default();
    if types.any(|other| other != content_type) {
        let cause = "it has two Content-Type headers".into();
        return Err(RequestError::MalformedBody { format: "HTTP", cause });
    }
    let mut encodings = header_values(headers, CONTENT_ENCODING.as_str());
    if encodings.any(|name| !name.eq_ignore_ascii_case("identity"))
        || !body::is_like_ascii(&content_type)
    {
        return Err(RequestError::EncodedBody);
    }
    Ok(content_type)
}
