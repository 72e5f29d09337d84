//! Policy files: good ones as people save them, and one mistake of each kind.

use std::io;
use std::path::Path;

use tidegate_core::config::{Environment, PolicyError, describe_rule, parse_policy, warnings};
use tidegate_core::policy::Policy;

struct Fixtures;

impl Environment for Fixtures {
    fn var(&self, name: &str) -> Option<String> {
        let known = [("COUNT", "7"), ("STARRED", "a*"), ("EMPTY", "")];
        known.into_iter().find(|(known, _)| *known == name).map(|(_, value)| value.into())
    }

    fn read(&self, path: &Path) -> io::Result<String> {
        match path.to_str() {
            Some("etc/proxies.txt") => {
                Ok("\u{feff}# ours\r\n10.0.0.0/8 ; office\r\n\r\n2001:DB8::/32, 192.0.2.1\r\n"
                    .into())
            }
            Some("etc/typo.txt") => Ok("10.0.0.1\n10.0.0.256\n".into()),
            _ => Err(io::ErrorKind::NotFound.into()),
        }
    }
}

fn load(text: &str) -> Result<Policy, PolicyError> {
    parse_policy(text, Some(Path::new("etc/gate.toml")), &Fixtures)
}

#[track_caller]
fn assert_mistake(text: &str, line: usize, words: &str) {
    let error = load(text).expect_err(text).to_string();
    assert!(
        error.starts_with(&format!("etc/gate.toml:{line}: ")) && error.contains(words),
        "{error}"
    );
}

#[test]
fn a_bad_or_oversized_regex_is_an_error_at_its_line() {
    for (regex, words) in [
        ("(a", "not valid: unclosed group"),
        ("(?=a)", "look-around"),
        ("bot|", "matches any text"),
        ("*bot*", "for a wildcard"),
        ("^/${EMPTY}", "EMPTY is empty"),
        (r"\w{500}", "more than 8 MiB"),
        (&"a".repeat(20_000), "at most 16 KiB"),
    ] {
        for condition in ["path", "header.user-agent"] {
            let list = format!("match.{condition} = [\n'/a',\n{{ regex = '{regex}' }},\n]");
            assert_mistake(&format!("[[rule]]\nname = 'r'\naction = 'deny'\n{list}"), 6, words);
        }
    }
}

#[test]
fn a_variable_in_a_pattern_matches_only_itself() {
    let rule = "[[rule]]\nname = 'r'\naction = 'deny'
        except.header.x-a = ['${STARRED}', '${STARRED}*', { regex = '${STARRED}' }]";
    let described = describe_rule(&load(rule).unwrap().rules()[0]);
    assert!(
        described.ends_with(r#"is "a*" or like "a\\**" or a match for the regex a\*."#),
        "{described}"
    );
}

#[test]
fn a_rule_that_denies_takes_nothing_that_counts() {
    let rule = "[[rule]]\nname = 'r'\naction = 'deny'\n";
    assert_mistake(&format!("{rule}limit = '1/1m'"), 4, "`limit` would do nothing");
    assert_mistake(&format!("{rule}ban = '1h'"), 4, "write limit = \"0/1m\"");
    let throttling =
        "[[rule]]\nname = 'b'\nlimit = '1/1m'\nthrottle = { rule = 'r', limit = 1, for = '1m' }";
    assert_mistake(&format!("{rule}{throttling}"), 7, "no count to lower");
    assert!(warnings(&load(rule).unwrap())[0].contains("denies every request"));
}

#[test]
fn a_file_as_people_save_it_reads_like_a_clean_one() {
    let clean = "[[rule]]\nname = 'api'\nkey = ['header.x-key']\nalgorithm = 'token-bucket'\nlimit = '7/1m'\nburst = 7\n";
    let typed = "\u{feff}\r\n[Rule]\r\nName = 'api'\r\n\r\nKEY = ' Header.X-Key'\r\nalgorithm = 'Token_Bucket'\r\n\
                 limit = '${COUNT} Per Minute'\r\nburst = '${COUNT}'";
    let [clean, typed] = [clean, typed].map(|text| load(text).unwrap().rules()[0].clone());
    assert_eq!((clean.id(), describe_rule(&clean)), (typed.id(), describe_rule(&typed)));
}

#[test]
fn an_address_list_may_be_a_file_beside_the_policy() {
    let policy = load("[clients]\ntrusted_proxies = ['@proxies.txt', '::1']").unwrap();
    assert_eq!(
        policy.clients.trusted_proxies.to_string(),
        "10.0.0.0/8, 192.0.2.1, ::1, 2001:db8::/32"
    );
}

#[test]
fn an_error_shows_the_line_and_the_nearest_name() {
    let error = load("[[rule]]\nname = 'a'\nlimt = '1/1m'\n").unwrap_err();
    let expected = "etc/gate.toml:3: unknown key `limt`; did you mean `limit`?\n    3 | limt = '1/1m'\n      | ^^^^";
    assert_eq!(error.to_string(), expected);
}

#[test]
fn each_mistake_in_a_rule_is_named_at_its_line() {
    for (line, words) in [
        ("key = 'quer.user'", "did you mean `query.NAME`?"),
        ("key = 'header'", "did you mean `header.NAME`?"),
        ("key = []", "this list is empty"),
        ("algorithm = 'sliding-windows'", "did you mean `sliding-window`?"),
        ("burst = 5", "needs algorithm = \"token-bucket\""),
        ("buckets = 0", "from 1 to 1000"),
        ("cost = -1", "not a whole number"),
        ("cost = 1.5", "expected a whole number"),
        ("on_missing = 'allow'", "the choices are `ip`, `skip`, `deny`"),
        ("match = '/login'", "a table such as { path = \"/login\" }"),
        ("match = { paht = '/x' }", "did you mean `path`?"),
        ("match = { path = 'login' }", "must start with \"/\""),
        ("match = { path = '/users/:id' }", "looks like a route"),
        ("key =\u{a0}'ip'", "non-breaking spaces"),
        ("match = { path = '/a**' }", "whole segment"),
        ("match = { path = '/a?b=c' }", "has a query"),
        ("match = { method = 'GET, POST' }", "not a method"),
        ("match = { host = 'https://a.example' }", "not a host"),
        ("match = { ip = '10.0.0.0/33' }", "not an address"),
        ("match = { header = { 'a b' = 'c' } }", "not a header name"),
        ("failure = { status = 4010 }", "not a status"),
        ("failure = { statuses = 401 }", "did you mean `status`?"),
        ("failure = 401", "a table such as { status"),
        ("last_chance = true", "needs `failure`"),
        ("ban_scope = 'host'", "needs `ban`"),
        ("ban = ['30m', '0s']", "write \"forever\""),
        ("when = [{ limit = 5 }]", "needs a condition"),
        ("when = [{ days = 'mon' }]", "either `limit` or `scale`"),
        ("when = [{ days = 'mon', limit = '5/1h' }]", "the period stays 1 minute"),
        ("when = [{ days = 'mon', scale = 0 }]", "give the count 0"),
        ("when = [{ days = 'mo', limit = 5 }]", "not a day"),
        ("when = [{ between = '9-17', limit = 5 }]", "not a span of the day"),
        ("when = [{ from = '11/11/2030', limit = 5 }]", "not a date"),
        ("when = [{ from = 2030-11-11, until = 2030-11-11, limit = 5 }]", "`until` is excluded"),
        ("when = [{ signal = { load = 0.9 }, limit = 5 }]", "expected"),
        ("when = [{ signal = { load = '= 1' }, limit = 5 }]", "not a threshold"),
        ("throttle = { rule = 'aa', limit = 1, for = '1m' }", "did you mean `a`?"),
        ("action = 'flagg'", "did you mean `flag`?"),
        ("max_delay = '1h'", "from 1ms to 5m"),
        ("except = {}", "every request off"),
        ("except = { path = '/a/../b' }", "can never hold"),
        ("refusal = { json = '{oops' }", "not valid JSON"),
        ("refusal = { html = '@none.html' }", "cannot read etc/none.html"),
        ("normalize = '${UNSET}'", "variable UNSET is not set"),
        ("Limit = '2/1m'", "given twice"),
        ("key = ip", "not valid TOML"),
    ] {
        assert_mistake(
            &format!(
                "[[rule]]\nname = 'a'\nlimit = '1/1m'\n[[rule]]\nname = 'b'\nlimit = '1/1m'\n{line}"
            ),
            7,
            words,
        );
    }
}

#[test]
fn each_other_mistake_is_named_at_its_line() {
    for (text, line, words) in [
        ("[[rule]]\nname = 'a'", 1, "needs `limit`"),
        ("[[rule]]\nname = 'a'\nlimit = 100", 3, "a count and a period"),
        ("[[rule]]\nname = 'a'\nlimit = '100/60'", 3, "a number and a unit"),
        ("[[rule]]\nname = 'a\"'\nlimit = '1/1m'", 2, "a rule's name"),
        (
            "[[rule]]\nname = 'a'\nlimit = '1/2h'\nalgorithm = 'calendar-window'",
            3,
            "one minute, hour",
        ),
        (
            "[[rule]]\nname = 'a'\nlimit = '1000000000000/1h'\nalgorithm = 'sliding-log'",
            3,
            "at most 10000000",
        ),
        (
            "rule = [{ name = 'a', limit = '1/1m' },\n{ name = 'A', limit = '1/1m' }]",
            2,
            "its own name",
        ),
        ("\n[[rules]]", 2, "did you mean `rule`?"),
        ("timezone = 'Mars/Olympus'", 1, "not a time zone"),
        ("[store]\nurl = 'redis://127.0.0.1'", 2, "needs a `prefix`"),
        ("[store]\nprefix = 'a{b}'", 2, "a prefix is"),
        ("[store]\ntimeout = 100", 2, "a number and a unit"),
        (
            "[clients]\ntrusted_proxies = [\n'::1',\n'@typo.txt']",
            4,
            "typo.txt:2: \"10.0.0.256\" is not an address",
        ),
    ] {
        assert_mistake(text, line, words);
    }
    assert!(load(&format!("a = {}", "[".repeat(100_000))).is_err());
}

#[test]
fn the_tables_of_the_server_are_ignored_unless_their_name_is_misspelt() {
    load("[api]\ntoken = '${UNSET}'\n[Proxy]\nanything = 1").unwrap();
    assert_mistake("\n[proxi]", 2, "unknown key `proxi`; did you mean `proxy`?");
}

#[test]
fn passwords_do_not_show() {
    let store = "[store]\nurl = 'redis://user:hunter2@127.0.0.1:6379/1'";
    let policy = load(&format!("{store}\nprefix = 'a'\n[api]\ntoken = 'hunter2'")).unwrap();
    assert_eq!(policy.store.url.to_string(), "redis://127.0.0.1:6379/1");
    for shown in [
        format!("{policy:?}"),
        load(store).unwrap_err().to_string(),
        load("[api]\ntoken = 'hunter2").unwrap_err().to_string(),
    ] {
        assert!(!shown.contains("hunter2"), "{shown}");
    }
}

#[test]
fn a_key_that_can_be_invented_needs_a_rule_on_the_address_behind_it() {
    let warns = |backstop: &str| {
        let keyed = "{ name = 'a', key = 'form.user', match = { method = 'POST', path = '/login' }, limit = '1/1m' }";
        !warnings(
            &load(&format!("rule = [{keyed}, {{ name = 'b', limit = '9/1m', {backstop} }}]"))
                .unwrap(),
        )
        .is_empty()
    };
    for backstop in [
        "key = 'ip'",
        "match = { path = '/**' }",
        "match = { path = '/LOGIN' }",
        "except = { path = '/health' }",
    ] {
        assert!(!warns(backstop), "{backstop}");
    }
    for backstop in [
        "key = 'global'",
        "match = { path = '/api/**' }",
        "match = { method = 'GET' }",
        "except = { path = '/login' }",
    ] {
        assert!(warns(backstop), "{backstop}");
    }
}

#[test]
fn a_rule_is_said_in_plain_words() {
    let rule = "name = 'a', limit = '5 per second', burst = 3, algorithm = 'token-bucket', match = { method = 'post', path = '/x' }";
    assert_eq!(
        describe_rule(&load(&format!("rule = [{{ {rule} }}]")).unwrap().rules()[0]),
        "5 per second for each client address, on POST requests to /x. \
         A steady 5 per second and 3 at once, so at most 8 can pass in 1 second (token-bucket)."
    );
}

#[test]
fn a_rule_that_lets_a_stranger_lock_an_owner_out_is_warned_of() {
    let warnings = |rule: &str| {
        warnings(&load(&format!("rule = [{{ name = 'a', limit = '5/1m', {rule} }}]")).unwrap())
            .concat()
    };
    for rule in [
        "key = 'form.user', failure = true",
        "key = 'attr.user', failure = true, ban = '1h'",
        "key = 'query.u', ban = '1h'",
    ] {
        assert!(warnings(rule).contains("lock an account's owner out"), "{rule}");
    }
    assert!(warnings("key = 'global', ban = '1h'").contains("lock everyone out"));
    assert!(warnings("failure = true, reset_on_success = true").contains("is never stopped"));
    for rule in [
        "key = ['ip', 'form.user'], failure = true, ban = '1h'",
        "key = 'bearer', ban = '1h'",
        "key = 'form.user'",
    ] {
        assert!(!warnings(rule).contains("lock"), "{rule}");
    }
}

fn warnings_of_rule(keys: &str) -> String {
    warnings(&load(&format!("rule = [{{ name = 'a', limit = '5/1m', {keys} }}]")).unwrap()).concat()
}

#[test]
fn a_success_that_can_never_be_a_sign_in_is_warned_of() {
    let warnings = |success: &str| {
        warnings_of_rule(&format!("failure.status = [200, '4xx'], success = {success}"))
    };
    for success in ["{ status = 301 }", "{ status = [301, '307-308'] }"] {
        assert!(warnings(success).contains("is never a sign-in"), "{success}");
    }
    for success in ["{ status = 200 }", "{ status = 401, header.set-cookie = true }"] {
        assert!(warnings(success).contains("is also a `failure`"), "{success}");
    }
    for success in [
        "true",
        "{ status = [301, 302] }",
        "{ status = 307, header.set-cookie = true }",
        "{ header.set-cookie = true }",
    ] {
        assert_eq!(warnings(success), "", "{success}");
    }
    let same_header = "failure.header.x-login = 'no', success.header.x-login = 'no'";
    assert!(warnings_of_rule(same_header).contains("is also a `failure`"));
}

#[test]
fn a_ban_for_what_may_be_a_failed_csrf_check_is_warned_of() {
    for (keys, warns) in [
        ("match.method = 'post', failure = true, ban = '1h'", true),
        ("match.method = ['PUT', 'POST'], failure.status = '4xx', ban = '1h'", true),
        ("match.method = 'POST', failure = true", false),
        ("match.method = 'GET', failure = true, ban = '1h'", false),
        ("match.method = 'POST', failure.status = 401, ban = '1h'", false),
        (
            "match.method = 'POST', failure = { status = 403, header.x-login = 'no' }, ban = '1h'",
            false,
        ),
    ] {
        assert_eq!(warnings_of_rule(keys).contains("CSRF"), warns, "{keys}");
    }
    let throttling = "rule = [{ name = 'api', limit = '99/1m' }, { name = 'a', limit = '5/1m', match.method = 'POST', \
        failure = true, throttle = { rule = 'api', limit = 1, for = '1h' } }]";
    assert!(warnings(&load(throttling).unwrap()).concat().contains("CSRF"));
}

#[test]
fn a_fingerprint_follows_what_decides_and_not_where_a_node_listens() {
    let fingerprint = |text: &str| load(text).unwrap().fingerprint();
    let usual = "timezone = 'UTC'\nrule = [{ name = 'a', limit = '5/1m', when = { days = 'mon', limit = 9 } }]\n[api]\nlisten = 1";
    assert_eq!(
        fingerprint(usual),
        fingerprint(
            &usual.replace("listen = 1", "listen = 2 # here").replace("5/1m", "5 per minute")
        )
    );
    for (old, new) in [
        ("5/1m", "6/1m"),
        ("mon", "tue"),
        ("UTC", "Asia/Tokyo"),
        ("[api]", "clients.deny = '::1'\n[api]"),
    ] {
        assert_ne!(fingerprint(usual), fingerprint(&usual.replace(old, new)), "{new}");
    }
}
