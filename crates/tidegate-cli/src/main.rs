//! The `tidegate` program.

mod admin;
mod api;
mod body;
mod commands;
mod demo;
mod envoy;
mod gate;
mod guard;
mod logging;
mod logs;
mod metrics;
mod occasional;
mod openapi;
mod probes;
mod proxy;
mod reload;
mod replay;
mod reply;
mod running;
mod server;
mod suggest;
mod upstream;
mod webhook;

use std::process::ExitCode;

use clap::Parser;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> ExitCode {
    let command = commands::Cli::parse();
    let log = match command.start_log() {
        Ok(log) => log,
        Err(error) => {
            eprintln!("error: cannot start the log: {error}");
            return ExitCode::FAILURE;
        }
    };
    let code = command.run().unwrap_or_else(|error| {
        log.print(format!("error: {error:#}\n"));
        ExitCode::FAILURE
    });
    logging::flush();
    code
}
