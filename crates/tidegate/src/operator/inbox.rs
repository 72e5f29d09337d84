//! Commands from systems that have only a Redis client: plain fields, in a stream.

use tidegate_core::config::Lifetime;
use tidegate_core::key::Subject;
use tidegate_core::records::Signal;

use super::changes::Operator;
use super::counters::CounterName;
use super::limits::KeyLimit;
use super::naming::named_subjects;
use crate::engine::Engine;
use crate::entries::Action;
use crate::error::Error;
use crate::store::Change;

const LONGEST_VALUE: usize = 4_096;
/// Each action, and the fields that it takes beside `by` and `reason`.
const ACTIONS: [(&str, &[&str]); 5] = [
    ("limit", &["rule", "key", "count", "for"]),
    ("unlimit", &["rule", "key"]),
    ("ban", &["subject", "rule", "key", "for"]),
    ("unban", &["subject", "rule", "key"]),
    ("signal", &["name", "value", "for"]),
];

struct Fields(Vec<(String, String)>);

/// Whether an entry names a rule that this node lacks, and that another may have.
pub(crate) fn lacks_rule(engine: &Engine, fields: &[Vec<u8>]) -> bool {
    Fields::read(fields).is_ok_and(|fields| {
        fields.one("rule").is_some_and(|name| engine.policy.load().rule(name).is_none())
    })
}

/// Carries out an entry, or reports it as malformed. An error means that it is to be tried again.
pub(crate) async fn apply(engine: &Engine, id: &str, fields: &[Vec<u8>]) -> Result<(), Error> {
    let result = match Fields::read(fields) {
        Ok(fields) => carry_out(engine, &fields).await,
        Err(error) => Err(error),
    };
    match result {
        Err(Error::Invalid(mut cause) | Error::NotFound(mut cause)) => {
            cause.truncate(cause.floor_char_boundary(500));
            let inbox = Operator { engine, name: "inbox", reason: "" };
            engine
                .store
                .commit(vec![Change::note(inbox.entry(
                    Action::Ignore,
                    format!("entry {id}"),
                    None,
                    Some(cause),
                ))])
                .await
        }
        result => result,
    }
}

async fn carry_out(engine: &Engine, fields: &Fields) -> Result<(), Error> {
    let name = fields
        .one("by")
        .map_or("inbox".into(), |by| format!("inbox:{}", &by[..by.floor_char_boundary(64)]));
    let operator =
        Operator { engine, name: &name, reason: "" }.because(fields.one("reason").unwrap_or(""));
    let length = fields
        .one("for")
        .map(str::parse::<Lifetime>)
        .transpose()
        .map_err(|error| Error::Invalid(error.to_string()))?;
    let length = length.and_then(Lifetime::duration);
    match fields.needed("action")?.to_ascii_lowercase().as_str() {
        "limit" => {
            operator
                .set_limits(
                    fields.needed("rule")?,
                    &[KeyLimit::new(fields.keys(), fields.needed("count")?, length)],
                )
                .await
        }
        "unlimit" => {
            operator.unset_limit(fields.needed("rule")?, &fields.keys(), false).await.map(drop)
        }
        "ban" => operator
            .ban_subjects(entry_subjects(engine, fields)?.into_iter().take(1).collect(), length)
            .await
            .map(drop),
        "unban" => {
            operator.unban_subjects(&entry_subjects(engine, fields)?, |_| true).await.map(drop)
        }
        _ => {
            let value = Signal::parse_value(fields.needed("value")?)?;
            operator.set_signal(fields.needed("name")?, value, length).await.map(drop)
        }
    }
}

fn entry_subjects(engine: &Engine, fields: &Fields) -> Result<Vec<Subject>, Error> {
    let policy = engine.policy.load();
    match (fields.one("subject"), fields.one("rule"), fields.keys()) {
        (Some(subject), None, key) if key.is_empty() => named_subjects(engine, subject),
        (None, Some(rule), key) if !key.is_empty() => {
            let (rule, key) =
                CounterName { rule: rule.into(), key, ip: None }.find(engine, &policy)?;
            Ok(vec![Subject::new(rule.key(), &key)])
        }
        _ => Err(Error::Invalid("give either `subject`, or `rule` and `key`".into())),
    }
}

impl Fields {
    /// A misspelt `for` must not make a change with no end, so every field has to be known.
    fn read(raw: &[Vec<u8>]) -> Result<Self, Error> {
        let text = |bytes: &Vec<u8>| {
            str::from_utf8(bytes).ok().filter(|text| text.len() <= LONGEST_VALUE).map(String::from)
        };
        let pairs = raw
            .as_chunks()
            .0
            .iter()
            .map(|[name, value]| Some((text(name)?.trim().to_ascii_lowercase(), text(value)?)));
        let fields = Self(pairs.collect::<Option<_>>().ok_or_else(|| {
            Error::Invalid(format!("a field is not UTF-8, or is longer than {LONGEST_VALUE} bytes"))
        })?);
        let action = fields.one("action").unwrap_or_default();
        let known = ACTIONS.iter().find(|(name, _)| name.eq_ignore_ascii_case(action));
        let (action, takes) = known.ok_or_else(|| {
            Error::Invalid("`action` must be limit, unlimit, ban, unban or signal".into())
        })?;
        let mut seen = Vec::new();
        for (number, (name, _)) in (1..).zip(&fields.0) {
            if !takes.contains(&name.as_str())
                && !["action", "by", "reason"].contains(&name.as_str())
            {
                // The name is not shown: it may be a secret in the wrong place.
                return Err(Error::Invalid(format!(
                    "field {number} is none of {}, by and reason, which {action} takes",
                    takes.join(", ")
                )));
            }
            if seen.contains(&name) {
                return Err(Error::Invalid(format!("`{name}` is given twice")));
            }
            seen.extend((name != "key").then_some(name));
        }
        Ok(fields)
    }

    fn one(&self, wanted: &str) -> Option<&str> {
        self.0.iter().find(|(name, _)| name == wanted).map(|(_, value)| value.trim())
    }

    fn needed(&self, name: &str) -> Result<&str, Error> {
        self.one(name).ok_or_else(|| Error::Invalid(format!("`{name}` is missing")))
    }

    fn keys(&self) -> Vec<String> {
        self.0.iter().filter(|(name, _)| name == "key").map(|(_, value)| value.clone()).collect()
    }
}
