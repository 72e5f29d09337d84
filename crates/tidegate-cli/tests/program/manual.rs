//! Every policy that the docs and examples show, and every one that they showed in a release.

use std::fs;
use std::path::Path;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::client::{get, send};
use crate::front::example;
use crate::gate::{Gate, folder, run, tidegate};
use crate::site::Site;

/// The environment variables that the policies name.
const VARIABLES: [&str; 5] =
    ["TIDEGATE_ADMIN_TOKEN", "SAM_TOKEN", "WEBHOOK_SECRET", "REDIS_PASSWORD", "SENTINEL_PASSWORD"];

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

/// The policies of the manual and examples of version 0.1.0. Users have copied them, so these
/// samples are never edited.
fn released_policies() -> Vec<String> {
    let samples = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/samples/policies-0.1.0");
    let files = fs::read_dir(samples).unwrap();
    let policies: Vec<String> =
        files.map(|file| fs::read_to_string(file.unwrap().path()).unwrap()).collect();
    assert_eq!(policies.len(), 36);
    policies
}

/// A folder with the certificates, keys and address lists that the policies name.
fn folder_with_named_files() -> TempDir {
    let made = rcgen::generate_simple_self_signed(["shop.example.com".into()]).unwrap();
    let (certificate, key) = (made.cert.pem(), made.signing_key.serialize_pem());
    let certificates =
        ["fullchain.pem", "shop.pem", "redis-ca.pem", "gate.pem"].map(|name| (name, &*certificate));
    let keys = ["key.pem", "shop-key.pem", "gate.key"].map(|name| (name, &*key));
    let ranges = ["cdn-ranges.txt", "blocklist.txt"].map(|name| (name, "198.18.0.0/15"));
    folder(&[&certificates[..], &keys, &ranges].concat())
}

/// Asserts that `tidegate check` accepts `policy`, and returns all that it printed.
fn assert_passes_check(folder: &Path, policy: &str) -> String {
    fs::write(folder.join("tidegate.toml"), policy).unwrap();
    let mut check = tidegate(folder, &["check"]);
    let output = check.envs(VARIABLES.map(|name| (name, name))).output().unwrap();
    assert!(output.status.success(), "{policy}\n{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8([output.stdout, output.stderr].concat()).unwrap()
}

#[test]
fn each_loads() {
    let folder = folder_with_named_files();
    let policies = shown_policies();
    assert!(policies.len() > 30);
    for policy in policies {
        let said = assert_passes_check(folder.path(), &policy);
        assert!(!said.contains("CSRF") && !said.contains("has a `success`"), "{policy}\n{said}");
        assert!(!policy.contains("failure = true"), "it counts a 403:\n{policy}");
    }
}

#[test]
fn each_released_policy_loads_in_the_program() {
    let folder = folder_with_named_files();
    for policy in released_policies() {
        assert_passes_check(folder.path(), &policy);
    }
}

#[test]
fn each_released_policy_loads_in_the_library_with_all_its_rules() {
    let folder = folder_with_named_files();
    let file = folder.path().join("tidegate.toml");
    for mut policy in released_policies() {
        // A test cannot safely set variables in its own process.
        for name in VARIABLES {
            policy = policy.replace(&format!("${{{name}}}"), name);
        }
        let tables: toml::Table = policy.parse().unwrap();
        let rules = tables.get("rule").map_or(0, |rules| rules.as_array().unwrap().len());
        fs::write(&file, &policy).unwrap();
        // In a policy from text, a relative path would start from the working folder.
        let text = policy.replace("\"@", &format!("\"@{}/", folder.path().display()));

        for loaded in [tidegate::load_policy(&file), tidegate::parse_policy(&text)] {
            let loaded = loaded.unwrap_or_else(|error| panic!("{policy}\n{error}"));
            assert_eq!(loaded.rules().len(), rules, "{policy}");
        }
    }
}

#[test]
fn the_schema_takes_each_and_finds_a_misspelt_key() {
    let schema: Value = serde_json::from_str(&run(folder(&[]).path(), &["schema"]).1).unwrap();
    let is_valid =
        |text: &str| jsonschema::is_valid(&schema, &json!(text.parse::<toml::Table>().unwrap()));
    for policy in [shown_policies(), released_policies()].concat() {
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
