//! Which conditions of a headers binding a message fails, and how narrowly.

use hashbrown::HashMap;

use super::{Distance, TYPO, UNRELATED, distance, quoted, typo_hint};
use crate::message::{Table, Value};
use crate::routing::headers::Mode;
use crate::routing::operand::{Class, with_operand};

const FAULTS_SHOWN: usize = 3;

/// A message's headers. Of two with one name the last counts.
pub(super) struct GivenHeaders<'a> {
    by_name: HashMap<&'a [u8], Value<'a>>,
    /// Each name, by its [`loose`] form.
    names: HashMap<Vec<u8>, &'a [u8]>,
}

/// A header's name without the differences that people overlook.
fn loose(name: &[u8]) -> Vec<u8> {
    name.iter().filter(|it| !b" -_".contains(it)).map(u8::to_ascii_lowercase).collect()
}

fn class(value: Value) -> Class {
    with_operand(value, |class, _| class)
}

fn value_distance(given: Value, wanted: Value) -> Distance {
    let is_brief = |it| with_operand(it, |_, bytes| bytes.len() <= 32);
    with_operand(given, |given_class, given_bytes| {
        with_operand(wanted, |wanted_class, wanted_bytes| match wanted_class {
            Class::Void => 0,
            Class::Text if given_class == Class::Text => distance(given_bytes, wanted_bytes),
            _ if given_class != wanted_class => {
                let are_brief = is_brief(given) && is_brief(wanted);
                if are_brief && given.to_string() == wanted.to_string() { TYPO } else { UNRELATED }
            }
            _ if given_bytes == wanted_bytes => 0,
            _ => UNRELATED / 2,
        })
    })
}

fn described(value: Value) -> String {
    match (value, class(value)) {
        (Value::String(text) | Value::Bytes(text), _) => format!("the string {}", quoted(text)),
        (Value::Decimal { scale, digits }, _) => format!("the decimal {digits}e-{scale}"),
        (Value::F32(number), _) => format!("the float {:?}", f64::from(number)),
        (Value::F64(number), _) => format!("the float {number:?}"),
        (_, Class::Integer) => format!("the integer {value}"),
        (_, Class::Bool) => format!("the boolean {value}"),
        (_, Class::Timestamp) => format!("the timestamp {value}"),
        (_, Class::Array) => "an array".into(),
        (_, Class::Table) => "a table".into(),
        _ => "void".into(),
    }
}

fn conditions(arguments: Table<'_>) -> (Mode, impl Iterator<Item = (&[u8], Value<'_>)>) {
    let mode = Mode::parse(arguments).expect("the binding was checked");
    (mode, arguments.iter().filter(move |(name, _)| mode.reads(name)))
}

impl<'a> GivenHeaders<'a> {
    pub(super) fn new(headers: Table<'a>) -> Self {
        Self {
            by_name: headers.iter().collect(),
            names: headers.iter().map(|(name, _)| (loose(name), name)).collect(),
        }
    }

    pub(super) fn distance(&self, arguments: Table) -> Distance {
        let (mode, conditions) = conditions(arguments);
        let each = conditions.map(|(name, wanted)| self.distance_from(name, wanted));
        if mode.needs_all { each.sum() } else { each.min().unwrap_or(UNRELATED) }
    }

    fn distance_from(&self, name: &[u8], wanted: Value) -> Distance {
        if let Some(&given) = self.by_name.get(name) {
            return value_distance(given, wanted);
        }
        let alike = self.names.get(&loose(name));
        TYPO + alike.map_or(UNRELATED, |name| value_distance(self.by_name[name], wanted))
    }

    pub(super) fn reason(&self, arguments: Table) -> String {
        let (mode, conditions) = conditions(arguments);
        let unmet = conditions.map(|(name, it)| (self.distance_from(name, it), name, it));
        let mut unmet: Vec<_> = unmet.filter(|it| it.0 > 0).collect();
        unmet.sort_by_key(|it| it.0);
        let shown = unmet.iter().take(FAULTS_SHOWN);
        let mut faults: Vec<_> = shown.map(|&(_, name, wanted)| self.fault(name, wanted)).collect();
        match unmet.len() {
            0 => faults.push("the binding wants any of its headers, and names none".into()),
            1..=FAULTS_SHOWN => {}
            all => faults.push(format!("and {} more", all - FAULTS_SHOWN)),
        }
        if !mode.needs_all {
            if unmet.len() > 1 {
                faults.push("any one would be enough".into());
            }
            if arguments.iter().any(|(name, _)| name != b"x-match" && !mode.reads(name)) {
                faults.push("`x-` headers count only with x-match=any-with-x".into());
            }
        }
        faults.join("; ")
    }

    fn fault(&self, name: &[u8], wanted: Value) -> String {
        let shown = String::from_utf8_lossy(name);
        let Some(&given) = self.by_name.get(name) else {
            return match self.names.get(&loose(name)).map(|it| String::from_utf8_lossy(it)) {
                Some(alike) => format!("header `{shown}` is missing, the message has `{alike}`"),
                None if wanted == Value::Void => format!("header `{shown}` is missing"),
                None => {
                    format!("header `{shown}` is missing, the binding wants {}", described(wanted))
                }
            };
        };
        let remark = match (given, wanted) {
            (Value::String(given), Value::String(wanted)) => typo_hint(given, wanted),
            (Value::Array(_), Value::Array(_)) | (Value::Table(_), Value::Table(_)) => {
                " with other contents"
            }
            _ => "",
        };
        let (given, wanted) = (described(given), described(wanted));
        format!("header `{shown}` is {given}, the binding wants {wanted}{remark}")
    }
}
