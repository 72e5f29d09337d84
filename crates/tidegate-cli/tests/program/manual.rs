//! Every policy that the docs and examples show.

use std::fs;

use serde_json::{Value, json};

use crate::client::{get, send};
use crate::front::example;
use crate::gate::{Gate, folder, run, tidegate};
use crate::site::Site;

/// The TOML blocks of a page, but for those that are Cargo's.
fn policies_in(page: &str) -> impl Iterator<Item = &str> {
    let blocks = page.split("```toml\n").skip(1).map(|rest| rest.split("```").next().unwrap());
    blocks.filter(|text| !text.contains("[dependencies]"))
}

fn shown_policies() -> Vec<String> {
    let read = |name: &str| fs::read_to_string(example(name)).unwrap();
    let pages = ["../docs", ".."].map(|name| fs::read_dir(example(name)).unwrap());
    let pages = pages.into_iter().flatten().map(|page| page.unwrap().path());
    let pages: String = pages
        .filter(|page| page.extension().is_some_and(|extension| extension == "md"))
        .map(|page| fs::read_to_string(page).unwrap())
        .collect();
    let manifest = read("kubernetes/tidegate.yaml");
    let mounted = manifest.split_once("tidegate.toml: |").unwrap().1.split_once("---").unwrap().0;
    let files =
        [".", "login", "compose", "systemd"].map(|name| read(&format!("{name}/tidegate.toml")));
    let starter = read("../crates/tidegate-cli/src/commands/init.toml");
    policies_in(&pages).chain([mounted]).map(String::from).chain(files).chain([starter]).collect()
}

#[test]
fn each_loads() {
    let made = rcgen::generate_simple_self_signed(["shop.example.com".into()]).unwrap();
    let (certificate, key) = (made.cert.pem(), made.signing_key.serialize_pem());
    let certificates =
        ["fullchain.pem", "shop.pem", "redis-ca.pem", "gate.pem"].map(|name| (name, &*certificate));
    let keys = ["key.pem", "shop-key.pem", "gate.key"].map(|name| (name, &*key));
    let ranges = ["cdn-ranges.txt", "blocklist.txt"].map(|name| (name, "198.18.0.0/15"));
    let folder = folder(&[&certificates[..], &keys, &ranges].concat());
    let variables = [
        "TIDEGATE_ADMIN_TOKEN",
        "SAM_TOKEN",
        "WEBHOOK_SECRET",
        "REDIS_PASSWORD",
        "SENTINEL_PASSWORD",
    ];

    let policies = shown_policies();
    assert!(policies.len() > 30);
    for policy in policies {
        fs::write(folder.path().join("tidegate.toml"), &policy).unwrap();
        let mut check = tidegate(folder.path(), &["check"]);
        let output = check.envs(variables.map(|name| (name, name))).output().unwrap();
        assert!(output.status.success(), "{policy}\n{}", String::from_utf8_lossy(&output.stderr));
        let said = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        assert!(!said.contains("CSRF") && !said.contains("has a `success`"), "{policy}\n{said}");
        assert!(!policy.contains("failure = true"), "it counts a 403:\n{policy}");
    }
}

#[test]
fn the_schema_takes_each_and_finds_a_misspelt_key() {
    let schema: Value = serde_json::from_str(&run(folder(&[]).path(), &["schema"]).1).unwrap();
    let is_valid =
        |text: &str| jsonschema::is_valid(&schema, &json!(text.parse::<toml::Table>().unwrap()));
    for policy in shown_policies() {
        assert!(is_valid(&policy), "{policy}");
    }
    assert!(!is_valid("rule = [{ name = 'r', limit = '1/1m', mach = { path = '/' } }]"));
    assert!(!is_valid("rule = [{ name = 'r' }]"));
}

#[tokio::test]
async fn the_recipes_for_sms_codes_and_api_plans_do_what_they_say() {
    let page = fs::read_to_string(example("../docs/recipes.md")).unwrap();
    let rules: String = policies_in(&page)
        .filter(|text| text.contains("/sms/") || text.contains("/api/"))
        .collect();
    let site = Site::start().await;
    let gate = Gate::before(site.address, &format!("[admin]\nlisten = 0\n{rules}"));

    let code_for = async |phone: &str| {
        let headers = [("content-type", "application/json")];
        send(gate.proxy(), "POST /sms/send", &headers, &json!({ "phone": phone }).to_string())
            .await
            .status
    };
    assert_eq!([code_for("+86 138 0013 8000").await, code_for("138-0013-8000").await], [200, 429]);

    for command in page.lines().filter_map(|line| line.strip_prefix("tidegate ")) {
        gate.ask(&command.split(' ').collect::<Vec<_>>());
    }
    let customer = send(gate.proxy(), "GET /api/a", &[("x-api-key", "k1")], "").await;
    assert_eq!(customer.number("x-ratelimit-limit"), 3_000);
    assert_eq!(get(gate.proxy(), "/api/a").await.number("x-ratelimit-limit"), 60);
}

#[test]
fn help_has_examples_and_shells_have_completions() {
    let folder = folder(&[]);
    let help = run(folder.path(), &["--help"]).1;
    let commands = help
        .split("Commands:\n")
        .nth(1)
        .unwrap()
        .lines()
        .map_while(|line| line.split_whitespace().next());
    for command in
        commands.filter(|command| !["help", "init", "dashboard", "status"].contains(command))
    {
        assert!(
            run(folder.path(), &[command, "--help"]).1.contains(&format!("  tidegate {command} ")),
            "{command}"
        );
    }
    let script = run(folder.path(), &["completions", "bash"]).1;
    let typing = "COMP_WORDS=(tidegate ban re); COMP_CWORD=2; _tidegate tidegate re ban; echo ${COMPREPLY[@]}";
    fs::write(folder.path().join("try"), format!("{script}\n{typing}")).unwrap();
    let offered =
        std::process::Command::new("bash").arg("try").current_dir(&folder).output().unwrap();
    assert_eq!(String::from_utf8_lossy(&offered.stdout), "remove\n");
}

/// How many of so many requests, each answered with `status`, the recipe with that word allows.
fn replayed(recipe_word: &str, method: &str, path: &str, status: u16, requests: usize) -> Value {
    let page = fs::read_to_string(example("../docs/recipes.md")).unwrap();
    let recipe = policies_in(&page).find(|text| text.contains(recipe_word)).unwrap();
    let entry = json!({ "time": 1_894_010_400, "ip": "192.0.2.1", "method": method, "path": path, "status": status, "body": "email=a", "headers": { "x-forwarded-for": "" } });
    let log = format!("{entry}\n").repeat(requests);
    let folder =
        folder(&[("tidegate.toml", recipe), ("cdn-ranges.txt", "198.18.0.0/15"), ("log", &log)]);
    serde_json::from_str::<Value>(&run(folder.path(), &["replay", "log", "--json"]).1).unwrap()["allowed"].take()
}

#[test]
fn the_login_recipe_takes_no_csrf_refusal_for_a_wrong_password() {
    assert_eq!(
        [401, 403].map(|status| replayed("login-failures", "POST", "/login", status, 9)),
        [5, 9]
    );
    let starter =
        fs::read_to_string(example("../crates/tidegate-cli/src/commands/init.toml")).unwrap();
    assert!(starter.contains("\nfailure = { status = 401 }"));
}

#[test]
fn the_wordpress_recipe_limits_missing_uploads_which_run_php() {
    assert_eq!(
        [200, 404].map(|status| replayed(
            "wp-login",
            "GET",
            "/wp-content/uploads/a.jpg",
            status,
            400
        )),
        [400, 100]
    );
}
