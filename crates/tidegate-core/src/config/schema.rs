//! The JSON Schema of a policy file, for editors. It knows the keys and their shapes; only the
//! loader knows their values.

use std::borrow::Cow;

use schemars::generate::SchemaSettings;
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};

use super::address_list::AddressList;
use super::failure_table::{ResponseEntry, ResponseTable};
use super::policy_file::PolicyTables;
use super::rule_table::RuleTable;
use super::values::List;

/// A Tidegate policy.
#[derive(JsonSchema)]
#[schemars(rename = "PolicyFile", deny_unknown_fields)]
#[expect(dead_code, reason = "only the schema of this type is used")]
struct PolicyFile<T> {
    #[schemars(flatten)]
    policy: PolicyTables,
    #[schemars(flatten)]
    server: T,
    #[schemars(flatten)]
    rules: Rules,
}

#[derive(JsonSchema)]
#[expect(dead_code, reason = "only the schema of this type is used")]
struct Rules {
    #[schemars(default, with = "List<RuleTable>")]
    rule: Vec<RuleTable>,
}

/// Returns the JSON Schema of a policy file, in the draft that TOML editors read. `ServerTables` is
/// the struct whose fields are the [server's tables](super::SERVER_TABLES).
pub fn schema<ServerTables: JsonSchema>() -> Schema {
    SchemaSettings::draft07().into_generator().into_root_schema_for::<PolicyFile<ServerTables>>()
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
        json_schema!({ "anyOf": [ResponseTable::json_schema(generator), { "const": true }] })
    }
}
