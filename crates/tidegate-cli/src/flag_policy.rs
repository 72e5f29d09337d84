//! Builds a policy from command-line flags, for `serve` without a file and for the demo.

use anyhow::anyhow;
use tidegate_server::config::Config;

pub(crate) const DEFAULT_LISTEN: &str = "127.0.0.1:8080";

/// Returns a policy with one proxy, followed by the TOML in `rest`. It goes through the same
/// parser and checks as a policy file.
pub(crate) fn proxy_policy(
    listen: &str,
    upstream: &str,
    store: &str,
    prefix: &str,
    rest: &str,
) -> anyhow::Result<Config> {
    let [listen, upstream, store, prefix] = [listen, upstream, store, prefix].map(quoted);
    let text = format!(
        "proxy = {{ listen = {listen}, upstream = {upstream} }}\nstore = {{ url = {store}, prefix = {prefix} }}\n{rest}"
    );
    Config::parse(&text).map_err(|error| anyhow!(error.message().replace("`prefix`", "--prefix")))
}

/// Quotes `text` as a TOML string, which has the same escapes as a JSON string. `${` is escaped
/// too, since the shell has already expanded any variables.
pub(crate) fn quoted(text: &str) -> String {
    serde_json::Value::from(text.replace("${", "$${")).to_string()
}
