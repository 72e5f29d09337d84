//! The `ShouldRateLimit` method: from Envoy's descriptors to a verdict, and back.

use std::pin::Pin;

use bytes::Bytes;
use http::{HeaderName, HeaderValue};
use tidegate::Verdict;
use tidegate::http::Audience;
use tonic::Status;
use tonic::server::UnaryService;

use super::descriptors::{DescriptorGroup, Purpose};
use super::messages::{Answer, Call, DescriptorStatus, Number, OK, OVER_LIMIT, Pair};
use crate::gate::Gate;
use crate::http_error::HttpError;

const MAX_DESCRIPTORS: usize = 256;

/// Answers `ShouldRateLimit` calls from a gate's limiter.
#[derive(Clone, Copy)]
pub(super) struct RateLimitService<'g>(pub &'g Gate);

impl<'g> UnaryService<Call> for RateLimitService<'g> {
    type Response = Answer;
    type Future =
        Pin<Box<dyn Future<Output = Result<tonic::Response<Answer>, Status>> + Send + 'g>>;

    fn call(&mut self, call: tonic::Request<Call>) -> Self::Future {
        let service = *self;
        let call = call.into_inner();
        Box::pin(async move {
            if !(1..=MAX_DESCRIPTORS).contains(&call.descriptors.len()) {
                return Err(Status::invalid_argument(format!(
                    "a call has 1 to {MAX_DESCRIPTORS} descriptors"
                )));
            }
            // Envoy may let a request through on an error, so one that cannot be read is refused.
            let refuse = |error: HttpError| {
                (refusal(error.to_page(Audience::Program)), DescriptorStatus::default())
            };
            let (mut answer, status) = service.answer(&call).await.unwrap_or_else(refuse);
            let status_of = |descriptor| match Purpose::of(descriptor) {
                Purpose::Decision => DescriptorStatus { code: answer.overall_code, ..status },
                _ => DescriptorStatus { code: OK, ..DescriptorStatus::default() },
            };
            answer.statuses = call.descriptors.iter().map(status_of).collect();
            Ok(answer.into())
        })
    }
}

impl RateLimitService<'_> {
    async fn answer(self, call: &Call) -> Result<(Answer, DescriptorStatus), HttpError> {
        let Self(gate) = self;
        let is_decision = |descriptor: &_| Purpose::of(descriptor) == Purpose::Decision;
        for descriptor in call.descriptors.iter().filter(|descriptor| !is_decision(descriptor)) {
            let group = DescriptorGroup::new(call, [descriptor])?;
            if matches!(Purpose::of(descriptor), Purpose::Refund) {
                Box::pin(gate.limiter.refund(&group.costed_request()?)).await?;
            } else {
                Box::pin(gate.limiter.correct_cost(&group.request()?, group.cost.unwrap_or(1)))
                    .await?;
            }
        }
        let mut answer = Answer { overall_code: OK, ..Answer::default() };
        if !call.descriptors.iter().any(is_decision) {
            return Ok((answer, DescriptorStatus::default()));
        }

        let group = DescriptorGroup::new(
            call,
            call.descriptors.iter().filter(|descriptor| is_decision(descriptor)),
        )?;
        let verdict = gate.limiter.check_unreserved_at_once(&group.costed_request()?).await?;
        if !verdict.is_allowed() {
            return Ok((
                refusal(Audience::of(&group.headers).refusal(&verdict, &gate.limiter.policy())),
                status(&verdict),
            ));
        }
        gate.log_shadow_refusal(&verdict);
        answer.response_headers_to_add = verdict
            .limit_headers()
            .map(|(name, value)| Pair {
                key: name.into(),
                value: Bytes::copy_from_slice(value.as_bytes()),
            })
            .collect();
        answer.request_headers_to_add =
            verdict.site_headers().map(|(name, value)| pair((&name, &value))).collect();
        Ok((answer, status(&verdict)))
    }
}

/// Converts a refusal's headers and body to Envoy's format. Envoy picks the status itself.
fn refusal(response: http::Response<Bytes>) -> Answer {
    Answer {
        overall_code: OVER_LIMIT,
        response_headers_to_add: response.headers().iter().map(pair).collect(),
        raw_body: response.into_body(),
        ..Answer::default()
    }
}

/// Converts a verdict to a descriptor status. Waits are rounded up, since Envoy drops nanoseconds.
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
