//! The policy file: its parsing, errors, schema, warnings and descriptions.
//!
//! [`parse_policy`] turns the text of a file into a [`Policy`](crate::policy::Policy).
//!
//! # Reading the server's tables
//!
//! The same file has the [`SERVER_TABLES`], which this crate does not interpret. The server reads
//! them from the same [`Document`], so its errors have the same wording, lines and advice.
//!
//! ```
//! use tidegate_core::config::{At, Document, Environment, PolicyError, compile_policy};
//! use tidegate_core::units::Span;
//!
//! #[derive(serde::Deserialize)]
//! struct Tables {
//!     shutdown: Shutdown,
//! }
//!
//! #[derive(serde::Deserialize)]
//! #[serde(deny_unknown_fields)]
//! struct Shutdown {
//!     grace: Span,
//! }
//!
//! fn check(text: &str, environment: &dyn Environment) -> Result<(), PolicyError> {
//!     let document = Document::parse(text, None, environment, |_| true)?;
//!     let tables: Tables = document.deserialize()?;
//!     compile_policy(&document)?;
//!     if tables.shutdown.grace.millis() == 0 {
//!         let failed = Err("this must be longer than 0").at("grace").at("shutdown");
//!         return failed.map_err(|error| document.locate(error));
//!     }
//!     Ok(())
//! }
//! ```
//!
//! The doc comments of the table types are the descriptions in the [`schema`], which editors show.

mod address_list;
mod attr_notes;
mod clients_table;
mod context;
mod describe;
mod document;
mod draft;
mod environment;
mod error;
mod failure_table;
mod match_table;
mod outline;
mod policy_file;
mod rule_table;
mod schema;
mod store_table;
mod store_url;
mod value_error;
mod values;
mod warnings;
mod when_table;

pub use address_list::AddressList;
pub use attr_notes::{misspelt_source_note, unread_attr_note};
pub use describe::describe_rule;
pub use document::Document;
pub use draft::{PolicyDraft, RuleDraft, Setting};
pub use environment::{Environment, MAX_FILE, read_policy_file};
pub use error::{At, ConfigError, PolicyError, Step};
pub use failure_table::Lifetime;
pub use outline::Outline;
pub use policy_file::{SERVER_TABLES, compile_policy, parse_policy};
pub use schema::schema;
pub use value_error::ValueError;
pub use values::{List, choose, one_or_many, parse_host};
pub use warnings::{warnings, warnings_with};
