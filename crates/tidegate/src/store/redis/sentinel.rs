//! Asking sentinels which server is the primary.

use redis::aio::MultiplexedConnection;
use tidegate_core::policy::Server;
use tokio::sync::Mutex;

use super::connector::{Connector, SHORT_TIMEOUT, within};
use super::failure::RedisFailure;

/// The sentinels that watch one primary.
pub(super) struct Sentinels {
    /// The name under which they know the primary.
    name: String,
    preferred: Mutex<Preferred>,
}

/// The sentinel to ask first.
#[derive(Default)]
struct Preferred {
    /// Its position among the servers of the URL.
    index: usize,
    connection: Option<MultiplexedConnection>,
}

impl Preferred {
    /// Moves on to the next of `count` sentinels.
    fn advance(&mut self, count: usize) {
        self.index = (self.index + 1) % count;
        self.connection = None;
    }
}

impl Sentinels {
    pub(super) fn new(name: &str) -> Self {
        Self { name: name.into(), preferred: Mutex::default() }
    }

    /// Asks the sentinels in turn, until one names the primary.
    pub(super) async fn primary(&self, connector: &Connector) -> Result<Server, RedisFailure> {
        let sentinels = &connector.url.servers;
        let mut cause = RedisFailure::Timeout;
        let mut preferred = self.preferred.lock().await;
        for _ in sentinels {
            let sentinel = &sentinels[preferred.index];
            match within(SHORT_TIMEOUT, self.ask(connector, sentinel, &mut preferred.connection))
                .await
            {
                Ok(primary) => return Ok(primary),
                Err(error) => cause = RedisFailure::AtSentinel(sentinel.clone(), error.into()),
            }
            preferred.advance(sentinels.len());
        }
        Err(cause)
    }

    /// Makes the next question go to another sentinel. One that has been cut off may go on naming
    /// a primary that has failed.
    pub(super) async fn ask_another(&self, connector: &Connector) {
        self.preferred.lock().await.advance(connector.url.servers.len());
    }

    async fn ask(
        &self,
        connector: &Connector,
        sentinel: &Server,
        connection: &mut Option<MultiplexedConnection>,
    ) -> Result<Server, RedisFailure> {
        let connection = match connection {
            Some(connection) => connection,
            None => connection.insert(connector.connect_to_sentinel(sentinel).await?),
        };
        let mut question = redis::cmd("SENTINEL");
        let answer = question
            .arg("GET-MASTER-ADDR-BY-NAME")
            .arg(&self.name)
            .query_async::<Option<(String, u16)>>(connection)
            .await;
        let (host, port) =
            answer?.ok_or_else(|| RedisFailure::UnknownPrimary(self.name.clone()))?;
        Ok(Server::Tcp(host, port))
    }
}
