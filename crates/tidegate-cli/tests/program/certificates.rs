//! Certificates that are replaced under a running gate.

use std::time::Duration;

use jiff::Timestamp;
use rcgen::{CertificateParams, KeyPair, date_time_ymd};
use rustls::pki_types::CertificateDer;
use tidegate_testkit::eventually;

use crate::client::{get, until};
use crate::gate::{Gate, folder, run};
use crate::site::Site;
use crate::tls::connect_trusting;

struct Pair {
    der: CertificateDer<'static>,
    cert: String,
    key: String,
}

/// Returns a certificate for `localhost` that has lasted 80 days, and has so many `days_left`.
fn pair(days_left: i64) -> Pair {
    let day = |offset: i64| {
        let seconds = Timestamp::now().as_second() + offset * 86_400;
        date_time_ymd(1970, 1, 1) + Duration::from_secs(seconds as u64)
    };
    let mut parameters = CertificateParams::new(["localhost".into()]).unwrap();
    (parameters.not_before, parameters.not_after) = (day(-80), day(days_left));
    let key = KeyPair::generate().unwrap();
    let certificate = parameters.self_signed(&key).unwrap();
    Pair { der: certificate.der().clone(), cert: certificate.pem(), key: key.serialize_pem() }
}

async fn serve(pair: &Pair) -> Gate {
    let policy = format!(
        "admin.listen = 0\nmetrics.listen = 0
        proxy = {{ listen = 0, upstream = 'http://{}', tls = {{ cert = 'cert.pem', key = 'key.pem' }} }}",
        Site::start().await.address
    );
    let files =
        folder(&[("tidegate.toml", &policy), ("cert.pem", &pair.cert), ("key.pem", &pair.key)]);
    Gate::start(files, &["serve"], &[])
}

fn write(gate: &Gate, name: &str, text: &str) {
    std::fs::write(gate.folder.path().join(name), text).unwrap();
}

async fn shows(gate: &Gate, pair: &Pair) -> bool {
    connect_trusting(gate, "localhost", &pair.der, "http/1.1").await.is_ok()
}

#[tokio::test(flavor = "multi_thread")]
async fn a_new_pair_is_served_and_a_bad_one_keeps_the_old() {
    let (first, second, third) = (pair(90), pair(90), pair(90));
    let gate = serve(&first).await;
    assert!(shows(&gate, &first).await && !shows(&gate, &second).await);

    let plain = get(gate.proxy(), "/").await;
    assert!(plain.status == 400 && plain.text.contains("https://"), "{plain:?}");

    write(&gate, "cert.pem", &second.cert);
    eventually("the mismatch is noticed", || {
        gate.warnings().contains("cannot use cert.pem with key.pem")
    });
    assert!(shows(&gate, &first).await);

    write(&gate, "key.pem", &second.key);
    until("the second is served", async || shows(&gate, &second).await).await;
    assert!(!gate.warnings().contains("certificate"));

    let expired = pair(-2);
    write(&gate, "cert.pem", &expired.cert);
    write(&gate, "key.pem", &expired.key);
    eventually("the date is noticed", || gate.warnings().contains("cert.pem expired"));
    std::fs::remove_file(gate.folder.path().join("cert.pem")).unwrap();
    eventually("the loss is noticed", || gate.warnings().contains("cannot read cert.pem"));
    assert!(shows(&gate, &second).await);

    write(&gate, "cert.pem", &third.cert);
    write(&gate, "key.pem", &third.key);
    gate.process.signal("HUP");
    until("the third is served", async || shows(&gate, &third).await).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn status_check_and_the_metrics_tell_of_a_certificate_that_expires_soon() {
    let gate = serve(&pair(5)).await;
    let warning = "the certificate from cert.pem expires at";
    assert!(
        gate.warnings().contains(warning)
            && run(gate.folder.path(), &["check"]).1.contains(warning)
    );
    let expiry = gate.metric("certificate_expiry_timestamp_seconds{file=\"cert.pem\"}").await;
    assert!((3..=6).contains(&((expiry as i64 - Timestamp::now().as_second()) / 86_400)));
}

#[tokio::test(flavor = "multi_thread")]
async fn the_authorities_for_an_upstream_are_followed_too() {
    let own = pair(90);
    let site = serve(&own).await;
    let upstream = format!("https://localhost:{}", site.proxy().port());
    let policy =
        format!("proxy = {{ listen = 0, upstream = '{upstream}', upstream_ca = 'ca.pem' }}");
    let gate = Gate::start(
        folder(&[("tidegate.toml", &policy), ("ca.pem", &pair(90).cert)]),
        &["serve"],
        &[],
    );
    assert_eq!(get(gate.proxy(), "/").await.status, 502);
    write(&gate, "ca.pem", &own.cert);
    until("the site is trusted", async || get(gate.proxy(), "/").await.status == 200).await;
}
