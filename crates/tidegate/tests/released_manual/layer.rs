//! The tower layer, in axum, in a plain service and in tonic.

use std::convert::Infallible;
use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};

use axum::body::Body;
use axum::extract::Request;
use axum::middleware::{self, Next};
use axum::response::Response;
use axum::routing::{get, post};
use axum::{Extension, Router};
use futures_util::FutureExt;
use http::StatusCode;
use http_body_util::BodyExt;
use tidegate::tower::TidegateLayer;
use tidegate::{Limiter, Verdict};
use tonic::transport::server::TcpIncoming;
use tonic::transport::{Channel, Server};
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_client::HealthClient;
use tower::{Layer, ServiceExt, service_fn};

use crate::{Outcome, PER_USER};

const PER_ADDRESS: &str = "rule = [{ name = 'per-address', limit = '3/1m' }]";

#[derive(Clone)]
struct User {
    id: String,
}

/// Serves `app` on a free port.
async fn serve(app: Router) -> std::io::Result<SocketAddr> {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await?;
    let address = listener.local_addr()?;
    tokio::spawn(async {
        axum::serve(listener, app.into_make_service_with_connect_info::<SocketAddr>()).await
    });
    Ok(address)
}

/// Returns the whole response to a GET of `target`.
fn fetch(server: SocketAddr, target: &str) -> std::io::Result<String> {
    let mut stream = TcpStream::connect(server)?;
    write!(stream, "GET {target} HTTP/1.1\r\nHost: shop.example\r\nConnection: close\r\n\r\n")?;
    let mut response = String::new();
    stream.read_to_string(&mut response)?;
    Ok(response)
}

/// A request with the extension that a hyper server inserts.
fn from_client(request: http::request::Builder, body: &'static str) -> Request {
    request.extension(SocketAddr::from(([203, 0, 113, 7], 1))).body(Body::from(body)).unwrap()
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn an_axum_server_limits_each_address() -> Outcome {
    let limiter = Limiter::from_toml(PER_ADDRESS).await?;
    let app = Router::new().route("/", get(async || "hello")).layer(TidegateLayer::new(limiter));
    let server = serve(app).await?;

    for remaining in [2, 1, 0] {
        let response = fetch(server, "/")?;
        assert!(response.starts_with("HTTP/1.1 200") && response.ends_with("hello"), "{response}");
        assert!(response.contains(&format!("x-ratelimit-remaining: {remaining}")), "{response}");
    }
    let refusal = fetch(server, "/")?;
    assert!(refusal.starts_with("HTTP/1.1 429") && refusal.contains("retry-after: "), "{refusal}");
    Ok(())
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn attrs_come_from_authentication_and_handlers_find_the_verdict() -> Outcome {
    async fn authenticate(mut request: Request, next: Next) -> Response {
        let id = request.uri().query().unwrap_or_default().to_owned();
        request.extensions_mut().insert(User { id });
        next.run(request).await
    }
    async fn home(Extension(verdict): Extension<Verdict>) -> String {
        format!("{:?} {:?}", verdict.remaining(), verdict.flagged().collect::<Vec<_>>())
    }
    let folder = tempfile::TempDir::new()?;
    let file = folder.path().join("tidegate.toml");
    let flagging = "{ name = 'eager', key = 'attr.user', limit = '1/1m', action = 'flag' }";
    std::fs::write(&file, PER_USER.replace('[', &format!("[{flagging}, ")))?;

    let limiter = Limiter::from_file(&file).await?;
    let gate = TidegateLayer::new(limiter)
        .attr("user", |head| head.extensions.get::<User>().map(|user| user.id.clone()));
    let app =
        Router::new().route("/", get(home)).layer(gate).layer(middleware::from_fn(authenticate));
    let server = serve(app).await?;

    for (target, seen) in
        [("/?alice", "Some(2) []"), ("/?alice", "Some(1) [\"eager\"]"), ("/?bob", "Some(2) []")]
    {
        let response = fetch(server, target)?;
        assert!(response.ends_with(seen), "{response}");
    }
    Ok(())
}

#[tokio::test]
async fn no_address_is_a_500_unless_peer_reads_one() -> Outcome {
    let gate = TidegateLayer::new(Limiter::from_toml(PER_ADDRESS).await?);
    let app = Router::new().route("/", get(async || "hello"));

    let response = app.clone().layer(gate.clone()).oneshot(Request::new(Body::empty())).await?;
    assert_eq!(response.status(), 500);
    let gate = gate.peer(|_| Some([203, 0, 113, 7].into()));
    let response = app.layer(gate).oneshot(Request::new(Body::empty())).await?;
    assert_eq!(response.headers()["x-ratelimit-remaining"], "2");
    Ok(())
}

#[tokio::test]
async fn a_nested_router_is_limited_by_the_whole_path() -> Outcome {
    let policy = "rule = [{ name = 'api', match.path = '/api/**', limit = '1/1m' }]";
    let gate = TidegateLayer::new(Limiter::from_toml(policy).await?);
    let api = Router::new().route("/items", get(async || "items")).layer(gate);
    let app = Router::new().nest("/api", api);
    for status in [200, 429] {
        let response = app.clone().oneshot(from_client(Request::get("/api/items"), "")).await?;
        assert_eq!(response.status(), status);
    }
    Ok(())
}

#[tokio::test]
async fn a_plain_service_gets_the_layers_body_and_a_refusal_is_a_response() -> Outcome {
    let echo = service_fn(async |request: http::Request<tidegate::tower::Body<Body>>| {
        Ok::<_, Infallible>(http::Response::new(request.into_body()))
    });
    let service = TidegateLayer::new(Limiter::from_toml(PER_ADDRESS).await?).layer(echo);
    for _ in 0..3 {
        let response = service.clone().oneshot(from_client(Request::post("/"), "hello")).await?;
        assert_eq!(response.into_body().collect().await?.to_bytes(), "hello");
    }
    let refusal = service.oneshot(from_client(Request::post("/"), "hello")).await?;
    assert_eq!(refusal.status(), 429);
    Ok(())
}

#[tokio::test]
async fn keys_are_read_from_the_body_and_failures_from_the_response() -> Outcome {
    let policy = "rule = [{ name = 'login', key = 'form.user', failure = true, limit = '1/10m' }]";
    let login = async |form: String| {
        if form.ends_with("right") { StatusCode::OK } else { StatusCode::UNAUTHORIZED }
    };
    let gate = TidegateLayer::new(Limiter::from_toml(policy).await?);
    let app = Router::new().route("/", post(login)).layer(gate);
    for (form, status) in
        [("user=a&right", 200), ("user=a", 401), ("user=a&right", 429), ("user=b&right", 200)]
    {
        let response = app.clone().oneshot(from_client(Request::post("/"), form)).await?;
        assert_eq!(response.status(), status, "{form}");
    }
    Ok(())
}

#[tokio::test]
async fn a_client_that_hangs_up_frees_its_slot_and_stays_charged() -> Outcome {
    let limiter = Limiter::from_toml(
        "rule = [{ name = 'slots', algorithm = 'concurrency', limit = '1' }, { name = 'pace', limit = '2/1m' }]",
    )
    .await?;
    let app = Router::new()
        .route("/endless", get(std::future::pending::<()>))
        .route("/", get(async || ()))
        .layer(TidegateLayer::new(limiter));
    let send = |path| app.clone().oneshot(from_client(Request::get(path), ""));

    let mut endless = Box::pin(send("/endless"));
    assert!(endless.as_mut().now_or_never().is_none());
    assert_eq!(send("/").await?.status(), 429);
    drop(endless);
    // A task may be what frees the slot.
    tokio::task::yield_now().await;
    assert_eq!(send("/").await?.status(), 200);
    assert_eq!(send("/").await?.status(), 429);
    Ok(())
}

#[tokio::test]
async fn tonic_clients_get_resource_exhausted_with_a_pushback() -> Outcome {
    let gate = TidegateLayer::new(Limiter::from_toml(PER_ADDRESS).await?);
    let incoming = TcpIncoming::bind(([127, 0, 0, 1], 0).into())?;
    let channel = Channel::from_shared(format!("http://{}", incoming.local_addr()?))?;
    let (_reporter, health) = tonic_health::server::health_reporter();
    tokio::spawn(Server::builder().layer(gate).add_service(health).serve_with_incoming(incoming));

    let mut client = HealthClient::new(channel.connect_lazy());
    for _ in 0..3 {
        client.check(HealthCheckRequest::default()).await?;
    }
    let refusal = client.check(HealthCheckRequest::default()).await.unwrap_err();
    assert_eq!(refusal.code(), tonic::Code::ResourceExhausted);
    assert!(refusal.metadata().contains_key("grpc-retry-pushback-ms"));
    Ok(())
}
