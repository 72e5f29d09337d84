//! Envoy's descriptors as one request.

use std::net::IpAddr;

use envoy_types::pb::envoy::extensions::common::ratelimit::v3::RateLimitDescriptor;
use envoy_types::pb::envoy::service::ratelimit::v3::RateLimitRequest;
use http::{HeaderMap, HeaderName, HeaderValue};
use tidegate::Request;
use tidegate_core::request::parse_address;

/// An entry with this key marks a descriptor that Envoy sends after the response. Nothing else in
/// a call tells it from one that is sent before.
const AFTERWARDS: &str = "tidegate.afterwards";
const MAX_ENTRIES: usize = 256;

/// What a descriptor asks for.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Purpose {
    Decision,
    /// Its hits are recorded whether or not they fit.
    TrueCost,
    Refund,
}

/// The descriptors of one purpose. They are decided together, so each rule is charged once.
#[derive(Default)]
pub(super) struct Described<'c> {
    peer: Option<IpAddr>,
    method: Option<&'c str>,
    host: Option<&'c str>,
    target: Option<&'c str>,
    headers: HeaderMap,
    attrs: Vec<(&'c str, &'c str)>,
    /// For the attrs of descriptors that have hits of their own.
    attr_costs: Vec<(&'c str, u64)>,
    /// That of the first descriptor, unless it leaves the cost to the rules.
    pub cost: Option<u64>,
}

impl Purpose {
    pub(super) fn of(descriptor: &RateLimitDescriptor) -> Self {
        match descriptor {
            RateLimitDescriptor { is_negative_hits: true, .. } => Self::Refund,
            _ if descriptor.entries.iter().any(|entry| entry.key == AFTERWARDS) => Self::TrueCost,
            _ => Self::Decision,
        }
    }
}

impl<'c> Described<'c> {
    pub(super) fn new(
        call: &'c RateLimitRequest,
        descriptors: impl IntoIterator<Item = &'c RateLimitDescriptor>,
    ) -> Result<Self, String> {
        let mut described = Self::default();
        // Envoy sends 1 where nothing has set a cost, and 0 means the same.
        let usual = (call.hits_addend > 1).then_some(u64::from(call.hits_addend));
        for (index, descriptor) in descriptors.into_iter().enumerate() {
            let own = descriptor.hits_addend.map(|hits| hits.value);
            if index == 0 {
                described.cost = own.or(usual);
            }
            for entry in &descriptor.entries {
                let is_new = described.add(&entry.key, &entry.value)?;
                let cost = own.or((described.cost != usual).then_some(usual.unwrap_or(1)));
                described
                    .attr_costs
                    .extend(cost.filter(|_| is_new).map(|cost| (entry.key.as_str(), cost)));
            }
        }
        if !described.attrs.iter().any(|(name, _)| *name == "domain") {
            described.attrs.push(("domain", &call.domain));
        }
        Ok(described)
    }

    pub(super) fn headers(&self) -> &HeaderMap {
        &self.headers
    }

    pub(super) fn request(&self) -> Request<'_> {
        let mut request =
            Request::new().headers(&self.headers).attr_costs(&self.attr_costs, self.cost);
        request = self.peer.into_iter().fold(request, Request::ip);
        request = self.method.into_iter().fold(request, Request::method);
        request = self.host.into_iter().fold(request, Request::host);
        request = self.target.into_iter().fold(request, Request::path);
        self.attrs.iter().fold(request, |request, (name, value)| request.attr(name, value))
    }

    /// False if an earlier descriptor had the same entry.
    fn add(&mut self, key: &'c str, value: &'c str) -> Result<bool, String> {
        if self.attrs.contains(&(key, value)) {
            return Ok(false);
        } else if self.attrs.len() == MAX_ENTRIES {
            return Err(format!("a call may have at most {MAX_ENTRIES} different entries"));
        }
        match key.trim_start_matches(':') {
            "remote_address" => {
                self.peer = Some(parse_address(value).ok_or("remote_address is not an IP address")?)
            }
            "method" => self.method = Some(value),
            "host" | "authority" => self.host = Some(value),
            "path" => self.target = Some(value),
            _ => {}
        }
        if let Some(name) = key.strip_prefix("header.") {
            let header =
                name.parse::<HeaderName>().ok().zip(HeaderValue::from_bytes(value.as_bytes()).ok());
            let (name, value) =
                header.ok_or_else(|| format!("the entry {key:?} is not a valid header"))?;
            self.headers.append(name, value);
        }
        self.attrs.push((key, value));
        Ok(true)
    }
}
