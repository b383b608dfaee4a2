//! The broker as a whole: its state, its connections and its definitions.

use std::fs::{self, File};
use std::io::{self, Write};

use anyhow::{Context, Result};
use bytesize::ByteSize;
use clap::Subcommand;
use serde_json::{Value, json};
use tempfile::NamedTempFile;
use ureq::http::Method;

use super::api::Path;
use super::output::{cell, items, print_json, print_pairs};
use super::{Client, Export, Import, name};
use crate::cli::{input, print};

pub(super) fn status(client: &Client) -> Result<()> {
    let overview: Value = client.api.get(Path::new("overview"))?;
    let nodes: Value = client.api.get(Path::new("nodes"))?;
    let node = &nodes[0];
    if client.json {
        return print_json(&json!({"overview": overview, "node": node}));
    }
    let of = |path| overview.pointer(path).map_or("0".into(), cell);
    let size = |field: &str| node[field].as_u64().map_or("?".into(), |it| ByteSize(it).to_string());
    let rate = |what: &str| overview["message_stats"][what]["rate"].as_f64().unwrap_or(0.0);
    let alarm =
        |field: &str| if node[field] == true { ", ALARM: publishers are blocked" } else { "" };
    let uptime = std::time::Duration::from_secs(node["uptime"].as_u64().unwrap_or(0) / 1000);
    let listeners = items(&overview["listeners"]).iter().map(|it| {
        format!("{} on {} port {}", cell(&it["protocol"]), cell(&it["ip_address"]), it["port"])
    });
    let lines = [
        (
            "broker",
            format!("{} {} on {}", of("/product_name"), of("/product_version"), of("/node")),
        ),
        ("up for", humantime::format_duration(uptime).to_string()),
        ("memory", format!("{} of {}{}", size("mem_used"), size("mem_limit"), alarm("mem_alarm"))),
        ("disk", format!("{} free{}", size("disk_free"), alarm("disk_free_alarm"))),
        ("connections", of("/object_totals/connections")),
        ("channels", of("/object_totals/channels")),
        ("consumers", of("/object_totals/consumers")),
        ("queues", of("/object_totals/queues")),
        ("ready", of("/queue_totals/messages_ready")),
        ("unacked", of("/queue_totals/messages_unacknowledged")),
        ("published", format!("{:.0} a second", rate("publish_details"))),
        ("delivered", format!("{:.0} a second", rate("deliver_get_details"))),
    ];
    print_pairs(lines.into_iter().chain(listeners.map(|listener| ("listening", listener))))
}

pub(super) fn health(client: &Client) -> Result<()> {
    let check = |name| client.api.get::<Value>(Path::new("health/checks").name(name)).map(drop);
    let outcome = ["alarms", "virtual-hosts"].into_iter().try_for_each(check);
    match (&outcome, client.json) {
        (Ok(()), false) => print(|out| writeln!(out, "ok"))?,
        (Ok(()), true) => print_json(&json!({"status": "ok"}))?,
        // The exit code must tell of the failure even if stdout is closed.
        (Err(error), true) => {
            _ = print_json(&json!({"status": "failed", "reason": error.to_string()}))
        }
        (Err(_), false) => {}
    }
    outcome
}

#[derive(Subcommand)]
pub enum Connections {
    /// List connections
    List,
    /// Close one, by the name that the list gives
    Close {
        #[arg(value_parser = name)]
        name: String,
    },
}

impl Connections {
    pub(super) fn run(self, client: &Client) -> Result<()> {
        match self {
            Self::List => client.list(
                Path::new("connections"),
                &[
                    ("NAME", "name"),
                    ("VHOST", "vhost"),
                    ("USER", "user"),
                    ("STATE", "state"),
                    ("TLS", "ssl"),
                    ("CHANNELS", "channels"),
                    ("CLIENT", "client_properties.connection_name"),
                ],
            ),
            Self::Close { name } => client.api.delete(Path::new("connections").name(&name)),
        }
    }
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
