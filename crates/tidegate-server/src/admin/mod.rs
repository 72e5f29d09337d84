//! The admin listener, and what a client of its API needs.

mod dashboard;
mod endpoint;
mod endpoints;
pub mod messages;
mod paging;
mod status;
pub mod token;

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use http::{HeaderMap, Method, StatusCode};
use tidegate::Policy;
use tidegate_core::policy::{AdminSettings, Role, Secret};
use tidegate_core::units::Size;

use crate::gate::Gate;
use crate::http_error::Fault;
use crate::listen::{Handler, Peer, Request};
use crate::reply::{self, Response};
use crate::{guard, metrics, probes};
pub use dashboard::link as dashboard_link;
use endpoint::Caller;
use endpoints::CALLS;
pub use endpoints::document;
use token::TokenError;

/// The largest request body that the admin API accepts. Bulk overrides and attrs need this much.
pub const MAX_BODY: Size = Size(16 << 20);

pub(crate) struct Admin {
    gate: Arc<Gate>,
    generated_token: Option<Secret>,
    address: SocketAddr,
}

impl Admin {
    pub(crate) fn new(
        gate: Arc<Gate>,
        policy: &Policy,
        settings: &AdminSettings,
        address: SocketAddr,
    ) -> Result<Self, TokenError> {
        let generated_token =
            settings.generates_token().then(|| token::read_or_generate(policy)).transpose()?;
        Ok(Self { gate, generated_token, address })
    }

    /// From the policy in force, so that a reload can revoke a token.
    fn user(&self, headers: &HeaderMap) -> Option<(String, Role)> {
        let policy = self.gate.limiter.policy();
        let settings = policy.admin.as_ref()?;
        let owner = settings
            .token
            .as_ref()
            .or(self.generated_token.as_ref())
            .map(|token| (AdminSettings::OWNER, token, Role::Admin));
        let mut users = owner
            .into_iter()
            .chain(settings.users.iter().map(|user| (user.name.as_str(), &user.token, user.role)));
        users
            .find(|(_, token, _)| guard::bears(headers, token))
            .map(|(name, _, role)| (name.into(), role))
    }

    async fn route(&self, request: Request, peer: IpAddr) -> Result<Response, Fault> {
        if let Some(response) =
            probes::answer(&self.gate, &request, peer).or_else(|| dashboard::answer(&request))
        {
            return Ok(response);
        }
        let (user, role) = self.user(request.headers()).ok_or_else(guard::unauthorized)?;
        if !guard::is_same_origin(request.headers()) {
            guard::refuse_foreign_origin(request.headers(), self.address)?;
        }
        if request.uri().path() == metrics::PATH {
            return Ok(metrics::answer(&self.gate));
        }
        if request.uri().path() == "/openapi.json" {
            return Ok(reply::json(StatusCode::OK, &document()));
        }
        let here = || CALLS.iter().filter(|call| call.path == request.uri().path());
        let Some(call) = here().find(|call| call.method == request.method()) else {
            return Err(match here().map(|call| call.method.as_str()).collect::<Vec<_>>() {
                methods if methods.is_empty() => {
                    Fault::new(StatusCode::NOT_FOUND, "there is nothing here; see GET /v1/status")
                }
                methods => Fault::wrong_method(&methods.join(", ")),
            });
        };
        if role < call.role {
            return Err(Fault::new(
                StatusCode::FORBIDDEN,
                format!("this needs the role {}, and {user} has the role {role}", call.role),
            ));
        }
        let query = request.uri().query().unwrap_or_default().to_owned();
        let body = if request.method() == Method::GET {
            Default::default()
        } else {
            guard::json_body(request, MAX_BODY).await?
        };
        call.answer(Caller { gate: self.gate.clone(), user, role, query, body }).await
    }
}

impl Handler for Admin {
    async fn handle(&self, request: Request, peer: &Peer) -> Response {
        self.route(request, peer.address).await.unwrap_or_else(Fault::into_json)
    }
}
