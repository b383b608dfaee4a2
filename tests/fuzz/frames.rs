//! The `frames` target: frames, methods, tables and properties.
//!
//! What decodes must encode to bytes that decode to the same, and no part of a frame may pass for
//! a whole one.

use std::fmt::Debug;

use leveret::base::limits::{FIELD_DEPTH_MAX, FRAME_MIN_BYTES};
use leveret::message::frame::{self, ContentHeader, Frame};
use leveret::message::{ArrayBuf, Properties, Table, TableBuf, Value};
use leveret::protocol::amqp091::codec::{Encode, Method};

use self::samples::{METHODS, random_field, random_method, random_properties};

#[expect(dead_code, reason = "libFuzzer does its own damage")]
#[path = "../codec/samples.rs"]
mod samples;

pub fn run(input: &[u8]) {
    // As payloads too, so that a mutation need not keep a frame's length right.
    method(input);
    properties(input);
    table(input);
    let mut rest = input;
    while let Ok(Some(found)) = Frame::parse(rest, FRAME_MIN_BYTES) {
        let mut written = Vec::new();
        frame::write(&mut written, found.kind, found.channel, |out| out.extend(found.payload));
        assert_eq!(Some(&written[..]), rest.split_off(..found.wire_bytes()));
        assert!(found.payload.len() <= FRAME_MIN_BYTES);
        for cut in [0, written.len() / 2, written.len() - 1] {
            assert_eq!(Frame::parse(&written[..cut], FRAME_MIN_BYTES), Ok(None));
        }
        method(found.payload);
        ContentHeader::decode(found.payload).into_iter().for_each(|it| properties(it.properties));
    }
}

fn method(payload: &[u8]) {
    let Ok(method) = Method::decode(payload) else { return };
    let mut written = Vec::new();
    method.encode(7, &mut written);
    let frame = Frame::parse(&written, usize::MAX).unwrap().unwrap();
    assert_eq!((frame.kind, frame.channel, frame.wire_bytes()), (frame::METHOD, 7, written.len()));
    assert_eq!(Method::decode(frame.payload), Ok(method));
    assert!(Method::decode(&payload[..payload.len() - 1]).is_err());
    assert!(Method::decode(&[payload, &[0]].concat()).is_err());
}

fn properties(bytes: &[u8]) {
    let Ok(properties) = Properties::decode(bytes) else { return };
    let mut written = Vec::new();
    properties.encode(&mut written);
    assert_eq!(written, bytes);
    properties.headers.into_iter().for_each(|headers| table(headers.as_bytes()));
}

fn table(entries: &[u8]) {
    let Ok(table) = Table::parse(entries) else { return };
    let copy = rebuilt(table, 1);
    // A value has one size but may have two spellings, so an entry that was skipped shows here.
    assert_eq!(copy.as_table().as_bytes().len(), entries.len());
    assert_alike(Table::parse(copy.as_table().as_bytes()).unwrap(), table);
    if let Some(respelt) = table.respelt() {
        assert_alike(Table::parse(respelt.as_table().as_bytes()).unwrap(), table);
        assert_eq!(respelt.as_table().respelt(), None);
    }
    if let Some((name, value)) = table.iter().next() {
        assert_alike(table.get(name), Some(value));
    }
}

/// Compares two values by their debug texts, as a NaN does not equal itself.
fn assert_alike<T: Debug>(one: T, other: T) {
    assert_eq!(format!("{one:?}"), format!("{other:?}"));
}

/// A copy that is made value by value, at every depth.
fn rebuilt(table: Table, depth: usize) -> TableBuf {
    assert!(depth <= FIELD_DEPTH_MAX);
    let mut copy = TableBuf::default();
    table.iter().for_each(|(name, it)| rebuild(it, depth, &mut |it| copy.push(name, it)));
    copy
}

fn rebuild(value: Value, depth: usize, put: &mut dyn FnMut(Value)) {
    match value {
        Value::Table(table) => put(Value::Table(rebuilt(table, depth + 1).as_table())),
        Value::Array(array) => {
            assert!(depth < FIELD_DEPTH_MAX);
            let mut copy = ArrayBuf::default();
            array.iter().for_each(|item| rebuild(item, depth + 1, &mut |it| copy.push(it)));
            put(Value::Array(copy.as_array()));
        }
        plain => put(plain),
    }
}

/// Tables within each other, `depth` in all.
pub fn nested(depth: usize) -> TableBuf {
    let wrap = |inner: TableBuf, _| TableBuf::default().with("", Value::Table(inner.as_table()));
    (1..depth).fold(TableBuf::default(), wrap)
}

pub fn every_property() -> Properties<'static> {
    let text = Some(&b"text"[..]);
    Properties {
        content_type: text,
        content_encoding: text,
        headers: Some(Table::default()),
        delivery_mode: Some(Properties::PERSISTENT),
        priority: Some(1),
        correlation_id: text,
        reply_to: text,
        expiration: Some(b"60000"),
        message_id: text,
        timestamp: Some(1),
        kind: text,
        user_id: Some(b"guest"),
        app_id: text,
        cluster_id: text,
    }
}

pub fn seeds() -> Vec<Vec<u8>> {
    let rng = &mut fastrand::Rng::with_seed(0);
    let mut seeds: Vec<_> = METHODS.iter().map(|method| random_method(rng, method)).collect();
    let mut frames = Vec::new();
    frame::write(&mut frames, frame::METHOD, 1, |out| out.extend(&seeds[0]));
    frame::write_header(&mut frames, 1, 4, |out| out.extend(random_properties(rng)));
    frame::write_body(&mut frames, 1, b"body", FRAME_MIN_BYTES);
    seeds.extend((0..8).map(|_| random_properties(rng)));
    seeds.extend((0..8).map(|_| random_field(rng, 't', 0).split_off(4)));
    seeds.extend([frames, nested(FIELD_DEPTH_MAX).as_table().as_bytes().into()]);
    seeds
}
