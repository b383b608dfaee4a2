//! Publishing and getting messages.

use std::borrow::Cow;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::Deserialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};

use super::{exchanges, queues};
use crate::admin::answer::{AnswerWriter, PayloadForm};
use crate::admin::call::Call;
use crate::admin::failure::{Failure, Outcome};
use crate::admin::json::{
    FieldTable, Object, ShortBytes, encoded, lenient, merged, parse, parse_tree, table, typed,
};
use crate::admin::response::{JSON_HEADERS, reply, written};
use crate::admin::sending::before_end;
use crate::base::limits::{HTTP_BODY_MAX_BYTES, HTTP_GET_MAX_BYTES, HTTP_PART_BYTES};
use crate::base::text::cut;
use crate::command;
use crate::message::{Batch, Message, Properties};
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
struct Publication<'a> {
    routing_key: ShortBytes,
    #[serde(borrow)]
    payload: Cow<'a, str>,
    #[serde(default)]
    payload_encoding: Encoding,
    /// Parsed JSON can take many times its size, so this stays text until its length is checked.
    #[serde(borrow)]
    properties: Option<&'a RawValue>,
}

pub(super) async fn publish(call: Call) -> Outcome {
    let (mut session, exchange) = (call.open_session()?, exchanges::find(&call)?);
    let message: Publication = parse(&call.body)?;
    let properties = message.properties.map_or("{}", RawValue::get);
    if properties.len() > HTTP_BODY_MAX_BYTES {
        return Err(Failure::bad(format_args!(
            "properties: more than {HTTP_BODY_MAX_BYTES} bytes"
        )));
    }
    let properties: PropertiesBody =
        typed(match parse_tree(properties.as_bytes(), &call.memory)? {
            Value::Object(given) => given,
            Value::Array(items) if items.is_empty() => Object::new(),
            _ => return Err(Failure::bad("properties: expected an object")),
        })?;
    let mut payload = message.payload;
    let decoded = match message.payload_encoding {
        Encoding::String => None,
        Encoding::Base64 => {
            let mut text = std::mem::take(&mut payload);
            if text.contains(['\r', '\n']) {
                text.to_mut().retain(|it| !matches!(it, '\r' | '\n'));
            }
            Some(
                BASE64_STANDARD
                    .decode(&*text)
                    .map_err(|error| Failure::bad(format_args!("payload: {error}")))?,
            )
        }
    };
    let body = decoded.as_deref().unwrap_or(payload.as_bytes());
    let routed = session
        .publish(&exchange.name, &message.routing_key.0, &properties.borrowed(), body)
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

/// The list of messages in an answer.
pub(super) struct ShownMessages<'a> {
    writer: AnswerWriter<'a>,
    encoding: Encoding,
    truncate: Option<usize>,
    count: usize,
}

impl<'a> ShownMessages<'a> {
    /// `before` is the text that comes before the list.
    pub(super) fn new(
        call: &'a Call,
        before: &str,
        encoding: Encoding,
        truncate: Option<usize>,
    ) -> Self {
        let mut writer = AnswerWriter::new(&call.memory);
        writer.text(format!("{before}[").as_bytes());
        Self { writer, encoding, truncate, count: 0 }
    }

    /// Adds a message of `batch`, with the fields of `more`. This is never refused.
    pub(super) fn push(&mut self, batch: &Batch, message: Message, more: Value) {
        let body = message.body();
        let max_bytes = self.truncate.unwrap_or(usize::MAX);
        let shown = match self.encoding {
            Encoding::String => cut(body, max_bytes),
            Encoding::Base64 => &body[..body.len().min(max_bytes)],
        };
        let (form, encoding) =
            match self.encoding == Encoding::String && str::from_utf8(shown).is_ok() {
                true => (PayloadForm::Text, "string"),
                false => (PayloadForm::Base64, "base64"),
            };
        let fields = json!({
            "exchange": encoded(message.exchange()),
            "routing_key": encoded(message.routing_key()),
            "properties": properties(message.properties()),
            "payload_bytes": body.len(),
            "payload_encoding": encoding,
        });
        let fields = merged(fields, more).to_string();
        let fields = fields.strip_suffix('}').expect("it is an object");
        let comma = if self.count == 0 { "" } else { "," };
        self.writer.text(format!("{comma}{fields},\"payload\":\"").as_bytes());
        let pinned_bytes = batch.pinned_bytes().max(batch.frames().len());
        self.writer.payload(form, batch.frames().slice_ref(shown), pinned_bytes);
        self.writer.text(b"\"}");
        self.count += 1;
    }

    pub(super) fn finish(mut self, after: &str) -> Outcome {
        self.writer.text(format!("]{after}").as_bytes());
        written(JSON_HEADERS, self.writer)
    }
}

/// Messages are removed only when the client has read nearly all of them, so a request that fails
/// or is cut off loses none.
pub(super) async fn get(call: Call) -> Outcome {
    let (mut session, queue) = (call.open_session()?, queues::find(&call)?);
    let fetch: Fetch = call.entry()?;
    let mut shown = ShownMessages::new(&call, "", fetch.encoding, fetch.truncate);
    // A message's size is known only once it has been taken, so the last may pass either bound.
    while shown.count < fetch.count
        && shown.writer.length_bytes() < HTTP_GET_MAX_BYTES as u64
        && call.memory.can_take(HTTP_PART_BYTES)
    {
        let name = queue.name.clone();
        let got = session
            .request(move |session, client, cx| session.get(&name, false, client, cx))
            .await?;
        let Reply::Got { delivered, remaining } = got else { break };
        let mut batch = delivered.batch.for_client(&delivered.annotations);
        // The next message may need the room of this one's lease.
        if batch.is_leased() && call.memory.can_take(batch.frames().len()) {
            batch = batch.copied();
        }
        let message = batch.messages().next().expect("a batch is never empty");
        shown.push(
            &batch,
            message,
            json!({"redelivered": delivered.redelivered, "message_count": remaining}),
        );
        if batch.is_leased() {
            break;
        }
    }
    let outcome = match fetch.ackmode {
        AckMode::Ack => command::Outcome::Accept,
        AckMode::Reject => command::Outcome::Reject,
        AckMode::Requeue => command::Outcome::Release { failed: false },
    };
    let settle = async move {
        session
            .request(move |session, _, cx| {
                session.settle_all(outcome, cx);
                Ok(())
            })
            .await?;
        // The queue has then acted on the settlement.
        let closed = session.request(|session, client, cx| {
            session.close(client, cx);
            Ok(())
        });
        closed.await.map(drop)
    };
    let response = shown.finish("")?;
    match fetch.ackmode {
        AckMode::Requeue => settle.await.map(|()| response),
        AckMode::Ack | AckMode::Reject => before_end(response, settle).await,
    }
}
