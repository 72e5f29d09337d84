//! The PROXY protocol, behind real HAProxy.

use std::net::{Ipv4Addr, SocketAddr};
use std::process::{Command, Stdio};

use tempfile::TempDir;
use tidegate_testkit::{Attack, Process, Siege, connect_from, eventually};
use tokio::io::AsyncWriteExt;

use crate::client::{Answer, over_http2, raw, request, rest, send_from, until};
use crate::gate::{Gate, folder, run};
use crate::site::Site;

const POLICY: &str = "proxy_protocol = true\n[clients]\ntrusted_proxies = '127.0.0.1'
    [[rule]]\nname = 'r'\nmatch.path = '/limited'\nlimit = '1/1m'";
const REQUEST: &str = "GET / HTTP/1.1\r\nHost: a\r\nConnection: close\r\n\r\n";

/// Starts HAProxy as a TCP balancer before `gate`, with `option` on its server line.
fn haproxy(gate: &Gate, option: &str) -> (Process, SocketAddr, TempDir) {
    let files = folder(&[]);
    let (process, port) = Process::serve(|port| {
        let config = format!(
            "global\n maxconn 2000\ndefaults\n mode tcp\n timeout connect 30s\n timeout client 1m\n timeout server 1m
            listen front\n bind 127.0.0.1:{port}\n server gate {} {option} check inter 50ms fall 100\n",
            gate.proxy()
        );
        std::fs::write(files.path().join("haproxy.cfg"), config).unwrap();
        let mut command = Command::new("haproxy");
        command.args(["-db", "-f", "haproxy.cfg"]).current_dir(&files).stderr(Stdio::null());
        command
    });
    (process, ([127, 0, 0, 1], port).into(), files)
}

fn client_of(answer: &Answer) -> [String; 2] {
    ["x-real-ip", "x-forwarded-for"]
        .map(|name| answer.json()["headers"][name].as_str().unwrap().into())
}

#[tokio::test(flavor = "multi_thread")]
async fn the_client_is_the_one_that_haproxy_names() {
    let site = Site::start().await;
    for option in ["send-proxy", "send-proxy-v2", "send-proxy-v2 proxy-v2-options crc32c"] {
        let gate = Gate::before(site.address, POLICY);
        let (_haproxy, front, _files) = haproxy(&gate, option);
        let forged = [("x-forwarded-for", "192.0.2.1")];
        assert_eq!(client_of(&send_from(5, front, "GET /", &forged, "").await), ["127.0.0.5"; 2]);

        let stream = connect_from(Ipv4Addr::new(127, 0, 0, 6), front).await.unwrap();
        assert_eq!(
            client_of(&over_http2(stream, request("GET http://a/", &[], "")).await),
            ["127.0.0.6"; 2]
        );

        for (client, status) in [(5, 200), (5, 429), (6, 200)] {
            assert_eq!(send_from(client, front, "GET /limited", &[], "").await.status, status);
        }
        assert!(!gate.log().contains("PROXY header"), "health checks are no fault: {}", gate.log());
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn behind_haproxy_the_clients_share_the_connections() {
    let gate = Gate::with_open_files(256, Site::start().await.address, POLICY);
    let (_haproxy, front, _files) = haproxy(&gate, "send-proxy-v2");
    let mut siege = Siege::default();
    siege.add(Attack::Silent, 300, Ipv4Addr::new(127, 0, 1, 1), front);
    until("the gate closes some", async || siege.closed_connections() > 0).await;
    assert_eq!(send_from(5, front, "GET /", &[], "").await.status, 200);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_trusted_proxy_must_send_a_header_and_no_other_peer_may() {
    let site = Site::start().await;
    let gate = Gate::before(site.address, &format!("{POLICY}\n[admin]\nlisten = 0"));
    assert_eq!(raw(gate.proxy(), REQUEST).await, "");
    eventually("the operator is told", || gate.log().contains("no valid PROXY header"));
    assert!(gate.warnings().contains("no valid PROXY header"));

    let binary =
        [&b"\r\n\r\n\0\r\nQUIT\n\x21\x11\0\x0c"[..], &[192, 0, 2, 1, 10, 0, 0, 1, 0, 1, 0, 80]]
            .concat();
    for header in [b"PROXY TCP4 192.0.2.1 10.0.0.1 1 80\r\n".to_vec(), binary] {
        let mut stream = connect_from(Ipv4Addr::new(127, 0, 0, 5), gate.proxy()).await.unwrap();
        stream.write_all(&[&header, REQUEST.as_bytes()].concat()).await.unwrap();
        assert!(rest(stream).await.starts_with("HTTP/1.1 400"));
    }
    assert_eq!(site.requests(), 0);
    assert_eq!(client_of(&send_from(5, gate.proxy(), "GET /", &[], "").await), ["127.0.0.5"; 2]);

    let files =
        folder(&[("tidegate.toml", "proxy = { upstream = 'http://a', proxy_protocol = true }")]);
    let (code, said) = run(files.path(), &["check"]);
    assert!(code == 1 && said.contains("trusted_proxies"), "{said}");
}
