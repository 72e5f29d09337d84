//! Text that must stay out of logs and error messages.

use std::fmt;
use std::str::FromStr;

/// A token or a password. It has no `Display`, and its `Debug` output hides it.
#[derive(Clone, PartialEq, Eq)]
pub struct Secret(String);

/// A token or password is empty or blank. Give one, or leave its key out.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("this must not be empty")]
pub struct EmptySecret;

impl Secret {
    /// Returns the secret text.
    pub fn reveal(&self) -> &str {
        &self.0
    }
}

impl FromStr for Secret {
    type Err = EmptySecret;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let text = text.trim();
        if text.is_empty() { Err(EmptySecret) } else { Ok(Self(text.into())) }
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Secret(..)")
    }
}
