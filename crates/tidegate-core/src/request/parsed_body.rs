//! What rules read of a body. It is parsed once, before any lock is taken.

use std::borrow::Cow;

use http::header::{CONTENT_ENCODING, CONTENT_TYPE};

use super::body;
use super::credentials::may_name_a_password;
use super::facts::header_values;
use super::scanner::{Field, FieldScanner, WantedField};
use super::{Request, RequestError};

/// The keys and fields in one request's body.
#[derive(Debug)]
pub struct ParsedBody {
    /// The paths of the `form` and `json` keys that were looked for.
    paths: Vec<Vec<String>>,
    /// The values at each of those paths.
    values: Result<Vec<Vec<String>>, RequestError>,
    /// The fields that a framework may merge with the query's.
    pub(crate) fields: Vec<Field>,
    /// Whether it may have a password, if that was asked and the body could be read.
    pub(crate) may_name_a_password: Option<bool>,
    /// Why the request is malformed, whichever rules it matches.
    pub(crate) error: Option<RequestError>,
}

impl ParsedBody {
    /// Reads the body of `request` for the keys at `paths`, and for the `wanted` fields.
    pub(crate) fn parse(
        request: &Request<'_>,
        paths: Vec<Vec<String>>,
        wanted: &[WantedField],
        looks_for_password: bool,
    ) -> Self {
        let values = if paths.is_empty() {
            Ok(Vec::new())
        } else {
            plain_content_type(request)
                .and_then(|content_type| body::values_at(&paths, &content_type, request.body))
        };
        let is_readable = looks_for_password && plain_content_type(request).is_ok();
        let may_name_a_password = is_readable.then(|| may_name_a_password(request.body));
        let mut parsed = Self { paths, values, may_name_a_password, ..Self::partial(&[]) };
        if let Some(mut scanner) = FieldScanner::for_request(request, wanted) {
            parsed.error = scanner.scan(request.body, true).err();
            parsed.fields = scanner.fields().to_vec();
        }
        parsed
    }

    /// A body that is still arriving, and has had these fields so far.
    pub fn partial(fields: &[Field]) -> Self {
        Self {
            paths: Vec::new(),
            values: Ok(Vec::new()),
            fields: fields.to_vec(),
            may_name_a_password: None,
            error: None,
        }
    }

    /// A body that had to be read and could not be, because it was too large, slow or broken.
    pub fn unread() -> Self {
        let error = RequestError::UnreadBody;
        Self { values: Err(error.clone()), error: Some(error), ..Self::partial(&[]) }
    }

    pub(crate) fn values_at(&self, path: &[String]) -> Result<&[String], RequestError> {
        let values = self.values.as_ref().map_err(RequestError::clone)?;
        Ok(self.paths.iter().position(|known| known == path).map_or(&[], |index| &values[index]))
    }
}

impl FieldScanner {
    /// Returns `None` if no `wanted` field can be in the body of `request`.
    pub(crate) fn for_request(request: &Request<'_>, wanted: &[WantedField]) -> Option<Self> {
        let joined =
            |name: &str| header_values(request.headers, name).collect::<Vec<_>>().join(", ");
        let mut content_type = joined(CONTENT_TYPE.as_str());
        // A program that describes a request may leave its headers out.
        if content_type.is_empty() && request.body.starts_with(b"{") {
            content_type = "application/x-www-form-urlencoded, application/json".into();
        }
        Self::new(&content_type, &joined(CONTENT_ENCODING.as_str()), wanted)
    }
}

/// The body's content type, unless the body is encoded so that its keys would not be found.
fn plain_content_type<'r>(request: &Request<'r>) -> Result<Cow<'r, str>, RequestError> {
    let mut types = header_values(request.headers, CONTENT_TYPE.as_str());
    let content_type = types.next().unwrap_or_default();
    if types.any(|other| other != content_type) {
        let cause = "it has two Content-Type headers".into();
        return Err(RequestError::MalformedBody { format: "HTTP", cause });
    }
    let mut encodings = header_values(request.headers, CONTENT_ENCODING.as_str());
    if encodings.any(|name| !name.eq_ignore_ascii_case("identity"))
        || !body::is_like_ascii(&content_type)
    {
        return Err(RequestError::EncodedBody);
    }
    Ok(content_type)
}
