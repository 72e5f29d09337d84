//! Envoy's rate limit service, version 3, with gRPC health.

mod descriptors;
mod messages;

use std::net::IpAddr;
use std::pin::Pin;
use std::sync::Arc;

use bytes::Bytes;
use http::{HeaderName, HeaderValue};
use http_body_util::BodyExt;
use tidegate::Verdict;
use tidegate_core::answer::Audience;
use tokio::time::timeout;
use tonic::Status;
use tonic::codec::{BufferSettings, Codec};
use tonic::server::{Grpc, UnaryService};
use tonic_health::ServingStatus;
use tonic_health::pb::health_server::HealthServer;
use tonic_health::server::{HealthReporter, HealthService};
use tonic_prost::{ProstDecoder, ProstEncoder};
use tower_service::Service;

use crate::body::{Body, BodyError};
use crate::gate::Gate;
use crate::guard;
use crate::reply::{Fault, Response};
use crate::server::{Handler, Peer, Request, Timeouts};
use descriptors::{Described, Purpose};
use messages::{Answer, Call, DescriptorStatus, Number, OK, OVER_LIMIT, Pair};

const SERVICE: &str = "envoy.service.ratelimit.v3.RateLimitService";
const METHOD: &str = "/envoy.service.ratelimit.v3.RateLimitService/ShouldRateLimit";
const MAX_CALL: usize = 1 << 20;
/// Anyone may send one.
const MAX_HEALTH_CALL: usize = 1 << 10;
const MAX_DESCRIPTORS: usize = 256;

pub(crate) struct Envoy {
    gate: Arc<Gate>,
    health: HealthServer<HealthService>,
}

#[derive(Clone, Copy)]
struct Limits<'g>(&'g Gate);

struct SmallBuffers;

impl Codec for SmallBuffers {
    type Encode = Answer;
    type Decode = Call;
    type Encoder = ProstEncoder<Answer>;
    type Decoder = ProstDecoder<Call>;

    fn encoder(&mut self) -> Self::Encoder {
        ProstEncoder::new(BufferSettings::new(512, MAX_CALL))
    }

    fn decoder(&mut self) -> Self::Decoder {
        ProstDecoder::new(BufferSettings::new(512, MAX_CALL))
    }
}

impl Envoy {
    /// Like `/readyz`, its health fails only while the gate drains.
    pub(crate) async fn new(gate: Arc<Gate>) -> Self {
        let (reporter, draining) = (HealthReporter::new(), gate.draining.clone());
        reporter.set_service_status(SERVICE, ServingStatus::Serving).await;
        let health = HealthServer::new(HealthService::from_health_reporter(reporter.clone()))
            .max_decoding_message_size(MAX_HEALTH_CALL);
        tokio::spawn(async move {
            draining.cancelled().await;
            for service in ["", SERVICE] {
                reporter.set_service_status(service, ServingStatus::NotServing).await;
            }
        });
        Self { gate, health }
    }
}

impl Handler for Envoy {
    async fn handle(&self, request: Request, peer: &Peer) -> Response {
        let answered =
            timeout(Timeouts::default().client, self.answer(request, peer.address)).await;
        answered.unwrap_or_else(|_| BodyError::Stalled.as_request_fault().tell(Audience::Grpc))
    }
}

impl Envoy {
    async fn answer(&self, request: Request, peer: IpAddr) -> Response {
        let admitted = || {
            guard::admit(self.gate.limiter.policy().envoy.as_ref(), peer, |token| {
                guard::bears(request.headers(), token)
            })
        };
        let response = if request.uri().path() != METHOD {
            let Ok(response) = self.health.clone().call(request).await;
            response
        } else if let Err(fault) = admitted() {
            self.gate.notice_rejected_proxy(peer, &fault);
            return fault.tell(Audience::Grpc);
        } else {
            // The usual buffers are 8 kB each, for every call.
            Grpc::new(SmallBuffers)
                .max_decoding_message_size(MAX_CALL)
                .unary(Limits(&self.gate), request)
                .await
        };
        response.map(|body| {
            Body::Other(body.map_err(|error| BodyError::Broken(error.into())).boxed_unsync())
        })
    }
}

impl<'g> UnaryService<Call> for Limits<'g> {
    type Response = Answer;
    type Future =
        Pin<Box<dyn Future<Output = Result<tonic::Response<Answer>, Status>> + Send + 'g>>;

    fn call(&mut self, call: tonic::Request<Call>) -> Self::Future {
        let (limits, call) = (*self, call.into_inner());
        Box::pin(async move {
            if !(1..=MAX_DESCRIPTORS).contains(&call.descriptors.len()) {
                return Err(Status::invalid_argument(format!(
                    "a call has 1 to {MAX_DESCRIPTORS} descriptors"
                )));
            }
            // Envoy may let a request through on an error, so one that cannot be read is refused.
            let refuse = |fault: Fault| {
                (
                    refusal(Audience::Program.fault(fault.status, &fault.cause)),
                    DescriptorStatus::default(),
                )
            };
            let (mut answer, status) = limits.answer(&call).await.unwrap_or_else(refuse);
            let status_of = |descriptor| match Purpose::of(descriptor) {
                Purpose::Decision => DescriptorStatus { code: answer.overall_code, ..status },
                _ => DescriptorStatus { code: OK, ..DescriptorStatus::default() },
            };
            answer.statuses = call.descriptors.iter().map(status_of).collect();
            Ok(answer.into())
        })
    }
}

impl Limits<'_> {
    async fn answer(self, call: &Call) -> Result<(Answer, DescriptorStatus), Fault> {
        let Self(gate) = self;
        let is_decision = |descriptor: &_| Purpose::of(descriptor) == Purpose::Decision;
        for descriptor in call.descriptors.iter().filter(|descriptor| !is_decision(descriptor)) {
            let described = Described::new(call, [descriptor]).map_err(Fault::bad_request)?;
            let (request, true_cost) = match Purpose::of(descriptor) {
                Purpose::Refund => (described.costed_request(), None),
                _ => (described.request(), described.cost.or(Some(1))),
            };
            Box::pin(gate.limiter.correct(&request.map_err(Fault::bad_request)?, true_cost))
                .await?;
        }
        let mut answer = Answer { overall_code: OK, ..Answer::default() };
        if !call.descriptors.iter().any(is_decision) {
            return Ok((answer, DescriptorStatus::default()));
        }

        let described = Described::new(
            call,
            call.descriptors.iter().filter(|descriptor| is_decision(descriptor)),
        )
        .map_err(Fault::bad_request)?;
        let verdict = gate
            .limiter
            .check_unreserved_at_once(&described.costed_request().map_err(Fault::bad_request)?)
            .await?;
        if !verdict.is_allowed() {
            return Ok((
                refusal(Audience::of(&described.headers).refusal(&verdict, &gate.limiter.policy())),
                status(&verdict),
            ));
        }
        gate.notice_shadows(&verdict);
        answer.response_headers_to_add =
            verdict.limit_headers().map(|(name, value)| Pair { key: name.into(), value }).collect();
        answer.request_headers_to_add =
            verdict.site_headers().map(|(name, value)| pair((&name, &value))).collect();
        Ok((answer, status(&verdict)))
    }
}

/// Envoy picks the status of a refusal itself.
fn refusal(response: http::Response<Bytes>) -> Answer {
    Answer {
        overall_code: OVER_LIMIT,
        response_headers_to_add: response.headers().iter().map(pair).collect(),
        raw_body: response.into_body(),
        ..Answer::default()
    }
}

/// Envoy drops the nanoseconds of a wait, so it is rounded up.
fn status(verdict: &Verdict) -> DescriptorStatus {
    let wait = verdict.retry_after().or_else(|| verdict.standings().first()?.reset_after());
    DescriptorStatus {
        code: OK,
        limit_remaining: verdict
            .remaining()
            .map_or(0, |remaining| remaining.try_into().unwrap_or(u32::MAX)),
        duration_until_reset: wait
            .map(|wait| Number { value: wait.as_millis().div_ceil(1000) as u64 }),
    }
}

fn pair((name, value): (&HeaderName, &HeaderValue)) -> Pair {
    Pair {
        key: Bytes::copy_from_slice(name.as_ref()),
        value: Bytes::copy_from_slice(value.as_bytes()),
    }
}
