//! Records and changes as operators see them. Their JSON is that of the admin API and the webhook.

mod audit;
mod ban;
mod limit;
mod page;

pub use audit::{Action, AuditEntry, Trail};
pub use ban::BanEntry;
pub use limit::LimitEntry;
pub(crate) use limit::subject_of;
pub use page::Page;
