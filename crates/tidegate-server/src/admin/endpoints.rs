//! The endpoints of the admin API. Keys go in bodies, never in URLs, since they may be secrets.

use std::sync::LazyLock;
use std::time::Duration;

use http::Method;
use schemars::JsonSchema;
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::{Value, json};
use tidegate::KeyLimit;
use tidegate_core::config::Lifetime;
use tidegate_core::config::Outline;

use super::endpoint::{Caller, Endpoint};
use super::messages::{
    AddBans, ClientQuery, Counter, Forgive, Items, ListQuery, SetAttrs, SetLimits, SetOutcome,
    SetSignal, SubjectQuery, TrafficQuery, UnsetLimit, UnsetSignal, User,
};
use super::status;
use crate::api::{RequestDescription, RequestFields};
use crate::config::Role::{self, Admin, Support, Viewer};
use crate::http_error::HttpError;
use crate::json;
use crate::openapi::Document;

/// The response to a bulk change describes the effect of only this many items.
const MAX_EFFECTS_SHOWN: usize = 20;

pub(super) static ENDPOINTS: LazyLock<Vec<Endpoint>> = LazyLock::new(|| {
    [queries(), bans(), overrides(), attrs(), signals()].into_iter().flatten().collect()
});

#[derive(Deserialize, JsonSchema)]
struct NoQuery {}

// This only supplies the schema. The real type borrows from the body, so the handler parses it.
#[derive(Deserialize, JsonSchema)]
#[serde(transparent)]
#[schemars(rename = "Request")]
struct ExplainBody(#[schemars(with = "RequestFields")] IgnoredAny);

/// Returns the OpenAPI document of the admin API.
pub fn document() -> Value {
    let mut document = Document::new();
    for endpoint in ENDPOINTS.iter() {
        endpoint.describe(&mut document);
    }
    document.finish("Tidegate admin API", 8082, json!([{ "token": [] }]))
}

/// Returns the endpoints that report on the gate and its clients, and change nothing.
fn queries() -> Vec<Endpoint> {
    vec![
        Endpoint::new(
            get("/v1/status"),
            "The node's health, and the fleet's nodes",
            async |caller: &Caller, NoQuery {}| status::collect(&caller.gate).await,
        ),
        Endpoint::new(get("/v1/me"), "Whose the token is", async |caller: &Caller, NoQuery {}| {
            Ok(User { name: caller.user.clone(), role: caller.role.to_string() })
        }),
        Endpoint::new(get("/v1/rules"), "The rules", async |caller: &Caller, NoQuery {}| {
            Ok(Items {
                items: caller.limiter().policy().rules().iter().map(Outline::new).collect(),
            })
        }),
        Endpoint::new(
            get("/v1/traffic"),
            "The fleet's traffic",
            async |caller: &Caller, query: TrafficQuery| {
                Ok(caller.limiter().traffic(query.period).await)
            },
        ),
        Endpoint::new(
            post("/v1/why", Viewer),
            "All that blocks a client",
            async |caller: &Caller, body: ClientQuery| {
                Ok(caller.limiter().why(&body.client).await?)
            },
        ),
        Endpoint::new(
            get("/v1/audit"),
            "Who changed what",
            async |caller: &Caller, page: ListQuery| {
                let trail = page.trail;
                page.page(async |after, length| caller.limiter().audit(trail, after, length).await)
                    .await
            },
        ),
        Endpoint::new(
            post("/v1/explain", Viewer),
            "How a request would be decided",
            async |caller: &Caller, _: ExplainBody| {
                Ok(caller
                    .limiter()
                    .explain(&json::parse::<RequestDescription<'_>>(&caller.body)?.request()?)
                    .await?)
            },
        ),
        Endpoint::new(
            post("/v1/usage", Viewer),
            "What a key has used",
            async |caller: &Caller, counter: Counter| {
                Ok(caller.limiter().usage(&(&counter).into()).await?)
            },
        ),
    ]
}

fn bans() -> Vec<Endpoint> {
    vec![
        Endpoint::new(
            post("/v1/reset", Support),
            "Clear what a key has used",
            async |caller: &Caller, counter: Counter| {
                Ok(caller.operator(&counter.reason).reset(&(&counter).into()).await?)
            },
        ),
        Endpoint::new(
            post("/v1/forgive", Support),
            "Lift all that blocks a client",
            async |caller: &Caller, Forgive { client, quotas, reason }| {
                let operator = caller.operator(&reason);
                Ok(if quotas {
                    operator.forgive_with_quotas(&client).await
                } else {
                    operator.forgive(&client).await
                }?)
            },
        ),
        Endpoint::new(get("/v1/bans"), "List bans", async |caller: &Caller, page: ListQuery| {
            page.page(async |after, length| caller.limiter().bans(after, length).await).await
        }),
        Endpoint::new(
            post("/v1/bans", Admin),
            "Ban subjects",
            async |caller: &Caller, add: AddBans| {
                Ok(Items {
                    items: caller
                        .operator(&add.reason)
                        .ban(&add.subjects, parse_lifetime(&add.length)?)
                        .await?,
                })
            },
        ),
        Endpoint::new(
            post("/v1/bans/remove", Support),
            "Lift a subject's bans",
            async |caller: &Caller, body: SubjectQuery| {
                Ok(Items { items: caller.operator(&body.reason).unban(&body.subject).await? })
            },
        ),
    ]
}

fn overrides() -> Vec<Endpoint> {
    vec![
        Endpoint::new(
            get("/v1/limits"),
            "List overrides",
            async |caller: &Caller, page: ListQuery| {
                let rule = page.rule.clone();
                page.page(async |after, length| {
                    caller.limiter().limits(rule.as_deref(), after, length).await
                })
                .await
            },
        ),
        Endpoint::new(
            post("/v1/limits", Admin),
            "Set overrides",
            async |caller: &Caller, set: SetLimits| {
                let limits = set.limits.iter().map(|limit| {
                    Ok(KeyLimit::new(&limit.key, &limit.count, parse_lifetime(&limit.length)?))
                });
                let limits = limits.collect::<Result<Vec<_>, HttpError>>()?;
                caller.operator(&set.reason).set_limits(&set.rule, &limits).await?;
                let shown = set.limits.iter().take(MAX_EFFECTS_SHOWN);
                let effects =
                    shown.map(|limit| caller.limiter().override_effect(&set.rule, &limit.key));
                Ok(SetOutcome {
                    set: limits.len(),
                    items: effects.collect::<Result<_, _>>()?,
                    ..SetOutcome::default()
                })
            },
        ),
        Endpoint::new(
            post("/v1/limits/remove", Admin),
            "Remove overrides",
            async |caller: &Caller, unset: UnsetLimit| {
                Ok(Items {
                    items: caller
                        .operator(&unset.reason)
                        .unset_limit(&unset.rule, &unset.key, unset.only_timed)
                        .await?,
                })
            },
        ),
    ]
}

fn attrs() -> Vec<Endpoint> {
    vec![
        Endpoint::new(get("/v1/attrs"), "List attrs", async |caller: &Caller, page: ListQuery| {
            page.page(async |after, length| caller.limiter().attrs(after, length).await).await
        }),
        Endpoint::new(
            post("/v1/attrs/find", Viewer),
            "A subject's attrs",
            async |caller: &Caller, body: SubjectQuery| {
                Ok(Items { items: caller.limiter().attrs_of(&body.subject).await? })
            },
        ),
        Endpoint::new(
            post("/v1/attrs", Admin),
            "Attach attrs",
            async |caller: &Caller, set: SetAttrs| {
                caller.operator(&set.reason).set_attrs(&set.subjects).await?;
                let shown = set.subjects.iter().take(MAX_EFFECTS_SHOWN);
                let effects = shown.map(|given| caller.limiter().attr_effect(given));
                Ok(SetOutcome {
                    set: set.subjects.iter().map(|subject| subject.attrs.len()).sum(),
                    subjects: effects.collect::<Result<_, _>>()?,
                    ..SetOutcome::default()
                })
            },
        ),
        Endpoint::new(
            post("/v1/attrs/remove", Admin),
            "Remove attrs",
            async |caller: &Caller, body: SubjectQuery| {
                Ok(Items {
                    items: caller
                        .operator(&body.reason)
                        .unset_attrs(&body.subject, &body.names)
                        .await?,
                })
            },
        ),
    ]
}

fn signals() -> Vec<Endpoint> {
    vec![
        Endpoint::new(
            get("/v1/signals"),
            "List signals",
            async |caller: &Caller, page: ListQuery| {
                page.page(async |after, length| caller.limiter().signals(after, length).await).await
            },
        ),
        Endpoint::new(
            post("/v1/signals", Admin),
            "Give a signal a value",
            async |caller: &Caller, set: SetSignal| {
                Ok(caller
                    .operator(&set.reason)
                    .set_signal(&set.name, set.value, parse_lifetime(&set.length)?)
                    .await?)
            },
        ),
        Endpoint::new(
            post("/v1/signals/remove", Admin),
            "Take a signal's value away",
            async |caller: &Caller, unset: UnsetSignal| {
                Ok(caller.operator(&unset.reason).unset_signal(&unset.name).await?)
            },
        ),
    ]
}

fn get(path: &'static str) -> (Method, &'static str, Role) {
    (Method::GET, path, Viewer)
}

fn post(path: &'static str, role: Role) -> (Method, &'static str, Role) {
    (Method::POST, path, role)
}

/// Parses the `for` field of a request. `None` means that the change is permanent.
fn parse_lifetime(text: &Option<String>) -> Result<Option<Duration>, HttpError> {
    let Some(text) = text else { return Ok(None) };
    match text.parse::<Lifetime>() {
        Ok(lifetime) => Ok(lifetime.duration()),
        Err(error) => Err(HttpError::bad_request(error.to_string())),
    }
}
