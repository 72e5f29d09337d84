//! Envoy's descriptors as one request.

use std::borrow::Cow;

use http::{HeaderMap, HeaderName, HeaderValue};
use tidegate::Request;
use tidegate_core::request::{lossless_text, parse_address};

use super::messages::{Call, Descriptor, Pair};
use crate::http_error::Fault;

/// An entry with this key marks a descriptor that Envoy sends after the response. Nothing else in
/// a call tells it from one that is sent before.
const TRUE_COST: &str = "tidegate.true_cost";
const MAX_ENTRIES: usize = 256;

/// Why a call's descriptors do not describe a request.
#[derive(Debug, thiserror::Error)]
pub(super) enum DescriptorError {
    #[error("remote_address is not an IP address")]
    InvalidAddress,
    #[error("an entry's key is not UTF-8")]
    KeyNotUtf8,
    #[error("a call may have at most {MAX_ENTRIES} different entries")]
    TooManyEntries,
    #[error("the entry {0:?} is not a valid header")]
    InvalidHeader(String),
}

impl From<DescriptorError> for Fault {
    fn from(error: DescriptorError) -> Self {
        Self::bad_request(error.to_string())
    }
}

/// What a descriptor asks for.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Purpose {
    Decision,
    TrueCost,
    Refund,
}

/// The descriptors of one purpose. They are decided together, so each rule is charged once.
#[derive(Default)]
pub(super) struct Described<'c> {
    pub headers: HeaderMap,
    attrs: Vec<(&'c str, Cow<'c, str>)>,
    /// For the attrs of descriptors that have hits of their own.
    attr_costs: Vec<(&'c str, u64)>,
    /// That of the first descriptor, unless it leaves the cost to the rules.
    pub cost: Option<u64>,
}

impl Purpose {
    pub(super) fn of(descriptor: &Descriptor) -> Self {
        match descriptor {
            Descriptor { is_negative_hits: true, .. } => Self::Refund,
            _ if descriptor.entries.iter().any(|entry| entry.key == TRUE_COST) => Self::TrueCost,
            _ => Self::Decision,
        }
    }
}

impl<'c> Described<'c> {
    pub(super) fn new(
        call: &'c Call,
        descriptors: impl IntoIterator<Item = &'c Descriptor>,
    ) -> Result<Self, DescriptorError> {
        let mut described = Self::default();
        // Envoy sends 1 where nothing has set a cost, and 0 means the same.
        let usual = (call.hits_addend > 1).then_some(u64::from(call.hits_addend));
        for (index, descriptor) in descriptors.into_iter().enumerate() {
            let own = descriptor.hits_addend.map(|hits| hits.value);
            if index == 0 {
                described.cost = own.or(usual);
            }
            let cost = own.or((described.cost != usual).then_some(usual.unwrap_or(1)));
            descriptor.entries.iter().try_for_each(|entry| described.add(entry, cost))?;
        }
        if !described.attrs.iter().any(|(name, _)| *name == "domain") {
            described.attrs.push(("domain", lossless_text(&call.domain)));
        }
        Ok(described)
    }

    /// With the rules' own costs.
    pub(super) fn request(&self) -> Result<Request<'_>, DescriptorError> {
        self.attrs.iter().try_fold(
            Request::new().headers(&self.headers),
            |request, (name, value)| {
                let request = match name.trim_start_matches(':') {
                    "remote_address" => {
                        request.ip(parse_address(value).ok_or(DescriptorError::InvalidAddress)?)
                    }
                    "method" => request.method(value),
                    "host" | "authority" => request.host(value),
                    "path" => request.path(value),
                    _ => request,
                };
                Ok(request.attr(name, value))
            },
        )
    }

    pub(super) fn costed_request(&self) -> Result<Request<'_>, DescriptorError> {
        Ok(self.request()?.attr_costs(&self.attr_costs, self.cost))
    }

    fn add(
        &mut self,
        Pair { key, value }: &'c Pair,
        cost: Option<u64>,
    ) -> Result<(), DescriptorError> {
        let attr =
            (str::from_utf8(key).map_err(|_| DescriptorError::KeyNotUtf8)?, lossless_text(value));
        match (self.attr_costs.iter_mut().find(|(name, _)| *name == attr.0), cost) {
            (Some((_, known)), Some(cost)) => *known = cost.max(*known),
            (_, cost) => self.attr_costs.extend(cost.map(|cost| (attr.0, cost))),
        }
        if self.attrs.contains(&attr) {
            return Ok(());
        } else if self.attrs.len() == MAX_ENTRIES {
            return Err(DescriptorError::TooManyEntries);
        }
        if let Some(name) = attr.0.strip_prefix("header.") {
            let header = name
                .parse::<HeaderName>()
                .ok()
                .zip(HeaderValue::from_maybe_shared(value.clone()).ok());
            let (name, value) =
                header.ok_or_else(|| DescriptorError::InvalidHeader(attr.0.into()))?;
            self.headers.append(name, value);
        }

        self.attrs.push(attr);
        Ok(())
    }
}
