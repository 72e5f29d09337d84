//! Envoy's rate limit service, version 3, with gRPC health.

mod descriptors;

use std::net::IpAddr;
use std::sync::Arc;

use envoy_types::pb::envoy::config::core::v3::HeaderValue;
use envoy_types::pb::envoy::extensions::common::ratelimit::v3::RateLimitDescriptor;
use envoy_types::pb::envoy::service::ratelimit::v3::rate_limit_response::{Code, DescriptorStatus};
use envoy_types::pb::envoy::service::ratelimit::v3::rate_limit_service_server::{
    RateLimitService, RateLimitServiceServer, SERVICE_NAME,
};
use envoy_types::pb::envoy::service::ratelimit::v3::{RateLimitRequest, RateLimitResponse};
use envoy_types::pb::google::protobuf::Duration;
use http::HeaderMap;
use http_body_util::BodyExt;
use tidegate::{Error, Report, Verdict};
use tidegate_core::answer::Audience;
use tonic::Status;
use tonic_health::ServingStatus;
use tonic_health::pb::health_server::HealthServer;
use tonic_health::server::{HealthReporter, HealthService};
use tower_service::Service;

use crate::body::{Body, BodyError};
use crate::gate::Gate;
use crate::guard;
use crate::reply::{Fault, Response};
use crate::server::{Handler, Request};
use descriptors::{Described, Purpose};

const MAX_CALL: usize = 1 << 20;
const MAX_DESCRIPTORS: usize = 256;

pub(crate) struct Envoy {
    gate: Arc<Gate>,
    limits: RateLimitServiceServer<Limits>,
    health: HealthServer<HealthService>,
}

struct Limits(Arc<Gate>);

impl Envoy {
    /// Like `/readyz`, its health fails only while the gate drains.
    pub(crate) async fn new(gate: Arc<Gate>) -> Self {
        let (reporter, draining) = (HealthReporter::new(), gate.draining.clone());
        reporter.set_service_status(SERVICE_NAME, ServingStatus::Serving).await;
        let health = HealthServer::new(HealthService::from_health_reporter(reporter.clone()));
        tokio::spawn(async move {
            draining.cancelled().await;
            for service in ["", SERVICE_NAME] {
                reporter.set_service_status(service, ServingStatus::NotServing).await;
            }
        });
        let limits =
            RateLimitServiceServer::new(Limits(gate.clone())).max_decoding_message_size(MAX_CALL);
        Self { gate, limits, health }
    }
}

impl Handler for Envoy {
    async fn handle(&self, request: Request, peer: IpAddr) -> Response {
        let admitted = || {
            guard::admit(self.gate.limiter.policy().envoy.as_ref(), peer, |token| {
                guard::bears(request.headers(), token)
            })
        };
        let Ok(response) = if request.uri().path().starts_with("/grpc.health.") {
            self.health.clone().call(request).await
        } else if let Err(fault) = admitted() {
            self.gate.notice_rejected_proxy(peer, &fault);
            return fault.tell(Audience::Grpc);
        } else {
            self.limits.clone().call(request).await
        };
        response.map(|body| {
            Body::Other(body.map_err(|error| BodyError::Broken(error.into())).boxed_unsync())
        })
    }
}

#[tonic::async_trait]
impl RateLimitService for Limits {
    async fn should_rate_limit(
        &self,
        call: tonic::Request<RateLimitRequest>,
    ) -> Result<tonic::Response<RateLimitResponse>, Status> {
        let call = call.get_ref();
        if !(1..=MAX_DESCRIPTORS).contains(&call.descriptors.len()) {
            return Err(Status::invalid_argument(format!(
                "a call has 1 to {MAX_DESCRIPTORS} descriptors"
            )));
        }
        // Envoy may let a request through on an error, so one that cannot be read is refused.
        let (mut response, status) = self.answer(call).await.unwrap_or_else(|fault| {
            refusal(fault.tell(Audience::Program), DescriptorStatus::default())
        });
        let status_of = |descriptor| match Purpose::of(descriptor) {
            Purpose::Decision => DescriptorStatus { code: response.overall_code, ..status.clone() },
            _ => DescriptorStatus { code: Code::Ok.into(), ..DescriptorStatus::default() },
        };
        response.statuses = call.descriptors.iter().map(status_of).collect();
        Ok(response.into())
    }
}

impl Limits {
    async fn answer(
        &self,
        call: &RateLimitRequest,
    ) -> Result<(RateLimitResponse, DescriptorStatus), Fault> {
        let Self(gate) = self;
        let mut deciding = Vec::new();
        for descriptor in &call.descriptors {
            match Purpose::of(descriptor) {
                Purpose::Decision => deciding.push(descriptor),
                purpose => self.record(purpose, call, descriptor).await?,
            }
        }
        let mut response =
            RateLimitResponse { overall_code: Code::Ok.into(), ..RateLimitResponse::default() };
        if deciding.is_empty() {
            return Ok((response, DescriptorStatus::default()));
        }

        let described = Described::new(call, deciding).map_err(Fault::bad_request)?;
        let verdict = gate.limiter.check_unreserved_at_once(&described.request()).await?;
        if !verdict.is_allowed() {
            let answer =
                Audience::of(described.headers()).refusal(&verdict, &gate.limiter.policy());
            return Ok(refusal(answer.map(Body::Whole), status(&verdict)));
        }
        gate.notice_shadows(&verdict);
        let (mut for_client, mut for_site) = (HeaderMap::new(), HeaderMap::new());
        verdict.write_headers(&mut for_client);
        verdict.write_site_headers(&mut for_site);
        (response.response_headers_to_add, response.request_headers_to_add) =
            (listed(&for_client), listed(&for_site));
        Ok((response, status(&verdict)))
    }

    async fn record(
        &self,
        purpose: Purpose,
        call: &RateLimitRequest,
        descriptor: &RateLimitDescriptor,
    ) -> Result<(), Fault> {
        let (limiter, described) =
            (&self.0.limiter, Described::new(call, [descriptor]).map_err(Fault::bad_request)?);
        let recorded = match purpose {
            Purpose::Refund => limiter.refund(&described.request()).await,
            _ => limiter
                .report_unreserved(
                    &described.request(),
                    Report::Untold.costing(described.cost.unwrap_or(1)),
                )
                .await
                .map(drop),
        };
        match recorded {
            // A refund that is lost errs on the strict side.
            Ok(()) | Err(Error::NotFound(_) | Error::Unavailable) => Ok(()),
            Err(error) => Err(error.into()),
        }
    }
}

/// Envoy picks the status of a refusal itself.
fn refusal(answer: Response, status: DescriptorStatus) -> (RateLimitResponse, DescriptorStatus) {
    let response = RateLimitResponse {
        overall_code: Code::OverLimit.into(),
        response_headers_to_add: listed(answer.headers()),
        raw_body: answer.body().held().into(),
        ..RateLimitResponse::default()
    };
    (response, status)
}

/// Envoy drops the nanoseconds of a wait, so it is rounded up.
fn status(verdict: &Verdict) -> DescriptorStatus {
    let wait = verdict.retry_after().or_else(|| verdict.standings().first()?.reset_after());
    DescriptorStatus {
        limit_remaining: verdict
            .remaining()
            .map_or(0, |remaining| remaining.try_into().unwrap_or(u32::MAX)),
        duration_until_reset: wait
            .map(|wait| Duration { seconds: wait.as_millis().div_ceil(1000) as i64, nanos: 0 }),
        ..DescriptorStatus::default()
    }
}

fn listed(headers: &HeaderMap) -> Vec<HeaderValue> {
    let pairs = headers.iter().filter_map(|(name, value)| Some((name, value.to_str().ok()?)));
    pairs
        .map(|(name, value)| HeaderValue {
            key: name.to_string(),
            value: value.into(),
            raw_value: Vec::new(),
        })
        .collect()
}
