//! The broker as a whole.

use anyhow::Result;
use bytesize::ByteSize;
use serde_json::{Value, json};

use super::api::Path;
use super::client::Client;
use super::output::{cell, items, print_json, print_pairs};
use crate::cli::stdout::print;

pub(super) fn status(client: &Client) -> Result<()> {
    let overview: Value = client.api.get(Path::new("overview"))?;
    let nodes: Value = client.api.get(Path::new("nodes"))?;
    let own = items(&nodes).iter().find(|it| it["name"] == overview["node"]);
    let node = own.unwrap_or(&nodes[0]);
    if client.json {
        return print_json(&json!({"overview": overview, "node": node}));
    }
    let of = |path| overview.pointer(path).map_or("0".into(), cell);
    let size = |field: &str| node[field].as_u64().map_or("?".into(), |it| ByteSize(it).to_string());
    let rate = |what: &str| overview["message_stats"][what]["rate"].as_f64().unwrap_or(0.0);
    let alarm =
        |field: &str| if node[field] == true { ", ALARM: publishers are blocked" } else { "" };
    let uptime = std::time::Duration::from_secs(node["uptime"].as_u64().unwrap_or(0) / 1000);
    let listeners =
        items(&overview["listeners"]).iter().filter(|it| it["node"] == node["name"]).map(|it| {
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
