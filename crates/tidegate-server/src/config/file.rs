//! Loads a whole policy file: the policy, and the server's tables.

use std::path::Path;

use schemars::Schema;
use tidegate::{Policy, PolicyError, SystemEnvironment};
use tidegate_core::config::{Document, compile_policy, read_policy_file, schema};

use super::settings::ServerSettings;

/// Everything that a policy file says.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Config {
    /// The rules, the clients and the store.
    pub policy: Policy,
    /// The listeners, the webhook and the shutdown.
    pub server: ServerSettings,
}

impl Config {
    /// Reads a policy file. Relative paths in it start from its folder.
    pub fn load(file: &Path) -> Result<Self, PolicyError> {
        Self::load_tables(file, |_| true)
    }

    /// Reads only those top-level tables of a policy file whose names pass `is_wanted`. Mistakes
    /// and unset variables in the other tables are no error.
    pub fn load_tables(file: &Path, is_wanted: impl Fn(&str) -> bool) -> Result<Self, PolicyError> {
        let text = read_policy_file(file, &SystemEnvironment)?;
        Self::from_document(&Document::parse(&text, Some(file), &SystemEnvironment, is_wanted)?)
    }

    /// Reads the text of a policy file. Relative paths in it start from the working folder.
    pub fn parse(text: &str) -> Result<Self, PolicyError> {
        Self::from_document(&Document::parse(text, None, &SystemEnvironment, |_| true)?)
    }

    /// Returns the JSON Schema of a policy file, for editors.
    pub fn schema() -> Schema {
        schema::<ServerSettings>()
    }

    fn from_document(document: &Document<'_>) -> Result<Self, PolicyError> {
        let server: ServerSettings = document.deserialize()?;
        let policy = compile_policy(document)?;
        let server =
            server.checked(document, &policy.clients).map_err(|error| document.locate(error))?;
        Ok(Self { policy, server })
    }
}
