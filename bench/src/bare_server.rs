//! Servers that show how near to nginx a gate that is built on hyper can come.
//!
//! With no policy, a server is hyper alone, and sends what the gate sends as constants. With one, it
//! also has the library decide each request and write the answer. Neither has timeouts, limits on
//! connections or memory, or any check of headers.

use std::net::Ipv4Addr;
use std::process::Command;

use http_body_util::{BodyExt, Either, Full};
use hyper::body::{Bytes, Incoming};
use hyper::client::conn::http1::SendRequest;
use hyper::header::{CONNECTION, HeaderName, HeaderValue};
use hyper::service::service_fn;
use hyper::{HeaderMap, Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use tidegate::http::{Audience, JSON, whole};
use tidegate::{Limiter, Verdict, parse_policy};
use tidegate_server::api::RequestDescription;
use tidegate_testkit::Process;
use tokio::net::{TcpListener, TcpStream};

use crate::measure;

/// The argument with which the benchmark's program runs as this server.
pub(crate) const ROLE: &str = "bare-server";

type Headers<const COUNT: usize> = [(HeaderName, HeaderValue); COUNT];
type Body = Either<Full<Bytes>, Incoming>;

static LIMIT_HEADERS: Headers<5> = [
    header("ratelimit", "\"r\";r=99999;t=60"),
    header("ratelimit-policy", "\"r\";q=100000;w=60"),
    header("x-ratelimit-limit", "100000"),
    header("x-ratelimit-remaining", "99999"),
    header("x-ratelimit-reset", "1893974460"),
];
static FORWARDING_HEADERS: Headers<5> = [
    header("x-real-ip", "198.18.10.10"),
    header("x-forwarded-for", "198.18.10.10, 127.0.0.1"),
    header("x-forwarded-proto", "http"),
    header("x-forwarded-host", "127.0.0.1:10000"),
    header("tidegate-remaining", "99999"),
];
static REFUSAL_HEADERS: Headers<2> =
    [header("retry-after", "60"), header("tidegate-reference", "ABCD-EFGH")];
/// The sizes of the gate's bodies for an allowed check and for a refusal.
const ALLOWED_BYTES: usize = 74;
const REFUSED_BYTES: usize = 350;

static IDLE_CONNECTIONS: Mutex<Vec<SendRequest<Incoming>>> = Mutex::new(Vec::new());

/// What a server does with each request.
#[derive(Clone, Copy, PartialEq)]
enum Work {
    /// It forwards it to the site on this port.
    Proxy(u16),
    Check,
    ForwardAuth,
    Refuse,
}

/// Starts a server in a process of its own. `work` is `check`, `auth`, `flood`, or the port of a site.
pub(crate) fn start(work: &str, policy: Option<&str>) -> (Process, u16) {
    Process::serve(|port| {
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.args([ROLE, &port.to_string(), work]).args(policy);
        command
    })
}

pub(crate) fn serve(port: u16, work: &str, policy: Option<&String>) {
    let work = match work {
        "check" => Work::Check,
        "auth" => Work::ForwardAuth,
        "flood" => Work::Refuse,
        site => Work::Proxy(site.parse().unwrap()),
    };
    measure::block_on(async {
        let limiter: Option<&Limiter> = match policy {
            Some(policy) => {
                let builder = Limiter::builder(parse_policy(policy).unwrap()).keep_traffic();
                Some(Box::leak(Box::new(builder.open().await.unwrap())))
            }
            None => None,
        };
        let service = service_fn(move |request| async move {
            match limiter {
                Some(limiter) => answer_by_verdict(request, work, limiter).await,
                None => answer_with_constants(request, work).await,
            }
        });
        let listener = TcpListener::bind(("127.0.0.1", port)).await.unwrap();
        while let Ok((socket, _)) = listener.accept().await {
            socket.set_nodelay(true).unwrap();
            tokio::spawn(
                hyper::server::conn::http1::Builder::new()
                    .serve_connection(TokioIo::new(socket), service),
            );
        }
    });
}

async fn answer_with_constants(
    request: Request<Incoming>,
    work: Work,
) -> hyper::Result<Response<Body>> {
    let mut response = if let Work::Proxy(site) = work {
        forward(request, site).await?.map(Either::Right)
    } else {
        request.into_body().collect().await?;
        let length = match work {
            Work::Check => ALLOWED_BYTES,
            Work::Refuse => REFUSED_BYTES,
            _ => 0,
        };
        let body = Bytes::from_static(&[b'x'; REFUSED_BYTES][..length]);
        buffered(whole(StatusCode::OK, JSON, body))
    };
    if work == Work::Refuse {
        *response.status_mut() = StatusCode::TOO_MANY_REQUESTS;
        add(response.headers_mut(), &REFUSAL_HEADERS);
    }
    add(response.headers_mut(), &LIMIT_HEADERS);
    Ok(response)
}

async fn answer_by_verdict(
    request: Request<Incoming>,
    work: Work,
    limiter: &Limiter,
) -> hyper::Result<Response<Body>> {
    let (verdict, mut response) = if work == Work::Check {
        let body = request.into_body().collect().await?.to_bytes();
        let described = RequestDescription::parse(&body).unwrap();
        let verdict = limiter.check(&described.request().unwrap()).await.unwrap();
        let json = serde_json::to_vec(&verdict).unwrap();
        (verdict, buffered(whole(StatusCode::OK, JSON, json)))
    } else {
        let verdict = decide(limiter, request.uri().path(), request.headers()).await;
        if !verdict.is_allowed() {
            return Ok(buffered(Audience::Program.refusal(&verdict, &limiter.policy())));
        }
        match work {
            Work::Proxy(site) => (verdict, forward(request, site).await?.map(Either::Right)),
            _ => (verdict, buffered(whole(StatusCode::OK, JSON, Bytes::new()))),
        }
    };
    verdict.write_headers(response.headers_mut());
    Ok(response)
}

async fn decide(limiter: &Limiter, path: &str, headers: &HeaderMap) -> Verdict {
    let request = tidegate::Request::new().ip(Ipv4Addr::LOCALHOST).path(path).headers(headers);
    limiter.check(&request).await.unwrap()
}

fn buffered(response: Response<Bytes>) -> Response<Body> {
    response.map(|body| Either::Left(Full::new(body)))
}

async fn forward(mut request: Request<Incoming>, site: u16) -> hyper::Result<Response<Incoming>> {
    let idle = {
        let mut connections = IDLE_CONNECTIONS.lock();
        connections
            .iter()
            .rposition(SendRequest::is_ready)
            .map(|index| connections.swap_remove(index))
    };
    let mut sender = match idle {
        Some(sender) => sender,
        None => {
            let socket = TcpStream::connect(("127.0.0.1", site)).await.unwrap();
            socket.set_nodelay(true).unwrap();
            let (sender, connection) =
                hyper::client::conn::http1::handshake(TokioIo::new(socket)).await?;
            tokio::spawn(connection);
            IDLE_CONNECTIONS.lock().retain(|idle| !idle.is_closed());
            sender
        }
    };
    request.headers_mut().remove(CONNECTION);
    add(request.headers_mut(), &FORWARDING_HEADERS);
    let mut response = sender.send_request(request).await?;
    IDLE_CONNECTIONS.lock().push(sender);
    response.headers_mut().remove(CONNECTION);
    Ok(response)
}

fn add(headers: &mut HeaderMap, constants: &[(HeaderName, HeaderValue)]) {
    for (name, value) in constants {
        headers.insert(name, value.clone());
    }
}

const fn header(name: &'static str, value: &'static str) -> (HeaderName, HeaderValue) {
    (HeaderName::from_static(name), HeaderValue::from_static(value))
}
