//! The fields of `envoy.service.ratelimit.v3` that the gate uses.
//!
//! Envoy copies a header's bytes into `string` fields even if they are not UTF-8. Generated types
//! would reject such a call, and Envoy lets a request through on an error, so these use bytes.

use bytes::Bytes;
use prost::Message;

pub(super) const OK: i32 = 1;
pub(super) const OVER_LIMIT: i32 = 2;

/// Envoy's `RateLimitRequest`.
#[derive(Clone, Message)]
pub(super) struct Call {
    #[prost(bytes = "bytes", tag = "1")]
    pub domain: Bytes,
    #[prost(message, repeated, tag = "2")]
    pub descriptors: Vec<Descriptor>,
    #[prost(uint32, tag = "3")]
    pub hits_addend: u32,
}

#[derive(Clone, Message)]
pub(super) struct Descriptor {
    #[prost(message, repeated, tag = "1")]
    pub entries: Vec<Pair>,
    #[prost(message, optional, tag = "3")]
    pub hits_addend: Option<Number>,
    #[prost(bool, tag = "4")]
    pub is_negative_hits: bool,
}

/// A descriptor's entry, or a header.
#[derive(Clone, Message)]
pub(super) struct Pair {
    #[prost(bytes = "bytes", tag = "1")]
    pub key: Bytes,
    #[prost(bytes = "bytes", tag = "2")]
    pub value: Bytes,
}

/// A `UInt64Value`, or a `Duration` of whole seconds.
#[derive(Clone, Copy, Message)]
pub(super) struct Number {
    #[prost(uint64, tag = "1")]
    pub value: u64,
}

/// Envoy's `RateLimitResponse`.
#[derive(Clone, Message)]
pub(super) struct Answer {
    #[prost(int32, tag = "1")]
    pub overall_code: i32,
    #[prost(message, repeated, tag = "2")]
    pub statuses: Vec<DescriptorStatus>,
    #[prost(message, repeated, tag = "3")]
    pub response_headers_to_add: Vec<Pair>,
    #[prost(message, repeated, tag = "4")]
    pub request_headers_to_add: Vec<Pair>,
    #[prost(bytes = "bytes", tag = "5")]
    pub raw_body: Bytes,
}

#[derive(Clone, Copy, Message)]
pub(super) struct DescriptorStatus {
    #[prost(int32, tag = "1")]
    pub code: i32,
    #[prost(uint32, tag = "3")]
    pub limit_remaining: u32,
    #[prost(message, optional, tag = "4")]
    pub duration_until_reset: Option<Number>,
}
