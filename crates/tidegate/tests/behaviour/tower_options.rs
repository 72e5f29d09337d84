//! The tower layer's options for a service that forwards requests, as the proxy does.

use std::convert::Infallible;
use std::future::poll_fn;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use axum::body::{Body, Bytes};
use axum::routing::{get, post};
use axum::{Extension, Router};
use futures_util::{StreamExt, stream};
use http::{Request, Response, StatusCode};
use tidegate::tower::{NoSiteResponse, TidegateLayer};
use tokio::sync::{Notify, mpsc};
use tower::ServiceExt;

use crate::rig::Store;

on_each_store!(
    body_limits_bound_the_size_and_the_time_of_a_body_with_a_key,
    large_bodies_share_a_budget_and_small_ones_need_none,
    a_body_keeps_its_memory_while_its_request_is_delayed,
    without_grpc_a_refusal_is_an_http_status,
    without_grpc_rules_do_not_read_grpc_status,
    finish_after_hang_up_keeps_the_slot_and_settles_from_the_response,
    a_request_whose_task_is_dropped_gets_a_503,
    no_site_response_says_how_an_error_page_settles,
);

async fn send(app: &Router, request: http::request::Builder, body: Body) -> Response<Body> {
    let request = request.extension(SocketAddr::from(([203, 0, 113, 7], 1))).body(body);
    app.clone().oneshot(request.unwrap()).await.unwrap()
}

async fn status_of_get(app: &Router, path: &str) -> StatusCode {
    send(app, Request::get(path), Body::empty()).await.status()
}

async fn status_of_post(app: &Router, body: Body) -> StatusCode {
    send(app, Request::post("/"), body).await.status()
}

/// A form of `length` bytes, in pieces of 1,000, whose length is not announced.
fn form_in_pieces(length: usize) -> impl stream::Stream<Item = Result<Bytes, Infallible>> {
    let form = format!("{:x<length$}", "user=a&padding=");
    let pieces: Vec<_> = form.as_bytes().chunks(1_000).map(Bytes::copy_from_slice).collect();
    stream::iter(pieces).map(Ok)
}

async fn app_with_form_key(
    store: &Store,
    set_limits: impl Fn(TidegateLayer) -> TidegateLayer,
) -> Router {
    let rig = store.rule("sliding-window", "100/1h", "key = 'form.user'").await;
    let layer = set_limits(TidegateLayer::new(rig.limiter));
    Router::new().route("/", post(async |_: Bytes| ())).layer(layer)
}

async fn body_limits_bound_the_size_and_the_time_of_a_body_with_a_key(store: &Store) {
    // No time at all is allowed, so only a body that is already there is in time.
    let app =
        app_with_form_key(store, |layer| layer.max_key_body(2_500).body_timeout(Duration::ZERO))
            .await;
    assert_eq!(status_of_post(&app, Body::from_stream(form_in_pieces(2_500))).await, 200);
    assert_eq!(status_of_post(&app, Body::from_stream(form_in_pieces(2_501))).await, 413);
    assert_eq!(status_of_post(&app, Body::from("x".repeat(2_501))).await, 413);
    let stalled = form_in_pieces(100).chain(stream::pending());
    assert_eq!(status_of_post(&app, Body::from_stream(stalled)).await, 408);
}

async fn large_bodies_share_a_budget_and_small_ones_need_none(store: &Store) {
    const FREE: usize = 16 << 10;
    // It allows for the key's value too.
    let app = app_with_form_key(store, |layer| layer.max_body_memory(5_100)).await;
    let post = async |length| {
        let pieces: Vec<_> = form_in_pieces(length).map(Result::unwrap).collect().await;
        status_of_post(&app, Body::from(pieces.concat())).await
    };
    assert_eq!([post(FREE + 5_000).await, post(FREE + 5_101).await], [200, 503]);

    let stalled = stream::iter([Ok::<_, Infallible>(Bytes::from(vec![b'x'; FREE + 5_000]))]);
    let mut upload =
        Box::pin(status_of_post(&app, Body::from_stream(stalled.chain(stream::pending()))));
    assert!(poll_fn(|context| upload.as_mut().poll(context).is_pending().into()).await);
    assert_eq!([post(FREE - 100).await, post(FREE + 200).await], [200, 503]);
    drop(upload);
    assert_eq!(post(FREE + 5_000).await, 200);
}

async fn a_body_keeps_its_memory_while_its_request_is_delayed(store: &Store) {
    let rig = store.rule("sliding-window", "1/1m", "key = 'form.user'\nmax_delay = '5m'").await;
    let layer = TidegateLayer::new(rig.limiter.clone()).max_body_memory(100_000);
    let app = Router::new().route("/", post(async |_: Bytes| ())).layer(layer);
    let form = |user| Body::from(format!("user={user}&padding={}", "x".repeat(100_000)));
    assert_eq!(status_of_post(&app, form("a")).await, 200);

    let delayed = tokio::spawn({
        let (app, form) = (app.clone(), form("a"));
        async move { status_of_post(&app, form).await }
    });
    while rig.limiter.health().held == 0 {
        assert!(!delayed.is_finished());
        tokio::task::yield_now().await;
    }
    assert_eq!(status_of_post(&app, form("b")).await, 503);
    delayed.abort();
    assert!(delayed.await.is_err());
    assert_eq!(status_of_post(&app, form("b")).await, 200);
}

async fn without_grpc_a_refusal_is_an_http_status(store: &Store) {
    let layer = TidegateLayer::new(store.rule("sliding-window", "0/1h", "").await.limiter);
    let call = async |layer: TidegateLayer| {
        let app = Router::new().fallback(async || ()).layer(layer);
        let request = Request::post("/").header("content-type", "application/grpc");
        send(&app, request, Body::empty()).await
    };
    let as_grpc = call(layer.clone()).await;
    assert!(as_grpc.status() == 200 && as_grpc.headers()["grpc-status"] == "8");
    let as_http = call(layer.without_grpc()).await;
    assert!(as_http.status() == 429 && !as_http.headers().contains_key("grpc-status"));
}

async fn without_grpc_rules_do_not_read_grpc_status(store: &Store) {
    let unauthenticated = Router::new().fallback(async || [("grpc-status", "16")]);
    for (reads_grpc, second_status) in [(true, 429), (false, 200)] {
        let rig = store.rule("sliding-window", "1/1h", "failure.status = 401").await;
        let layer = TidegateLayer::new(rig.limiter);
        let layer = if reads_grpc { layer } else { layer.without_grpc() };
        let app = unauthenticated.clone().layer(layer);
        assert_eq!(status_of_get(&app, "/").await, 200);
        assert_eq!(status_of_get(&app, "/").await, second_status);
    }
}

async fn finish_after_hang_up_keeps_the_slot_and_settles_from_the_response(store: &Store) {
    let slots = "[[rule]]\nname = 'slots'\nalgorithm = 'concurrency'\nlimit = '1'";
    for (status, failures) in [(StatusCode::OK, 0), (StatusCode::UNAUTHORIZED, 1)] {
        let rig = store.rule("sliding-window", "5/1h", &format!("failure = true\n{slots}")).await;
        let (task_sender, mut tasks) = mpsc::unbounded_channel();
        let layer = TidegateLayer::new(rig.limiter.clone())
            .finish_after_hang_up(move |work| task_sender.send(tokio::spawn(work)).unwrap());
        let may_answer = Arc::new(Notify::new());
        let slow = async move |Extension(may_answer): Extension<Arc<Notify>>| {
            may_answer.notified().await;
            status
        };
        let app = Router::new().route("/slow", get(slow)).route("/", get(async || ()));
        let app = app.layer(layer).layer(Extension(may_answer.clone()));

        // The client hangs up as soon as the request is with the service.
        let task = tokio::select! {
            status = status_of_get(&app, "/slow") => panic!("{status} came before the handler's answer"),
            task = tasks.recv() => task.unwrap(),
        };
        assert_eq!(status_of_get(&app, "/").await, 429, "the slot is still taken");
        assert_eq!(rig.usage().await, (1, 1));

        may_answer.notify_one();
        task.await.unwrap();
        assert_eq!(rig.usage().await, (failures, 0), "{status}");
        assert_eq!(status_of_get(&app, "/").await, 200);
    }
}

async fn a_request_whose_task_is_dropped_gets_a_503(store: &Store) {
    for (options, status) in [("failure = true", 503), ("", 200)] {
        let rig = store.rule("sliding-window", "5/1h", options).await;
        let layer = TidegateLayer::new(rig.limiter).finish_after_hang_up(drop);
        let app = Router::new().fallback(async || ()).layer(layer);
        assert_eq!(status_of_get(&app, "/").await, status, "only what must be settled has a task");
    }
}

async fn no_site_response_says_how_an_error_page_settles(store: &Store) {
    for (options, marker, used) in [
        ("failure.status = 503", None, 1),
        ("failure.status = 503", Some(NoSiteResponse::NotSent), 0),
        ("failure.status = 401", None, 0),
        ("failure.status = 401", Some(NoSiteResponse::RequestBroken), 1),
        ("failure.status = 401", Some(NoSiteResponse::AnswerLost), 1),
        ("refund.status = 502", Some(NoSiteResponse::AnswerLost), 0),
        ("refund.status = 502", None, 1),
        ("refund.status = 502", Some(NoSiteResponse::NotSent), 0),
        ("refund = true", None, 0),
        ("refund = true", Some(NoSiteResponse::RequestBroken), 1),
    ] {
        let rig = store.rule("sliding-window", "5/1h", options).await;
        let error_page = async move || (StatusCode::SERVICE_UNAVAILABLE, marker.map(Extension), ());
        let app = Router::new().fallback(error_page).layer(TidegateLayer::new(rig.limiter.clone()));
        assert_eq!(status_of_get(&app, "/").await, 503);
        assert_eq!(rig.usage().await.0, used, "{options} {marker:?}");
    }
}
