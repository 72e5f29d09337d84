//! One endpoint of the admin API. Its input and output types determine both how it is parsed and
//! how the OpenAPI document describes it.

use std::sync::Arc;

use bytes::Bytes;
use http::{Method, StatusCode};
use schemars::JsonSchema;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tidegate::{Limiter, Operator};
use tokio::runtime::Handle;

use crate::config::Role;
use crate::gate::Gate;
use crate::http_error::HttpError;
use crate::json;
use crate::openapi::Document;
use crate::reply::{self, Response};

type BlockingHandler = dyn Fn(&Caller) -> Result<Response, HttpError> + Send + Sync;

/// A method and a path, with the function that handles them.
pub(super) struct Endpoint {
    pub method: Method,
    pub path: &'static str,
    /// The lowest role that may call the endpoint.
    pub role: Role,
    summary: &'static str,
    /// Parses the input, and runs the handler on the current thread until it finishes.
    handle: Box<BlockingHandler>,
    describe: fn(&mut Document, &Method) -> Value,
}

/// An authorized user, and the request that they sent.
pub(super) struct Caller {
    pub gate: Arc<Gate>,
    pub user: String,
    pub role: Role,
    pub query: String,
    pub body: Bytes,
}

impl Endpoint {
    /// Creates an endpoint. A `GET` takes its input from the query, and any other method from the
    /// body.
    pub(super) fn new<In: DeserializeOwned + JsonSchema, Out: Serialize + JsonSchema>(
        (method, path, role): (Method, &'static str, Role),
        summary: &'static str,
        handler: impl AsyncFn(&Caller, In) -> Result<Out, HttpError> + Send + Sync + 'static,
    ) -> Self {
        let is_get = method == Method::GET;
        let handle = move |caller: &Caller| {
            let input = if is_get {
                serde_urlencoded::from_str(&caller.query)
                    .map_err(|error| HttpError::bad_request(format!("in the query: {error}")))?
            } else {
                json::parse(&caller.body)?
            };
            Ok(reply::json(StatusCode::OK, &Handle::current().block_on(handler(caller, input))?))
        };
        let describe = |document: &mut Document, method: &Method| {
            let done = [(200, document.reply::<Out>("Done."))];
            if *method == Method::GET {
                json!({ "parameters": document.query::<In>(), "responses": document.responses(done) })
            } else {
                json!({ "requestBody": document.body::<In>(), "responses": document.responses(done) })
            }
        };
        Self { method, path, role, summary, handle: Box::new(handle), describe }
    }

    /// Handles a call on the blocking pool, so that a bulk change or a long list does not stall the
    /// threads that serve requests.
    pub(super) async fn handle(&'static self, caller: Caller) -> Result<Response, HttpError> {
        tokio::task::spawn_blocking(move || (self.handle)(&caller))
            .await
            .map_err(|_| HttpError::stopping())?
    }

    /// Adds this endpoint to an OpenAPI document.
    pub(super) fn describe(&self, document: &mut Document) {
        let mut operation = (self.describe)(document, &self.method);
        operation["summary"] = self.summary.into();
        operation["description"] = format!("It needs the role {}.", self.role).into();
        document.add(&self.method, self.path, operation);
    }
}

impl Caller {
    pub(super) fn limiter(&self) -> &Limiter {
        &self.gate.limiter
    }

    /// Returns an operator whose changes are audited under this user's name, with `reason`.
    pub(super) fn operator<'c>(&'c self, reason: &'c str) -> Operator<'c> {
        self.limiter().operator(&self.user).because(reason)
    }
}
