//! HTTP clients: a correct one, and one that sends any bytes.

use std::net::SocketAddr;
use std::time::Duration;

use bytes::Bytes;
use http::{HeaderMap, Request};
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper_util::rt::{TokioExecutor, TokioIo};
use serde_json::Value;
use tidegate_testkit::connect_from;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;

#[derive(Debug)]
pub(crate) struct Answer {
    pub status: u16,
    pub headers: HeaderMap,
    pub text: String,
}

impl Answer {
    pub(crate) async fn of(response: http::Response<Incoming>) -> Self {
        let (head, body) = response.into_parts();
        let text = String::from_utf8(body.collect().await.unwrap().to_bytes().into()).unwrap();
        Self { status: head.status.as_u16(), headers: head.headers, text }
    }

    #[track_caller]
    pub(crate) fn json(&self) -> Value {
        serde_json::from_str(&self.text).unwrap_or_else(|_| panic!("{self:?}"))
    }

    #[track_caller]
    pub(crate) fn number(&self, header: &str) -> u64 {
        self.headers[header].to_str().unwrap().parse().unwrap()
    }
}

/// `line` is a method and a target.
pub(crate) fn request(line: &str, headers: &[(&str, &str)], body: &str) -> Request<Full<Bytes>> {
    let (method, target) = line.split_once(' ').unwrap();
    let mut request = Request::builder().method(method).uri(target);
    if target.starts_with('/') && !headers.iter().any(|(name, _)| *name == "host") {
        request = request.header("host", "shop.example");
    }
    let request = headers
        .iter()
        .fold(request, |request, (name, value)| request.header(*name, value.as_bytes()));
    request.body(body.to_owned().into()).unwrap()
}

pub(crate) async fn send(
    to: SocketAddr,
    line: &str,
    headers: &[(&str, &str)],
    body: &str,
) -> Answer {
    Answer::of(over_http1(connect(to).await, request(line, headers, body)).await).await
}

/// The same from another loopback address: 127.0.0.`client`.
pub(crate) async fn send_from(
    client: u8,
    to: SocketAddr,
    line: &str,
    headers: &[(&str, &str)],
    body: &str,
) -> Answer {
    let stream = connect_from([127, 0, 0, client].into(), to).await.unwrap();
    Answer::of(over_http1(stream, request(line, headers, body)).await).await
}

/// Asks until another process has done its part.
pub(crate) async fn until(what: &str, holds: impl AsyncFn() -> bool) {
    let asking = async {
        while !holds().await {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    };
    tokio::time::timeout(Duration::from_secs(30), asking)
        .await
        .unwrap_or_else(|_| panic!("gave up waiting until {what}"));
}

pub(crate) async fn get(to: SocketAddr, target: &str) -> Answer {
    send(to, &format!("GET {target}"), &[], "").await
}

pub(crate) async fn post_json(to: SocketAddr, target: &str, body: impl ToString) -> Answer {
    send(to, &format!("POST {target}"), &[("content-type", "application/json")], &body.to_string())
        .await
}

pub(crate) async fn connect(to: SocketAddr) -> TcpStream {
    TcpStream::connect(to).await.unwrap()
}

pub(crate) async fn over_http1(
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    request: Request<Full<Bytes>>,
) -> http::Response<Incoming> {
    let (mut sender, connection) =
        hyper::client::conn::http1::handshake(TokioIo::new(stream)).await.unwrap();
    tokio::spawn(connection);
    sender.send_request(request).await.unwrap()
}

pub(crate) async fn over_http2(
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    request: Request<Full<Bytes>>,
) -> Answer {
    let (mut sender, connection) =
        hyper::client::conn::http2::handshake(TokioExecutor::new(), TokioIo::new(stream))
            .await
            .unwrap();
    tokio::spawn(connection);
    Answer::of(sender.send_request(request).await.unwrap()).await
}

/// Sends `bytes`, and returns all that comes back until the gate hangs up.
pub(crate) async fn raw(to: SocketAddr, bytes: &str) -> String {
    let mut stream = connect(to).await;
    stream.write_all(bytes.as_bytes()).await.unwrap();
    rest(stream).await
}

pub(crate) async fn rest(mut stream: impl AsyncRead + Unpin) -> String {
    let mut answer = Vec::new();
    // A reset after the answer is a hang-up too.
    let _ = tokio::time::timeout(Duration::from_secs(20), stream.read_to_end(&mut answer))
        .await
        .expect("the gate hangs up");
    String::from_utf8_lossy(&answer).into()
}
