//! The admin listener, and what a client of its API needs.

mod dashboard;
mod endpoint;
mod endpoints;
pub mod messages;
mod paging;
mod router;
mod status;
pub mod token;

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use http::{HeaderMap, Method, StatusCode};
use tidegate::Policy;
use tidegate_core::policy::Secret;
use tidegate_core::units::Size;

use crate::config::{AdminSettings, Role};
use crate::gate::Gate;
use crate::http_error::HttpError;
use crate::listen::{Handler, Peer, Request};
use crate::reply::{self, Response};
use crate::{guard, json, metrics, probes};
pub use dashboard::link as dashboard_link;
use endpoint::Caller;
pub use endpoints::document;
use router::{Route, Router};
use token::TokenError;

/// The largest request body that the admin API accepts. Bulk overrides and attrs need this much.
pub const MAX_BODY: Size = Size(16 << 20);

/// The handler of the admin listener.
pub(crate) struct Admin {
    gate: Arc<Gate>,
    generated_token: Option<Secret>,
    address: SocketAddr,
    router: Router,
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
        Ok(Self { gate, generated_token, address, router: Router::new() })
    }

    /// Returns the name and the role of the user whose token is in `headers`. It reads the current
    /// policy, so that a reload can revoke a token.
    fn authenticate(&self, headers: &HeaderMap) -> Option<(String, Role)> {
        let server = self.gate.settings.load();
        let settings = server.admin.as_ref()?;
        let owner = settings
            .token
            .as_ref()
            .or(self.generated_token.as_ref())
            .map(|token| (AdminSettings::OWNER, token, Role::Admin));
        let mut users = owner
            .into_iter()
            .chain(settings.users.iter().map(|user| (user.name.as_str(), &user.token, user.role)));
        users
            .find(|(_, token, _)| guard::has_bearer_token(headers, token))
            .map(|(name, _, role)| (name.into(), role))
    }

    async fn route(&self, request: Request, peer: IpAddr) -> Result<Response, HttpError> {
        if let Some(response) =
            probes::respond(&self.gate, &request, peer).or_else(|| dashboard::respond(&request))
        {
            return Ok(response);
        }
        let (user, role) = self.authenticate(request.headers()).ok_or_else(guard::unauthorized)?;
        if !guard::is_same_origin(request.headers()) {
            guard::refuse_foreign_origin(request.headers(), self.address)?;
        }
        let endpoint = match self.router.find(request.method(), request.uri().path())? {
            Route::Metrics => return Ok(metrics::respond(&self.gate)),
            Route::OpenApi => return Ok(reply::json(StatusCode::OK, &document())),
            Route::Endpoint(endpoint) => endpoint,
        };
        if role < endpoint.role {
            return Err(HttpError::new(
                StatusCode::FORBIDDEN,
                format!("this needs the role {}, and {user} has the role {role}", endpoint.role),
            ));
        }
        let query = request.uri().query().unwrap_or_default().to_owned();
        let body = if request.method() == Method::GET {
            Default::default()
        } else {
            json::read_body(request, MAX_BODY).await?
        };
        endpoint.handle(Caller { gate: self.gate.clone(), user, role, query, body }).await
    }
}

impl Handler for Admin {
    async fn handle(&self, request: Request, peer: &Peer) -> Response {
        self.route(request, peer.address).await.unwrap_or_else(HttpError::into_json)
    }
}
