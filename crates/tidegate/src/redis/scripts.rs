//! The Lua scripts, each put together from its modules.

use std::sync::LazyLock;

use redis::Script;

/// Redis has no `require`, so a script brings its own.
macro_rules! script {
    ($main:literal requires $($module:literal),*) => {
        LazyLock::new(|| Script::new(concat!(
            "local modules = {} local function require(name) return modules[name] end\n",
            $("modules.", $module, " = (function()\n", include_str!(concat!("lua/", $module, ".lua")), "end)()\n",)*
            include_str!(concat!("lua/", $main, ".lua")),
        )))
    };
}

pub(super) static DECIDE: LazyLock<Script> = script!("decide" requires "shard", "tally", "tokens");
pub(super) static SWEEP: LazyLock<Script> = script!("sweep" requires "shard", "tally");
pub(super) static LEDGER: LazyLock<Script> = script!("ledger" requires "shard");
pub(super) static NODES: LazyLock<Script> = script!("nodes" requires "shard");
