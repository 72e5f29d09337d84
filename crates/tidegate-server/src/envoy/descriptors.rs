//! Combines Envoy's descriptors into one request.

use std::borrow::Cow;

use http::{HeaderMap, HeaderName, HeaderValue};
use tidegate::Request;
use tidegate_core::request::{lossless_text, parse_address};

use super::messages::{Call, Descriptor, Pair};
use crate::http_error::HttpError;

/// An entry with this key marks a descriptor that Envoy sends after the response. Nothing else
/// distinguishes it from one that is sent before.
const TRUE_COST: &str = "tidegate.true_cost";
const MAX_ENTRIES: usize = 256;

/// Why a call's descriptors do not describe a request. Correct Envoy's `rate_limits` actions.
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

impl From<DescriptorError> for HttpError {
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

/// Descriptors with the same purpose. They are decided together, so each rule is charged once.
#[derive(Default)]
pub(super) struct DescriptorGroup<'c> {
    pub headers: HeaderMap,
    attrs: Vec<(&'c str, Cow<'c, str>)>,
    /// The cost for each attr whose descriptor sets its own `hits_addend`.
    attr_costs: Vec<(&'c str, u64)>,
    /// The cost of the first descriptor, or `None` if the rules' own costs apply.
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

impl<'c> DescriptorGroup<'c> {
    pub(super) fn new(
        call: &'c Call,
        descriptors: impl IntoIterator<Item = &'c Descriptor>,
    ) -> Result<Self, DescriptorError> {
        let mut group = Self::default();
        // Envoy sends 1 where nothing has set a cost, and 0 means the same.
        let call_cost = (call.hits_addend > 1).then_some(u64::from(call.hits_addend));
        for (index, descriptor) in descriptors.into_iter().enumerate() {
            let descriptor_cost = descriptor.hits_addend.map(|hits| hits.value);
            if index == 0 {
                group.cost = descriptor_cost.or(call_cost);
            }
            let cost =
                descriptor_cost.or((group.cost != call_cost).then_some(call_cost.unwrap_or(1)));
            for entry in &descriptor.entries {
                group.add(entry, cost)?;
            }
        }
        if !group.attrs.iter().any(|(name, _)| *name == "domain") {
            group.attrs.push(("domain", lossless_text(&call.domain)));
        }
        Ok(group)
    }

    /// Returns the request without Envoy's costs, so that the rules' own costs apply.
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

    /// Returns the request with the costs that Envoy sent.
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
