//! What one client has or sends must not reach another client, the site or a decision.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::Arc;

use bytes::Bytes;
use http::{Request, Response};
use http_body_util::Full;
use hyper::body::Incoming;
use hyper::client::conn::http1::{SendRequest, handshake};
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use tokio::net::TcpListener;

use crate::client::{Answer, connect, get, request, send};
use crate::gate::Gate;
use crate::site::Site;

/// Where one connection to the site has got in signing in.
#[derive(Clone, Copy, PartialEq)]
enum Session {
    Anonymous,
    Challenged,
    SignedIn,
}

/// A site that signs in the connection, in two steps that must both come over it.
async fn ntlm_site() -> SocketAddr {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    tokio::spawn(async move {
        while let Ok((stream, _)) = listener.accept().await {
            let session = Arc::new(Mutex::new(Session::Anonymous));
            let service = service_fn(move |request: Request<Incoming>| {
                let mut session = session.lock();
                *session = match (
                    request.headers().get("authorization").map(|value| value.as_bytes()),
                    *session,
                ) {
                    (Some(b"NTLM negotiate"), _) => Session::Challenged,
                    (Some(b"NTLM authenticate"), Session::Challenged) => Session::SignedIn,
                    (_, unchanged) => unchanged,
                };
                let status = if *session == Session::SignedIn { 200 } else { 401 };
                std::future::ready(Ok::<_, Infallible>(
                    Response::builder().status(status).body(Full::<Bytes>::default()).unwrap(),
                ))
            });
            tokio::spawn(
                hyper::server::conn::http1::Builder::new()
                    .serve_connection(TokioIo::new(stream), service),
            );
        }
    });
    address
}

async fn connection(to: SocketAddr) -> SendRequest<Full<Bytes>> {
    let (sender, connection) = handshake(TokioIo::new(connect(to).await)).await.unwrap();
    tokio::spawn(connection);
    sender
}

async fn status(connection: &mut SendRequest<Full<Bytes>>, headers: &[(&str, &str)]) -> u16 {
    connection.ready().await.unwrap();
    Answer::of(connection.send_request(request("GET /", headers, "")).await.unwrap()).await.status
}

#[tokio::test]
async fn a_connection_that_a_client_has_signed_in_serves_no_other() {
    for rules in ["", "[[rule]]\nname = 'r'\nfailure.status = 403\nlimit = '9/1h'"] {
        let gate = Gate::before(ntlm_site().await, rules);
        let mut alice = connection(gate.proxy()).await;
        assert_eq!(status(&mut alice, &[("authorization", "NTLM negotiate")]).await, 401);
        assert_eq!(status(&mut alice, &[("authorization", "NTLM authenticate")]).await, 200);
        for _ in 0..5 {
            assert_eq!(get(gate.proxy(), "/").await.status, 401);
            assert_eq!(
                send(gate.proxy(), "GET /", &[("authorization", "NTLM other")], "").await.status,
                401
            );
            assert_eq!(status(&mut alice, &[]).await, 200, "her own connection stays signed in");
        }
    }
}

#[tokio::test]
async fn nor_does_it_when_another_proxy_sends_both_clients_down_one_connection() {
    for clients in ["", "[clients]\ntrusted_proxies = '127.0.0.1'"] {
        let gate = Gate::before(ntlm_site().await, clients);
        let mut balancer = connection(gate.proxy()).await;
        let office = ("x-forwarded-for", "192.0.2.1");
        assert_eq!(
            status(&mut balancer, &[office, ("authorization", "NTLM negotiate")]).await,
            401
        );
        assert_eq!(
            status(&mut balancer, &[office, ("authorization", "NTLM authenticate")]).await,
            200
        );
        assert_eq!(status(&mut balancer, &[office]).await, 401);
        assert_eq!(status(&mut balancer, &[office, ("authorization", "NTLM other")]).await, 401);
    }
}

#[tokio::test]
async fn a_header_that_only_a_proxy_may_send_reaches_neither_a_rule_nor_the_site() {
    let forged = [
        "tidegate.remaining",
        "x-forwarded-proto",
        "x_real_ip",
        "client-ip",
        "cf-connecting-ip",
        "script_name",
    ];
    let exceptions = forged.map(|name| format!("{{ header.'{name}' = true }}")).join(", ");
    let site = Site::start().await;
    let gate = Gate::before(
        site.address,
        &format!("[[rule]]\nname = 'r'\nlimit = '99/1h'\nexcept = [{exceptions}]"),
    );
    for name in forged {
        let answer = send(gate.proxy(), "GET /", &[(name, "forged")], "").await;
        assert!(
            answer.headers.contains_key("ratelimit") && !answer.text.contains("forged"),
            "{answer:?}"
        );
    }
    assert!(gate.log().contains("which the proxy removes unless a trusted proxy sent it"));
}
