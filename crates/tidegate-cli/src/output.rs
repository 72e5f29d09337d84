//! Writes a command's results to standard output.

use std::io::{self, Write};

use serde::Serialize;
use tidegate_core::request::printable;

/// Prints a line. A closed pipe is not an error, since a reader such as `head` may exit early.
pub(crate) fn print_line(text: impl std::fmt::Display) -> io::Result<()> {
    match writeln!(io::stdout(), "{text}") {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        result => result,
    }
}

/// Prints a reply as JSON, or else as the text that `lines` returns. Control characters in the text
/// are escaped, since clients supply some of it.
pub(crate) fn print_reply<T: Serialize>(
    reply: &T,
    json: bool,
    lines: impl FnOnce(&T) -> Vec<String>,
) -> anyhow::Result<()> {
    let text = if json {
        serde_json::to_string(reply)?
    } else {
        lines(reply).iter().map(|line| printable(line)).collect::<Vec<_>>().join("\n")
    };
    Ok(print_line(text)?)
}
