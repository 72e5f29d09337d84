//! The `tidegate` program, run as users run it, between real clients and real servers.

mod admin;
mod api;
mod client;
mod commands;
mod demo;
mod envoy;
mod fleet;
mod front;
mod fronts;
mod gate;
mod logins;
mod one_engine;
mod proxy;
mod reload;
mod replay;
mod schemas;
mod settling;
mod site;
mod sites;
mod streams;
mod suggest;
mod tls;
mod tuning;
mod webhook;
