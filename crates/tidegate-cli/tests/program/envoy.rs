//! Envoy's rate limit service, called directly.

use envoy_types::pb::envoy::extensions::common::ratelimit::v3::RateLimitDescriptor;
use envoy_types::pb::envoy::extensions::common::ratelimit::v3::rate_limit_descriptor::Entry;
use envoy_types::pb::envoy::service::ratelimit::v3::rate_limit_response::Code;
use envoy_types::pb::envoy::service::ratelimit::v3::rate_limit_service_client::RateLimitServiceClient;
use envoy_types::pb::envoy::service::ratelimit::v3::{RateLimitRequest, RateLimitResponse};
use envoy_types::pb::google::protobuf::UInt64Value;
use tonic::transport::Channel;
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_check_response::ServingStatus;
use tonic_health::pb::health_client::HealthClient;

use crate::client::until;
use crate::gate::Gate;

pub(crate) fn descriptor(entries: &[(&str, &str)], hits: Option<u64>) -> RateLimitDescriptor {
    let mut descriptor = RateLimitDescriptor::default();
    for (key, value) in entries {
        let entry = descriptor.entries.push_mut(Entry::default());
        entry.key = (*key).into();
        entry.value = (*value).into();
    }
    if let Some(hits) = hits {
        descriptor.hits_addend.insert(UInt64Value::default()).value = hits;
    }
    descriptor
}

fn request(descriptors: Vec<RateLimitDescriptor>) -> RateLimitRequest {
    let mut request = RateLimitRequest::default();
    request.domain = "shop".into();
    request.descriptors = descriptors;
    request
}

pub(crate) async fn call(gate: &Gate, descriptors: Vec<RateLimitDescriptor>) -> RateLimitResponse {
    let count = descriptors.len();
    let request = request(descriptors);
    let response = RateLimitServiceClient::new(channel(gate))
        .should_rate_limit(request)
        .await
        .unwrap()
        .into_inner();
    assert_eq!(response.statuses.len(), count);
    response
}

fn channel(gate: &Gate) -> Channel {
    Channel::from_shared(format!("http://{}", gate.listener("envoy"))).unwrap().connect_lazy()
}

#[tokio::test]
async fn descriptors_are_attrs_and_each_has_its_own_hits() {
    let gate = Gate::serve(
        "envoy.listen = 0\nadmin.listen = 0\nrule = [
        { name = 'calls', match.attr.domain = 'shop', key = 'attr.user', limit = '3/1h' },
        { name = 'tokens', key = 'attr.team', limit = '100/1h', true_cost = true }]",
    );
    let used = || {
        [("calls", "u"), ("tokens", "t")]
            .map(|(rule, key)| gate.ask(&["usage", rule, "--key", key])["used"].as_u64().unwrap())
    };
    let both =
        |hits| vec![descriptor(&[("user", "u")], None), descriptor(&[("team", "t")], Some(hits))];

    assert_eq!(call(&gate, both(60)).await.overall_code(), Code::Ok);
    let refused = call(&gate, both(60)).await;
    assert_eq!((refused.overall_code(), used()), (Code::OverLimit, [1, 60]));
    assert!((3_500..=3_780).contains(&refused.statuses[1].duration_until_reset.unwrap().seconds));
    assert_eq!((call(&gate, both(0)).await.overall_code(), used()), (Code::Ok, [2, 60]));

    call(
        &gate,
        vec![descriptor(&[("tidegate.true_cost", "1"), ("user", "u"), ("team", "t")], Some(90))],
    )
    .await;
    assert_eq!((call(&gate, both(0)).await.overall_code(), used()), (Code::OverLimit, [2, 149]));
    let mut refund = descriptor(&[("team", "t")], Some(120));
    refund.is_negative_hits = true;
    call(&gate, vec![refund]).await;
    assert_eq!(used(), [2, 29]);
    call(&gate, [None, Some(7)].map(|hits| descriptor(&[("team", "t")], hits)).into()).await;
    assert_eq!(used(), [2, 36], "an entry that comes again keeps its hits");
    assert_eq!(
        call(&gate, vec![descriptor(&[("remote_address", "nobody")], None)]).await.overall_code(),
        Code::OverLimit
    );
}

#[tokio::test]
async fn calls_need_the_token_and_health_fails_only_while_draining() {
    let gate = Gate::serve("envoy = { listen = 0, token = 't0' }\nshutdown.drain = '1m'");
    for (token, code) in [("Bearer t0", None), ("Bearer t1", Some(tonic::Code::Unauthenticated))] {
        let mut request = tonic::Request::new(request(vec![descriptor(&[("a", "b")], None)]));
        request.metadata_mut().insert("authorization", token.parse().unwrap());
        assert_eq!(
            RateLimitServiceClient::new(channel(&gate))
                .should_rate_limit(request)
                .await
                .err()
                .map(|status| status.code()),
            code
        );
    }
    let health = async || {
        HealthClient::new(channel(&gate))
            .check(HealthCheckRequest::default())
            .await
            .unwrap()
            .into_inner()
            .status()
    };
    assert_eq!(health().await, ServingStatus::Serving);
    gate.process.signal("TERM");
    until("it drains", async || health().await == ServingStatus::NotServing).await;
}
