//! The JSON body of `POST /v1/check`, which describes a request.

use std::borrow::Cow;
use std::fmt;
use std::net::IpAddr;

use http::{HeaderMap, HeaderName, HeaderValue, Method};
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::Deserialize;
use serde::de::{Deserializer, Error, MapAccess, SeqAccess, Visitor};
use serde_json::Value;
use tidegate::{Limiter, Request, Verdict};
use tidegate_core::request::parse_address;

use crate::http_error::HttpError;
use crate::json;

/// The largest number of headers, and of attrs, in one request.
const MAX_PAIRS: usize = 256;
const MAX_NAME_BYTES: usize = 1_024;

/// A request to decide. Every field is optional.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(rename = "Described")]
pub struct RequestDescription<'a> {
    /// The client's address. If it is left out, the request has no address: the caller's is not
    /// used.
    #[serde(default, deserialize_with = "address")]
    #[schemars(with = "Option<String>", example = &"203.0.113.7")]
    ip: Option<IpAddr>,
    #[serde(default, deserialize_with = "method")]
    #[schemars(with = "Option<String>", example = &"POST", length(min = 1))]
    method: Option<Method>,
    #[serde(borrow)]
    host: Option<Text<'a>>,
    /// The path and the query, as the client sent them.
    #[serde(borrow)]
    path: Option<Text<'a>>,
    #[serde(default, deserialize_with = "headers")]
    #[schemars(with = "Option<Pairs>")]
    headers: HeaderMap,
    /// What your application knows about the request, such as the user or the plan.
    #[serde(borrow)]
    attrs: Option<Pairs<'a>>,
    /// The request's body, from which `form` and `json` keys are read.
    #[serde(borrow)]
    body: Option<Text<'a>>,
    /// What the request costs. A cost of 0 checks the limits without using any of them up.
    cost: Option<u64>,
    /// The name of one rule to charge, whatever its `match`. With it, give
    /// only `key` and `cost`.
    #[serde(borrow)]
    rule: Option<Text<'a>>,
    /// The key to charge under `rule`: one value, or a list with a value for each part.
    #[serde(borrow)]
    key: Option<KeyValues<'a>>,
}

/// The fields of a check that describe a request: all but `rule` and `key`.
#[derive(JsonSchema)]
#[schemars(transform = without_named_rule)]
#[expect(dead_code, reason = "only its schema is used")]
pub(crate) struct RequestFields<'a> {
    #[schemars(flatten)]
    fields: RequestDescription<'a>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(untagged, expecting = "expected a string, or a list of strings")]
enum KeyValues<'a> {
    One(#[serde(borrow)] Text<'a>),
    Several(#[serde(borrow)] Vec<Text<'a>>),
}

#[derive(Clone, Deserialize, JsonSchema)]
#[serde(transparent)]
struct Text<'a>(#[serde(borrow)] Cow<'a, str>);

/// An object whose values are strings or lists of strings. A name may repeat.
#[derive(Default, JsonSchema)]
#[schemars(transparent)]
pub(super) struct Pairs<'a>(#[schemars(schema_with = "pairs_schema")] Vec<(Text<'a>, Text<'a>)>);

impl<'a> RequestDescription<'a> {
    /// Parses the JSON body of `POST /v1/check`.
    pub fn parse(json: &'a [u8]) -> Result<Self, HttpError> {
        json::parse(json)
    }

    /// Decides the request, or the `key` under the `rule`.
    pub(super) async fn check(&self, limiter: &Limiter) -> Result<Verdict, HttpError> {
        let Some(rule) = &self.rule else { return Ok(limiter.check(&self.request()?).await?) };
        let describes_request = self.ip.is_some()
            || self.method.is_some()
            || self.host.is_some()
            || self.path.is_some()
            || !self.headers.is_empty()
            || self.attrs.is_some()
            || self.body.is_some();
        if describes_request {
            return Err(HttpError::bad_request("with `rule`, give only `key` and `cost`"));
        }
        let key: Vec<&str> = match &self.key {
            None => Vec::new(),
            Some(KeyValues::One(value)) => vec![&value.0],
            Some(KeyValues::Several(values)) => values.iter().map(|value| &*value.0).collect(),
        };
        // A 404 would say that there is no such path.
        let rule =
            limiter.rule(&rule.0).map_err(|error| HttpError::bad_request(error.to_string()))?;
        rule.validate_key(&key)?;
        Ok(match self.cost {
            Some(cost) => rule.check_key_with_cost(&key, cost).await,
            None => rule.check_key(&key).await,
        })
    }

    /// Returns the request in the form that the limiter takes. It fails if `rule` or `key` is given,
    /// since those describe no request.
    pub fn request(&self) -> Result<Request<'_>, HttpError> {
        if self.rule.is_some() || self.key.is_some() {
            return Err(HttpError::bad_request(
                "`rule` and `key` go together, and only to POST /v1/check",
            ));
        }
        let mut request = Request::new().headers(&self.headers);
        if let Some(ip) = self.ip {
            request = request.ip(ip);
        }
        if let Some(method) = &self.method {
            request = request.method(method.as_str());
        }
        if let Some(host) = &self.host {
            request = request.host(&host.0);
        }
        if let Some(path) = &self.path {
            request = request.path(&path.0);
        }
        if let Some(body) = &self.body {
            request = request.body(body.0.as_bytes());
        }
        if let Some(cost) = self.cost {
            request = request.cost(cost);
        }
        let attrs = self.attrs.iter().flat_map(|attrs| &attrs.0);
        Ok(attrs.fold(request, |request, (name, value)| request.attr(&name.0, &value.0)))
    }
}

fn without_named_rule(schema: &mut Schema) {
    if let Some(Value::Object(fields)) = schema.get_mut("properties") {
        fields.retain(|name, _| !["rule", "key"].contains(&name.as_str()));
    }
}

fn pairs_schema(_: &mut SchemaGenerator) -> Schema {
    json_schema!({ "type": "object", "additionalProperties": { "type": ["string", "array", "null"], "items": { "type": "string" } } })
}

fn address<'de, D: Deserializer<'de>>(input: D) -> Result<Option<IpAddr>, D::Error> {
    parsed(input, "an IP address", parse_address)
}

fn method<'de, D: Deserializer<'de>>(input: D) -> Result<Option<Method>, D::Error> {
    parsed(input, "an HTTP method", |text| text.trim().parse().ok())
}

fn parsed<'de, D: Deserializer<'de>, T>(
    input: D,
    what: &str,
    parse: fn(&str) -> Option<T>,
) -> Result<Option<T>, D::Error> {
    let parse = |Text(text)| {
        parse(&text).ok_or_else(|| D::Error::custom(format!("{text:?} is not {what}")))
    };
    Option::deserialize(input)?.map(parse).transpose()
}

pub(super) fn headers<'de, D: Deserializer<'de>>(input: D) -> Result<HeaderMap, D::Error> {
    let header = |(Text(name), Text(value)): (Text<'_>, Text<'_>)| {
        let bad =
            |part| D::Error::custom(format!("the {part} of {name:?} is not valid in a header"));
        let value = HeaderValue::from_bytes(value.as_bytes()).map_err(|_| bad("value"))?;
        Ok((name.parse::<HeaderName>().map_err(|_| bad("name"))?, value))
    };
    Option::<Pairs<'_>>::deserialize(input)?.unwrap_or_default().0.into_iter().map(header).collect()
}

impl<'de: 'a, 'a> Deserialize<'de> for Pairs<'a> {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        input.deserialize_map(Pairs::default())
    }
}

impl<'de: 'a, 'a> Visitor<'de> for Pairs<'a> {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object of strings")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some(name) = map.next_key()? {
            map.next_value_seed(ValuesOf { name, pairs: &mut self })?;
        }
        Ok(self)
    }
}

/// Deserializes the value or values of one name into `pairs`.
struct ValuesOf<'p, 'a> {
    name: Text<'a>,
    pairs: &'p mut Pairs<'a>,
}

impl<'a> ValuesOf<'_, 'a> {
    fn add<E: Error>(&mut self, value: Text<'a>) -> Result<(), E> {
        if self.name.0.len() > MAX_NAME_BYTES {
            return Err(E::custom(format!("a name is longer than {MAX_NAME_BYTES} bytes")));
        }
        self.pairs.0.push((self.name.clone(), value));
        if self.pairs.0.len() > MAX_PAIRS {
            Err(E::custom(format!("there are more than {MAX_PAIRS} values")))
        } else {
            Ok(())
        }
    }
}

impl<'de: 'a, 'a> serde::de::DeserializeSeed<'de> for ValuesOf<'_, 'a> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, input: D) -> Result<(), D::Error> {
        input.deserialize_any(self)
    }
}

impl<'de: 'a, 'a> Visitor<'de> for ValuesOf<'_, 'a> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a string, or a list of strings")
    }

    fn visit_borrowed_str<E: Error>(mut self, value: &'de str) -> Result<(), E> {
        self.add(Text(value.into()))
    }

    fn visit_str<E: Error>(mut self, value: &str) -> Result<(), E> {
        self.add(Text(value.to_owned().into()))
    }

    /// Skips a null, which is how most languages write a missing value.
    fn visit_unit<E: Error>(self) -> Result<(), E> {
        Ok(())
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut values: A) -> Result<(), A::Error> {
        while let Some(value) = values.next_element()? {
            self.add(value)?;
        }
        Ok(())
    }
}
