//! The top level of a policy file, and its compilation into a [`Policy`].

use std::collections::HashMap;
use std::path::Path;

use jiff::tz::TimeZone;
use schemars::JsonSchema;
use serde::Deserialize;

use super::clients_table::ClientsTable;
use super::context::Context;
use super::document::Document;
use super::environment::Environment;
use super::error::{At, ConfigError, PolicyError};
use super::rule_table::RuleTable;
use super::store_table::StoreTable;
use super::value_error::ValueError;
use super::values::{Text, one_or_many};
use crate::policy::{Policy, Rule, UnknownRule};

/// The top-level tables that the server reads. A policy may have them, but does not use them.
pub const SERVER_TABLES: [&str; 7] =
    ["proxy", "api", "envoy", "admin", "metrics", "webhook", "shutdown"];

const MAX_RULES: usize = 10_000;

// Other keys are allowed here, since `compile_policy` checks the top level of the file itself.
#[derive(Deserialize, JsonSchema)]
pub(super) struct PolicyTables {
    /// An IANA name, for schedules and calendar windows. The default is UTC.
    timezone: Option<Text>,
    #[serde(default)]
    store: StoreTable,
    #[serde(default)]
    clients: ClientsTable,
    #[serde(default, deserialize_with = "one_or_many")]
    // The schema lists the rules last, after the server's tables.
    #[schemars(skip)]
    rule: Vec<RuleTable>,
}

/// Reads a policy from its text, and ignores any [`SERVER_TABLES`] in it.
///
/// `file` names the policy in errors, and relative paths start from its folder.
pub fn parse_policy(
    text: &str,
    file: Option<&Path>,
    environment: &dyn Environment,
) -> Result<Policy, PolicyError> {
    let is_wanted = |table: &str| !SERVER_TABLES.contains(&table);
    compile_policy(&Document::parse(text, file, environment, is_wanted)?)
}

/// Checks the rules and settings in `document`, and compiles them.
///
/// Any top-level key that is neither the policy's nor one of the [`SERVER_TABLES`] is an error.
pub fn compile_policy(document: &Document<'_>) -> Result<Policy, PolicyError> {
    let known_keys = [&["timezone", "store", "clients"][..], &SERVER_TABLES, &["rule"]].concat();
    document.reject_unknown_keys(&known_keys)?;
    let tables: PolicyTables = document.deserialize()?;
    tables.build(document).map_err(|error| document.locate(error))
}

impl PolicyTables {
    fn build(self, document: &Document<'_>) -> Result<Policy, ConfigError> {
        let zone =
            self.timezone.map_or(Ok(TimeZone::UTC), |name| time_zone(&name.0)).at("timezone")?;
        let context = Context { document, zone, on_outage: self.store.on_outage };
        let rules = build_rules(self.rule, &context).at("rule")?;
        let store = self.store.build(document).at("store")?;
        let clients = self.clients.build(document).at("clients")?;
        Ok(Policy::new(rules, store, clients, document.files_read()))
    }
}

fn build_rules(tables: Vec<RuleTable>, context: &Context<'_>) -> Result<Vec<Rule>, ConfigError> {
    if tables.len() > MAX_RULES {
        return Err(format!("a policy may have at most {MAX_RULES} rules")).at(MAX_RULES);
    }
    let mut named = HashMap::new();
    let mut rules = Vec::new();
    for (index, table) in tables.into_iter().enumerate() {
        let rule = table.build(index, context).at(index)?;
        if let Some(first) = named.insert(rule.name.to_ascii_lowercase(), index + 1) {
            let message =
                format!("rule {first} is named {:?} too; each rule needs its own name", rule.name);
            return Err(message).at("name").at(index);
        }
        rules.push(rule);
    }
    for (index, rule) in rules.iter().enumerate() {
        check_throttle(rule, &rules).at("throttle").at(index)?;
    }
    Ok(rules)
}

fn check_throttle(rule: &Rule, rules: &[Rule]) -> Result<(), ConfigError> {
    let Some(throttle) = &rule.throttle else { return Ok(()) };
    let Some(target) =
        rules.iter().find(|other| other.name.eq_ignore_ascii_case(throttle.rule.trim()))
    else {
        return Err(UnknownRule::new(&throttle.rule, rules).into());
    };
    if target.denies {
        return Err(format!("{:?} denies requests, and has no count to lower", target.name).into());
    }
    if throttle.length.millis() == 0 {
        return Err("a throttle must be longer than 0".into());
    }
    if target.key.is_spelt_like(&rule.key) {
        Ok(())
    } else {
        Err(format!(
            "a throttle is for the same key, so {:?} needs this rule's `key` and `normalize`",
            target.name
        )
        .into())
    }
}

fn time_zone(name: &str) -> Result<TimeZone, ValueError> {
    TimeZone::get(name.trim()).map_err(|_| ValueError::TimeZone(name.into()))
}
