//! The server's tables in a policy file.

use tidegate_server::config::{Config, notes, warnings};
use tidegate_testkit::fuzz;

#[test]
fn each_mistake_in_a_table_is_named_at_its_line() {
    for (text, line, words) in [
        ("[proxy]\nupstream = '127.0.0.1:3000'", 2, "an http or https URL"),
        ("[proxy]\nupstream = 'http://a.example/app'", 2, "no path"),
        ("[proxy]\nupstream = 'http://a.example:99999'", 2, "port"),
        ("[proxy]\nupstream = 'http://localhost:8080'", 2, "the gate's own address"),
        ("[admin]\nlisten = '0.0.0.0:8082'", 2, "needs a `token`"),
        ("[[admin.user]]\nname = 'a'\ntoken = 't'\nrole = 'suport'", 4, "did you mean `support`?"),
        (
            "[admin]\ntoken = 't'\n[[admin.user]]\nname = 'a'\ntoken = 't'\nrole = 'viewer'",
            4,
            "their own name and token",
        ),
        ("[webhook]\nurl = 'example.com'\nsecret = 's'", 2, "an http or https URL"),
        ("[api]\nlisten = '0.0.0.0:8081'", 2, "set `token` or `allow_from`"),
        ("[api]\ntokn = 't'", 2, "did you mean `token`?"),
        ("[api]\ntoken = '${TIDEGATE_UNSET_VARIABLE}'", 2, "is not set"),
        ("\n[proxi]", 2, "did you mean `proxy`?"),
    ] {
        let error = Config::parse(text).expect_err(text).to_string();
        assert!(error.starts_with(&format!("line {line}: ")) && error.contains(words), "{error}");
    }
}

#[test]
fn tokens_do_not_show() {
    let config = Config::parse("[api]\ntoken = 'hunter2'").unwrap();
    let error = Config::parse("[api]\ntoken = 'hunter2").unwrap_err();
    for shown in [format!("{config:?}"), error.to_string()] {
        assert!(!shown.contains("hunter2"), "{shown}");
    }
}

#[test]
fn damaged_tables_cause_no_panic() {
    let seeds = [
        "api = { listen = '[::1]:81', token = 'a$${b}' }",
        "proxy = { listen = 'localhost:80', upstream = 'https://site.test:8443', max_key_body = '64kB', idle_timeout = '75s' }",
    ];
    fuzz(&seeds, 3_000, |bytes| {
        Config::parse(&String::from_utf8_lossy(bytes))
            .map(|Config { policy, server, .. }| {
                (warnings(&policy, &server), notes(&policy, &server))
            })
            .map_err(|error| error.to_string())
            .is_ok()
    });
}
