//! What can be wrong with a listener's address, or with a URL that the gate calls.

/// Why some text is not an address to listen on, an upstream or the URL of a webhook.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum AddressError {
    /// A `listen` is not an IP address and a port. Give both, or a port alone for loopback.
    #[error(
        "{0:?} is not an address and a port: write \"127.0.0.1:8080\" for this machine alone, \
         or \"0.0.0.0:8080\" for all"
    )]
    Listen(String),
    /// An upstream is not a URL. Start it with `http://`, `https://` or `unix:`.
    #[error(
        "an upstream is an http or https URL, such as \"http://127.0.0.1:3000\", or a socket, such \
         as \"unix:/run/app.sock\""
    )]
    UpstreamScheme,
    /// An upstream has a path, a query or a user. Leave that out.
    #[error("an upstream is a scheme, a host and a port, with no path or user")]
    UpstreamPath,
    /// This upstream lacks a host or has an impossible port. Correct that part.
    #[error("the upstream {0:?} needs a host, and its port must be from 1 to 65535")]
    UpstreamHost(String),
    /// A webhook's URL is malformed. Give an `http` or `https` URL with no user in it.
    #[error("a webhook's url is an http or https URL, with no user in it")]
    WebhookUrl,
}
