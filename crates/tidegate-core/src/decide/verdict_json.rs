//! A verdict as JSON.

use std::borrow::Cow;

use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde::{Serialize, Serializer};
use smol_str::SmolStr;

use super::reference::Reference;
use super::ticket::Ticket;
use super::verdict::{Rare, Reason, Verdict};

/// Whether a request may pass, and why. Fields that do not apply are left out.
#[derive(Serialize, JsonSchema)]
struct Reply<'v> {
    allowed: bool,
    reason: Reason,
    /// The refusing rule with the longest wait or, when allowed, the one with the least remaining.
    #[serde(skip_serializing_if = "Option::is_none")]
    rule: Option<&'v str>,
    /// That rule's count.
    #[serde(skip_serializing_if = "Option::is_none")]
    limit: Option<u64>,
    /// What is left of it.
    #[serde(skip_serializing_if = "Option::is_none")]
    remaining: Option<u64>,
    /// How long until the same request passes.
    #[serde(skip_serializing_if = "Option::is_none")]
    retry_after_ms: Option<u64>,
    /// The code to show the client, for `tidegate why`.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<String>")]
    reference: Option<Reference>,
    /// What to report the outcome with.
    #[serde(skip_serializing_if = "Option::is_none")]
    ticket: Option<String>,
    /// Rules that had neither their key nor an address.
    #[serde(skip_serializing_if = "<[_]>::is_empty")]
    #[schemars(with = "Vec<String>")]
    skipped: &'v [SmolStr],
    /// Flagging rules that the request is over.
    #[serde(skip_serializing_if = "<[_]>::is_empty")]
    #[schemars(with = "Vec<String>")]
    flagged: &'v [SmolStr],
    /// Shadow rules that it is over.
    #[serde(skip_serializing_if = "<[_]>::is_empty")]
    #[schemars(with = "Vec<String>")]
    shadow_refused: &'v [SmolStr],
}

impl Serialize for Verdict {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let rules = |list: fn(&Rare) -> &Vec<SmolStr>| {
            self.rare.as_deref().map_or(&[][..], |rare| list(rare))
        };
        let reply = Reply {
            allowed: self.is_allowed(),
            reason: self.reason,
            rule: self.rule(),
            limit: self.limit(),
            remaining: self.remaining(),
            retry_after_ms: self.retry_after().map(|wait| wait.as_millis() as u64),
            reference: self.reference,
            ticket: self.ticket().map(Ticket::to_string),
            skipped: rules(|rare| &rare.skipped),
            flagged: rules(|rare| &rare.flagged),
            shadow_refused: rules(|rare| &rare.shadowed),
        };
        reply.serialize(serializer)
    }
}

impl JsonSchema for Verdict {
    fn schema_name() -> Cow<'static, str> {
        "Verdict".into()
    }

    fn json_schema(generator: &mut SchemaGenerator) -> Schema {
        Reply::json_schema(generator)
    }
}
