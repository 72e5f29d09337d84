//! A [tower](https://docs.rs/tower) layer for axum, hyper and tonic.
//!
//! ```no_run
//! use std::net::SocketAddr;
//!
//! use axum::{Router, routing::get};
//! use tidegate::{Limiter, tower::TidegateLayer};
//!
//! # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let limiter = Limiter::from_file("tidegate.toml").await?;
//! let app = Router::new().route("/", get(async || "hello")).layer(TidegateLayer::new(limiter));
//!
//! let listener = tokio::net::TcpListener::bind("127.0.0.1:3000").await?;
//! axum::serve(listener, app.into_make_service_with_connect_info::<SocketAddr>()).await?;
//! # Ok(()) }
//! ```
//!
//! A refusal is a response, never an error. An allowed request has its [`Verdict`](crate::Verdict)
//! among its extensions.

mod admission;
mod body;
mod budget;
mod exchange;
mod layer;
mod options;
mod service;
mod watch;

pub use body::Body;
pub use exchange::{MadeByLayer, NoSiteResponse};
pub use layer::TidegateLayer;
pub use service::{ResponseFuture, Tidegate};
