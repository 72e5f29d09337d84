//! Asking sentinels which server is the primary.

use redis::aio::MultiplexedConnection;
use tidegate_core::policy::Server;
use tokio::sync::Mutex;

use super::dial::{Connector, SHORT_PATIENCE, explain, in_time};

pub(super) struct Sentinels {
    name: String,
    /// Which sentinel to ask first, and the connection to it.
    favourite: Mutex<(usize, Option<MultiplexedConnection>)>,
}

impl Sentinels {
    pub(super) fn new(name: &str) -> Self {
        Self { name: name.into(), favourite: Mutex::default() }
    }

    pub(super) async fn primary(&self, connector: &Connector) -> Result<Server, String> {
        let (sentinels, mut cause) = (&connector.url.servers, String::new());
        let (index, connection) = &mut *self.favourite.lock().await;
        for _ in sentinels {
            let sentinel = &sentinels[*index];
            match in_time(SHORT_PATIENCE, self.ask(connector, sentinel, connection)).await {
                Ok(primary) => return Ok(primary),
                Err(error) => cause = format!("the sentinel {sentinel}: {error}"),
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
    ) -> Result<Server, String> {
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
        let (host, port) = answer
            .map_err(|error| explain(&error))?
            .ok_or_else(|| format!("it knows no primary named {:?}", self.name))?;
        Ok(Server::Tcp(host, port))
    }
}
