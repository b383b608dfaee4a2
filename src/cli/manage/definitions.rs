//! `leveret export` and `leveret import`.

use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::Args;
use serde_json::{Value, json};

use ureq::http::Method;

use super::api::{Api, Path};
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
    export_to(file, &client.api, scope.vhost.as_deref())
}

/// Without a file, or with `-`, they go to stdout.
pub fn export_to(file: Option<PathBuf>, api: &Api, vhost: Option<&str>) -> Result<()> {
    let definitions: Value = api.get(Path::new("definitions").within(vhost))?;
    let Some(path) = file.filter(|path| path != "-") else { return print_json(&definitions) };
    let write = |mut file: OutputFile| {
        file.write_all(format!("{definitions:#}\n").as_bytes()).and_then(|()| file.finish())
    };
    OutputFile::create(&path)
        .and_then(write)
        .with_context(|| format!("cannot write {}", path.display()))
}

pub(super) fn import(Import { file, vhost }: Import, client: &Client) -> Result<()> {
    let report = import_text(&input::text(&file)?, &client.api, vhost.as_deref())?;
    if client.json {
        return print_json(&report);
    }
    print_skipped(&report);
    Ok(())
}

pub fn import_text(text: &str, api: &Api, vhost: Option<&str>) -> Result<Value> {
    let answer = api.send(Method::POST, Path::new("definitions").within(vhost), text.as_bytes())?;
    Ok(serde_json::from_slice(&answer).unwrap_or(json!({})))
}

pub fn print_skipped(report: &Value) {
    for skipped in items(&report["skipped"]) {
        eprintln!("warning: {}", cell(skipped));
    }
}
