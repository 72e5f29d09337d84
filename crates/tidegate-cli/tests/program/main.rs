//! The `tidegate` program, run as users run it, between real clients and real servers.

mod api;
mod client;
mod commands;
mod demo;
mod fleet;
mod gate;
mod proxy;
mod site;
mod streams;
mod tls;
