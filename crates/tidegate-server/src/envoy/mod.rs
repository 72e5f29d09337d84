//! The listener for Envoy's rate limit service, version 3, with gRPC health checks.

mod descriptors;
mod messages;
mod service;

use std::net::IpAddr;
use std::sync::Arc;

use http_body_util::BodyExt;
use tidegate::http::Audience;
use tokio::time::timeout;
use tonic::codec::{BufferSettings, Codec};
use tonic::server::Grpc;
use tonic_health::ServingStatus;
use tonic_health::pb::health_server::HealthServer;
use tonic_health::server::{HealthReporter, HealthService};
use tonic_prost::{ProstDecoder, ProstEncoder};
use tower_service::Service;

use crate::body::BodyError;
use crate::capacity::Timeouts;
use crate::gate::Gate;
use crate::guard;
use crate::http_error::HttpError;
use crate::listen::{Handler, Peer, Request};
use crate::reply::{Body, Response};
use messages::{Answer, Call};
use service::RateLimitService;

const SERVICE: &str = "envoy.service.ratelimit.v3.RateLimitService";
const METHOD: &str = "/envoy.service.ratelimit.v3.RateLimitService/ShouldRateLimit";
const MAX_MESSAGE_BYTES: usize = 1 << 20;
/// Health checks need no token, so their messages must be small.
const MAX_HEALTH_MESSAGE_BYTES: usize = 1 << 10;

/// The handler of the Envoy listener.
pub(crate) struct Envoy {
    gate: Arc<Gate>,
    health: HealthServer<HealthService>,
}

/// A protobuf codec with small buffers. The default codec allocates 8 kB twice for every call.
struct SmallBuffers;

impl Codec for SmallBuffers {
    type Encode = Answer;
    type Decode = Call;
    type Encoder = ProstEncoder<Answer>;
    type Decoder = ProstDecoder<Call>;

    fn encoder(&mut self) -> Self::Encoder {
        ProstEncoder::new(BufferSettings::new(512, MAX_MESSAGE_BYTES))
    }

    fn decoder(&mut self) -> Self::Decoder {
        ProstDecoder::new(BufferSettings::new(512, MAX_MESSAGE_BYTES))
    }
}

impl Envoy {
    /// Creates the handler. Like `/readyz`, its health check fails only while the gate drains.
    pub(crate) async fn new(gate: Arc<Gate>) -> Self {
        let reporter = HealthReporter::new();
        let draining = gate.draining.clone();
        reporter.set_service_status(SERVICE, ServingStatus::Serving).await;
        let health = HealthServer::new(HealthService::from_health_reporter(reporter.clone()))
            .max_decoding_message_size(MAX_HEALTH_MESSAGE_BYTES);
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
        answered.unwrap_or_else(|_| BodyError::Stalled.to_http_error().to_response(Audience::Grpc))
    }

    fn turn_away(&self, _request: Request, _peer: &Peer) -> Response {
        HttpError::busy().to_response(Audience::Grpc)
    }
}

impl Envoy {
    async fn answer(&self, request: Request, peer: IpAddr) -> Response {
        let admitted = || {
            guard::admit(self.gate.settings.load().envoy.as_ref(), peer, |token| {
                guard::has_bearer_token(request.headers(), token)
            })
        };
        let response = if request.uri().path() != METHOD {
            let Ok(response) = self.health.clone().call(request).await;
            response
        } else if let Err(error) = admitted() {
            self.gate.log_rejected_proxy(peer, &error);
            return error.to_response(Audience::Grpc);
        } else {
            Grpc::new(SmallBuffers)
                .max_decoding_message_size(MAX_MESSAGE_BYTES)
                .unary(RateLimitService(&self.gate), request)
                .await
        };
        response.map(|body| {
            Body::Other(body.map_err(|error| BodyError::Broken(error.into())).boxed_unsync())
        })
    }
}
