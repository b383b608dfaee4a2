//! Browsing a queue, and redriving its dead letters.

use std::time::Duration;

use anyhow::{Result, ensure};
use clap::Args;
use indicatif::ProgressBar;
use serde_json::{Value, json};
use ureq::http::Method;

use super::arguments::{KeyValue, Named, object, pair};
use super::client::Client;
use super::output::{cell, items, print_json, print_pairs, print_rows};

/// How much of a body a table shows.
const SHOWN_BYTES: usize = 60;
const PROGRESS_INTERVAL: Duration = Duration::from_millis(200);

#[derive(Args)]
pub struct Browse {
    #[command(flatten)]
    queue: Named,
    /// How many messages to pass over
    #[arg(long, default_value_t = 0)]
    offset: u64,
    #[arg(long, default_value_t = 20)]
    count: usize,
    #[arg(long, default_value = "all", value_parser = ["all", "ready", "unacked", "delayed"])]
    state: String,
    /// The name is that of a delayed exchange, whose waiting messages are shown
    #[arg(long)]
    exchange: bool,
}

impl Browse {
    pub(super) fn run(self, client: &Client) -> Result<()> {
        let path =
            self.queue.path(if self.exchange { "exchanges" } else { "queues" }).name("browse");
        let path =
            path.query("offset", &self.offset.to_string()).query("count", &self.count.to_string());
        let path = path.query("state", &self.state);
        if client.json {
            return print_json(&client.api.get::<Value>(path)?);
        }
        let page: Value = client.api.get(path.query("truncate", &SHOWN_BYTES.to_string()))?;
        let columns = [
            ("STATE", "state"),
            ("AGE MS", "age_ms"),
            ("REDELIVERED", "redelivered"),
            ("EXCHANGE", "exchange"),
            ("KEY", "routing_key"),
            ("BYTES", "payload_bytes"),
            ("ENCODING", "payload_encoding"),
            ("BODY", "payload"),
        ];
        print_rows(items(&page["items"]), &columns)?;
        print_pairs([("total", cell(&page["total"]))])
    }
}

#[derive(Args)]
pub struct Redrive {
    #[command(flatten)]
    queue: Named,
    /// Only count what would go back
    #[arg(long)]
    dry_run: bool,
    /// At most this many
    #[arg(long)]
    count: Option<u64>,
    /// Only those that last died in this queue
    #[arg(long, value_name = "QUEUE")]
    died_in: Option<String>,
    /// Only those that last died for this reason
    #[arg(long, value_parser = crate::queue::DeathReason::ALL.map(|reason| reason.name()))]
    reason: Option<String>,
    /// Only those that had this routing key when they died
    #[arg(long, value_name = "KEY")]
    routing_key: Option<String>,
    /// Only those with this header, such as tenant=acme. May be repeated
    #[arg(long = "header", value_name = "KEY=VALUE", value_parser = pair)]
    headers: Vec<KeyValue>,
    /// Stop the one that is running. Interrupting this command does not
    #[arg(long, conflicts_with_all = ["dry_run", "count", "died_in", "reason", "routing_key", "headers"])]
    cancel: bool,
}

impl Redrive {
    pub(super) fn run(self, client: &Client) -> Result<()> {
        let path = || self.queue.path("queues").name("redrive");
        let request = json!({
            "dry_run": self.dry_run,
            "count": self.count,
            "queue": self.died_in,
            "reason": self.reason,
            "routing_key": self.routing_key,
            "headers": object(self.headers.clone()),
            "wait_ms": PROGRESS_INTERVAL.as_millis(),
        });
        let answer = match self.cancel {
            true => client.api.send(Method::DELETE, path(), &[]),
            false => client.api.send(Method::POST, path(), request.to_string().as_bytes()),
        };
        let mut progress: Value = serde_json::from_slice(&answer?)?;
        let bar = ProgressBar::new(progress["total"].as_u64().unwrap_or(0));
        while progress["state"] == "running" {
            bar.set_position(progress["examined"].as_u64().unwrap_or(0));
            std::thread::sleep(PROGRESS_INTERVAL);
            progress = client.api.get(path())?;
        }
        bar.finish_and_clear();
        if client.json {
            print_json(&progress)?;
        } else {
            let fields = ["state", "dry_run", "examined", "matched", "moved", "failed"];
            print_pairs(fields.map(|name| (name, cell(&progress[name]))))?;
            let columns = [("DIED IN", "queue"), ("MATCHED", "count"), ("EXISTS", "exists")];
            print_rows(items(&progress["targets"]), &columns)?;
        }
        ensure!(progress["state"] == "done" || self.cancel, "it stopped before the end");
        let failed = &progress["failed"];
        if *failed != 0 {
            ensure!(progress["dry_run"] == true, "{failed} stay, as their queue is gone or full");
            eprintln!("{failed} would stay, as their queue is gone or full");
        }
        Ok(())
    }
}
