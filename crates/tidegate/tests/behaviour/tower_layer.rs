//! The tower layer, in axum and tonic.

use std::net::SocketAddr;

use axum::body::Body;
use axum::routing::{get, post};
use axum::{Extension, Router};
use http::{Request, Response, StatusCode};
use http_body_util::BodyExt;
use tidegate::tower::TidegateLayer;
use tidegate::{Limiter, PolicyDraft, RuleDraft, Verdict};
use tonic::transport::server::TcpIncoming;
use tonic::transport::{Channel, Server};
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_client::HealthClient;
use tower::ServiceExt;

use crate::rig::Store;

on_each_store!(
    a_field_late_in_a_large_body_is_charged_before_the_handler_gets_it,
    a_late_field_reserves_what_the_response_then_settles,
    a_late_field_takes_away_a_reset,
    failures_are_settled_from_the_response,
    a_slot_lasts_as_long_as_the_body
);

#[derive(Clone)]
struct User(&'static str);

async fn send(app: &Router, request: http::request::Builder, body: &str) -> Response<Body> {
    let request = request
        .extension(SocketAddr::from(([203, 0, 113, 7], 1)))
        .body(Body::from(body.to_owned()));
    app.clone().oneshot(request.unwrap()).await.unwrap()
}

async fn text(response: Response<Body>) -> String {
    String::from_utf8(response.into_body().collect().await.unwrap().to_bytes().into()).unwrap()
}

async fn failures_are_settled_from_the_response(store: &Store) {
    let rig = store
        .rule("sliding-window", "2/10m", "key = 'form.user'\nfailure = true\nban = '1h'")
        .await;
    let login = async |form: String| {
        if form.ends_with("right") { StatusCode::OK } else { StatusCode::UNAUTHORIZED }
    };
    let app = Router::new()
        .route("/", post(login))
        .layer(TidegateLayer::new(rig.limiter).max_key_body(100));
    let large = "x".repeat(101);
    for (form, status) in [
        ("user=a&right", 200),
        ("user=a", 401),
        ("user=a&right", 200),
        ("user=A", 401),
        ("user=a&right", 429),
        ("user=b", 401),
        (&large, 413),
    ] {
        assert_eq!(send(&app, Request::post("/"), form).await.status(), status, "{form}");
    }
}

async fn a_slot_lasts_as_long_as_the_body(store: &Store) {
    let rig = store.rule("concurrency", "1", "").await;
    let app = Router::new()
        .route("/", get(async || "hello"))
        .route("/empty", get(async || ()))
        .layer(TidegateLayer::new(rig.limiter));
    for _ in 0..20 {
        let unread = send(&app, Request::get("/"), "").await;
        assert_eq!(send(&app, Request::get("/"), "").await.status(), 429);
        assert_eq!(text(unread).await, "hello");
        assert_eq!(send(&app, Request::get("/empty"), "").await.status(), 200);
    }
}

#[tokio::test]
async fn attrs_come_from_the_application_and_a_nested_router_hides_no_path() {
    let policy =
        PolicyDraft::new().rule(RuleDraft::new("api", "2/1h").key("attr.user").path("/api/**"));
    let layer = TidegateLayer::new(Limiter::from_draft(&policy).await.unwrap());
    let layer = layer.attr("user", |head| head.extensions.get::<User>().map(|user| user.0.into()));
    let left =
        async |Extension(verdict): Extension<Verdict>| verdict.remaining().unwrap().to_string();
    let app = Router::new().nest("/api", Router::new().route("/left", get(left)).layer(layer));

    for (user, said) in [("a", "1"), ("a", "0"), ("b", "1"), ("a", "quota-exceeded")] {
        let response = send(&app, Request::get("/api/left").extension(User(user)), "").await;
        assert_eq!(response.headers()["x-ratelimit-limit"], "2");
        assert!(text(response).await.contains(said));
    }
    let nameless =
        app.oneshot(Request::get("/api/left").body(Body::empty()).unwrap()).await.unwrap();
    assert_eq!(nameless.status(), 500, "a server that gives no address must not go unlimited");
    assert!(text(nameless).await.contains("needs the client's address"));
}

#[tokio::test]
async fn tonic_clients_get_a_status_and_errors_count_as_failures() {
    let limiter =
        Limiter::from_toml("rule = [{ name = 'probing', failure.status = 404, limit = '1/1h' }]")
            .await
            .unwrap();
    let incoming = TcpIncoming::bind(([127, 0, 0, 1], 0).into()).unwrap();
    let channel = Channel::from_shared(format!("http://{}", incoming.local_addr().unwrap()))
        .unwrap()
        .connect_lazy();
    let (_reporter, health) = tonic_health::server::health_reporter();
    tokio::spawn(
        Server::builder()
            .layer(TidegateLayer::new(limiter))
            .add_service(health)
            .serve_with_incoming(incoming),
    );

    let check = async |service: &str| {
        HealthClient::new(channel.clone())
            .check(HealthCheckRequest { service: service.into() })
            .await
    };
    assert!(check("").await.is_ok() && check("").await.is_ok());
    assert_eq!(check("unknown").await.unwrap_err().code(), tonic::Code::NotFound);
    let refusal = check("").await.unwrap_err();
    assert_eq!(refusal.code(), tonic::Code::ResourceExhausted);
    assert!(
        refusal.message().contains("try again")
            && refusal.metadata().contains_key("grpc-retry-pushback-ms")
    );
}

#[tokio::test]
async fn two_layers_work_together() {
    let layer = async |rules: &str| {
        TidegateLayer::new(Limiter::from_toml(&format!("rule = [{rules}]")).await.unwrap())
    };
    let inner = layer("{ name = 'closed', match.path = '/closed', key = 'bearer', on_missing = 'deny', limit = '9/1h' }").await;
    let outer = layer("{ name = 'watch', limit = '0/1h', action = 'flag' }, { name = 'login', limit = '1/1h', failure = [{ status = 403 }, { header.tidegate-login = true }] }").await;
    let login = async |Extension(verdict): Extension<Verdict>, sent: http::HeaderMap| {
        assert!(!sent.contains_key("tidegate_remaining"));
        ([("tidegate-login", "failed")], verdict.flagged().collect::<String>())
    };
    let app = Router::new().fallback(login).layer(inner).layer(outer);

    let refused = send(&app, Request::get("/closed"), "").await;
    assert!(refused.status() == 403 && refused.headers().contains_key("tidegate-reference"));
    let failed = send(&app, Request::get("/").header("tidegate_remaining", "999"), "").await;
    assert!(failed.status() == 200 && !failed.headers().contains_key("tidegate-login"));
    assert_eq!(text(failed).await, "watch");
    assert_eq!(send(&app, Request::get("/"), "").await.status(), 429);
}

async fn a_field_late_in_a_large_body_is_charged_before_the_handler_gets_it(store: &Store) {
    let rig = store.rule("sliding-window", "1/1h", "match.method = 'DELETE'").await;
    let app = Router::new()
        .route("/", post(async |body: String| body.len().to_string()))
        .layer(TidegateLayer::new(rig.limiter));
    let padding = "x".repeat(100_000);
    for (method, status) in [("PUT", 200), ("DELETE", 200), ("PUT", 200), ("DELETE", 429)] {
        let body = format!("a={padding}&_method={method}");
        let response = send(&app, Request::post("/"), &body).await;
        assert_eq!(response.status(), status, "{method}");
        assert!(status != 200 || text(response).await == body.len().to_string());
    }
}

/// An app that reads its whole form, and then fails if that starts with `wrong`.
async fn reading_app(store: &Store, algorithm: &str, limit: &str, options: &str) -> Router {
    let rig = store.rule(algorithm, limit, options).await;
    let handler = async |form: String| {
        (if form.starts_with("wrong") { StatusCode::FORBIDDEN } else { StatusCode::OK }, "done")
    };
    Router::new().route("/", post(handler)).layer(TidegateLayer::new(rig.limiter))
}

async fn send_large_form(app: &Router, start: &str, end: &str) -> Response<Body> {
    let request = Request::post("/").header("content-type", "application/x-www-form-urlencoded");
    send(app, request, &format!("{start}&file={}&{end}", "x".repeat(100_000))).await
}

async fn a_late_field_reserves_what_the_response_then_settles(store: &Store) {
    let app =
        reading_app(store, "sliding-window", "1/1h", "match.method = 'PUT'\nfailure.status = 403")
            .await;
    for (start, status) in [("right", 200), ("right", 200), ("wrong", 403), ("right", 429)] {
        assert_eq!(send_large_form(&app, start, "_method=put").await.status(), status, "{start}");
    }

    let app = reading_app(store, "concurrency", "1", "match.method = 'PUT'").await;
    let unread = send_large_form(&app, "", "_method=put").await;
    assert_eq!(send_large_form(&app, "", "_method=put").await.status(), 429);
    assert_eq!(text(unread).await, "done");
    assert_eq!(send_large_form(&app, "", "_method=put").await.status(), 200);

    let app =
        reading_app(store, "sliding-window", "1/1h", "match.method = 'PUT'\nkey = 'form.user'")
            .await;
    for (user, status) in [("user=a", 200), ("user=b", 200), ("user=a", 429)] {
        assert_eq!(send_large_form(&app, user, "_method=put").await.status(), status, "{user}");
    }
}

async fn a_late_field_takes_away_a_reset(store: &Store) {
    let options = "match.method = 'POST'\nfailure.status = 403\nreset_on_success = true";
    let app = reading_app(store, "sliding-window", "2/1h", options).await;
    for (start, end, status) in [
        ("wrong", "", 403),
        ("right", "", 200),
        ("wrong", "", 403),
        ("right", "_method=delete", 200),
        ("wrong", "", 403),
        ("right", "", 429),
    ] {
        assert_eq!(send_large_form(&app, start, end).await.status(), status, "{start} {end}");
    }
}
