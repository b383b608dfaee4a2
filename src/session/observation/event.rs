//! One message for `amq.rabbitmq.event`. All that it says is in its key and its headers.

use super::notices::{Cause, Notice, Notices};
use crate::base::ids::{Name, QueueAddr};
use crate::base::limits::TRACE_HEADERS_MAX_BYTES;
use crate::message::{ArrayBuf, Properties, Table, TableBuf, Value};
use crate::session::Context;
use crate::topology::EVENT_EXCHANGE;

#[must_use]
pub(super) struct Event {
    key: &'static str,
    headers: TableBuf,
}

impl Event {
    pub(super) fn new(key: &'static str) -> Self {
        Self { key, headers: TableBuf::default() }
    }

    pub(super) fn with(self, name: &str, value: Value) -> Self {
        Self { headers: self.headers.with(name, value), ..self }
    }

    pub(super) fn text(self, name: &str, text: impl AsRef<[u8]>) -> Self {
        self.with(name, Value::String(text.as_ref()))
    }

    pub(super) fn flag(self, name: &str, flag: bool) -> Self {
        self.with(name, Value::Bool(flag))
    }

    pub(super) fn number(self, name: &str, number: impl TryInto<i64>) -> Self {
        self.with(name, Value::I64(number.try_into().unwrap_or(i64::MAX)))
    }

    pub(super) fn texts(self, name: &str, texts: &[String]) -> Self {
        let mut array = ArrayBuf::default();
        texts.iter().for_each(|text| array.push(&**text));
        self.with(name, Value::Array(array.as_array()))
    }

    /// A client's table is left out if it is too large or too deep to be a header.
    pub(super) fn table(self, name: &str, table: &TableBuf) -> Self {
        let entry = TableBuf::default().with(name, Value::Table(table.as_table()));
        let bytes = entry.as_table().as_bytes();
        let fits = bytes.len() <= TRACE_HEADERS_MAX_BYTES && Table::parse(bytes).is_ok();
        if fits { self.with(name, Value::Table(table.as_table())) } else { self }
    }

    /// Without a user, the broker has acted by itself.
    pub(super) fn by(self, user: Option<&Name>) -> Self {
        self.text("user_who_performed_action", user.map_or(&b"rmq-internal"[..], |it| it))
    }

    /// For an event about a client.
    pub(super) fn publish(self, cx: &mut Context) {
        self.publish_to(Cause::Client, |_| true, cx);
    }

    /// Publishes it to those of its queues that are wanted.
    pub(super) fn publish_to(
        self,
        cause: Cause,
        is_wanted: impl FnMut(&QueueAddr) -> bool,
        cx: &mut Context,
    ) {
        let Some(vhost) = cx.settings.event_vhost.clone() else { return };
        let Self { key, headers } = self.number("timestamp_in_ms", cx.wall_ms());
        let properties = Properties {
            headers: Some(headers.as_table()),
            delivery_mode: Some(Properties::PERSISTENT),
            timestamp: Some(cx.wall_ms() / 1000),
            ..Default::default()
        };
        let notice = Notice {
            cause,
            vhost: vhost.as_bytes(),
            exchange: EVENT_EXCHANGE,
            key: key.as_bytes(),
            properties,
            body: b"",
        };
        Notices::publish(&notice, is_wanted, cx);
    }
}
