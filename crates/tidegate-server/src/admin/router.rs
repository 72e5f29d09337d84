//! Finds the route for an authenticated request to the admin listener.

use std::collections::BTreeMap;

use http::{Method, StatusCode};

use super::endpoint::Endpoint;
use super::endpoints::ENDPOINTS;
use crate::http_error::HttpError;
use crate::metrics;

/// What a request asks for.
#[derive(Clone, Copy)]
pub(super) enum Route {
    Metrics,
    OpenApi,
    Endpoint(&'static Endpoint),
}

/// What is served at one path.
enum Resource {
    AnyMethod(Route),
    ByMethod(Vec<&'static Endpoint>),
}

/// The paths of the admin listener that need a token.
pub(super) struct Router(matchit::Router<Resource>);

impl Router {
    pub(super) fn new() -> Self {
        let mut by_path = BTreeMap::<_, Vec<_>>::new();
        for endpoint in ENDPOINTS.iter() {
            by_path.entry(endpoint.path).or_default().push(endpoint);
        }
        let mut router = matchit::Router::new();
        let mut add =
            |path: &str, resource| router.insert(path, resource).expect("the paths are distinct");
        add(metrics::PATH, Resource::AnyMethod(Route::Metrics));
        add("/openapi.json", Resource::AnyMethod(Route::OpenApi));
        for (path, endpoints) in by_path {
            add(path, Resource::ByMethod(endpoints));
        }
        Self(router)
    }

    /// Returns the route for a request, or else a 404 or a 405 error.
    pub(super) fn find(&self, method: &Method, path: &str) -> Result<Route, HttpError> {
        let found = self.0.at(path).map_err(|_| {
            HttpError::new(StatusCode::NOT_FOUND, "there is nothing here; see GET /v1/status")
        })?;
        let endpoints = match found.value {
            Resource::AnyMethod(route) => return Ok(*route),
            Resource::ByMethod(endpoints) => endpoints,
        };
        if let Some(endpoint) = endpoints.iter().find(|endpoint| endpoint.method == method) {
            return Ok(Route::Endpoint(endpoint));
        }
        let allowed: Vec<&str> =
            endpoints.iter().map(|endpoint| endpoint.method.as_str()).collect();
        Err(HttpError::wrong_method(&allowed.join(", ")))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_endpoint_is_found_by_its_method_and_path() {
        let router = Router::new();
        for endpoint in ENDPOINTS.iter() {
            let route = router.find(&endpoint.method, endpoint.path).unwrap();
            assert!(matches!(route, Route::Endpoint(found) if std::ptr::eq(found, endpoint)));
        }
    }

    #[test]
    fn a_wrong_method_gets_the_allowed_ones_and_a_path_must_match_exactly() {
        let router = Router::new();
        let error = router.find(&Method::DELETE, "/v1/bans").err().unwrap();
        assert_eq!(error.status, StatusCode::METHOD_NOT_ALLOWED);
        assert_eq!(error.allow.unwrap(), "GET, POST");
        for path in ["", "*", "/v1", "/v1/bans/", "/v1/ban", "/V1/bans", "//v1/bans"] {
            let error = router.find(&Method::GET, path).err().unwrap();
            assert_eq!(error.status, StatusCode::NOT_FOUND, "{path}");
        }
    }
}
