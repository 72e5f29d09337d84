//! OpenAPI documents, made from the types that the listeners read and write.

use http::Method;
use schemars::generate::SchemaSettings;
use schemars::{JsonSchema, SchemaGenerator};
use serde_json::{Map, Value, json};

use crate::probes::{Alive, Ready};
use crate::reply::{ErrorReply, JSON};

/// An OpenAPI document that is being built.
pub(crate) struct Document {
    paths: Map<String, Value>,
    inputs: SchemaGenerator,
    outputs: SchemaGenerator,
}

impl Document {
    /// Creates a document that already describes `/healthz` and `/readyz`.
    pub(crate) fn new() -> Self {
        let settings = || {
            SchemaSettings::draft2020_12()
                .with(|settings| settings.definitions_path = "/components/schemas".into())
        };
        let mut document = Self {
            paths: Map::new(),
            inputs: settings().for_deserialize().into_generator(),
            outputs: settings().for_serialize().into_generator(),
        };
        let alive = json!({ "200": document.reply::<Alive>("The process runs.") });
        let ready = json!({ "200": document.reply::<Ready>("It serves."), "503": document.reply::<Ready>("It is draining.") });
        for (path, summary, responses) in [
            ("/healthz", "Whether the gate is alive", alive),
            ("/readyz", "Whether to send it requests", ready),
        ] {
            document.add(
                &Method::GET,
                path,
                json!({ "summary": summary, "security": [], "responses": responses }),
            );
        }
        document
    }

    pub(crate) fn add(&mut self, method: &Method, path: &str, mut operation: Value) {
        let method = method.as_str().to_lowercase();
        operation["operationId"] =
            format!("{method}{}", path.replace("/v1", "").replace(['/', '-'], "_")).into();
        self.paths.entry(path).or_insert(json!({}))[method] = operation;
    }

    /// Returns the description of a JSON request body of type `T`.
    pub(crate) fn body<T: JsonSchema>(&mut self) -> Value {
        json!({ "required": true, "content": { JSON: { "schema": self.inputs.subschema_for::<T>() } } })
    }

    /// Returns the description of a query with one parameter for each field of `T`.
    pub(crate) fn query<T: JsonSchema>(&mut self) -> Value {
        let schema = T::json_schema(&mut self.inputs);
        let fields =
            schema.get("properties").and_then(Value::as_object).cloned().unwrap_or_default();
        let parameters = fields.into_iter().map(|(name, mut schema)| {
            // A query leaves a value out instead of writing null.
            if let Some(kind) = schema.pointer("/type/0").cloned() {
                schema["type"] = kind;
            }
            if let Some(fields) = schema.as_object_mut() {
                fields.retain(|_, value| !value.is_null());
            }
            json!({ "name": name, "in": "query", "schema": schema })
        });
        parameters.collect()
    }

    /// Returns the description of a JSON response of type `T`.
    pub(crate) fn reply<T: JsonSchema>(&mut self, description: &str) -> Value {
        json!({ "description": description, "content": { JSON: { "schema": self.outputs.subschema_for::<T>() } } })
    }

    /// Returns an endpoint's `own` responses together with the errors that any call may get.
    pub(crate) fn responses(&mut self, own: impl IntoIterator<Item = (u16, Value)>) -> Value {
        let errors = [
            (400, "The call is malformed."),
            (401, "The token is missing or wrong."),
            (403, "The caller may not do this."),
            (404, "There is no such thing."),
            (413, "The body is too large."),
            (415, "The body is not plain JSON."),
            (503, "The store cannot be used."),
        ];
        let errors =
            errors.map(|(status, description)| (status, self.reply::<ErrorReply>(description)));
        let mut responses: Map<_, _> = errors
            .into_iter()
            .chain(own)
            .map(|(status, reply)| (status.to_string(), reply))
            .collect();
        responses.sort_keys();
        responses.into()
    }

    pub(crate) fn finish(mut self, title: &str, port: u16, security: Value) -> Value {
        let mut schemas = self.outputs.take_definitions(true);
        schemas.extend(self.inputs.take_definitions(true));
        json!({
            "openapi": "3.1.0",
            "info": { "title": title, "version": env!("CARGO_PKG_VERSION") },
            "servers": [{ "url": format!("http://127.0.0.1:{port}") }],
            "security": security,
            "paths": self.paths,
            "components": { "schemas": schemas, "securitySchemes": { "token": { "type": "http", "scheme": "bearer" } } },
        })
    }
}
