//! Where a message would be routed, and which messages were unroutable.

use std::io::{self, Write};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use clap::Args;
use serde_json::{Value, json};
use ureq::http::Method;

use super::arguments::{KeyValue, Named, name, object, pair, text_pair};
use super::client::Client;
use super::output::{cell, duration, items, number, print_json, print_pairs};
use crate::cli::stdout::print;

#[derive(Args)]
pub struct Explain {
    /// The default exchange is amq.default
    #[arg(value_parser = name)]
    exchange: String,
    #[arg(default_value = "")]
    routing_key: String,
    /// A header, such as count=5 or, for a string, 'count="5"'. May be repeated
    #[arg(long = "header", short = 'H', value_name = "KEY=VALUE", value_parser = pair)]
    headers: Vec<KeyValue>,
    /// A property that an exchange hashes, such as message_id=a1. May be repeated
    #[arg(long = "property", value_name = "KEY=VALUE", value_parser = text_pair)]
    properties: Vec<KeyValue>,
    #[arg(long, short = 'p', default_value = "/", value_parser = name)]
    vhost: String,
}

pub(super) fn explain(arguments: Explain, client: &Client) -> Result<()> {
    let path = Named { name: arguments.exchange, vhost: arguments.vhost }.path("exchanges");
    let body = json!({
        "routing_key": arguments.routing_key,
        "headers": object(arguments.headers),
        "properties": object(arguments.properties),
    });
    let answer =
        client.api.send(Method::POST, path.name("explain"), body.to_string().as_bytes())?;
    let answer: Value = serde_json::from_slice(&answer).context("this is no explanation")?;
    if client.json {
        return print_json(&answer);
    }
    print(|out| {
        items(&answer["hops"]).iter().try_for_each(|hop| write_hop(hop, out))?;
        if let Some(ms) = answer["delay_ms"].as_u64() {
            writeln!(out, "A delayed exchange holds it for {}.", duration(ms))?;
        }
        match items(&answer["queues"]).iter().map(cell).collect::<Vec<_>>() {
            queues if queues.is_empty() => writeln!(out, "It reaches no queue."),
            queues => writeln!(out, "It reaches: {}", queues.join(", ")),
        }
    })
}

fn write_hop(hop: &Value, out: &mut dyn Write) -> io::Result<()> {
    let exchange =
        if hop["exchange"] == "" { "amq.default".into() } else { cell(&hop["exchange"]) };
    let way = match hop["via"].as_str() {
        Some("binding") => format!(", bound to {}", cell(&hop["from"])),
        Some("alternate") => format!(", the alternate of {}", cell(&hop["from"])),
        _ => String::new(),
    };
    let (kind, matched, all) = (cell(&hop["type"]), &hop["matched_count"], &hop["bindings"]);
    writeln!(out, "{exchange} ({kind}{way}): {} of {} bindings match", cell(matched), cell(all))?;
    for (verdict, list) in [("match", &hop["matched"]), ("miss ", &hop["near_misses"])] {
        for binding in items(list) {
            let [kind, to, key, arguments] =
                ["destination_type", "destination", "routing_key", "arguments"]
                    .map(|field| cell(&binding[field]));
            writeln!(
                out,
                "{}",
                format!("  {verdict}  {kind} {to}  \"{key}\" {arguments}").trim_end()
            )?;
            if binding["reason"].is_string() {
                writeln!(out, "         {}", cell(&binding["reason"]))?;
            }
        }
    }
    if hop["missing_alternate"].is_string() {
        writeln!(out, "  its alternate {} does not exist", cell(&hop["missing_alternate"]))?;
    }
    Ok(())
}

pub(super) fn unroutable(exchange: Named, client: &Client) -> Result<()> {
    let sample: Value = client.api.get(exchange.path("exchanges").name("unroutable"))?;
    if client.json {
        return print_json(&sample);
    }
    let rows = items(&sample).iter().map(|it| {
        let seen = SystemTime::UNIX_EPOCH + Duration::from_millis(number(&it["last_seen_ms"]));
        let seen = humantime::format_rfc3339_seconds(seen);
        let key = it["routing_key"].as_str().unwrap_or_default();
        (key, format!("{} unroutable, last at {seen}", number(&it["count"])))
    });
    print_pairs(rows)
}
