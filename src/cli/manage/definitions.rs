//! `leveret export` and `leveret import`.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::Args;
use serde_json::{Value, json};
use tempfile::NamedTempFile;
use ureq::http::Method;

use super::api::Path;
use super::arguments::{Scope, name};
use super::client::Client;
use super::output::{cell, items, print_json};
use crate::cli::input;

#[derive(Args)]
pub struct Export {
    /// It holds password hashes, so only its owner can read it [default: stdout]
    file: Option<PathBuf>,
    #[command(flatten)]
    scope: Scope,
}

#[derive(Args)]
pub struct Import {
    /// The file, or - for stdin
    file: PathBuf,
    /// Put all of it into this vhost
    #[arg(long, short = 'p', value_parser = name)]
    vhost: Option<String>,
}

pub(super) fn export(Export { file, scope }: Export, client: &Client) -> Result<()> {
    let definitions: Value = client.api.get(scope.path("definitions"))?;
    let Some(path) = file.filter(|path| path != "-") else { return print_json(&definitions) };
    replace_file(&path, format!("{definitions:#}\n").as_bytes())
        .with_context(|| format!("cannot write {}", path.display()))
}

/// Leaves either the old file or the whole new one, whatever fails. Only its owner can read the
/// new file, as that is how `tempfile` makes it.
fn replace_file(path: &std::path::Path, content: &[u8]) -> io::Result<()> {
    let target = match fs::metadata(path) {
        // A pipe or a device, such as /dev/stdout, has no content to lose.
        Ok(found) if !found.is_file() => return fs::write(path, content),
        // A symbolic link stays, and the file that it points to is replaced.
        Ok(_) => fs::canonicalize(path)?,
        Err(_) => std::path::absolute(path)?,
    };
    let folder = target.parent().ok_or(io::ErrorKind::IsADirectory)?;
    let mut file = NamedTempFile::new_in(folder)?;
    file.write_all(content)?;
    file.as_file().sync_all()?;
    file.persist(&target)?;
    File::open(folder)?.sync_all()
}

pub(super) fn import(Import { file, vhost }: Import, client: &Client) -> Result<()> {
    let path = Path::new("definitions").within(vhost.as_deref());
    let answer = client.api.send(Method::POST, path, input::text(&file)?.as_bytes())?;
    let report: Value = serde_json::from_slice(&answer).unwrap_or(json!({}));
    if client.json {
        return print_json(&report);
    }
    for skipped in items(&report["skipped"]) {
        eprintln!("left out: {}", cell(skipped));
    }
    Ok(())
}
