//! The admin token that a gate on loopback makes up, and keeps for the operator's commands.

use std::fs::{self, DirBuilder, File};
use std::io::{ErrorKind, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, anyhow};
use tidegate::Policy;
use tidegate_core::policy::Secret;

pub(crate) fn generate() -> String {
    let mut bytes = [0; 16];
    getrandom::fill(&mut bytes).expect("the system has random bytes");
    hex::encode(bytes)
}

pub(crate) fn read(policy: &Policy) -> anyhow::Result<Secret> {
    let path = path(policy)?;
    let text = fs::read_to_string(&path)
        .with_context(|| format!("cannot read the admin token in {}", path.display()))?;
    text.parse()
        .map_err(|_| anyhow!("{} is empty: delete it, and restart the gate", path.display()))
}

pub(super) fn read_or_generate(policy: &Policy) -> anyhow::Result<Secret> {
    let path = path(policy)?;
    if !path.exists() {
        write_new(&path).with_context(|| {
            format!(
                "cannot keep an admin token in {}: set admin.token or store.state_dir",
                path.display()
            )
        })?;
    }
    read(policy)
}

/// The token appears whole, and if two gates start at once, the first one's stands.
fn write_new(path: &Path) -> std::io::Result<()> {
    path.parent()
        .map_or(Ok(()), |folder| DirBuilder::new().recursive(true).mode(0o700).create(folder))?;
    let draft = path.with_extension(generate());
    let mut file = File::options().write(true).create_new(true).mode(0o600).open(&draft)?;
    let linked = writeln!(file, "{}", generate())
        .and_then(|()| file.sync_all())
        .and_then(|()| fs::hard_link(&draft, path));
    fs::remove_file(draft)?;
    linked
        .or_else(|error| if error.kind() == ErrorKind::AlreadyExists { Ok(()) } else { Err(error) })
}

fn path(policy: &Policy) -> anyhow::Result<PathBuf> {
    Ok(policy
        .store
        .state_dir
        .as_ref()
        .context("set admin.token: there is no state folder to keep one in")?
        .join("admin-token"))
}
