//! Passing the entries of the fleet's inbox to the operator's commands.

use std::sync::Arc;

use crate::engine::Engine;
use crate::error::Error;
use crate::operator::inbox;
use crate::store::{BoxFuture, InboxHandler};

/// Carries out the entries of the inbox on one engine.
pub(super) struct Inbox(pub Arc<Engine>);

impl InboxHandler for Inbox {
    fn lacks_rule(&self, entry: &[Vec<u8>]) -> bool {
        inbox::lacks_rule(&self.0, entry)
    }

    fn apply<'a>(&'a self, id: &'a str, entry: &'a [Vec<u8>]) -> BoxFuture<'a, Result<(), Error>> {
        Box::pin(inbox::apply(&self.0, id, entry))
    }
}
