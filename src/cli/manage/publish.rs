//! `leveret publish`.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;

use anyhow::{Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use clap::Args;
use serde_json::json;

use super::api::Path;
use super::arguments::{KeyValue, name, object, pair, text_pair};
use super::client::Client;
use super::output::print_json;
use crate::cli::input;

const TRANSIENT: u8 = 1;
const PERSISTENT: u8 = 2;

#[derive(Args)]
pub struct Publish {
    /// The default exchange is amq.default
    #[arg(value_parser = name)]
    exchange: String,
    routing_key: String,
    /// [default: all of stdin, byte for byte]
    body: Option<OsString>,
    /// A header, such as count=5 or, for a string, 'count="5"'. May be repeated
    #[arg(long = "header", short = 'H', value_name = "KEY=VALUE", value_parser = pair)]
    headers: Vec<KeyValue>,
    /// A property, such as content_type=text/plain or priority=5. May be repeated
    #[arg(long = "property", value_name = "KEY=VALUE", value_parser = property)]
    properties: Vec<KeyValue>,
    /// Do not keep it across restarts
    #[arg(long)]
    transient: bool,
    #[arg(long, short = 'p', default_value = "/", value_parser = name)]
    vhost: String,
}

/// The API passes over a name that it does not know.
fn property(text: &str) -> Result<KeyValue> {
    const NAMES: [&str; 11] = [
        "app_id",
        "content_encoding",
        "content_type",
        "correlation_id",
        "expiration",
        "message_id",
        "priority",
        "reply_to",
        "timestamp",
        "type",
        "user_id",
    ];
    let pair = text_pair(text)?;
    ensure!(NAMES.contains(&&*pair.key), "the properties are {}", NAMES.join(", "));
    Ok(pair)
}

impl Publish {
    pub(super) fn run(self, client: &Client) -> Result<()> {
        let body = self.body.map_or_else(|| input::bytes("-".as_ref()), |it| Ok(it.into_vec()))?;
        let mut properties = object(self.properties);
        properties.insert(
            "delivery_mode".into(),
            if self.transient { TRANSIENT } else { PERSISTENT }.into(),
        );
        if !self.headers.is_empty() {
            properties.insert("headers".into(), object(self.headers).into());
        }
        let message = json!({
            "routing_key": self.routing_key,
            "properties": properties,
            "payload": BASE64_STANDARD.encode(body),
            "payload_encoding": "base64",
        });
        let path = Path::new("exchanges").name(&self.vhost).name(&self.exchange).name("publish");
        let answer = client.api.post(path, message)?;
        if client.json {
            print_json(&answer)?;
        }
        ensure!(answer["routed"] == true, "it reached no queue; `leveret explain` says why");
        Ok(())
    }
}
