//! `tidegate init`.

use std::fs::File;
use std::io::{ErrorKind, Write};

use anyhow::{Context, bail};

use super::policy_file::PolicyFile;
use crate::output::print_line;

pub(super) const STARTER_POLICY: &str = include_str!("init.toml");

pub(super) fn run(file: &PolicyFile) -> anyhow::Result<()> {
    let name = file.path().display();
    match File::create_new(file.path()).and_then(|mut new| new.write_all(STARTER_POLICY.as_bytes()))
    {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => {
            bail!("{name} is there already, and is left as it is; name another file with -c")
        }
        written => written.with_context(|| format!("cannot write {name}"))?,
    }
    let flag = if file.is_named() { format!(" -c {name}") } else { String::new() };
    Ok(print_line(format!(
        "Wrote {name}. Set `upstream` to your site, then run `tidegate check{flag}` and `tidegate serve{flag}`."
    ))?)
}
