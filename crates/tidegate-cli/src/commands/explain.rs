//! `tidegate explain`.

use std::collections::BTreeMap;

use anyhow::Context;
use clap::Args;
use serde::Deserialize;
use serde_json::{Value, json};
use tidegate::http::wait_in_words;
use tidegate::{Analysis, BanEntry, Limiter, Policy, RuleAnalysis};
use tidegate_core::policy::StoreUrl;
use tidegate_server::api::RequestDescription;
use tidegate_server::config::Config;

use super::policy_file::PolicyFile;
use super::remote::{AdminFlags, Unreachable};
use super::wording;
use crate::output::print_reply;

/// The tables of a policy file that affect a decision.
const DECISION_TABLES: [&str; 4] = ["rule", "clients", "timezone", "store"];
const OFFLINE_CAVEAT: &str = "it knows no usage, bans, overrides, attrs or signals.";

#[derive(Args)]
#[command(after_help = "\
It explains from the policy file alone if there is no gate to ask, or if -c names a file that the gate does not run.

Example:
  tidegate explain --ip 203.0.113.7 --method POST --path '/login?user=alice' --header 'X-Api-Key: k1'")]
pub(super) struct Explain {
    /// The address that the request comes from
    #[arg(long, value_name = "ADDRESS")]
    ip: Option<String>,
    /// The method
    #[arg(long, default_value = "GET")]
    method: String,
    /// The host
    #[arg(long)]
    host: Option<String>,
    /// The path, with any query
    #[arg(long, default_value = "/")]
    path: String,
    /// A header; as often as needed
    #[arg(long, value_name = "NAME: VALUE")]
    header: Vec<String>,
    /// An attribute; as often as needed
    #[arg(long, value_name = "NAME=VALUE")]
    attr: Vec<String>,
    /// The body, for form and json keys
    #[arg(long)]
    body: Option<String>,
    /// What the request costs
    #[arg(long)]
    cost: Option<u64>,
    #[command(flatten)]
    remote: AdminFlags,
}

#[derive(Deserialize)]
struct Explained {
    verdict: Value,
    #[serde(rename = "held")]
    delayed: bool,
    ban: Option<BanEntry>,
    #[serde(flatten)]
    analysis: Analysis,
}

impl Explain {
    pub(super) async fn run(self, file: &PolicyFile) -> anyhow::Result<()> {
        let described = json!({
            "ip": self.ip, "method": self.method, "host": self.host, "path": self.path, "body": self.body, "cost": self.cost,
            "headers": pairs(&self.header, &[':', '='])?, "attrs": pairs(&self.attr, &['='])?,
        });
        let json = self.remote.json;
        let names_a_gate = self.remote.admin.is_some();
        let asked = match self.remote.connect(file) {
            Ok(remote) => remote.post::<Value>("/v1/explain", &described).await,
            Err(error) => Err(error.context(Unreachable)),
        };
        let in_file = Config::load_tables(file.path(), |table| DECISION_TABLES.contains(&table))
            .map(|config| config.policy);
        let runs_file = |reply: &Value| {
            in_file.as_ref().is_ok_and(|policy| reply["policy"] == policy.fingerprint())
        };
        let name = file.path().display();
        let (source, mut reply) = match asked {
            Err(error) if error.is::<Unreachable>() && !names_a_gate => {
                let reply = explain_offline(file.load()?.policy, &described).await?;
                eprintln!(
                    "No gate could be asked, so this is from the policy alone: {OFFLINE_CAVEAT}"
                );
                ("file", reply)
            }
            Ok(reply) if !runs_file(&reply) && file.is_named() => {
                let reply = explain_offline(in_file?, &described).await?;
                eprintln!(
                    "The gate runs another policy, so this is from {name} alone: {OFFLINE_CAVEAT}"
                );
                ("file", reply)
            }
            reply => {
                let reply = reply?;
                if !runs_file(&reply) && !file.is_absent() {
                    eprintln!(
                        "This is from the running gate, whose policy differs from {name}. To ask about that file, add -c {name}."
                    );
                }
                ("gate", reply)
            }
        };
        reply["source"] = source.into();
        let explained = Explained::deserialize(&reply)?;
        print_reply(&reply, json, |_| in_words(&explained))
    }
}

/// Explains a request from the policy alone, with an empty memory store.
async fn explain_offline(mut policy: Policy, described: &Value) -> anyhow::Result<Value> {
    policy.store.url = StoreUrl::Memory;
    policy.store.state_dir = None;
    let described = described.to_string();
    let described = RequestDescription::parse(described.as_bytes())?;
    Ok(json!(Limiter::builder(policy).open().await?.explain(&described.request()?).await?))
}

fn pairs<'t>(
    texts: &'t [String],
    separators: &[char],
) -> anyhow::Result<BTreeMap<&'t str, Vec<&'t str>>> {
    let mut pairs = BTreeMap::<_, Vec<_>>::new();
    for text in texts {
        let (name, value) = text
            .split_once(separators)
            .with_context(|| format!("{text:?} needs a `{}` after its name", separators[0]))?;
        pairs.entry(name.trim()).or_default().push(value.trim());
    }
    Ok(pairs)
}

fn in_words(Explained { verdict, delayed, ban, analysis }: &Explained) -> Vec<String> {
    let by = verdict["rule"].as_str().map_or(String::new(), |rule| format!(" by the rule {rule}"));
    let wait = verdict["retry_after_ms"]
        .as_u64()
        .map_or(String::new(), |wait| format!(", for {}", wait_in_words(wait.div_ceil(1000))));
    let mut lines = vec![match verdict["reason"].as_str().unwrap_or_default() {
        "ok" => "This request would pass.".into(),
        _ if *delayed => format!("This request would be held{by}{wait}."),
        reason => format!("This request would be refused{by} as {reason}{wait}."),
    }];
    for (field, words) in
        [("flagged", "It would be flagged by"), ("shadow_refused", "It is over the shadow rule")]
    {
        lines.extend(
            verdict[field]
                .as_array()
                .into_iter()
                .flatten()
                .filter_map(Value::as_str)
                .map(|rule| format!("{words} {rule}.")),
        );
    }
    lines.extend(analysis.client.map(|client| format!("The client is {client}.")));
    if let Some(list) = &analysis.list {
        lines.push(format!("It is on the {list} list, so no rule counts it."));
    }
    lines.extend(
        analysis.attrs.iter().map(|(name, value)| format!("It has the attr {name}={value}.")),
    );
    if let Some(ban) = ban {
        lines.extend(wording::ban(ban));
    }
    let (matching, others): (Vec<&RuleAnalysis>, Vec<_>) =
        analysis.rules.iter().partition(|rule| rule.why_not.is_none());
    for RuleAnalysis { rule, why_not, denies, keys, .. } in matching.into_iter().chain(others) {
        lines.push(String::new());
        lines.push(match why_not {
            Some(why) => format!("{rule} does not apply: {why}"),
            None if *denies => format!("{rule} matches, and is a rule that denies"),
            None => format!("{rule} matches"),
        });
        for key in keys {
            lines.push(format!(
                "  {} has used {} of {}, and has {} left",
                key.subject, key.used, key.limit, key.remaining
            ));
            lines.push(format!("  count: {}", key.sources.join(", then ")));
        }
    }
    lines
}
