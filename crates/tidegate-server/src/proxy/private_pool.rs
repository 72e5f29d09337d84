//! Connections to a site that belong to one client.
//!
//! NTLM and Negotiate sign in the connection and not the request. A connection that has carried
//! them must therefore never go back into the pool that all clients share.

use std::net::IpAddr;
use std::sync::Arc;

use http::HeaderMap;
use http::header::AUTHORIZATION;
use parking_lot::Mutex;

use super::headers::Hop;
use super::sites::Site;
use crate::upstream::Upstream;

const CONNECTION_SCHEMES: [&str; 3] = ["ntlm", "negotiate", "kerberos"];

/// The private connections of one client connection. They close when that does.
#[derive(Clone, Default)]
pub(crate) struct PrivatePool(Arc<Mutex<Option<Arc<PrivateUpstream>>>>);

/// Connections from one client to one site.
pub(super) struct PrivateUpstream {
    pub upstream: Upstream,
    site: Arc<Site>,
    client: IpAddr,
}

impl PrivatePool {
    /// Returns the private connections that this request must use, or `None` for the shared pool.
    pub(super) fn for_request(
        &self,
        site: &Arc<Site>,
        hop: &Hop,
        headers: &HeaderMap,
    ) -> Option<Arc<PrivateUpstream>> {
        let signs_in = signs_in_connection(headers);
        // Another proxy sends many clients' requests down one connection, some from one address.
        // So behind one, a private connection lasts for one round of signing in.
        if hop.is_shared && !signs_in {
            return None;
        }
        let mut kept = self.0.lock();
        let is_own = |private: &Arc<PrivateUpstream>| {
            private.client == hop.client && Arc::ptr_eq(&private.site, site)
        };
        let own = kept.clone().filter(is_own);
        if !signs_in {
            return own;
        }
        let open = || {
            Arc::new(PrivateUpstream {
                upstream: site.upstream.with_private_pool(),
                site: site.clone(),
                client: hop.client,
            })
        };
        let private = own.unwrap_or_else(open);
        *kept = (!hop.is_shared).then(|| private.clone());
        Some(private)
    }

    /// Keeps `private` for the next step of a sign-in, which the site has asked for with a 401.
    pub(super) fn keep(&self, private: Arc<PrivateUpstream>) {
        *self.0.lock() = Some(private);
    }
}

fn signs_in_connection(headers: &HeaderMap) -> bool {
    let starts_with_scheme = |credentials: &[u8]| {
        let start = |scheme: &str| credentials.trim_ascii_start().get(..scheme.len());
        CONNECTION_SCHEMES.iter().any(|scheme| {
            start(scheme).is_some_and(|start| start.eq_ignore_ascii_case(scheme.as_bytes()))
        })
    };
    let lines = headers.get_all(AUTHORIZATION).into_iter();
    lines.flat_map(|line| line.as_bytes().split(|byte| *byte == b',')).any(starts_with_scheme)
}
