//! Divides the process's file descriptors and memory among its listeners.

use tidegate_core::units::Size;

use crate::config::ServerSettings;

/// The fewest descriptors that are kept for Redis, the state folder, the logs and the webhook.
const MIN_RESERVED_FILES: usize = 48;
/// The memory of the decision API, and that of Envoy's service.
const DECISION_MEMORY: Size = Size(256 << 20);
/// The memory of the admin API, and that of the metrics listener.
const OPERATOR_MEMORY: Size = Size(64 << 20);

/// How much one listener may use.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Limits {
    /// Clients' connections. A WebSocket counts twice, since it keeps a socket to the site.
    pub connections: usize,
    /// Sockets to the site that carry requests.
    pub upstream_sockets: usize,
    pub memory: Size,
    /// What to tell an operator whose ordinary traffic needs more memory.
    pub memory_remedy: &'static str,
}

/// The limits of each kind of listener. Together they stay within the limit on open files, so no
/// listener can take another's descriptors.
#[derive(Debug)]
pub(crate) struct ListenerLimits {
    pub proxy: Limits,
    /// For the decision API, and again for Envoy's service.
    pub decisions: Limits,
    /// For the admin API, and again for the metrics listener.
    pub operators: Limits,
}

impl ListenerLimits {
    /// Divides this process's limit on open files among the listeners of `server`.
    pub(crate) fn of_process(server: &ServerSettings) -> Self {
        let open_files = rlimit::Resource::NOFILE.get_soft().unwrap_or(u64::MAX);
        Self::new(open_files.min(u32::MAX.into()) as usize, server)
    }

    fn new(open_files: usize, server: &ServerSettings) -> Self {
        let operator_listeners =
            usize::from(server.admin.is_some()) + usize::from(server.metrics.is_some());
        let decision_listeners =
            usize::from(server.api.is_some()) + usize::from(server.envoy.is_some());

        let small_share = (open_files / 64).max(8);
        let reserved = small_share.max(MIN_RESERVED_FILES) + operator_listeners * small_share;
        let for_traffic = open_files.saturating_sub(reserved);
        let for_decisions = if server.proxy.is_some() {
            2 * small_share
        } else {
            for_traffic / decision_listeners.max(1)
        };
        let for_proxy = for_traffic.saturating_sub(decision_listeners * for_decisions);

        let without_upstream = |connections: usize, memory| Limits {
            connections: connections.max(2),
            upstream_sockets: 0,
            memory,
            memory_remedy: "spread it over more nodes",
        };
        Self {
            proxy: Limits {
                connections: (for_proxy - for_proxy / 5).max(2),
                upstream_sockets: (for_proxy / 5).max(1),
                memory: server.proxy.as_ref().map_or(DECISION_MEMORY, |proxy| proxy.max_memory),
                memory_remedy: "raise proxy.max_memory",
            },
            decisions: without_upstream(for_decisions, DECISION_MEMORY),
            operators: without_upstream(small_share, OPERATOR_MEMORY),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::Config;

    #[test]
    fn all_listeners_together_leave_files_for_the_store() {
        let policy = "proxy.upstream = 'http://a'\n[api]\n[envoy]\n[admin]\n[metrics]";
        let server = Config::parse(policy).unwrap().server;
        for open_files in [256, 1_024, 4_096, 524_288] {
            let ListenerLimits { proxy, decisions, operators } =
                ListenerLimits::new(open_files, &server);
            let others = 2 * decisions.connections + 2 * operators.connections;
            let used = proxy.connections + proxy.upstream_sockets + others;
            assert!(used + MIN_RESERVED_FILES <= open_files, "{open_files}");
            assert!(proxy.connections > open_files / 3, "{open_files}");
        }
    }
}
