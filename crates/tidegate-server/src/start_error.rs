//! Why a gate could not start.

use std::io;

use tidegate::OpenError;

use crate::access_log::AccessLogError;
use crate::admin::token::TokenError;
use crate::listen::BindError;
use crate::tls::TlsError;
use crate::webhook::WebhookError;

/// Why a gate could not start. Print the chain of sources too, since they give the details.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum StartError {
    /// The policy has nothing to serve. Add a listener's table, such as `[proxy]` or `[api]`.
    #[error(
        "the policy names no listener: add a [proxy] table with an `upstream`, or an [api] table"
    )]
    NoListener,
    /// Simulated clients need a proxy. Add a `[proxy]` table to the policy.
    #[error("the policy has no [proxy] table")]
    NoProxy,
    /// A listener's address is in use, or is not an address of this machine. Change its `listen`.
    #[error("[{table}]")]
    Bind {
        /// The policy table that names the listener, such as `proxy`.
        table: &'static str,
        /// The failure to bind.
        source: BindError,
    },
    /// The `[webhook]` table cannot be used. The source says what to correct.
    #[error("[webhook]")]
    Webhook(#[from] WebhookError),
    /// A certificate or key of the proxy cannot be used. The source says what to correct.
    #[error(transparent)]
    Tls(#[from] TlsError),
    /// The proxy's access log cannot be opened. The source says why.
    #[error(transparent)]
    AccessLog(#[from] AccessLogError),
    /// The generated admin token cannot be stored or read. Setting `admin.token` avoids the file.
    #[error(transparent)]
    AdminToken(#[from] TokenError),
    /// The store or the state folder cannot be opened. Check the `[store]` table.
    #[error(transparent)]
    OpenStore(#[from] OpenError),
    /// A listener failed, and then the store could not be closed again. Check that the state folder
    /// is writable and has free space.
    #[error(transparent)]
    CloseStore(#[from] tidegate::Error),
    /// The operating system refused a signal handler or a thread. Check the process's limits.
    #[error(transparent)]
    System(#[from] io::Error),
}
