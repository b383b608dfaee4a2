//! `leveret export` and `leveret import`.

use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::Args;
use serde_json::{Value, json};

use ureq::http::Method;

use super::api::Path;
use super::arguments::{Scope, name};
use super::client::Client;
use super::output::{cell, items, print_json};
use crate::cli::input;
use crate::cli::output_file::OutputFile;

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
    let write = |mut file: OutputFile| {
        file.write_all(format!("{definitions:#}\n").as_bytes()).and_then(|()| file.finish())
    };
    OutputFile::create(&path)
        .and_then(write)
        .with_context(|| format!("cannot write {}", path.display()))
}

pub(super) fn import(Import { file, vhost }: Import, client: &Client) -> Result<()> {
    let path = Path::new("definitions").within(vhost.as_deref());
    let answer = client.api.send(Method::POST, path, input::text(&file)?.as_bytes())?;
    let report: Value = serde_json::from_slice(&answer).unwrap_or(json!({}));
    if client.json {
        return print_json(&report);
    }
    for skipped in items(&report["skipped"]) {
        eprintln!("warning: {}", cell(skipped));
    }
    Ok(())
}
