//! The OpenAPI documents, and the programs under `examples/`.

use std::process::{Command, Stdio};

use futures_util::future::join_all;
use tidegate_testkit::Process;

use crate::client::{send, send_from};
use crate::front::example;
use crate::gate::Gate;

#[test]
fn schemathesis_finds_no_5xx_and_no_mismatch() {
    let gate = Gate::serve("api = { listen = 0, token = 't0' }\nadmin = { listen = 0, token = 't0' }
        rule = [{ name = 'r', key = 'global', limit = '20/1h', true_cost = true }, { name = 'login', failure = true, limit = '2/1h', ban = '1h' }]");
    for listener in ["api", "admin"] {
        let url = format!("http://{}", gate.listener(listener));
        let mut command = Command::new("schemathesis");
        command.args([
            "run",
            &format!("{url}/openapi.json"),
            "--url",
            &url,
            "--header",
            "Authorization: Bearer t0",
        ]);
        // No schema can say which rules exist or what an address is, so a call that fits it may still be a 400.
        command.args([
            "--exclude-checks",
            "positive_data_acceptance",
            "--seed",
            "1",
            "--max-examples",
            "25",
            "--no-color",
        ]);
        let output =
            command.current_dir(&gate.folder).output().expect("scripts/test installs schemathesis");
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stdout));
    }
}

#[tokio::test]
async fn only_the_schema_of_a_check_has_a_rule_and_a_key() {
    let gate = Gate::serve("api = { listen = 0 }\nadmin = { listen = 0, token = 't0' }");
    let token = [("authorization", "Bearer t0")];
    for (listener, path, names_rule) in
        [("api", "/v1/check", true), ("api", "/v1/report", false), ("admin", "/v1/explain", false)]
    {
        let document = send(gate.listener(listener), "GET /openapi.json", &token, "").await.json();
        let mut schema = &document["paths"][path]["post"]["requestBody"]["content"]["application/json"]
            ["schema"];
        while let Some(reference) = schema["$ref"].as_str() {
            schema = document.pointer(&reference[1..]).unwrap();
        }
        let has = |field| schema["properties"].get(field).is_some();
        assert_eq!(["ip", "rule", "key"].map(has), [true, names_rule, names_rule], "{path}");
    }
}

#[tokio::test]
async fn the_python_and_node_logins_give_a_guesser_five_tries() {
    let policy =
        std::fs::read_to_string(example("login/tidegate.toml")).unwrap().replace("8081", "0");
    for (program, file) in [("python3", "login/login.py"), ("node", "login/login.mjs")] {
        let gate = Gate::serve(&policy);
        let (_site, port) = Process::serve(|port| {
            let mut command = Command::new(program);
            command
                .arg(example(file))
                .env("PORT", port.to_string())
                .env("TIDEGATE_URL", format!("http://{}", gate.api()))
                .stderr(Stdio::null());
            command
        });
        let log_in = async |client, password: &str| {
            send_from(
                client,
                ([127, 0, 0, 1], port).into(),
                "POST /login",
                &[],
                &format!("account=alice&password={password}"),
            )
            .await
        };

        let guesses = join_all((0..8).map(|_| log_in(2, "wrong"))).await;
        assert_eq!(guesses.iter().filter(|answer| answer.status == 401).count(), 5, "{program}");
        let banned = log_in(2, "tide").await;
        assert!(banned.status == 429 && banned.number("retry-after") > 1_700, "{banned:?}");
        for _ in 0..7 {
            assert_eq!(log_in(3, "tide").await.status, 200);
        }
    }
}
