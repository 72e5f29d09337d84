//! The admin listener: what operators look at and change.

pub(crate) mod messages;
pub(crate) mod token;

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use http::{Method, StatusCode};
use serde::de::DeserializeOwned;
use serde_json::json;
use tidegate::{CounterName, Policy};
use tidegate_core::policy::{AdminSettings, AdminUser, BanLength, Role};

use crate::gate::Gate;
use crate::reply::{self, Fault, Response};
use crate::server::{Handler, Request};
use crate::{guard, probes};
use messages::{AddBans, Counter, ListQuery, RemoveBans, Status};

const USUAL_PAGE: usize = 100;

pub(crate) struct Admin {
    gate: Arc<Gate>,
    users: Vec<AdminUser>,
    address: SocketAddr,
}

#[derive(Clone, Copy)]
enum Route {
    Status,
    Bans,
    Audit,
    Usage,
    Unban,
    Reset,
    Ban,
}

/// Keys go in bodies, never in URLs, since they may be secrets.
const ROUTES: [(Method, &str, Role, Route); 7] = [
    (Method::GET, "/v1/status", Role::Viewer, Route::Status),
    (Method::GET, "/v1/bans", Role::Viewer, Route::Bans),
    (Method::GET, "/v1/audit", Role::Viewer, Route::Audit),
    (Method::POST, "/v1/usage", Role::Viewer, Route::Usage),
    (Method::POST, "/v1/bans/remove", Role::Support, Route::Unban),
    (Method::POST, "/v1/reset", Role::Support, Route::Reset),
    (Method::POST, "/v1/bans", Role::Admin, Route::Ban),
];

impl Admin {
    pub(crate) fn new(
        gate: Arc<Gate>,
        policy: &Policy,
        settings: &AdminSettings,
        address: SocketAddr,
    ) -> anyhow::Result<Self> {
        let token = if settings.generates_token() {
            Some(token::read_or_generate(policy)?)
        } else {
            settings.token.clone()
        };
        let owner = token.map(|token| AdminUser {
            name: AdminSettings::OWNER.into(),
            token,
            role: Role::Admin,
        });
        Ok(Self { gate, users: owner.into_iter().chain(settings.users.clone()).collect(), address })
    }

    async fn route(&self, request: Request) -> Result<Response, Fault> {
        if let Some(response) = probes::answer(&self.gate, request.uri().path()) {
            return Ok(response);
        }
        let user = self
            .users
            .iter()
            .find(|user| guard::bears(request.headers(), &user.token))
            .ok_or_else(guard::unauthorized)?;
        guard::refuse_foreign_origin(request.headers(), self.address)?;
        let here = || ROUTES.iter().filter(|(_, path, ..)| *path == request.uri().path());
        let Some(&(_, _, role, route)) = here().find(|(method, ..)| method == request.method())
        else {
            return Err(match here().map(|(method, ..)| method.as_str()).collect::<Vec<_>>() {
                methods if methods.is_empty() => {
                    Fault::new(StatusCode::NOT_FOUND, "there is nothing here; see GET /v1/status")
                }
                methods => Fault::wrong_method(&methods.join(", ")),
            });
        };
        if user.role < role {
            return Err(Fault::new(
                StatusCode::FORBIDDEN,
                format!("this needs the role {role}, and {} has the role {}", user.name, user.role),
            ));
        }
        Ok(reply::json(StatusCode::OK, &self.serve(route, request, user).await?))
    }

    async fn serve(
        &self,
        route: Route,
        request: Request,
        user: &AdminUser,
    ) -> Result<serde_json::Value, Fault> {
        let limiter = &self.gate.limiter;
        let operator = limiter.operator(&user.name);
        Ok(match route {
            Route::Status => json!(Status::of(&self.gate)),
            Route::Bans => {
                let query = query(&request)?;
                json!(
                    limiter.bans(query.after.as_deref(), query.limit.unwrap_or(USUAL_PAGE)).await?
                )
            }
            Route::Audit => {
                let query = query(&request)?;
                json!(
                    limiter
                        .audit(
                            query.trail,
                            query.after.as_deref(),
                            query.limit.unwrap_or(USUAL_PAGE)
                        )
                        .await?
                )
            }
            Route::Usage => {
                json!(limiter.usage(&CounterName::from(&body::<Counter>(request).await?)).await?)
            }
            Route::Reset => {
                let counter: Counter = body(request).await?;
                json!(operator.because(&counter.reason).reset(&(&counter).into()).await?)
            }
            Route::Ban => {
                let add: AddBans = body(request).await?;
                let length = add
                    .length
                    .as_deref()
                    .map(str::parse::<BanLength>)
                    .transpose()
                    .map_err(Fault::bad_request)?;
                let length = length.and_then(|length| length.0).map(|length| length.duration());
                json!({ "items": operator.because(&add.reason).ban(&add.subjects, length).await? })
            }
            Route::Unban => {
                let remove: RemoveBans = body(request).await?;
                json!({ "items": operator.because(&remove.reason).unban(&remove.subject).await? })
            }
        })
    }
}

impl Handler for Admin {
    async fn handle(&self, request: Request, _peer: IpAddr) -> Response {
        self.route(request).await.unwrap_or_else(Fault::into_json)
    }
}

fn query(request: &Request) -> Result<ListQuery, Fault> {
    serde_urlencoded::from_str(request.uri().query().unwrap_or(""))
        .map_err(|error| Fault::bad_request(format!("in the query: {error}")))
}

async fn body<T: DeserializeOwned>(request: Request) -> Result<T, Fault> {
    guard::parse(&guard::json_body(request).await?)
}
