//! TLS on both sides of the proxy.

use std::sync::Arc;

use rustls::pki_types::CertificateDer;
use rustls::{ClientConfig, RootCertStore};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;

use crate::client::{Answer, connect, get, over_http1, over_http2, request};
use crate::gate::{Gate, folder, run};
use crate::site::Site;

#[tokio::test]
async fn a_tls_listener_speaks_both_versions_and_an_https_upstream_is_verified() {
    let identity = rcgen::generate_simple_self_signed(["localhost".into()]).unwrap();
    let (cert, key) = (identity.cert.pem(), identity.signing_key.serialize_pem());
    let stranger = rcgen::generate_simple_self_signed(["localhost".into()]).unwrap().cert.pem();
    let files = |policy: &str| {
        folder(&[
            ("tidegate.toml", policy),
            ("cert.pem", &cert),
            ("key.pem", &key),
            ("stranger.pem", &stranger),
        ])
    };
    let policy = format!(
        "[proxy]\nlisten = 0\nupstream = 'http://{}'\ntls = {{ cert = 'cert.pem', key = 'key.pem' }}",
        Site::start().await.address
    );
    let secure = Gate::start(files(&policy), &["serve"], &[]);

    for protocol in ["h2", "http/1.1"] {
        let stream =
            connect_trusting(&secure, "localhost", identity.cert.der(), protocol).await.unwrap();
        assert_eq!(stream.get_ref().1.alpn_protocol(), Some(protocol.as_bytes()));
        let answer = match protocol {
            "h2" => over_http2(stream, request("GET https://localhost/", &[], "")).await,
            _ => Answer::of(over_http1(stream, request("GET /", &[], "")).await).await,
        };
        assert_eq!(answer.json()["headers"]["x-forwarded-proto"], "https");
    }

    let host = format!("localhost:{}", secure.proxy().port());
    let outer = |authority| {
        let policy = format!(
            "[proxy]\nlisten = 0\nupstream = 'https://{host}'\nupstream_ca = '{authority}'\npreserve_host = false"
        );
        Gate::start(files(&policy), &["serve"], &[])
    };
    assert_eq!(get(outer("cert.pem").proxy(), "/").await.json()["headers"]["host"], host);
    assert_eq!(get(outer("stranger.pem").proxy(), "/").await.status, 502);

    let (code, said) = run(files(&policy.replace("cert.pem", "stranger.pem")).path(), &["check"]);
    assert!(
        code == 1
            && said
                .contains("stranger.pem with key.pem: the certificate was issued for another key"),
        "{said}"
    );
}

#[tokio::test]
async fn each_site_shows_its_own_certificate() {
    let hosts = ["a.test", "b.test"];
    let identities = hosts.map(|host| rcgen::generate_simple_self_signed([host.into()]).unwrap());
    let (site, files) = (Site::start().await, folder(&[]));
    let mut policy = "[proxy]\nlisten = 0\n".to_owned();
    for (host, identity) in hosts.iter().zip(&identities) {
        std::fs::write(
            files.path().join(host),
            identity.cert.pem() + &identity.signing_key.serialize_pem(),
        )
        .unwrap();
        policy += &format!(
            "[[proxy.site]]\nhost = '{host}'\nupstream = 'http://{}'\ntls = {{ cert = '{host}', key = '{host}' }}\n",
            site.address
        );
    }
    std::fs::write(files.path().join("tidegate.toml"), policy).unwrap();
    let gate = Gate::start(files, &["serve"], &[]);
    for (host, identity) in hosts.into_iter().zip(&identities) {
        let stream = connect_trusting(&gate, host, identity.cert.der(), "http/1.1").await.unwrap();
        assert_eq!(over_http1(stream, request("GET /", &[("host", host)], "")).await.status(), 200);
    }
}

pub(crate) async fn connect_trusting(
    gate: &Gate,
    host: &'static str,
    root: &CertificateDer<'static>,
    protocol: &str,
) -> std::io::Result<TlsStream<TcpStream>> {
    let mut roots = RootCertStore::empty();
    roots.add(root.clone()).unwrap();
    let config = ClientConfig::builder_with_provider(Arc::new(
        rustls::crypto::aws_lc_rs::default_provider(),
    ));
    let mut config = config
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_root_certificates(roots)
        .with_no_client_auth();
    config.alpn_protocols = vec![protocol.into()];
    TlsConnector::from(Arc::new(config))
        .connect(host.try_into().unwrap(), connect(gate.proxy()).await)
        .await
}
