//! Where a message would go, what went nowhere, and how long messages wait.

use std::io::{self, Write};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use clap::Args;
use serde_json::{Value, json};
use ureq::http::Method;

use super::output::{cell, items, print_json, print_pairs};
use super::{Client, Named, Pair, name, object, pair, text_pair};
use crate::cli::print;

const BAR_CHARS: u64 = 30;

#[derive(Args)]
pub struct Explain {
    /// The default exchange is amq.default
    #[arg(value_parser = name)]
    exchange: String,
    #[arg(default_value = "")]
    routing_key: String,
    /// A header, such as count=5 or, for a string, 'count="5"'. May be repeated
    #[arg(long = "header", short = 'H', value_name = "KEY=VALUE", value_parser = pair)]
    headers: Vec<Pair>,
    /// A property that an exchange hashes, such as message_id=a1. May be repeated
    #[arg(long = "property", value_name = "KEY=VALUE", value_parser = text_pair)]
    properties: Vec<Pair>,
    #[arg(long, short = 'p', default_value = "/", value_parser = name)]
    vhost: String,
}

fn number(value: &Value) -> u64 {
    value.as_u64().unwrap_or(0)
}

/// To its two largest units.
pub(super) fn duration(ms: u64) -> String {
    let whole = humantime::format_duration(Duration::from_millis(ms)).to_string();
    whole.split(' ').take(2).collect::<Vec<_>>().join(" ")
}

pub(super) fn explain(question: Explain, client: &Client) -> Result<()> {
    let path = Named { name: question.exchange, vhost: question.vhost }.path("exchanges");
    let body = json!({
        "routing_key": question.routing_key,
        "headers": object(question.headers),
        "properties": object(question.properties),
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

/// A summary, and then a bar for each bucket from the first to the last that has any.
pub(super) fn histogram(waits: &Value) -> String {
    let (count, buckets) = (number(&waits["count"]), items(&waits["buckets"]));
    let Some(mean_ms) = number(&waits["sum_ms"]).checked_div(count) else {
        return "nothing delivered yet".into();
    };
    let [median, p99] = ["p50_ms", "p99_ms"].map(|it| duration(number(&waits[it])));
    let mean = duration(mean_ms);
    let mut lines = vec![format!("{count} delivered; mean {mean}, median {median}, 99% {p99}")];
    let is_used = |bucket: &Value| number(&bucket["count"]) > 0;
    let end = buckets.iter().rposition(is_used).map_or(0, |last| last + 1);
    for bucket in buckets[..end].iter().skip_while(|it| !is_used(it)) {
        let bound = bucket["le_ms"].as_u64();
        let bound = bound.map_or("longer".into(), |ms| format!("to {}", duration(ms)));
        let own = number(&bucket["count"]);
        let bar = "#".repeat((own.min(count) * BAR_CHARS).div_ceil(count) as usize);
        lines.push(format!("{bound:<11}{own:>12} {bar}"));
    }
    lines.join("\n")
}
