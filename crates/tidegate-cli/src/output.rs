//! Writes a command's results to standard output.

use std::io::{self, Write};

use serde::Serialize;
use tidegate_core::request::printable;

/// Prints a line. A reader such as `head` may leave early, which is no error.
pub(crate) fn say(text: impl std::fmt::Display) -> io::Result<()> {
    match writeln!(io::stdout(), "{text}") {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        result => result,
    }
}

/// Prints a reply as JSON, or else in these lines. Clients choose some of their text, so nothing
/// in them can steer a terminal.
pub(crate) fn show<T: Serialize>(
    reply: &T,
    json: bool,
    lines: impl FnOnce(&T) -> Vec<String>,
) -> anyhow::Result<()> {
    let text = if json {
        serde_json::to_string(reply)?
    } else {
        lines(reply).iter().map(|line| printable(line)).collect::<Vec<_>>().join("\n")
    };
    Ok(say(text)?)
}
