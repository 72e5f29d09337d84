//! The state folder: one database with the memory store's records, audit trails and counters.

mod disk;
mod folder;
mod format;
mod writer;

pub(crate) use folder::StateFolder;
pub(crate) use format::{DURABLE_PERIOD, SavedCounter, SecretName};
pub(crate) use writer::{CounterPiece, Write};
