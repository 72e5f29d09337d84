//! Records: the bans, overrides, attrs and signals that change while a policy runs.
//!
//! Every node keeps a copy of all records, so a decision never reads them from the store.

mod attrs;
mod ban;
mod bans;
mod collection;
mod error;
mod id;
mod mask;
mod overrides;
mod record;
mod sharded_map;
mod signals;
mod subjects;

pub use attrs::Attr;
pub use ban::{Ban, Cause, Scope};
pub use bans::Bans;
pub use collection::Records;
pub use error::RecordError;
pub use id::RecordId;
pub use mask::Mask;
pub use overrides::{Amount, OverriddenKey, Override, Tier};
pub(crate) use overrides::{IndexedOverride, override_id};
pub use record::Record;
pub use signals::Signal;
pub(crate) use signals::Threshold;
pub use subjects::BySubject;
