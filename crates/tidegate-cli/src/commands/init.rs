//! `tidegate init`.

use std::fs::File;
use std::io::{ErrorKind, Write};

use anyhow::{Context, bail};

use super::{PolicyFile, say};

pub(super) fn run(file: &PolicyFile) -> anyhow::Result<()> {
    let name = file.path().display();
    match File::create_new(file.path())
        .and_then(|mut new| new.write_all(super::STARTER_POLICY.as_bytes()))
    {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => {
            bail!("{name} is there already, and is left as it is; name another file with -c")
        }
        written => written.with_context(|| format!("cannot write {name}"))?,
    }
    let flag = file.0.as_ref().map_or(String::new(), |_| format!(" -c {name}"));
    Ok(say(format!(
        "Wrote {name}. Set `upstream` to your site, then run `tidegate check{flag}` and `tidegate serve{flag}`."
    ))?)
}
