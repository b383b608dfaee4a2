//! Vhosts, queues and exchanges with the samples that a query asks for.

use serde::{Serialize, Serializer};
use serde_json::{Value, json};

use crate::admin::call::Call;
use crate::admin::failure::{Failure, Outcome};
use crate::admin::listing::{Record, value_at};
use crate::admin::stats::{ManagementDb, Sampling, Subject};
use crate::base::limits::{LIST_SAMPLE_STEPS_MAX, PAGE_SIZE_MAX};

struct Sampled<'a, R> {
    record: R,
    subject: Subject,
    sampling: &'a Sampling,
    db: &'a ManagementDb,
}

impl<R: Record> Sampled<'_, R> {
    fn with_samples(&self, mut tree: Value) -> Value {
        self.sampling.add_to(&mut tree, &self.db.history, &self.subject);
        tree
    }
}

impl<R: Record> Record for Sampled<'_, R> {
    fn field(&self, name: &str) -> Value {
        self.with_samples(json!({name: self.record.field(name)}))[name].take()
    }

    fn write<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.with_samples(self.record.to_json()).serialize(serializer)
    }

    /// Only a list or an object can gain samples, and what they add is otherwise null.
    fn at(&self, path: &str) -> Value {
        match self.record.at(path) {
            Value::Null | Value::Object(_) => value_at(self, path),
            plain => plain,
        }
    }
}

/// Answers with a list, as [`Call::list`] does.
pub(super) fn list<R: Record>(
    call: &Call,
    db: &ManagementDb,
    records: impl Iterator<Item = R>,
    subject: impl Fn(&R) -> Subject,
) -> Outcome {
    let sampling = &call.sampling()?;
    if sampling.steps() == 0 {
        return call.list(records);
    }
    let rows = records.map(|record| Sampled { subject: subject(&record), record, sampling, db });
    let rows: Vec<_> = rows.collect();
    let with_history = rows.iter().filter(|it| db.history.has(&it.subject)).count();
    // Sorting and filtering may look at the samples of every row, not just those of the page.
    let is_one_page = call.query.text("page").is_some()
        && ["sort", "search_in"].iter().all(|it| {
            call.query.text(it).is_none_or(|it| !it.contains("_details") && !it.contains("stats"))
        });
    let shown = if is_one_page { with_history.min(PAGE_SIZE_MAX) } else { with_history };
    if shown as u64 * sampling.steps() > LIST_SAMPLE_STEPS_MAX {
        return Err(Failure::bad(
            "these are too many samples: ask for a page, or for longer steps",
        ));
    }
    call.list(rows)
}

/// The tree of one record. If samples are asked for, its history is kept in preference to others.
pub(super) fn one(call: &Call, mut record: Value, subject: Subject) -> Result<Value, Failure> {
    let (sampling, mut db) = (call.sampling()?, call.db());
    if sampling.steps() > 0 {
        db.note_interest(&subject);
        sampling.add_to(&mut record, &db.history, &subject);
    }
    Ok(record)
}
