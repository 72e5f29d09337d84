//! One call of the admin API. Its types give both its parsing and its part of the OpenAPI document.

use std::sync::Arc;

use bytes::Bytes;
use http::{Method, StatusCode};
use schemars::JsonSchema;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tidegate::{Limiter, Operator};
use tidegate_core::policy::Role;
use tokio::runtime::Handle;

use crate::gate::Gate;
use crate::guard;
use crate::http_error::Fault;
use crate::openapi::Document;
use crate::reply::{self, Response};

type Answer = dyn Fn(&Caller) -> Result<Response, Fault> + Send + Sync;

pub(super) struct Call {
    pub method: Method,
    pub path: &'static str,
    pub role: Role,
    summary: &'static str,
    /// It blocks.
    answer: Box<Answer>,
    describe: fn(&mut Document, &Method) -> Value,
}

/// A user who may make the call, and what they sent.
pub(super) struct Caller {
    pub gate: Arc<Gate>,
    pub user: String,
    pub role: Role,
    pub query: String,
    pub body: Bytes,
}

impl Call {
    /// The input of a `GET` is its query, and that of any other call its body.
    pub(super) fn new<In: DeserializeOwned + JsonSchema, Out: Serialize + JsonSchema>(
        (method, path, role): (Method, &'static str, Role),
        summary: &'static str,
        work: impl AsyncFn(&Caller, In) -> Result<Out, Fault> + Send + Sync + 'static,
    ) -> Self {
        let is_get = method == Method::GET;
        let answer = move |caller: &Caller| {
            let input = match is_get {
                true => serde_urlencoded::from_str(&caller.query)
                    .map_err(|error| Fault::bad_request(format!("in the query: {error}")))?,
                false => guard::parse(&caller.body)?,
            };
            Ok(reply::json(StatusCode::OK, &Handle::current().block_on(work(caller, input))?))
        };
        let describe = |document: &mut Document, method: &Method| {
            let done = [(200, document.reply::<Out>("Done."))];
            match *method == Method::GET {
                true => {
                    json!({ "parameters": document.query::<In>(), "responses": document.responses(done) })
                }
                false => {
                    json!({ "requestBody": document.body::<In>(), "responses": document.responses(done) })
                }
            }
        };
        Self { method, path, role, summary, answer: Box::new(answer), describe }
    }

    /// A bulk change or a long list must not hold up the threads that serve requests.
    pub(super) async fn answer(&'static self, caller: Caller) -> Result<Response, Fault> {
        tokio::task::spawn_blocking(move || (self.answer)(&caller))
            .await
            .map_err(|_| Fault::stopping())?
    }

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

    pub(super) fn because<'c>(&'c self, reason: &'c str) -> Operator<'c> {
        self.limiter().operator(&self.user).because(reason)
    }
}
