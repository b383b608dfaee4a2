//! `leveret tap`.

use std::time::{Duration, Instant, SystemTime};

use anyhow::Result;
use clap::Args;
use serde_json::{Value, json};
use ureq::http::Method;

use super::arguments::Named;
use super::client::Client;
use super::output::{cell, items};
use crate::cli::stdout::print;

/// The least time between two requests, so that a busy tap is read in batches.
const POLL_INTERVAL: Duration = Duration::from_millis(100);

#[derive(Args)]
pub struct Tap {
    #[command(flatten)]
    source: Named,
    /// The name is that of an exchange, and not of a queue
    #[arg(long)]
    exchange: bool,
    /// The most messages to show in a second, up to 1000
    #[arg(long, default_value_t = 10)]
    rate: usize,
    /// How many bytes of each body to show, up to 65536
    #[arg(long, value_name = "BYTES", default_value_t = 200)]
    truncate: usize,
    /// Stop after this many messages
    #[arg(long)]
    count: Option<usize>,
    /// Stop after this long, such as 30s
    #[arg(long, value_name = "TIME")]
    duration: Option<humantime::Duration>,
}

fn line(message: &Value) -> String {
    let at =
        SystemTime::UNIX_EPOCH + Duration::from_millis(message["time_ms"].as_u64().unwrap_or(0));
    let [exchange, key, bytes, properties, body] =
        ["exchange", "routing_key", "payload_bytes", "properties", "payload"]
            .map(|it| cell(&message[it]));
    let exchange = if exchange.is_empty() { crate::topology::DEFAULT_EXCHANGE } else { &exchange };
    let encoding = if message["payload_encoding"] == "base64" { "base64:" } else { "" };
    let at = humantime::format_rfc3339_millis(at);
    format!("{at}  {exchange}  {key}  {bytes} B  [{properties}]  {encoding}{body}")
}

impl Tap {
    pub(super) fn run(self, client: &Client) -> Result<()> {
        let path =
            || self.source.path(if self.exchange { "exchanges" } else { "queues" }).name("tap");
        let terms = json!({"rate": self.rate, "truncate": self.truncate}).to_string();
        let opened: Value =
            serde_json::from_slice(&client.api.send(Method::POST, path(), terms.as_bytes())?)?;
        eprintln!("showing at most {} messages a second", self.rate);
        let (began, mut left) = (Instant::now(), self.count.unwrap_or(usize::MAX));
        while left > 0 && self.duration.is_none_or(|limit| began.elapsed() < *limit) {
            let asked = Instant::now();
            let passed: Value = client.api.get(path().name(&opened["id"].to_string()))?;
            for message in items(&passed["items"]).iter().take(left) {
                let text = if client.json { message.to_string() } else { line(message) };
                print(|out| writeln!(out, "{text}"))?;
                left -= 1;
            }
            std::thread::sleep(POLL_INTERVAL.saturating_sub(asked.elapsed()));
        }
        Ok(())
    }
}
