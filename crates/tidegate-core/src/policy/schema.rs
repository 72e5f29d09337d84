//! The JSON Schema of a policy file, for editors. It knows the keys and their shapes; only the
//! loader knows their values.

use std::borrow::Cow;

use schemars::generate::SchemaSettings;
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};

use super::failure_table::{ResponseEntry, SignTable};
use super::values::{AddressList, List};
use super::{Policy, PolicyFile};

impl Policy {
    /// The JSON Schema of its file, in the draft that TOML editors read.
    pub fn schema() -> Schema {
        SchemaSettings::draft07().into_generator().into_root_schema_for::<PolicyFile>()
    }
}

impl<T: JsonSchema> JsonSchema for List<T> {
    fn schema_name() -> Cow<'static, str> {
        format!("ListOf{}", T::schema_name()).into()
    }

    fn inline_schema() -> bool {
        true
    }

    fn json_schema(generator: &mut SchemaGenerator) -> Schema {
        json_schema!({ "anyOf": [generator.subschema_for::<Vec<T>>(), generator.subschema_for::<T>()] })
    }
}

impl JsonSchema for AddressList {
    fn schema_name() -> Cow<'static, str> {
        "Addresses".into()
    }

    fn json_schema(generator: &mut SchemaGenerator) -> Schema {
        List::<String>::json_schema(generator)
    }
}

impl JsonSchema for ResponseEntry {
    fn schema_name() -> Cow<'static, str> {
        "Responses".into()
    }

    fn json_schema(generator: &mut SchemaGenerator) -> Schema {
        json_schema!({ "anyOf": [SignTable::json_schema(generator), { "const": true }] })
    }
}
