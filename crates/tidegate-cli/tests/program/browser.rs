//! Real Chromium. `CHROMIUM` names another program.

use std::net::SocketAddr;
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use serde_json::{Value, json};
use tempfile::TempDir;
use tidegate_testkit::Process;

use crate::client::{send, until};
use crate::gate::folder;

/// One that ChromeDriver steers.
pub(crate) struct Browser {
    driver: Process,
    address: SocketAddr,
    session: String,
    _profile: TempDir,
}

fn flags(profile: &TempDir) -> Vec<String> {
    let usual = "--headless --disable-gpu --disable-quic --no-first-run --disable-sync --disable-background-networking --disable-component-update";
    // Chromium does not start as root with its sandbox.
    let as_root = (profile.path().metadata().unwrap().uid() == 0).then_some("--no-sandbox");
    usual
        .split(' ')
        .chain(as_root)
        .map(String::from)
        .chain([format!("--user-data-dir={}", profile.path().display())])
        .collect()
}

/// The page as Chromium has it once it has loaded.
pub(crate) fn browse(url: &str) -> String {
    let profile = folder(&[]);
    let output = Command::new(std::env::var("CHROMIUM").unwrap_or("chromium".into()))
        .args(flags(&profile))
        .args(["--dump-dom", url])
        .output();
    String::from_utf8(output.expect("scripts/test installs chromium").stdout).unwrap()
}

impl Browser {
    pub(crate) async fn start() -> Self {
        let (driver, port) = Process::serve(|port| {
            let mut command = Command::new("chromedriver");
            command.arg(format!("--port={port}")).process_group(0).stdout(Stdio::null());
            command
        });
        let profile = folder(&[]);
        let options = json!({ "args": flags(&profile), "binary": std::env::var("CHROMIUM").unwrap_or_default() });
        let mut browser = Self {
            driver,
            address: ([127, 0, 0, 1], port).into(),
            session: String::new(),
            _profile: profile,
        };
        let started = browser
            .command(
                "",
                json!({ "capabilities": { "alwaysMatch": { "goog:chromeOptions": options } } }),
            )
            .await
            .unwrap();
        browser.session = format!("/{}", started["sessionId"].as_str().unwrap());
        browser
    }

    pub(crate) async fn open(&self, url: &str) {
        self.command("/url", json!({ "url": url })).await.unwrap();
    }

    pub(crate) async fn evaluate(&self, expression: &str) -> Value {
        self.command(
            "/execute/sync",
            json!({ "script": format!("return {expression}"), "args": [] }),
        )
        .await
        .unwrap()
    }

    /// Waits until the page shows `text`.
    pub(crate) async fn see(&self, text: &str) {
        until(&format!("the page shows {text}"), async || {
            self.evaluate("document.body.innerText").await.as_str().unwrap().contains(text)
        })
        .await;
    }

    pub(crate) async fn click(&self, selector: &str) {
        self.act(selector, "click", json!({})).await;
    }

    /// A line break is the Enter key.
    pub(crate) async fn enter(&self, selector: &str, text: &str) {
        self.act(selector, "value", json!({ "text": text.replace('\n', "\u{e007}") })).await;
    }

    /// The element may be yet to come, or be replaced at any moment.
    async fn act(&self, selector: &str, action: &str, body: Value) {
        let try_it = async || {
            let element = self
                .command("/element", json!({ "using": "css selector", "value": selector }))
                .await?;
            let id = element.as_object().unwrap().values().next().unwrap().as_str().unwrap();
            self.command(&format!("/element/{id}/{action}"), body.clone()).await
        };
        until(&format!("there is {selector}"), async || try_it().await.is_ok()).await;
    }

    async fn command(&self, path: &str, body: Value) -> Result<Value, Value> {
        let headers = [("host", "localhost"), ("content-type", "application/json")];
        let answer = send(
            self.address,
            &format!("POST /session{}{path}", self.session),
            &headers,
            &body.to_string(),
        )
        .await;
        if answer.status == 200 { Ok(answer.json()["value"].take()) } else { Err(answer.json()) }
    }
}

/// The browser is in the driver's process group.
impl Drop for Browser {
    fn drop(&mut self) {
        let _ = Command::new("sh")
            .args(["-c", &format!("kill -KILL -{}", self.driver.0.id())])
            .status();
    }
}
