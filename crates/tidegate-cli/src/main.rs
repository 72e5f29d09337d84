//! The `tidegate` program.

mod commands;
mod demo;
mod flag_policy;
mod logging;
mod output;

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
