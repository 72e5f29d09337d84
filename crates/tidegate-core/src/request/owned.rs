//! A copy of a request's head that outlives the original.

use std::net::IpAddr;

use http::HeaderMap;

use super::parts::Request;

/// An owned copy of a [`Request`], without its body.
#[derive(Debug)]
pub struct OwnedRequest {
    peer: Option<IpAddr>,
    method: Option<String>,
    host: Option<String>,
    target: Option<String>,
    headers: Option<HeaderMap>,
    attrs: Vec<(String, String)>,
    cost: Option<u64>,
}

impl OwnedRequest {
    /// Copies `request`.
    pub fn new(request: &Request<'_>) -> Self {
        Self {
            peer: request.peer,
            method: request.method.map(String::from),
            host: request.host.map(String::from),
            target: request.target.map(String::from),
            headers: request.headers.cloned(),
            attrs: request
                .attrs
                .iter()
                .map(|(name, value)| ((*name).into(), (*value).into()))
                .collect(),
            cost: request.cost,
        }
    }

    /// Borrows the copy as a request whose body is still arriving.
    pub fn as_request(&self) -> Request<'_> {
        Request {
            peer: self.peer,
            method: self.method.as_deref(),
            host: self.host.as_deref(),
            target: self.target.as_deref(),
            headers: self.headers.as_ref(),
            attrs: self.attrs.iter().map(|(name, value)| (name.as_str(), value.as_str())).collect(),
            cost: self.cost,
            streaming: true,
            ..Request::default()
        }
    }
}
