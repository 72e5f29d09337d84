//! The calls of the admin API.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::Method;
use serde::Deserialize;
use serde_json::{Value, json};
use tidegate::KeyLimit;
use tidegate_core::policy::{Lifetime, Role};

use super::messages::{
    AddBans, Counter, ListQuery, OfSubject, SetAttrs, SetLimits, SetSignal, Status, UnsetLimit,
};
use crate::api::Described;
use crate::gate::Gate;
use crate::guard;
use crate::reply::Fault;

#[derive(Clone, Copy)]
pub(super) enum Kind {
    Status,
    Audit,
    Explain,
    Usage,
    Reset,
    Bans,
    Ban,
    Unban,
    Limits,
    SetLimits,
    UnsetLimit,
    Attrs,
    FindAttrs,
    SetAttrs,
    UnsetAttrs,
    Signals,
    SetSignal,
    UnsetSignal,
}

/// Keys go in bodies, never in URLs, since they may be secrets.
pub(super) static CALLS: [(Method, &str, Role, Kind); 18] = [
    (Method::GET, "/v1/status", Role::Viewer, Kind::Status),
    (Method::GET, "/v1/audit", Role::Viewer, Kind::Audit),
    (Method::POST, "/v1/explain", Role::Viewer, Kind::Explain),
    (Method::POST, "/v1/usage", Role::Viewer, Kind::Usage),
    (Method::POST, "/v1/reset", Role::Support, Kind::Reset),
    (Method::GET, "/v1/bans", Role::Viewer, Kind::Bans),
    (Method::POST, "/v1/bans", Role::Admin, Kind::Ban),
    (Method::POST, "/v1/bans/remove", Role::Support, Kind::Unban),
    (Method::GET, "/v1/limits", Role::Viewer, Kind::Limits),
    (Method::POST, "/v1/limits", Role::Admin, Kind::SetLimits),
    (Method::POST, "/v1/limits/remove", Role::Admin, Kind::UnsetLimit),
    (Method::GET, "/v1/attrs", Role::Viewer, Kind::Attrs),
    (Method::POST, "/v1/attrs/find", Role::Viewer, Kind::FindAttrs),
    (Method::POST, "/v1/attrs", Role::Admin, Kind::SetAttrs),
    (Method::POST, "/v1/attrs/remove", Role::Admin, Kind::UnsetAttrs),
    (Method::GET, "/v1/signals", Role::Viewer, Kind::Signals),
    (Method::POST, "/v1/signals", Role::Admin, Kind::SetSignal),
    (Method::POST, "/v1/signals/remove", Role::Admin, Kind::UnsetSignal),
];

/// A call from a user who may make it.
pub(super) struct Call {
    pub gate: Arc<Gate>,
    pub user: String,
    pub query: String,
    pub body: Bytes,
}

impl Call {
    pub(super) async fn answer(&self, kind: Kind) -> Result<Value, Fault> {
        let limiter = &self.gate.limiter;
        let operator = limiter.operator(&self.user);
        let query: ListQuery = serde_urlencoded::from_str(&self.query)
            .map_err(|error| Fault::bad_request(format!("in the query: {error}")))?;
        let (after, page) = (query.after.as_deref(), query.limit.unwrap_or(100));
        Ok(match kind {
            Kind::Status => json!(Status::of(&self.gate).await?),
            Kind::Audit => json!(limiter.audit(query.trail, after, page).await?),
            Kind::Bans => json!(limiter.bans(after, page).await?),
            Kind::Limits => json!(limiter.limits(query.rule.as_deref(), after, page).await?),
            Kind::Attrs => json!(limiter.attrs(after, page).await?),
            Kind::Signals => json!(limiter.signals(after, page).await?),
            Kind::Explain => {
                json!(limiter.explain(&self.body::<Described<'_>>()?.request()).await?)
            }
            Kind::Usage => json!(limiter.usage(&(&self.body::<Counter>()?).into()).await?),
            Kind::FindAttrs => {
                json!({ "items": limiter.attrs_of(&self.body::<OfSubject>()?.subject).await? })
            }
            Kind::Reset => {
                let counter: Counter = self.body()?;
                json!(operator.because(&counter.reason).reset(&(&counter).into()).await?)
            }
            Kind::Ban => {
                let add: AddBans = self.body()?;
                json!({ "items": operator.because(&add.reason).ban(&add.subjects, length(add.length.as_deref())?).await? })
            }
            Kind::Unban => {
                let remove: OfSubject = self.body()?;
                json!({ "items": operator.because(&remove.reason).unban(&remove.subject).await? })
            }
            Kind::SetLimits => {
                let set: SetLimits = self.body()?;
                let limits = set.limits.iter().map(|limit| {
                    Ok(KeyLimit::new(&limit.key, &limit.count, length(limit.length.as_deref())?))
                });
                let limits = limits.collect::<Result<Vec<_>, Fault>>()?;
                operator.because(&set.reason).set_limits(&set.rule, &limits).await?;
                json!({ "set": limits.len() })
            }
            Kind::UnsetLimit => {
                let unset: UnsetLimit = self.body()?;
                json!({ "items": operator.because(&unset.reason).unset_limit(&unset.rule, &unset.key, unset.only_timed).await? })
            }
            Kind::SetAttrs => {
                let set: SetAttrs = self.body()?;
                operator.because(&set.reason).set_attrs(&set.subjects).await?;
                json!({ "set": set.subjects.iter().map(|subject| subject.attrs.len()).sum::<usize>() })
            }
            Kind::UnsetAttrs => {
                let unset: OfSubject = self.body()?;
                json!({ "items": operator.because(&unset.reason).unset_attrs(&unset.subject, &unset.names).await? })
            }
            Kind::SetSignal => {
                let set: SetSignal = self.body()?;
                let value = set.value.ok_or_else(|| Fault::bad_request("missing field `value`"))?;
                json!(
                    operator
                        .because(&set.reason)
                        .set_signal(&set.name, value, length(set.length.as_deref())?)
                        .await?
                )
            }
            Kind::UnsetSignal => {
                let unset: SetSignal = self.body()?;
                json!(operator.because(&unset.reason).unset_signal(&unset.name).await?)
            }
        })
    }

    fn body<'b, T: Deserialize<'b>>(&'b self) -> Result<T, Fault> {
        guard::parse(&self.body)
    }
}

fn length(written: Option<&str>) -> Result<Option<Duration>, Fault> {
    written
        .map_or(Ok(None), |text| text.parse().map(Lifetime::duration).map_err(Fault::bad_request))
}
