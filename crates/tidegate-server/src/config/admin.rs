//! The `[admin]` table, and its users.

use std::fmt;
use std::str::FromStr;

use schemars::JsonSchema;
use serde::Deserialize;
use tidegate_core::config::{At, ConfigError, List, ValueError, choose, one_or_many};
use tidegate_core::from_text::deserialize_from_str;
use tidegate_core::policy::Secret;

use super::address::{Listen, loopback};

/// The `[admin]` table.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "an [admin] table")]
#[non_exhaustive]
pub struct AdminSettings {
    /// Where it listens.
    #[serde(default = "loopback::<8082>")]
    pub listen: Listen,
    /// The token of the user named `admin`.
    pub token: Option<Secret>,
    /// Further users.
    #[serde(default, rename = "user", deserialize_with = "one_or_many")]
    #[schemars(with = "List<AdminUser>")]
    pub users: Vec<AdminUser>,
}

/// An `[[admin.user]]` table.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "an [[admin.user]] table")]
pub struct AdminUser {
    /// What the audit trail calls them.
    pub name: String,
    /// Their bearer token.
    pub token: Secret,
    /// What they may do.
    pub role: Role,
}

/// What a user of the admin API may do. Each role includes the ones before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Role {
    /// Can read everything, and change nothing.
    Viewer,
    /// Can also lift bans and reset counts.
    Support,
    /// Can do anything.
    Admin,
}

const ROLES: [(&str, Role); 3] =
    [("viewer", Role::Viewer), ("support", Role::Support), ("admin", Role::Admin)];

deserialize_from_str!(Role: "\"viewer\", \"support\" or \"admin\"");

impl AdminSettings {
    /// The name of the user who has the table's own `token`.
    pub const OWNER: &str = "admin";

    /// Returns whether the gate generates a token, and keeps it in the state folder.
    pub fn generates_token(&self) -> bool {
        self.token.is_none() && self.listen.0.ip().is_loopback()
    }

    pub(super) fn checked(self) -> Result<Self, ConfigError> {
        if self.token.is_none() && self.users.is_empty() && !self.generates_token() {
            return Err("beyond loopback, the admin listener needs a `token` or an [[admin.user]]")
                .at("listen");
        }
        for (index, user) in self.users.iter().enumerate() {
            let earlier = &self.users[..index];
            if !(1..=64).contains(&user.name.len()) || user.name.contains(char::is_control) {
                return Err("a user's name is 1 to 64 printable characters")
                    .at("name")
                    .at(index)
                    .at("user");
            }
            let is_owner = user.name.eq_ignore_ascii_case(Self::OWNER)
                || self.token.as_ref() == Some(&user.token);
            if is_owner
                || earlier.iter().any(|other| other.name == user.name || other.token == user.token)
            {
                let message = "each user needs their own name and token, and `admin` is the name that goes with `token`";
                return Err(message).at("name").at(index).at("user");
            }
        }
        Ok(self)
    }
}

impl FromStr for Role {
    type Err = ValueError;

    fn from_str(text: &str) -> Result<Self, ValueError> {
        choose("a role", text, &ROLES)
    }
}

impl fmt::Display for Role {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(ROLES[*self as usize].0)
    }
}
