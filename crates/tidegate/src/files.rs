//! Policies from the file system and the environment.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use tidegate_core::policy::{Environment, MAX_FILE, Policy, PolicyError};

/// Reads a policy file. Paths in it start from its folder.
pub fn load_policy(file: impl AsRef<Path>) -> Result<Policy, PolicyError> {
    load_some(file.as_ref(), |_| true)
}

/// The same, as if the file had only the `wanted` tables.
#[doc(hidden)]
pub fn load_some(file: &Path, wanted: impl Fn(&str) -> bool) -> Result<Policy, PolicyError> {
    let text = System.read(file);
    let text = text.map_err(|error| {
        PolicyError::new(Some(file), format!("cannot read the policy: {error}"))
    })?;
    Policy::parse_some(&text, Some(file), &System, wanted)
}

/// Reads a policy from its text. Paths in it start from the working folder.
pub fn parse_policy(text: &str) -> Result<Policy, PolicyError> {
    Policy::parse(text, None, &System)
}

struct System;

impl Environment for System {
    fn var(&self, name: &str) -> Option<String> {
        std::env::var(name).ok()
    }

    fn read(&self, path: &Path) -> io::Result<String> {
        let text = io::read_to_string(File::open(path)?.take(MAX_FILE.0 as u64 + 1))?;
        match text.len() > MAX_FILE.0 {
            true => Err(io::Error::other(format!("it is larger than {MAX_FILE}"))),
            false => Ok(text),
        }
    }
}
