//! Publishing and getting messages.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::Deserialize;
use serde_json::value::{RawValue, to_raw_value};
use serde_json::{Value, json};

use super::{exchanges, queues};
use crate::admin::call::Call;
use crate::admin::failure::{Failure, Outcome};
use crate::admin::json::{FieldTable, Object, ShortBytes, encoded, lenient, parse, table, typed};
use crate::admin::response::reply;
use crate::base::limits::{HTTP_BODY_MAX_BYTES, HTTP_GET_MAX_BYTES};
use crate::command;
use crate::message::Properties;
use crate::session::Reply;

/// Declares the properties once, for both directions.
macro_rules! properties {
    (texts: $($text:ident $key:literal),*; numbers: $($number:ident $type:ty),*) => {
        #[derive(Deserialize)]
        pub(super) struct PropertiesBody {
            headers: Option<FieldTable>,
            $(#[serde(rename = $key)] $text: Option<ShortBytes>,)*
            $(#[serde(default, deserialize_with = "lenient")] $number: Option<$type>,)*
        }

        impl PropertiesBody {
            pub(super) fn borrowed(&self) -> Properties<'_> {
                Properties {
                    headers: self.headers.as_ref().map(|it| it.0.as_table()),
                    $($text: self.$text.as_ref().map(|it| &*it.0),)*
                    $($number: self.$number,)*
                }
            }
        }

        fn properties(of: Properties) -> Value {
            let all = [
                ("headers", of.headers.map(table)),
                $(($key, of.$text.map(|it| encoded(it).into())),)*
                $((stringify!($number), of.$number.map(Value::from)),)*
            ];
            all.into_iter().filter_map(|(name, value)| Some((name, value?))).collect()
        }
    };
}

properties! {
    texts: content_type "content_type", content_encoding "content_encoding",
        correlation_id "correlation_id", reply_to "reply_to", expiration "expiration",
        message_id "message_id", kind "type", user_id "user_id", app_id "app_id",
        cluster_id "cluster_id";
    numbers: delivery_mode u8, priority u8, timestamp u64
}

#[derive(Clone, Copy, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Encoding {
    /// In a response, a body that is not UTF-8 is Base64 all the same.
    #[default]
    #[serde(alias = "auto")]
    String,
    Base64,
}

#[derive(Deserialize)]
struct Publication {
    routing_key: ShortBytes,
    payload: String,
    #[serde(default)]
    payload_encoding: Encoding,
    /// Parsed JSON can take many times its size, so this stays text until its length is checked.
    properties: Option<Box<RawValue>>,
}

pub(super) async fn publish(call: Call) -> Outcome {
    let (mut session, exchange) = (call.open_session()?, exchanges::find(&call)?);
    let message: Publication = parse(&call.body)?;
    let properties = message.properties.as_deref().map_or("{}", RawValue::get);
    if properties.len() > HTTP_BODY_MAX_BYTES {
        return Err(Failure::bad(format_args!(
            "properties: more than {HTTP_BODY_MAX_BYTES} bytes"
        )));
    }
    let properties: PropertiesBody = typed(match parse(properties.as_bytes())? {
        Value::Object(given) => given,
        Value::Array(items) if items.is_empty() => Object::new(),
        _ => return Err(Failure::bad("properties: expected an object")),
    })?;
    let body = match message.payload_encoding {
        Encoding::String => message.payload.into_bytes(),
        Encoding::Base64 => BASE64_STANDARD
            .decode(message.payload.replace(['\r', '\n'], ""))
            .map_err(|error| Failure::bad(format_args!("payload: {error}")))?,
    };
    let routed = session
        .publish(&exchange.name, &message.routing_key.0, &properties.borrowed(), &body)
        .await?;
    Ok(reply(&json!({"routed": routed})))
}

#[derive(Clone, Copy, Deserialize)]
enum AckMode {
    #[serde(rename = "ack_requeue_false")]
    Ack,
    #[serde(rename = "reject_requeue_false")]
    Reject,
    #[serde(rename = "ack_requeue_true", alias = "reject_requeue_true")]
    Requeue,
}

#[derive(Deserialize)]
struct Fetch {
    #[serde(deserialize_with = "lenient")]
    count: usize,
    ackmode: AckMode,
    #[serde(default)]
    encoding: Encoding,
    #[serde(default, deserialize_with = "lenient")]
    truncate: Option<usize>,
}

/// A message in an answer.
pub(super) struct Shown<'a> {
    pub exchange: &'a [u8],
    pub routing_key: &'a [u8],
    pub redelivered: bool,
    /// How many messages come after this one.
    pub message_count: u64,
    pub properties: Properties<'a>,
    pub body: &'a [u8],
}

impl Shown<'_> {
    pub(super) fn json(&self, encoding: Encoding, truncate: Option<usize>) -> Value {
        let shown = &self.body[..self.body.len().min(truncate.unwrap_or(usize::MAX))];
        let (payload, encoding) = match str::from_utf8(shown) {
            Ok(text) if encoding == Encoding::String => (text.into(), "string"),
            _ => (BASE64_STANDARD.encode(shown), "base64"),
        };
        json!({
            "exchange": encoded(self.exchange),
            "routing_key": encoded(self.routing_key),
            "redelivered": self.redelivered,
            "message_count": self.message_count,
            "properties": properties(self.properties),
            "payload": payload,
            "payload_bytes": self.body.len(),
            "payload_encoding": encoding,
        })
    }
}

/// Messages are settled only when all are in hand, so a request that fails loses none.
pub(super) async fn get(call: Call) -> Outcome {
    let (mut session, queue) = (call.open_session()?, queues::find(&call)?);
    let fetch: Fetch = call.entry()?;
    let (mut messages, mut answer_bytes) = (Vec::new(), 0);
    while messages.len() < fetch.count && answer_bytes < HTTP_GET_MAX_BYTES {
        let name = queue.name.clone();
        let got = session
            .request(move |session, client, cx| session.get(&name, false, client, cx))
            .await?;
        let Reply::Got { delivered, remaining } = got else { break };
        let batch = delivered.batch.for_client(&delivered.annotations);
        let message = batch.messages().next().expect("a batch is never empty");
        let shown = Shown {
            exchange: message.exchange(),
            routing_key: message.routing_key(),
            redelivered: delivered.redelivered,
            message_count: remaining,
            properties: message.properties(),
            body: message.body(),
        };
        let message = shown.json(fetch.encoding, fetch.truncate);
        let message = to_raw_value(&message).expect("keys are strings");
        answer_bytes += message.get().len();
        messages.push(message);
    }
    let outcome = match fetch.ackmode {
        AckMode::Ack => command::Outcome::Accept,
        AckMode::Reject => command::Outcome::Reject,
        AckMode::Requeue => command::Outcome::Release { failed: false },
    };
    session
        .request(move |session, _, cx| {
            session.settle_all(outcome, cx);
            Ok(())
        })
        .await?;
    // The queue has then acted on the settlement.
    session
        .request(|session, client, cx| {
            session.close(client, cx);
            Ok(())
        })
        .await?;
    Ok(reply(&messages))
}
