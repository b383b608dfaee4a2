//! Bodies that are not the generator's own: those of files, and random JSON.

use anyhow::{Context, Result, ensure};

use super::settings::Workload;
use crate::base::limits::LOAD_ENCODED_BYTES_MAX;

/// The object `{"":""}`, whose one value takes up whatever room is left.
const JSON_MIN_BYTES: usize = 7;

/// Empty if the workload has neither.
pub(super) fn given(workload: &Workload) -> Result<Vec<Vec<u8>>> {
    if !workload.json_body {
        let read = |file| std::fs::read(file).with_context(|| format!("cannot read {file:?}"));
        return workload.body.iter().map(read).collect();
    }
    let count = usize::from(workload.body_count.unwrap_or(100));
    ensure!(
        workload.size >= JSON_MIN_BYTES,
        "--json-body needs a --size of at least {JSON_MIN_BYTES}"
    );
    ensure!(
        workload.size <= LOAD_ENCODED_BYTES_MAX / count,
        "the bodies are too large; lower --body-count"
    );
    let mut rng = fastrand::Rng::with_seed(0);
    let mut word = || String::from_iter((0..rng.usize(5..30)).map(|_| rng.alphanumeric()));
    let numbers = 0..workload.body_field_count.unwrap_or(1000);
    let mut fields =
        Vec::from_iter(numbers.map(|number| format!(r#""{}_{number}":"{}","#, word(), word())));
    let object = |_| {
        rng.shuffle(&mut fields);
        json_object(&fields, workload.size)
    };
    Ok((0..count).map(object).collect())
}

/// As many of the fields as fit, padded to exactly `bytes`.
fn json_object(fields: &[String], bytes: usize) -> Vec<u8> {
    let (mut text, mut room) = (String::from("{"), bytes - JSON_MIN_BYTES);
    for field in fields {
        let Some(left) = room.checked_sub(field.len()) else { break };
        text += field;
        room = left;
    }
    format!(r#"{text}"":"{}"}}"#, "x".repeat(room)).into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn json_bodies_are_objects_of_the_size_that_was_asked_for() {
        for size in [7, 16, 4000] {
            let workload =
                Workload { json_body: true, size, body_count: Some(3), ..Workload::default() };
            for body in given(&workload).unwrap() {
                assert_eq!(body.len(), size);
                assert!(serde_json::from_slice::<serde_json::Value>(&body).unwrap().is_object());
            }
        }
    }
}
