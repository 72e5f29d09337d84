//! The policy: its rules and settings, and the loader of its file.

mod admin_table;
mod attr_notes;
pub(crate) mod count;
mod describe;
mod document;
mod draft;
mod error;
pub(crate) mod failure;
mod failure_table;
mod index;
mod match_table;
pub(crate) mod matcher;
mod needs;
mod notes;
mod outline;
mod proxy_table;
mod rule;
mod rule_table;
mod schema;
mod settings;
mod store_url;
mod values;
mod warnings;
pub(crate) mod when;
mod when_table;

use std::cell::RefCell;
use std::collections::{HashMap, HashSet};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use jiff::tz::TimeZone;
use schemars::JsonSchema;
use serde::Deserialize;
use smol_str::SmolStr;

use crate::key::{KeySpec, Source};
use crate::records::Signal;
use crate::request::Clients;
use crate::units::Size;
pub use admin_table::{AdminSettings, AdminUser, Role, WebhookSettings};
use document::Document;
pub use draft::{PolicyDraft, RuleDraft, Setting};
pub use error::PolicyError;
pub(crate) use error::nearest;
use error::{At, ConfigError};
pub use failure::{Ending, Report};
pub use failure_table::Lifetime;
pub use needs::Need;
pub use outline::Outline;
pub use proxy_table::{ProxySettings, SiteSettings};
pub use rule::{Delay, RefusalPages, Rule, RuleId};
pub(crate) use rule::{Mode, OnMissing, digest, override_id};
use rule_table::RuleTable;
pub use settings::{
    ApiSettings, MetricsSettings, OnOutage, ShutdownSettings, StoreSettings, TlsSettings,
};
pub use store_url::{RedisUrl, Server, StoreUrl, Topology};
pub(crate) use values::header_name;
use values::{AddressList, Text};
pub use values::{Listen, Secret, Upstream};

/// The largest policy file, and the largest file that one may name.
pub const MAX_FILE: Size = Size(16 << 20);
const MAX_RULES: usize = 10_000;

/// Rules, and the settings that go with them. One policy serves the library and the program.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Policy {
    /// Where usage is counted.
    pub store: StoreSettings,
    /// Who the client is.
    pub clients: Clients,
    /// The reverse proxy, if there is one.
    pub proxy: Option<ProxySettings>,
    /// The decision API, if there is one.
    pub api: Option<ApiSettings>,
    /// Envoy's rate limit service, if there is one.
    pub envoy: Option<ApiSettings<8083>>,
    /// The admin API, if there is one.
    pub admin: Option<AdminSettings>,
    /// The listener for metrics alone, if there is one.
    pub metrics: Option<MetricsSettings>,
    /// Whom the program tells of bans, if anyone.
    pub webhook: Option<WebhookSettings>,
    /// How the program stops.
    pub shutdown: ShutdownSettings,
    pub(crate) rules: Vec<Rule>,
    pub(crate) index: index::RuleIndex,
    by_id: hashbrown::HashMap<u64, usize>,
    /// Which rules can depend on a request's body.
    pub(crate) body_readers: Vec<usize>,
    /// Which rules have `true_cost`, apart from shadows.
    pub(crate) estimators: Vec<usize>,
    /// Which signals the rules test.
    signals: Vec<SmolStr>,
    files: Vec<PathBuf>,
    by_name: hashbrown::HashMap<String, usize>,
    secrets: HashSet<Source>,
}

/// What a policy file may refer to outside itself.
pub trait Environment {
    /// The value of an environment variable.
    fn var(&self, name: &str) -> Option<String>;
    /// The text of a file of at most [`MAX_FILE`].
    fn read(&self, path: &Path) -> io::Result<String>;
}

/// A Tidegate policy.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct PolicyFile {
    /// An IANA name, for schedules and calendar windows. The default is UTC.
    timezone: Option<Text>,
    #[serde(default)]
    store: StoreSettings,
    #[serde(default)]
    clients: ClientsTable,
    proxy: Option<ProxySettings>,
    api: Option<ApiSettings>,
    envoy: Option<ApiSettings<8083>>,
    admin: Option<AdminSettings>,
    metrics: Option<MetricsSettings>,
    webhook: Option<WebhookSettings>,
    #[serde(default)]
    shutdown: ShutdownSettings,
    #[serde(default, deserialize_with = "values::one_or_many")]
    #[schemars(with = "values::List<RuleTable>")]
    rule: Vec<RuleTable>,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, expecting = "a [clients] table")]
struct ClientsTable {
    /// Peers whose word on the client's address is believed.
    trusted_proxies: AddressList,
    /// The header in which they give it. The default is X-Forwarded-For.
    header: Option<Text>,
    /// Clients that are never limited or banned.
    allow: AddressList,
    /// Clients that are always refused.
    deny: AddressList,
}

/// What the tables of a file need in order to become a policy.
struct Context<'a> {
    file: Option<&'a Path>,
    environment: &'a dyn Environment,
    zone: TimeZone,
    on_outage: OnOutage,
    /// Those that have been read.
    files: RefCell<Vec<PathBuf>>,
}

impl Policy {
    /// Reads a policy from its text. `file` names it in errors, and relative paths start from its
    /// folder.
    pub fn parse(
        text: &str,
        file: Option<&Path>,
        environment: &dyn Environment,
    ) -> Result<Self, PolicyError> {
        Self::parse_some(text, file, environment, |_| true)
    }

    /// The same, as if the file had only the `wanted` tables.
    #[doc(hidden)]
    pub fn parse_some(
        text: &str,
        file: Option<&Path>,
        environment: &dyn Environment,
        wanted: impl Fn(&str) -> bool,
    ) -> Result<Self, PolicyError> {
        let document = Document::parse(text, file, environment, wanted)?;
        let tables: PolicyFile = document.deserialize()?;
        tables.build(file, environment).map_err(|error| document.locate(error))
    }

    /// The rules, in the order of the file.
    pub fn rules(&self) -> &[Rule] {
        &self.rules
    }

    /// The rule of this name, in any case.
    pub fn rule(&self, name: &str) -> Option<&Rule> {
        let index =
            self.by_name.get(name).or_else(|| self.by_name.get(&name.trim().to_ascii_lowercase()));
        index.map(|index| &self.rules[*index])
    }

    /// The same, or else advice.
    pub fn find_rule(&self, name: &str) -> Result<&Rule, String> {
        self.rule(name).ok_or_else(|| {
            let names: Vec<&str> = self.rules.iter().map(Rule::name).collect();
            format!("there is no rule {name:?}; {}", nearest(name, &names))
        })
    }

    /// Whether the program would have anything to serve.
    pub fn has_listener(&self) -> bool {
        self.proxy.is_some() || self.api.is_some() || self.envoy.is_some() || self.admin.is_some()
    }

    /// The files that it names with `@`, which it was read from too.
    pub fn files(&self) -> &[PathBuf] {
        &self.files
    }

    /// Whether a `when` tests this signal.
    pub fn tests_signal(&self, name: &str) -> bool {
        self.signals.iter().any(|tested| tested == name)
    }

    /// Whether some `when` judges the signal otherwise than it did the one before.
    pub fn is_turned(&self, before: &Signal, after: &Signal) -> bool {
        let mut tests =
            self.rules.iter().flat_map(|rule| &rule.whens).flat_map(|when| &when.signals);
        tests.any(|(name, threshold)| {
            *name == after.name && threshold.holds(before) != threshold.holds(after)
        })
    }

    /// A digest of the rules and `[clients]`: nodes that agree have the same.
    pub fn fingerprint(&self) -> String {
        let mut hasher = blake3::Hasher::new();
        for rule in &self.rules {
            hasher.update(format!("{rule:?}").as_bytes());
        }
        hasher.update(format!("{:?}", self.clients).as_bytes());
        hasher.finalize().to_hex()[..12].to_owned()
    }

    pub(crate) fn rule_by_id(&self, id: u64) -> Option<&Rule> {
        self.by_id.get(&id).map(|index| &self.rules[*index])
    }

    pub(crate) fn keep_secrets(&self, spec: &mut KeySpec) {
        keep_secrets(&self.secrets, spec);
    }
}

impl PolicyFile {
    fn build(
        self,
        file: Option<&Path>,
        environment: &dyn Environment,
    ) -> Result<Policy, ConfigError> {
        let zone =
            self.timezone.map_or(Ok(TimeZone::UTC), |name| time_zone(&name.0)).at("timezone")?;
        let context = Context {
            file,
            environment,
            zone,
            on_outage: self.store.on_outage,
            files: RefCell::default(),
        };
        let mut rules = build_rules(self.rule, &context).at("rule")?;
        let parts = rules.iter().flat_map(|rule| rule.key.0.iter());
        let secrets =
            parts.filter(|part| part.secret).map(|part| part.source.canonical()).collect();
        rules.iter_mut().for_each(|rule| keep_secrets(&secrets, &mut rule.key));
        Ok(Policy {
            store: self.store.checked(&context).at("store")?,
            clients: self.clients.build(&context).at("clients")?,
            proxy: self.proxy.map(|proxy| proxy.checked(&context)).transpose().at("proxy")?,
            api: self.api.map(|api| api.checked(&context)).transpose().at("api")?,
            envoy: self.envoy.map(|envoy| envoy.checked(&context)).transpose().at("envoy")?,
            admin: self.admin.map(AdminSettings::checked).transpose().at("admin")?,
            webhook: self.webhook.map(WebhookSettings::checked).transpose().at("webhook")?,
            metrics: self.metrics,
            shutdown: self.shutdown,
            secrets,
            signals: rules
                .iter()
                .flat_map(|rule| &rule.whens)
                .flat_map(|when| &when.signals)
                .map(|(name, _)| name.clone())
                .collect(),
            files: context.files.take(),
            by_name: rules
                .iter()
                .enumerate()
                .map(|(index, rule)| (rule.name.to_ascii_lowercase(), index))
                .collect(),
            index: index::RuleIndex::new(&rules),
            by_id: rules.iter().map(|rule| (rule.id.0, rule.index)).collect(),
            estimators: (0..rules.len())
                .filter(|index| {
                    rules[*index].true_cost.is_some() && rules[*index].mode != Mode::Shadow
                })
                .collect(),
            body_readers: (0..rules.len()).filter(|index| rules[*index].may_read_body()).collect(),
            rules,
        })
    }
}

impl ClientsTable {
    fn build(self, context: &Context<'_>) -> Result<Clients, ConfigError> {
        let header = self.header.map(|name| header_name(&name.0)).transpose().at("header")?;
        Ok(Clients {
            trusted_proxies: self.trusted_proxies.resolve(context).at("trusted_proxies")?,
            header: header.unwrap_or(Clients::default().header),
            allow: self.allow.resolve(context).at("allow")?,
            deny: self.deny.resolve(context).at("deny")?,
        })
    }
}

impl Context<'_> {
    fn path(&self, relative: impl AsRef<Path>) -> PathBuf {
        self.file.and_then(Path::parent).unwrap_or(Path::new("")).join(relative)
    }

    fn read(&self, relative: &str) -> Result<String, String> {
        let path = self.path(relative.trim());
        self.files.borrow_mut().push(path.clone());
        let text = self.environment.read(&path);
        let text = text.map_err(|error| format!("cannot read {}: {error}", path.display()))?;
        Ok(text.trim_start_matches('\u{feff}').to_owned())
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

fn check_throttle(rule: &Rule, rules: &[Rule]) -> Result<(), String> {
    let Some(throttle) = &rule.throttle else { return Ok(()) };
    let Some(target) =
        rules.iter().find(|other| other.name.eq_ignore_ascii_case(throttle.rule.trim()))
    else {
        let names: Vec<&str> = rules.iter().map(Rule::name).collect();
        return Err(format!(
            "there is no rule {:?}; {}",
            throttle.rule,
            nearest(&throttle.rule, &names)
        ));
    };
    if throttle.length.millis() == 0 {
        return Err("a throttle must be longer than 0".into());
    }
    match target.key.is_spelt_like(&rule.key) {
        true => Ok(()),
        false => Err(format!(
            "a throttle is for the same key, so {:?} needs this rule's `key` and `normalize`",
            target.name
        )),
    }
}

/// What one rule marks as secret, no other may store in the clear.
fn keep_secrets(secrets: &HashSet<Source>, spec: &mut KeySpec) {
    for part in Arc::make_mut(&mut spec.0) {
        part.secret |= secrets.contains(&part.source.canonical());
    }
}

fn time_zone(name: &str) -> Result<TimeZone, String> {
    TimeZone::get(name.trim()).map_err(|_| {
        format!("{name:?} is not a time zone: write an IANA name such as \"Asia/Shanghai\"")
    })
}
