//! The two ways to decide on Redis: Tidegate, and one pipelined script call for each decision.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use redis::IntoConnectionInfo;
use redis::aio::MultiplexedConnection;
use tidegate::{Clock, Limiter, Request};
use tidegate_testkit::{Cluster, Redis};

/// What both sides enforce.
#[derive(Clone, Copy)]
pub(crate) struct Rules {
    pub algorithm: &'static str,
    pub count: u64,
    pub period: Duration,
    /// Two rules for the user and one for the address, with a ban, in place of one for the user.
    pub are_three: bool,
}

#[derive(Clone)]
pub(super) enum Decider {
    Tidegate(Limiter, Rules),
    Script { connections: Vec<MultiplexedConnection>, digest: Arc<str>, rules: Rules },
}

impl Rules {
    pub(crate) fn policy(&self, url: &str) -> String {
        let Self { algorithm, count, period, are_three } = self;
        let period = match period.as_secs() {
            3_600 => "1h".into(),
            seconds => format!("{seconds}s"),
        };
        let limit = format!("algorithm = '{algorithm}', limit = '{count}/{period}'");
        let mut rules = format!("{{ name = 'r', key = 'attr.user', {limit} }}");
        if *are_three {
            rules += &format!(", {{ name = 's', key = 'attr.user', {limit} }}");
            rules += &format!(", {{ name = 't', key = 'ip', {limit}, ban = '10m' }}");
        }
        format!("rule = [{rules}]\nstore = {{ url = '{url}', prefix = 'bench' }}")
    }

    fn script(&self) -> &'static str {
        match self.algorithm {
            "sliding-window" => include_str!("../../lua/sliding_window.lua"),
            "sliding-log" => include_str!("../../lua/sliding_log.lua"),
            "token-bucket" => include_str!("../../lua/token_bucket.lua"),
            _ => include_str!("../../lua/fixed_window.lua"),
        }
    }
}

impl Decider {
    /// With an `age`, it decides as of that long ago.
    pub(super) async fn tidegate(url: &str, rules: Rules, age: Duration) -> Self {
        let clock =
            if age.is_zero() { Clock::default() } else { Clock::manual(SystemTime::now() - age) };
        let policy = tidegate::parse_policy(&rules.policy(url)).unwrap();
        Self::Tidegate(Limiter::builder(policy).clock(clock).open().await.unwrap(), rules)
    }

    /// On a cluster it has a connection to each primary, and works out the slot itself.
    pub(super) async fn script(
        servers: &[Redis],
        urls: &[String],
        rules: Rules,
        age: Duration,
    ) -> Self {
        // The default buffer would hold the pipeline to 50 commands, and a timer would cost each one.
        let config = redis::AsyncConnectionConfig::new()
            .set_pipeline_buffer_size(1024)
            .set_response_timeout(None);
        let source = match age.as_millis() {
            0 => rules.script().into(),
            age => rules.script().replace("local now =", &format!("local now = -{age} +")),
        };
        let (mut connections, mut digest) = (Vec::new(), String::new());
        for (server, url) in servers.iter().zip(urls) {
            let tcp = redis::io::tcp::TcpSettings::default().set_nodelay(true);
            let address = url.as_str().into_connection_info().unwrap().set_tcp_settings(tcp);
            let client = redis::Client::open(address).unwrap();
            connections
                .push(client.get_multiplexed_async_connection_with_config(&config).await.unwrap());
            digest = server.query(&["SCRIPT", "LOAD", &source]);
        }
        Self::Script { connections, digest: digest.into(), rules }
    }

    pub(super) async fn allows(&mut self, user: &str) -> bool {
        let address = || crate::measure::address_of(user);
        match self {
            Self::Tidegate(limiter, rules) => {
                let request = Request::new().attr("user", user);
                let request = if rules.are_three { request.ip(address()) } else { request };
                limiter.check(&request).await.unwrap().is_allowed()
            }
            Self::Script { connections, digest, rules } => {
                let key = format!("bench:r:{user}");
                let slot = match connections.len() {
                    1 => 0,
                    _ => crc16::State::<crc16::XMODEM>::calculate(key.as_bytes()) % 16_384,
                };
                let mut call = redis::cmd("EVALSHA");
                call.arg(&**digest).arg(if rules.are_three { 4 } else { 1 }).arg(key);
                if rules.are_three {
                    call.arg(format!("bench:s:{user}"));
                    call.arg(format!("bench:t:{}", address()));
                    call.arg(format!("bench:ban:{}", address()));
                }
                call.arg(rules.count).arg(rules.period.as_millis() as u64).arg(1);
                let connection = &mut connections[Cluster::first_owner(slot)];
                let (allowed, _remaining, _wait): (bool, u64, u64) =
                    call.query_async(connection).await.unwrap();
                allowed
            }
        }
    }
}
