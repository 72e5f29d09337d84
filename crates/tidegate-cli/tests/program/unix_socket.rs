//! A site that listens on a Unix socket.

use tokio::net::UnixListener;

use crate::client::{connect, get, send};
use crate::gate::{Gate, folder, run};
use crate::site::Site;

#[tokio::test]
async fn requests_and_websockets_reach_it() {
    let site = Site::start().await.address;
    let gate = Gate::serve("proxy = { listen = 0, upstream = 'unix:App.sock' }");
    assert_eq!(get(gate.proxy(), "/").await.status, 502);
    assert!(gate.log().contains("unix:App.sock failed: No such file"), "{}", gate.log());

    let listener = UnixListener::bind(gate.folder.path().join("App.sock")).unwrap();
    tokio::spawn(async move {
        while let Ok((mut socket, _)) = listener.accept().await {
            tokio::spawn(async move {
                tokio::io::copy_bidirectional(&mut socket, &mut connect(site).await).await
            });
        }
    });
    let seen = send(gate.proxy(), "POST /a?b", &[], "body").await.json();
    assert!(seen["target"] == "/a?b" && seen["body"] == "body", "{seen}");
    assert!(
        seen["headers"]["host"] == "shop.example" && seen["headers"]["x-real-ip"] == "127.0.0.1",
        "{seen}"
    );
    tokio_tungstenite::connect_async(format!("ws://{}/socket", gate.proxy())).await.unwrap();
}

#[test]
fn check_takes_the_usual_spellings_and_names_a_path_that_cannot_work() {
    let check = |upstream: &str| {
        run(
            folder(&[("tidegate.toml", &format!("proxy.upstream = '{upstream}'"))]).path(),
            &["check"],
        )
    };
    for upstream in ["unix:/run/a.sock", "unix:///run/a.sock", "http://unix:/run/a.sock:"] {
        assert!(check(upstream).1.contains("for unix:/run/a.sock\n"), "{upstream}");
    }
    for (upstream, error) in [
        ("unix:", "unix:/run/app.sock"),
        (&format!("unix:/{}", "a".repeat(200)), "cannot be a socket"),
    ] {
        let (code, said) = check(upstream);
        assert!(code == 1 && said.contains(error), "{said}");
    }
}
