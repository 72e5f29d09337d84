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

const MAX_FIELD_BYTES: usize = 4_096;
/// Each action, and the fields that it takes beside `by` and `reason`.
const ACTIONS: [(&str, &[&str]); 5] = [
    ("limit", &["rule", "key", "count", "for"]),
    ("unlimit", &["rule", "key"]),
    ("ban", &["subject", "rule", "key", "for"]),
    ("unban", &["subject", "rule", "key"]),
    ("signal", &["name", "value", "for"]),
];

/// The names and values of an inbox entry's fields, in order.
struct Fields(Vec<(String, String)>);

/// Whether an entry names a rule that this node lacks, and that another may have.
pub(crate) fn lacks_rule(engine: &Engine, fields: &[Vec<u8>]) -> bool {
    Fields::read(fields).is_ok_and(|fields| {
        fields.get("rule").is_some_and(|name| engine.policy.load().rule(name).is_none())
    })
}

/// Carries out an entry, or notes in the audit trail that it is malformed. After an error, the
/// entry is to be tried again.
pub(crate) async fn apply(engine: &Engine, id: &str, fields: &[Vec<u8>]) -> Result<(), Error> {
    let result = match Fields::read(fields) {
        Ok(fields) => carry_out(engine, &fields).await,
        Err(error) => Err(error),
    };
    match result {
        Err(Error::Invalid(mut cause) | Error::NotFound(mut cause)) => {
            cause.truncate(cause.floor_char_boundary(500));
            let inbox = Operator::new(engine, "inbox");
            let entry = inbox.audit_entry(Action::Ignore, format!("entry {id}"), None, Some(cause));
            engine.store.commit(vec![Change::note(entry)]).await
        }
        result => result,
    }
}

async fn carry_out(engine: &Engine, fields: &Fields) -> Result<(), Error> {
    let name = fields
        .get("by")
        .map_or("inbox".into(), |by| format!("inbox:{}", &by[..by.floor_char_boundary(64)]));
    let operator = Operator::new(engine, &name).because(fields.get("reason").unwrap_or(""));
    let length = fields
        .get("for")
        .map(str::parse::<Lifetime>)
        .transpose()
        .map_err(|error| Error::Invalid(error.to_string()))?;
    let length = length.and_then(Lifetime::duration);
    match fields.required("action")?.to_ascii_lowercase().as_str() {
        "limit" => {
            let rule = fields.required("rule")?;
            let limit = KeyLimit::new(fields.keys(), fields.required("count")?, length);
            operator.set_limits(rule, &[limit]).await
        }
        "unlimit" => {
            operator.unset_limit(fields.required("rule")?, &fields.keys(), false).await.map(drop)
        }
        "ban" => {
            let mut subjects = entry_subjects(engine, fields)?;
            subjects.truncate(1);
            operator.ban_subjects(subjects, length).await.map(drop)
        }
        "unban" => {
            operator.unban_subjects(&entry_subjects(engine, fields)?, |_| true).await.map(drop)
        }
        _ => {
            let value = Signal::parse_value(fields.required("value")?)?;
            operator.set_signal(fields.required("name")?, value, length).await.map(drop)
        }
    }
}

/// Returns what an entry can mean by its `subject`, or by its `rule` and `key`.
fn entry_subjects(engine: &Engine, fields: &Fields) -> Result<Vec<Subject>, Error> {
    let policy = engine.policy.load();
    match (fields.get("subject"), fields.get("rule"), fields.keys()) {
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
    /// Parses names and values, which alternate in `raw`. An unknown field is an error, so that a
    /// misspelt `for` cannot make a change with no end.
    fn read(raw: &[Vec<u8>]) -> Result<Self, Error> {
        let text = |bytes: &Vec<u8>| {
            str::from_utf8(bytes)
                .ok()
                .filter(|text| text.len() <= MAX_FIELD_BYTES)
                .map(String::from)
        };
        let pairs = raw
            .as_chunks()
            .0
            .iter()
            .map(|[name, value]| Some((text(name)?.trim().to_ascii_lowercase(), text(value)?)));
        let fields = Self(pairs.collect::<Option<_>>().ok_or_else(|| {
            Error::Invalid(format!(
                "a field is not UTF-8, or is longer than {MAX_FIELD_BYTES} bytes"
            ))
        })?);
        let action = fields.get("action").unwrap_or_default();
        let known = ACTIONS.iter().find(|(name, _)| name.eq_ignore_ascii_case(action));
        let (action, allowed) = known.ok_or_else(|| {
            Error::Invalid("`action` must be limit, unlimit, ban, unban or signal".into())
        })?;
        let mut seen = Vec::new();
        for (number, (name, _)) in (1..).zip(&fields.0) {
            if !allowed.contains(&name.as_str())
                && !["action", "by", "reason"].contains(&name.as_str())
            {
                // The name is not shown: it may be a secret in the wrong place.
                return Err(Error::Invalid(format!(
                    "field {number} is none of {}, by and reason, which {action} takes",
                    allowed.join(", ")
                )));
            }
            if seen.contains(&name) {
                return Err(Error::Invalid(format!("`{name}` is given twice")));
            }
            if name != "key" {
                seen.push(name);
            }
        }
        Ok(fields)
    }

    fn get(&self, wanted: &str) -> Option<&str> {
        self.0.iter().find(|(name, _)| name == wanted).map(|(_, value)| value.trim())
    }

    fn required(&self, name: &str) -> Result<&str, Error> {
        self.get(name).ok_or_else(|| Error::Invalid(format!("`{name}` is missing")))
    }

    fn keys(&self) -> Vec<String> {
        self.0.iter().filter(|(name, _)| name == "key").map(|(_, value)| value.clone()).collect()
    }
}
