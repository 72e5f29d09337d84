//! A site to stand behind the gate. It tells what it was sent.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use bytes::Bytes;
use futures_util::{SinkExt, StreamExt, stream};
use http::{Request, Response};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full, StreamBody};
use hyper::body::{Frame, Incoming};
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use serde_json::{Map, json};
use tokio::net::TcpSocket;
use tokio::sync::Semaphore;
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::handshake::derive_accept_key;
use tokio_tungstenite::tungstenite::protocol::Role;

type Body = UnsyncBoxBody<Bytes, Infallible>;

pub(crate) struct Site {
    pub address: SocketAddr,
    connections: AtomicUsize,
    requests: AtomicUsize,
    /// `/held` and a slow `/login` answer, and `/events` sends an event, for each permit.
    permits: Semaphore,
}

impl Site {
    pub(crate) async fn start() -> Arc<Self> {
        let socket = TcpSocket::new_v4().unwrap();
        socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
        let listener = socket.listen(4_096).unwrap();
        let address = listener.local_addr().unwrap();
        let site = Arc::new(Self {
            address,
            connections: 0.into(),
            requests: 0.into(),
            permits: Semaphore::new(0),
        });
        let serving = site.clone();
        tokio::spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                serving.connections.fetch_add(1, SeqCst);
                let site = serving.clone();
                let service = service_fn(move |request| site.clone().answer(request));
                tokio::spawn(
                    hyper::server::conn::http1::Builder::new()
                        .serve_connection(TokioIo::new(stream), service)
                        .with_upgrades(),
                );
            }
        });
        site
    }

    pub(crate) fn connections(&self) -> usize {
        self.connections.load(SeqCst)
    }

    pub(crate) fn requests(&self) -> usize {
        self.requests.load(SeqCst)
    }

    pub(crate) fn release(&self, permits: usize) {
        self.permits.add_permits(permits);
    }

    async fn answer(
        self: Arc<Self>,
        mut request: Request<Incoming>,
    ) -> Result<Response<Body>, &'static str> {
        self.requests.fetch_add(1, SeqCst);
        let response = Response::builder();
        let response = match request.uri().path() {
            "/events" | "/trickle" => {
                let kind =
                    if request.uri() == "/events" { "text/event-stream" } else { "text/plain" };
                let events = stream::unfold(self, |site| async {
                    site.permits.acquire().await.unwrap().forget();
                    Some((Ok(Frame::data(Bytes::from("data: x\n\n"))), site))
                });
                response.header("content-type", kind).body(StreamBody::new(events).boxed_unsync())
            }
            "/endless" => {
                let blocks =
                    stream::repeat_with(|| Ok(Frame::data(Bytes::from_static(&[0; 65_536]))));
                response.body(StreamBody::new(blocks).boxed_unsync())
            }
            "/socket" => {
                let accept = derive_accept_key(request.headers()["sec-websocket-key"].as_bytes());
                tokio::spawn(echo_messages(hyper::upgrade::on(&mut request)));
                let response = response
                    .status(101)
                    .header("connection", "upgrade")
                    .header("upgrade", "websocket");
                response.header("sec-websocket-accept", accept).body(Body::default())
            }
            "/login" if request.uri().query().is_some() => {
                let password = request.uri().query().unwrap_or_default();
                if password.contains("slow") {
                    self.permits.acquire().await.unwrap().forget();
                }
                let status = if password.contains("right") { 200 } else { 401 };
                response.status(status).header("tidegate-login", password).body(Body::default())
            }
            "/basic" => {
                let status = if request
                    .headers()
                    .get("authorization")
                    .is_some_and(|given| given == "Basic right")
                {
                    200
                } else {
                    401
                };
                response
                    .status(status)
                    .header("www-authenticate", "Basic realm=\"x\"")
                    .body(Body::default())
            }
            "/costs" => {
                let (status, cost) = request.uri().query().unwrap().split_once('&').unwrap();
                response.status(status).header("tidegate-cost", cost).body(Body::default())
            }
            "/drops" => return Err("hanging up"),
            path => {
                if path == "/slow" {
                    tokio::time::sleep(std::time::Duration::from_millis(300)).await;
                }
                if path == "/held" {
                    self.permits.acquire().await.unwrap().forget();
                }
                let response = response
                    .header("connection", "x-hop")
                    .header("x-hop", "1")
                    .header("keep-alive", "timeout=5");
                response
                    .header("set-cookie", "a=1")
                    .header("set-cookie", "b=2")
                    .body(describe(request).await?)
            }
        };
        Ok(response.unwrap())
    }
}

async fn describe(request: Request<Incoming>) -> Result<Body, &'static str> {
    let (head, mut body) = request.into_parts();
    let (mut length, mut start) = (0, Vec::new());
    while let Some(frame) = body.frame().await {
        let data = frame.map_err(|_| "the body broke off")?.into_data().unwrap_or_default();
        start.extend(data.iter().take(1_000usize.saturating_sub(length)));
        length += data.len();
    }
    let values = |name| {
        head.headers
            .get_all(name)
            .iter()
            .map(|value| String::from_utf8_lossy(value.as_bytes()))
            .collect::<Vec<_>>()
            .join("|")
    };
    let headers: Map<_, _> =
        head.headers.keys().map(|name| (name.to_string(), values(name).into())).collect();
    let seen = json!({ "target": head.uri.to_string(), "headers": headers, "length": length, "body": String::from_utf8(start).unwrap() });
    Ok(Full::from(seen.to_string()).boxed_unsync())
}

async fn echo_messages(upgrade: hyper::upgrade::OnUpgrade) {
    let mut socket =
        WebSocketStream::from_raw_socket(TokioIo::new(upgrade.await.unwrap()), Role::Server, None)
            .await;
    while let Some(Ok(message)) = socket.next().await {
        if socket.send(message).await.is_err() {
            return;
        }
    }
}
