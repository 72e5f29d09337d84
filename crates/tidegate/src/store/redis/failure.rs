//! Why a call to Redis, or a connection, has failed.

use redis::RedisError;
use tidegate_core::policy::Server;

/// Why a call to Redis, or a connection, has failed. A message follows the name of the server.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub(super) enum RedisFailure {
    #[error("it does not answer in time")]
    Timeout,
    /// A command was sent, and may have run.
    #[error(transparent)]
    Unanswered(Box<Self>),
    #[error("it is out of memory")]
    OutOfMemory,
    #[error("it needs a password")]
    NeedsPassword,
    /// A script has found data that a newer Tidegate wrote.
    #[error("{0}")]
    NewerFormat(String),
    #[error("its records have format {0}, and this Tidegate knows only 1: upgrade it")]
    NewerRecords(String),
    #[error(
        "the key {0} holds another type of value than Tidegate keeps there: delete or rename it"
    )]
    WrongType(String),
    /// Any other error of the server or the connection, or a reply that is not understood.
    #[error("{0}")]
    Other(String),
    #[error("it is a node of a Redis Cluster: write redis+cluster://")]
    IsClusterNode,
    #[error("{0} is a read-only replica")]
    IsReplica(Server),
    #[error("{0} is now the primary")]
    PrimaryMoved(Server),
    #[error("it is no longer in use")]
    Retired,
    #[error("no node has the slot {0}")]
    SlotWithoutNode(u16),
    #[error("it knows no slots")]
    NoSlots,
    #[error("the cluster keeps redirecting")]
    EndlessRedirects,
    #[error("it knows no primary named {0:?}")]
    UnknownPrimary(String),
    /// A node of a cluster could not tell which nodes have which slots.
    #[error("{0}: {1}")]
    AtNode(Server, Box<Self>),
    /// A sentinel could not tell which server is the primary.
    #[error("the sentinel {0}: {1}")]
    AtSentinel(Server, Box<Self>),
}

impl From<RedisError> for RedisFailure {
    fn from(error: RedisError) -> Self {
        match error.code() {
            Some("OOM") => Self::OutOfMemory,
            Some("NOAUTH") => Self::NeedsPassword,
            Some("FORMAT") => Self::NewerFormat(error.to_string()),
            // Redis adds where in the script the error arose.
            Some("NOTHASH")
                if let Some(key) = error.detail().and_then(|detail| detail.split(' ').next()) =>
            {
                Self::WrongType(key.into())
            }
            _ => Self::Other(error.to_string()),
        }
    }
}
