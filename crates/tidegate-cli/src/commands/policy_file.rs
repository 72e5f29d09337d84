//! The policy file that a command works with.

use std::path::{Path, PathBuf};

use tidegate::PolicyError;
use tidegate_server::config::Config;

const DEFAULT_FILE: &str = "tidegate.toml";

/// The file that `-c` names, or else `tidegate.toml` in the current folder.
pub(crate) struct PolicyFile(Option<PathBuf>);

impl PolicyFile {
    pub(super) fn new(named: Option<PathBuf>) -> Self {
        Self(named)
    }

    /// Returns whether the user named the file with `-c`.
    pub(super) fn is_named(&self) -> bool {
        self.0.is_some()
    }

    /// Returns whether the user named no file and the default file does not exist.
    pub(super) fn is_absent(&self) -> bool {
        !self.is_named() && !self.path().exists()
    }

    pub(super) fn path(&self) -> &Path {
        self.0.as_deref().unwrap_or(Path::new(DEFAULT_FILE))
    }

    pub(super) fn load(&self) -> Result<Config, PolicyError> {
        if self.is_absent() {
            let advice =
                "there is no such file here: write one with `tidegate init`, or name one with -c";
            return Err(PolicyError::new(Some(self.path()), advice));
        }
        Config::load(self.path())
    }
}
