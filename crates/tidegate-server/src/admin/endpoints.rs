//! The calls of the admin API. Keys go in bodies, never in URLs, since they may be secrets.

use std::sync::LazyLock;
use std::time::Duration;

use http::Method;
use schemars::JsonSchema;
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::{Value, json};
use tidegate::KeyLimit;
use tidegate_core::Rule;
use tidegate_core::policy::Lifetime;
use tidegate_core::policy::Role::{self, Admin, Support, Viewer};

use super::endpoint::{Call, Caller};
use super::messages::{
    AddBans, Counter, Done, Forgive, Items, ListQuery, OfClient, OfSignal, OfSubject, SetAttrs,
    SetLimits, SetSignal, Status, TrafficQuery, UnsetLimit, User,
};
use super::status;
use crate::api::Described;
use crate::guard;
use crate::http_error::Fault;
use crate::openapi::Document;

const EFFECTS_SHOWN: usize = 20;

pub(super) static CALLS: LazyLock<Vec<Call>> = LazyLock::new(|| {
    [looks(), bans(), overrides(), attrs(), signals()].into_iter().flatten().collect()
});

#[derive(Deserialize, JsonSchema)]
struct NoQuery {}

/// It borrows from the body, so its call parses that itself.
#[derive(Deserialize, JsonSchema)]
#[serde(transparent)]
struct Request(#[schemars(with = "Described")] IgnoredAny);

/// Returns the OpenAPI document of the admin API.
pub fn document() -> Value {
    let mut document = Document::new();
    CALLS.iter().for_each(|call| call.describe(&mut document));
    document.finish("Tidegate admin API", 8082, json!([{ "token": [] }]))
}

fn looks() -> Vec<Call> {
    vec![
        Call::new(
            get("/v1/status"),
            "The node's health, and the fleet's nodes",
            async |caller: &Caller, NoQuery {}| status::collect(&caller.gate).await,
        ),
        Call::new(get("/v1/me"), "Whose the token is", async |caller: &Caller, NoQuery {}| {
            Ok(User { name: caller.user.clone(), role: caller.role.to_string() })
        }),
        Call::new(get("/v1/rules"), "The rules", async |caller: &Caller, NoQuery {}| {
            Ok(Items {
                items: caller.limiter().policy().rules().iter().map(Rule::outline).collect(),
            })
        }),
        Call::new(
            get("/v1/traffic"),
            "The fleet's traffic",
            async |caller: &Caller, query: TrafficQuery| {
                Ok(caller.limiter().traffic(query.period).await)
            },
        ),
        Call::new(
            post("/v1/why", Viewer),
            "All that blocks a client",
            async |caller: &Caller, of: OfClient| Ok(caller.limiter().why(&of.client).await?),
        ),
        Call::new(
            get("/v1/audit"),
            "Who changed what",
            async |caller: &Caller, page: ListQuery| {
                let trail = page.trail;
                page.page(async |after, length| caller.limiter().audit(trail, after, length).await)
                    .await
            },
        ),
        Call::new(
            post("/v1/explain", Viewer),
            "How a request would be decided",
            async |caller: &Caller, _: Request| {
                Ok(caller
                    .limiter()
                    .explain(&guard::parse::<Described<'_>>(&caller.body)?.request())
                    .await?)
            },
        ),
        Call::new(
            post("/v1/usage", Viewer),
            "What a key has used",
            async |caller: &Caller, counter: Counter| {
                Ok(caller.limiter().usage(&(&counter).into()).await?)
            },
        ),
    ]
}

fn bans() -> Vec<Call> {
    vec![
        Call::new(
            post("/v1/reset", Support),
            "Clear what a key has used",
            async |caller: &Caller, counter: Counter| {
                Ok(caller.because(&counter.reason).reset(&(&counter).into()).await?)
            },
        ),
        Call::new(
            post("/v1/forgive", Support),
            "Lift all that blocks a client",
            async |caller: &Caller, Forgive { client, quotas, reason }| {
                let operator = caller.because(&reason);
                Ok(if quotas {
                    operator.forgive_with_quotas(&client).await
                } else {
                    operator.forgive(&client).await
                }?)
            },
        ),
        Call::new(get("/v1/bans"), "List bans", async |caller: &Caller, page: ListQuery| {
            page.page(async |after, length| caller.limiter().bans(after, length).await).await
        }),
        Call::new(
            post("/v1/bans", Admin),
            "Ban subjects",
            async |caller: &Caller, add: AddBans| {
                Ok(Items {
                    items: caller
                        .because(&add.reason)
                        .ban(&add.subjects, length(&add.length)?)
                        .await?,
                })
            },
        ),
        Call::new(
            post("/v1/bans/remove", Support),
            "Lift a subject's bans",
            async |caller: &Caller, of: OfSubject| {
                Ok(Items { items: caller.because(&of.reason).unban(&of.subject).await? })
            },
        ),
    ]
}

fn overrides() -> Vec<Call> {
    vec![
        Call::new(get("/v1/limits"), "List overrides", async |caller: &Caller, page: ListQuery| {
            let rule = page.rule.clone();
            page.page(async |after, length| {
                caller.limiter().limits(rule.as_deref(), after, length).await
            })
            .await
        }),
        Call::new(
            post("/v1/limits", Admin),
            "Set overrides",
            async |caller: &Caller, set: SetLimits| {
                let limits = set.limits.iter().map(|limit| {
                    Ok(KeyLimit::new(&limit.key, &limit.count, length(&limit.length)?))
                });
                let limits = limits.collect::<Result<Vec<_>, Fault>>()?;
                caller.because(&set.reason).set_limits(&set.rule, &limits).await?;
                let shown = set.limits.iter().take(EFFECTS_SHOWN);
                let effects =
                    shown.map(|limit| caller.limiter().override_effect(&set.rule, &limit.key));
                Ok(Done {
                    set: limits.len(),
                    items: effects.collect::<Result<_, _>>()?,
                    ..Done::default()
                })
            },
        ),
        Call::new(
            post("/v1/limits/remove", Admin),
            "Remove overrides",
            async |caller: &Caller, unset: UnsetLimit| {
                Ok(Items {
                    items: caller
                        .because(&unset.reason)
                        .unset_limit(&unset.rule, &unset.key, unset.only_timed)
                        .await?,
                })
            },
        ),
    ]
}

fn attrs() -> Vec<Call> {
    vec![
        Call::new(get("/v1/attrs"), "List attrs", async |caller: &Caller, page: ListQuery| {
            page.page(async |after, length| caller.limiter().attrs(after, length).await).await
        }),
        Call::new(
            post("/v1/attrs/find", Viewer),
            "A subject's attrs",
            async |caller: &Caller, of: OfSubject| {
                Ok(Items { items: caller.limiter().attrs_of(&of.subject).await? })
            },
        ),
        Call::new(
            post("/v1/attrs", Admin),
            "Attach attrs",
            async |caller: &Caller, set: SetAttrs| {
                caller.because(&set.reason).set_attrs(&set.subjects).await?;
                let shown = set.subjects.iter().take(EFFECTS_SHOWN);
                let effects = shown.map(|given| caller.limiter().attr_effect(given));
                Ok(Done {
                    set: set.subjects.iter().map(|subject| subject.attrs.len()).sum(),
                    subjects: effects.collect::<Result<_, _>>()?,
                    ..Done::default()
                })
            },
        ),
        Call::new(
            post("/v1/attrs/remove", Admin),
            "Remove attrs",
            async |caller: &Caller, of: OfSubject| {
                Ok(Items {
                    items: caller.because(&of.reason).unset_attrs(&of.subject, &of.names).await?,
                })
            },
        ),
    ]
}

fn signals() -> Vec<Call> {
    vec![
        Call::new(get("/v1/signals"), "List signals", async |caller: &Caller, page: ListQuery| {
            page.page(async |after, length| caller.limiter().signals(after, length).await).await
        }),
        Call::new(
            post("/v1/signals", Admin),
            "Give a signal a value",
            async |caller: &Caller, set: SetSignal| {
                Ok(caller
                    .because(&set.reason)
                    .set_signal(&set.name, set.value, length(&set.length)?)
                    .await?)
            },
        ),
        Call::new(
            post("/v1/signals/remove", Admin),
            "Take a signal's value away",
            async |caller: &Caller, unset: OfSignal| {
                Ok(caller.because(&unset.reason).unset_signal(&unset.name).await?)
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
fn length(text: &Option<String>) -> Result<Option<Duration>, Fault> {
    let Some(text) = text else { return Ok(None) };
    match text.parse::<Lifetime>() {
        Ok(lifetime) => Ok(lifetime.duration()),
        Err(error) => Err(Fault::bad_request(error.to_string())),
    }
}
