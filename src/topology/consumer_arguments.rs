//! A consumer's arguments as types.

use serde::{Deserialize, Serialize};

use super::QueueDef;
use super::arguments::{CONSUMER_ARGUMENTS, age_ms, check, invalid, refuse_foreign};
use crate::base::error::Error;
use crate::base::ids::Name;
use crate::base::time_history::TimeHistory;
use crate::message::{Table, Value};

/// Where a stream's consumer starts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum StreamOffset {
    First,
    /// The last batch that was written.
    Last,
    #[default]
    Next,
    Number(u64),
    SinceMs(u64),
}

impl StreamOffset {
    /// Puts its time on the clock of a node that is `lead_ms` ahead.
    pub fn shift_time(&mut self, lead_ms: i64) {
        if let Self::SinceMs(at_ms) = self {
            *at_ms = at_ms.saturating_add_signed(lead_ms);
        }
    }
}

/// Which of a stream's messages a consumer wants, by their `x-stream-filter-value`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct StreamFilter {
    pub values: hashbrown::HashSet<Name>,
    /// Whether the consumer also wants the messages that have no filter value.
    pub match_unfiltered: bool,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct ConsumerArguments {
    pub priority: i64,
    pub timeout_ms: Option<u64>,
    pub offset: StreamOffset,
    pub filter: Option<StreamFilter>,
}

impl ConsumerArguments {
    pub fn parse(
        given: Table,
        def: &QueueDef,
        now_ms: u64,
        history: &TimeHistory,
    ) -> Result<Self, Error> {
        let queue = def.resource();
        refuse_foreign(CONSUMER_ARGUMENTS, given, def.kind, queue)?;
        check(CONSUMER_ARGUMENTS, given, queue)?;
        let offset = match given.get("x-stream-offset") {
            None | Some(Value::String(b"next")) => Some(StreamOffset::Next),
            Some(Value::String(b"first")) => Some(StreamOffset::First),
            Some(Value::String(b"last")) => Some(StreamOffset::Last),
            Some(Value::String(age)) => {
                age_ms(age).map(|ms| StreamOffset::SinceMs(history.first_stamp_within(ms, now_ms)))
            }
            Some(Value::Timestamp(seconds)) => {
                Some(StreamOffset::SinceMs(history.first_stamp_at(seconds.saturating_mul(1000))))
            }
            Some(other) => other.as_integer().map(|n| StreamOffset::Number(n.max(0) as u64)),
        };
        let filter = given.get("x-stream-filter").map(|filter| {
            let name = |value: Value| value.as_string().map(Name::from);
            let values = match filter {
                Value::Array(values) => values.iter().map(name).collect(),
                value => name(value).map(|value| [value].into()),
            };
            let match_unfiltered =
                given.get("x-stream-match-unfiltered") == Some(Value::Bool(true));
            let filter = values.map(|values| StreamFilter { values, match_unfiltered });
            filter.ok_or_else(|| invalid("x-stream-filter", queue, "expected strings"))
        });
        let integer = |name| given.get(name).and_then(Value::as_integer);
        Ok(Self {
            priority: integer("x-priority").unwrap_or(0),
            timeout_ms: integer("x-consumer-timeout").map(|ms| ms as u64),
            offset: offset
                .ok_or_else(|| invalid("x-stream-offset", queue, "invalid_stream_offset_arg"))?,
            filter: filter.transpose()?,
        })
    }
}
