//! The Lua scripts, each put together from its modules.

use std::sync::LazyLock;

use redis::{Cmd, Script};

/// A script, and the digest by which Redis knows it.
pub(super) struct Lua {
    source: &'static str,
    digest: String,
}

/// Joins a script and its modules. Redis has no `require`, so the script defines its own.
macro_rules! script {
    ($main:literal requires $($module:literal),*) => {
        LazyLock::new(|| Lua::new(concat!(
            "local modules = {} local function require(name) return modules[name] end\n",
            $("modules.", $module, " = (function()\n", include_str!(concat!("lua/", $module, ".lua")), "end)()\n",)*
            include_str!(concat!("lua/", $main, ".lua")),
        )))
    };
}

pub(super) static DECIDE: LazyLock<Lua> = script!("decide" requires "shard", "tally", "tokens");
pub(super) static SWEEP: LazyLock<Lua> = script!("sweep" requires "shard", "tally");
pub(super) static RECORDS: LazyLock<Lua> = script!("records" requires "shard");
pub(super) static TRAFFIC: LazyLock<Lua> =
    LazyLock::new(|| Lua::new(include_str!("lua/traffic.lua")));
pub(super) static NODES: LazyLock<Lua> = script!("nodes" requires "shard");

impl Lua {
    fn new(source: &'static str) -> Self {
        Self { source, digest: Script::new(source).get_hash().into() }
    }

    /// Returns a call with these keys, to which the arguments are still to be added.
    pub(super) fn call(&self, keys: &[&str]) -> Cmd {
        let mut call = redis::cmd("EVALSHA");
        call.arg(&self.digest).arg(keys.len()).arg(keys);
        call
    }

    /// Returns the command that gives the script to a server.
    pub(super) fn load(&self) -> Cmd {
        let mut load = redis::cmd("SCRIPT");
        load.arg("LOAD").arg(self.source);
        load
    }
}
