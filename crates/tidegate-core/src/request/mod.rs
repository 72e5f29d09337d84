//! The description of a request that every front end builds, and how rules read its parts.

mod address;
mod body;
mod clients;
pub(crate) mod conventions;
pub(crate) mod cookie;
pub(crate) mod credentials;
mod error;
pub(crate) mod facts;
pub mod forwarding;
pub(crate) mod glob;
pub(crate) mod names;
mod owned;
mod parsed_body;
mod parts;
pub(crate) mod path;
pub(crate) mod pattern;
pub(crate) mod phone;
mod range;
pub(crate) mod route;
pub(crate) mod scanner;
pub(crate) mod text;

pub use address::{counted_address, parse_address};
pub use clients::Clients;
pub(crate) use clients::Listing;
pub use error::RequestError;
pub(crate) use error::{MAX_CHARGES, MAX_VALUES};
pub use glob::glob_text;
pub use names::{InvalidHeaderName, is_header_named};
pub use owned::OwnedRequest;
pub use parsed_body::ParsedBody;
pub use parts::Request;
pub use path::normal_path;
pub use range::{AddressSet, InvalidRange, Range};
pub use scanner::{Field, FieldScanner};
pub use text::{lossless_text, normal_host, printable};
