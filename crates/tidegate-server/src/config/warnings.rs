//! Warnings about rules that read what the proxy cannot give them.

use tidegate_core::config::warnings_with;
use tidegate_core::policy::{Need, Policy, Rule};
use tidegate_core::request::forwarding::is_forwarding_header;

use super::settings::ServerSettings;

/// Returns what is valid in a policy file but probably not meant, each with its remedy.
pub fn warnings(policy: &Policy, server: &ServerSettings) -> Vec<String> {
    let has_proxy = server.proxy.is_some();
    let removes_forwarding_headers = has_proxy && policy.clients.trusted_proxies.is_empty();
    let has_no_attrs = has_proxy && server.admin.is_none();
    warnings_with(
        policy,
        |rule| forwarding_header_warning(rule).filter(|_| removes_forwarding_headers),
        |rule| attr_warning(rule).filter(|_| has_no_attrs),
    )
}

fn forwarding_header_warning(rule: &Rule) -> Option<String> {
    let header = rule.needs().into_iter().find_map(|need| match need {
        Need::Header(name) if is_forwarding_header(&name) => Some(name),
        _ => None,
    })?;
    Some(format!(
        "reads the header {header}, which the proxy removes unless a trusted proxy sent it: set \
         clients.trusted_proxies"
    ))
}

fn attr_warning(rule: &Rule) -> Option<String> {
    let reads_attr = rule.needs().iter().any(|need| matches!(need, Need::Attr(_)));
    reads_attr.then(|| {
        "reads an attr, which the proxy has only from `tidegate attr`: add an [admin] table".into()
    })
}
