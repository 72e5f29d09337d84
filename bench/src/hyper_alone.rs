//! A server with nothing but hyper in it, which sends what the gate sends as constants. It shows
//! how near to nginx any gate that is built on hyper can come.

use std::process::Command;

use http_body_util::{BodyExt, Either, Full};
use hyper::body::{Bytes, Incoming};
use hyper::client::conn::http1::SendRequest;
use hyper::header::{CONNECTION, HeaderName, HeaderValue};
use hyper::service::service_fn;
use hyper::{HeaderMap, Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use tidegate_testkit::Process;
use tokio::net::{TcpListener, TcpStream};

use crate::measure;

/// The argument with which the benchmark's program runs as this server.
pub(crate) const ROLE: &str = "hyper-alone";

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
static ANSWER_HEADERS: Headers<2> =
    [header("content-type", "application/json"), header("cache-control", "no-store")];
static REFUSAL_HEADERS: Headers<2> =
    [header("retry-after", "60"), header("tidegate-reference", "ABCD-EFGH")];
/// The sizes of the gate's bodies for an allowed check and for a refusal.
const ALLOWED_BYTES: usize = 74;
const REFUSED_BYTES: usize = 350;

static IDLE_CONNECTIONS: Mutex<Vec<SendRequest<Incoming>>> = Mutex::new(Vec::new());

/// Starts the server in a process of its own. `work` is `check`, `flood`, or the port of a site.
pub(crate) fn start(work: &str) -> (Process, u16) {
    Process::serve(|port| {
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.args([ROLE, &port.to_string(), work]);
        command
    })
}

pub(crate) fn serve(port: u16, work: &str) {
    let site: Option<u16> = work.parse().ok();
    let refuses = work == "flood";
    let service = service_fn(move |request| async move {
        let mut response = match site {
            Some(site) => forward(request, site).await?.map(Either::Right),
            None => answer(request, refuses).await?,
        };
        add(response.headers_mut(), &LIMIT_HEADERS);
        Ok::<_, hyper::Error>(response)
    });
    measure::block_on(async {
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

async fn answer(request: Request<Incoming>, refuses: bool) -> hyper::Result<Response<Body>> {
    request.into_body().collect().await?;
    let length = if refuses { REFUSED_BYTES } else { ALLOWED_BYTES };
    let mut response = Response::new(Either::Left(Full::new(Bytes::from_static(
        &[b'x'; REFUSED_BYTES][..length],
    ))));
    response.headers_mut().reserve(12);
    add(response.headers_mut(), &ANSWER_HEADERS);
    if refuses {
        *response.status_mut() = StatusCode::TOO_MANY_REQUESTS;
        add(response.headers_mut(), &REFUSAL_HEADERS);
    }
    Ok(response)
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
