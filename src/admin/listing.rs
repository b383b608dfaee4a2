//! Lists and single records, with RabbitMQ's paging, filtering, sorting and columns.

use std::cmp::Ordering;
use std::time::{Duration, Instant};

use serde::{Serialize, Serializer};
use serde_json::Value;

use super::call::Call;
use super::failure::{Failure, Outcome};
use super::json::{Object, streamed};
use super::query::Query;

use super::stats::{MessageStats, Rate};
use crate::base::limits::{FILTER_MS, PAGE_SIZE_MAX};
use crate::topology::Pattern;

/// As in RabbitMQ.
const DEFAULT_PAGE_SIZE: usize = 100;

/// Something whose fields are worked out only when they are wanted, so that a page of a long
/// list costs little more than its own rows.
pub(super) trait Record {
    /// Null if the record has no such field.
    fn field(&self, name: &str) -> Value;

    /// Writes every field without building a tree, which would take most of a long list's time.
    fn write<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error>;

    fn to_json(&self) -> Value {
        self.write(serde_json::value::Serializer).expect("keys are strings")
    }

    /// The value at a dotted path, such as `message_stats.publish_details.rate`.
    fn at(&self, path: &str) -> Value {
        value_at(self, path)
    }
}

pub(super) fn value_at(record: &(impl Record + ?Sized), path: &str) -> Value {
    let mut steps = path.split('.');
    let top = record.field(steps.next().unwrap_or_default());
    steps.fold(top, |mut value, step| value.get_mut(step).map(Value::take).unwrap_or_default())
}

impl Record for Value {
    fn field(&self, name: &str) -> Value {
        self[name].clone()
    }

    fn write<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.serialize(serializer)
    }
}

/// A record whose tree is made whenever it is wanted, as a tree takes many times the room of its text.
pub(super) struct Deferred<'a, T> {
    pub item: T,
    pub make: &'a dyn Fn(&T) -> Value,
}

impl<T> Record for Deferred<'_, T> {
    fn field(&self, name: &str) -> Value {
        (self.make)(&self.item)[name].take()
    }

    fn write<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        (self.make)(&self.item).serialize(serializer)
    }
}

/// The value of a record's field. A field that is null is left out of the JSON.
pub(super) trait Field: Serialize {
    fn is_null(&self) -> bool {
        false
    }
}

impl Field for Value {
    fn is_null(&self) -> bool {
        *self == Value::Null
    }
}

impl<T: Field> Field for Option<T> {
    fn is_null(&self) -> bool {
        self.as_ref().is_none_or(T::is_null)
    }
}

macro_rules! never_null {
    ($($plain:ty),*) => { $(impl Field for $plain {})* };
}
never_null!(bool, u8, u16, u32, u64, usize, f64, &str, String, Rate, MessageStats);

/// Writes the two methods that a [`Record`] must have, from a list of its fields.
macro_rules! fields {
    (|$it:ident| $($name:literal => $value:expr,)*) => {
        fn field(&self, name: &str) -> serde_json::Value {
            let $it = self;
            match name {
                $($name => serde_json::json!($value),)*
                _ => serde_json::Value::Null,
            }
        }

        fn write<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
            use serde::ser::SerializeMap;
            let ($it, mut map) = (self, serializer.serialize_map(None)?);
            $(
                let value = $value;
                if !$crate::admin::listing::Field::is_null(&value) {
                    map.serialize_entry($name, &value)?;
                }
            )*
            map.end()
        }
    };
}
pub(super) use fields;

/// The order of `sort`. Nulls come first, and strings last.
fn order(one: &Value, other: &Value) -> Ordering {
    match (one, other) {
        (Value::String(one), Value::String(other)) => one.cmp(other),
        _ => {
            let rank = |it: &Value| (!it.is_null(), it.is_string(), it.as_bool(), it.as_f64());
            rank(one).partial_cmp(&rank(other)).unwrap_or(Ordering::Equal)
        }
    }
}

/// A record with the columns that a query asks for.
struct WithColumns<'a, R> {
    query: &'a Query,
    record: R,
}

impl<R: Record> Serialize for WithColumns<'_, R> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let Self { query, record } = self;
        let Some(columns) = query.text("columns") else { return record.write(serializer) };
        let mut shown = Value::Object(Object::new());
        for (path, value) in columns.split(',').map(|path| (path, record.at(path))) {
            // A value was found there, so each step but the last is an object or is missing.
            if !value.is_null() {
                *path.split('.').fold(&mut shown, |place, step| &mut place[step]) = value;
            }
        }
        shown.serialize(serializer)
    }
}

pub(super) fn one(call: &Call, record: Option<impl Record>) -> Outcome {
    call.reply(&WithColumns { query: &call.query, record: record.ok_or_else(Failure::not_found)? })
}

/// Answers with a queue or a channel, and with its consumers, of which there may be any number.
pub(super) fn one_with_consumers(
    call: &Call,
    record: Value,
    consumers: impl Iterator<Item = Value>,
) -> Outcome {
    #[derive(Serialize)]
    struct Detailed<R, C> {
        #[serde(flatten)]
        record: R,
        #[serde(skip_serializing_if = "Option::is_none")]
        consumer_details: Option<C>,
    }
    let columns = call.query.text("columns");
    let is_shown = columns.is_none_or(|all| all.split(',').any(|it| it == "consumer_details"));
    let record = WithColumns { query: &call.query, record };
    call.reply(&Detailed { record, consumer_details: is_shown.then(|| streamed(consumers)) })
}

/// What [`order`] looks at. To it all lists and objects are alike.
fn sort_key(value: Value) -> Value {
    if value.is_array() || value.is_object() { Value::Array(Vec::new()) } else { value }
}

#[derive(Serialize)]
struct Page<I> {
    items: I,
    item_count: usize,
    filtered_count: usize,
    total_count: usize,
    page: usize,
    page_size: usize,
    page_count: usize,
}

/// Keeps the records whose name contains `wanted`, in upper or lower case.
fn filter<R: Record>(query: &Query, mut records: Vec<R>, wanted: &str) -> Result<Vec<R>, Failure> {
    let pattern = query.flag("use_regex").then(|| Pattern::caseless(wanted));
    let (pattern, text) = (pattern.transpose().map_err(Failure::bad)?, wanted.to_lowercase());
    let matches = |name: &str| match &pattern {
        Some(pattern) => pattern.matches(name.as_bytes()),
        None => name.to_lowercase().contains(&text),
    };
    // Consumers and bindings have no name, so a caller may say where to look instead.
    let paths: Vec<_> = query.text("search_in").unwrap_or("name").split(',').collect();
    let deadline = Instant::now() + Duration::from_millis(FILTER_MS);
    let is_late = || pattern.is_some() && Instant::now() > deadline;
    records.retain(|record| {
        let mut paths = paths.iter().take_while(|_| !is_late());
        paths.any(|path| record.at(path).as_str().is_some_and(matches))
    });
    if is_late() {
        return Err(Failure::bad(format_args!("the pattern took over {FILTER_MS} ms")));
    }
    Ok(records)
}

pub(super) fn list<R: Record>(call: &Call, records: impl IntoIterator<Item = R>) -> Outcome {
    let query = &call.query;
    let page = query.number("page", u32::MAX as usize)?;
    let page_size = query.number("page_size", PAGE_SIZE_MAX)?.unwrap_or(DEFAULT_PAGE_SIZE);
    let mut records: Vec<R> = records.into_iter().collect();
    let total_count = records.len();
    call.memory.count(records.capacity() * size_of::<R>());
    if let Some(name) = query.text("name") {
        records = filter(query, records, name)?;
    }
    if let Some(path) = query.text("sort") {
        // A stable sort takes half as much again.
        call.memory.take(records.len() * size_of::<(Value, R)>() * 3 / 2)?;
        let mut keyed = Vec::with_capacity(records.len());
        for record in records {
            let key = sort_key(record.at(path));
            call.memory.take(key.as_str().map_or(0, str::len))?;
            keyed.push((key, record));
        }
        keyed.sort_by(|one, other| order(&one.0, &other.0));
        records = keyed.into_iter().map(|(_, record)| record).collect();
    }
    if query.flag("sort_reverse") {
        records.reverse();
    }
    let filtered_count = records.len();
    let rows = records.into_iter().map(|record| WithColumns { query, record });
    let Some(page) = page else { return call.reply(&streamed(rows)) };
    let page_count = filtered_count.div_ceil(page_size);
    if page > page_count.max(1) {
        return Err(Failure::bad(format_args!(
            "Page out of range, page: {page} page size: {page_size}, len: {filtered_count}"
        )));
    }
    let rows = rows.skip((page - 1) * page_size).take(page_size);
    let (item_count, items) = (rows.len(), streamed(rows));
    call.reply(&Page {
        items,
        item_count,
        filtered_count,
        total_count,
        page,
        page_size,
        page_count,
    })
}
