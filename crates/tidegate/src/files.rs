//! Policies from the file system and the environment.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use tidegate_core::config;
use tidegate_core::config::{Environment, MAX_FILE, PolicyError};
use tidegate_core::policy::Policy;

/// Reads a policy file. Paths in it start from its folder. The server's tables, such as `[proxy]`,
/// are ignored.
pub fn load_policy(file: impl AsRef<Path>) -> Result<Policy, PolicyError> {
    let file = file.as_ref();
    let text = config::read_policy_file(file, &SystemEnvironment)?;
    config::parse_policy(&text, Some(file), &SystemEnvironment)
}

/// Reads a policy from its text. Paths in it start from the working folder.
pub fn parse_policy(text: &str) -> Result<Policy, PolicyError> {
    config::parse_policy(text, None, &SystemEnvironment)
}

/// The process's environment variables and file system, as a policy file refers to them.
#[derive(Clone, Copy, Debug)]
pub struct SystemEnvironment;

impl Environment for SystemEnvironment {
    fn var(&self, name: &str) -> Option<String> {
        std::env::var(name).ok()
    }

    fn read(&self, path: &Path) -> io::Result<String> {
        let text = io::read_to_string(File::open(path)?.take(MAX_FILE.0 as u64 + 1))?;
        if text.len() > MAX_FILE.0 {
            return Err(io::Error::other(format!("it is larger than {MAX_FILE}")));
        }
        Ok(text)
    }
}
