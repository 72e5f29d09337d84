//! The `tidegate` program, run as users run it, between real clients and real servers.

mod admin;
mod api;
mod client;
mod commands;
mod demo;
mod fleet;
mod gate;
mod logins;
mod proxy;
mod reload;
mod site;
mod streams;
mod tls;
mod tuning;
mod webhook;
