//! The Lua scripts, each put together from its modules.

use std::sync::LazyLock;

use redis::{Cmd, Script};

/// A script, and the digest by which Redis knows it.
pub(super) struct Lua {
    source: &'static str,
    digest: String,
}

/// Joins a script and its modules. Redis has no `require`, so the script defines its own. Redis runs
/// the whole script for each call, so a module's code runs only once the call requires it.
macro_rules! script {
    ($main:literal requires $($module:literal),*) => {
        LazyLock::new(|| Lua::new(concat!(
            "local modules, require = {", $($module, " = false,",)* "}\n",
            "local function load(name)\n",
            $("if name == '", $module, "' then\n", include_str!(concat!("lua/", $module, ".lua")), "end\n",)*
            "error('the script does not include the module ' .. name) end\n",
            "function require(name)\n",
            "  local module = modules[name] if module then return module end\n",
            "  modules[name] = load(name) return modules[name]\n",
            "end\n",
            include_str!(concat!("lua/", $main, ".lua")),
        )))
    };
}

pub(super) static DECIDE: LazyLock<Lua> = script!("decide" requires
    "clock", "layout", "tally", "tokens", "one_charge", "shard", "buckets", "tally_corrections", "dated_ahead");
pub(super) static RESOLVE: LazyLock<Lua> = script!("resolve" requires "clock", "layout", "shard");
pub(super) static SWEEP: LazyLock<Lua> =
    script!("sweep" requires "clock", "layout", "shard", "buckets", "dated_ahead");
pub(super) static RECORDS: LazyLock<Lua> = script!("records" requires "clock", "layout", "shard");
pub(super) static TRAFFIC: LazyLock<Lua> =
    LazyLock::new(|| Lua::new(include_str!("lua/traffic.lua")));
pub(super) static NODES: LazyLock<Lua> = script!("nodes" requires "clock");

/// Does nothing. A call shows whether the server takes its keys together.
pub(super) static PROBE: LazyLock<Lua> = LazyLock::new(|| Lua::new("return 0"));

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
