//! Asking sentinels which server is the primary.

use redis::aio::MultiplexedConnection;
use tidegate_core::policy::Server;
use tokio::sync::Mutex;

use super::connector::{Connector, SHORT_TIMEOUT, within};
use super::failure::RedisFailure;

pub(super) struct Sentinels {
    name: String,
    /// Which sentinel to ask first, and the connection to it.
    favourite: Mutex<(usize, Option<MultiplexedConnection>)>,
}

impl Sentinels {
    pub(super) fn new(name: &str) -> Self {
        Self { name: name.into(), favourite: Mutex::default() }
    }

    pub(super) async fn primary(&self, connector: &Connector) -> Result<Server, RedisFailure> {
        let sentinels = &connector.url.servers;
        let mut cause = RedisFailure::Timeout;
        let (index, connection) = &mut *self.favourite.lock().await;
        for _ in sentinels {
            let sentinel = &sentinels[*index];
            match within(SHORT_TIMEOUT, self.ask(connector, sentinel, connection)).await {
                Ok(primary) => return Ok(primary),
                Err(error) => cause = RedisFailure::AtSentinel(sentinel.clone(), error.into()),
            }
            (*index, *connection) = ((*index + 1) % sentinels.len(), None);
        }
        Err(cause)
    }

    /// A sentinel that has been cut off may go on naming a primary that has failed.
    pub(super) async fn ask_another(&self, connector: &Connector) {
        let mut favourite = self.favourite.lock().await;
        *favourite = ((favourite.0 + 1) % connector.url.servers.len(), None);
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
