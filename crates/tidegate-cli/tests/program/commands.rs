//! `init`, `check`, and `serve` when it cannot start.

use std::fs;

use serde_json::{Value, json};

use crate::gate::{folder, run};

#[test]
fn init_writes_a_policy_that_checks_and_never_overwrites_one() {
    let folder = folder(&[]);
    let (code, said) = run(folder.path(), &["check"]);
    assert!(code == 1 && said.contains("tidegate init"), "{said}");

    assert_eq!(run(folder.path(), &["init"]).0, 0);
    let (code, said) = run(folder.path(), &["check"]);
    assert!(
        code == 0
            && said
                .contains("5 per 10 minutes for each client address, on POST requests to /login"),
        "{said}"
    );
    assert!(!said.contains("warning"), "{said}");

    let file = folder.path().join("tidegate.toml");
    fs::write(&file, "# mine").unwrap();
    assert_eq!(
        (run(folder.path(), &["init"]).0, fs::read_to_string(file).unwrap().as_str()),
        (1, "# mine")
    );
}

#[test]
fn check_reports_as_json_with_the_file_before_or_after() {
    let folder = folder(&[
        ("good.toml", "rule = [{ name = 'r', key = 'bearer', limit = '5/1m' }]"),
        ("bad.toml", "\n[stor]"),
    ]);
    let report = |arguments: &[&str]| {
        let (code, said) = run(folder.path(), arguments);
        (code, serde_json::from_str::<Value>(&said).unwrap())
    };
    let (code, good) = report(&["-c", "good.toml", "check", "--json"]);
    assert_eq!((code, &good["rules"][0]["count"]), (0, &json!(5)));
    assert!(good["warnings"][0].as_str().unwrap().contains("a client can invent"));
    let expected = json!({ "valid": false, "error": "unknown key `stor`; did you mean `store`?", "file": "bad.toml", "line": 2 });
    assert_eq!(report(&["check", "--json", "-c", "bad.toml"]), (1, expected));
}

#[test]
fn serve_says_why_it_cannot_start() {
    let taken = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let taken = taken.local_addr().unwrap().to_string();
    let folder = folder(&[("tidegate.toml", "")]);
    let flags = ["serve", "--upstream", "http://127.0.0.1:1", "--limit"];
    for (arguments, cause) in [
        (vec!["serve"], "names no listener"),
        ([&flags[..], &["100"]].concat(), "a count and a period"),
        ([&flags[..], &["1/1m", "--store", "redis://127.0.0.1:1"]].concat(), "needs a --prefix"),
        (
            [&flags[..], &["1/1m", "--store", "redis://:hunter2@127.0.0.1:x", "--prefix", "p"]]
                .concat(),
            "a store is",
        ),
        ([&flags[..], &["1/1m", "--listen", &taken]].concat(), "cannot listen on"),
        ([&flags[..], &["1/1m", "-c", "tidegate.toml"]].concat(), "either -c or"),
    ] {
        let (code, said) = run(folder.path(), &arguments);
        assert!(code == 1 && said.contains(cause) && !said.contains("hunter2"), "{said}");
    }
}
