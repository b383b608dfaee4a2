//! The codec against the specification's layouts, a real client's bytes, and damaged input.

#[path = "codec/samples.rs"]
mod samples;

use fastrand::Rng;
use leveret::base::limits::FIELD_DEPTH_MAX;
use leveret::message::frame::{self, ContentHeader, Frame, FrameError};
use leveret::message::{ArrayBuf, Malformed, Properties, Table, TableBuf, Value};
use leveret::protocol::amqp091::codec::method::*;
use samples::{METHODS, damage, random_bytes, random_field, random_method, random_properties};

const FRAME_MAX: usize = 131_072;

fn for_seeds(count: u64, case: fn(&mut Rng)) {
    for seed in 0..count {
        let outcome = std::panic::catch_unwind(|| case(&mut Rng::with_seed(seed)));
        assert!(outcome.is_ok(), "failed with seed {seed}");
    }
}

fn written(write: impl FnOnce(&mut Vec<u8>)) -> Vec<u8> {
    let mut out = Vec::new();
    write(&mut out);
    out
}

/// Reads every value at every depth, and writes it again.
fn rebuilt(table: Table) -> TableBuf {
    fn rebuild(value: Value, push: &mut dyn FnMut(Value)) {
        match value {
            Value::Table(table) => push(Value::Table(rebuilt(table).as_table())),
            Value::Array(array) => {
                let mut copy = ArrayBuf::default();
                array.iter().for_each(|item| rebuild(item, &mut |item| copy.push(item)));
                push(Value::Array(copy.as_array()));
            }
            plain => push(plain),
        }
    }
    let mut copy = TableBuf::default();
    for (name, value) in table.iter() {
        rebuild(value, &mut |value| copy.push(name, value));
    }
    copy
}

fn only_frame(bytes: &[u8]) -> Frame<'_> {
    let frame = Frame::parse(bytes, FRAME_MAX).unwrap().unwrap();
    assert_eq!(frame.wire_bytes(), bytes.len());
    frame
}

#[test]
fn every_method_round_trips() {
    for_seeds(100, |rng| {
        for spec in METHODS {
            let (payload, channel) = (random_method(rng, spec), rng.u16(..));
            let method = Method::decode(&payload).expect(spec.2);
            assert_eq!(method.name(), spec.2);
            let bytes = written(|out| method.encode(channel, out));
            assert_eq!(
                only_frame(&bytes),
                Frame { kind: frame::METHOD, channel, payload: &payload }
            );
        }
    });
}

#[test]
fn methods_outside_the_specification_are_unknown() {
    for (class, method) in (0..=255).flat_map(|class| (0..=255).map(move |method| (class, method)))
    {
        let unknown = Err(Malformed::UnknownMethod(class.into(), method.into()));
        let is_listed = METHODS.iter().any(|it| (it.0, it.1) == (class.into(), method.into()));
        assert_eq!(
            Method::decode(&[0, class, 0, method]) != unknown,
            is_listed,
            "{class}.{method}"
        );
    }
}

#[test]
fn nested_tables_of_every_field_type_round_trip() {
    for_seeds(2000, |rng| {
        let entries = &random_field(rng, 't', 0)[4..];
        assert_eq!(rebuilt(Table::parse(entries).unwrap()).as_table().as_bytes(), entries);
    });
}

#[test]
fn any_choice_of_properties_round_trips() {
    for_seeds(2000, |rng| {
        let bytes = random_properties(rng);
        let properties = Properties::decode(&bytes).unwrap();
        assert_eq!(written(|out| properties.encode(out)), bytes);
    });
}

#[test]
fn content_round_trips_through_frames_of_any_size() {
    for_seeds(200, |rng| {
        let (channel, frame_max) = (rng.u16(..), rng.usize(9..300));
        let body_bytes = rng.usize(..4) * (frame_max - frame::OVERHEAD_BYTES) + rng.usize(..3);
        let (properties, body) = (random_properties(rng), random_bytes(rng, body_bytes));
        let bytes = written(|out| {
            frame::write_header(out, channel, body_bytes, |out| out.extend(&properties))
        });
        let expected =
            ContentHeader { class: 60, body_bytes: body_bytes as u64, properties: &properties };
        assert_eq!(ContentHeader::decode(only_frame(&bytes).payload), Ok(expected));

        let bytes = written(|out| frame::write_body(out, channel, &body, frame_max));
        let (mut rest, mut joined) = (&bytes[..], Vec::<u8>::new());
        while let Some(part) = Frame::parse(rest, frame_max).unwrap() {
            assert_eq!((part.kind, part.channel), (frame::BODY, channel));
            assert!(!part.payload.is_empty() && part.wire_bytes() <= frame_max);
            joined.extend(part.payload);
            rest = &rest[part.wire_bytes()..];
        }
        assert_eq!((joined, rest), (body, &[][..]));
    });
}

#[test]
fn frame_waits_for_its_last_byte_but_is_refused_by_its_declared_size() {
    let bytes = b"\x03\0\x01\0\0\0\x05hello\xce";
    assert!((0..bytes.len()).all(|cut| Frame::parse(&bytes[..cut], 5) == Ok(None)));
    assert_eq!(Frame::parse(&bytes[..7], 4), Err(FrameError::TooLarge { bytes: 13, frame_max: 4 }));
    assert_eq!(Frame::parse(b"\x08\0\0\0\0\0\0\xcd", 5), Err(FrameError::EndMarker(0xcd)));
}

#[test]
fn input_that_is_cut_short_or_runs_on_is_refused() {
    fn check(mut bytes: Vec<u8>, error: fn(&[u8]) -> Option<Malformed>) {
        for cut in 0..bytes.len() {
            assert_eq!(error(&bytes[..cut]), Some(Malformed::Truncated));
        }
        bytes.push(0);
        assert_eq!(error(&bytes), Some(Malformed::TrailingBytes));
    }
    for_seeds(20, |rng| {
        check(random_properties(rng), |bytes| Properties::decode(bytes).err());
        for spec in METHODS {
            check(random_method(rng, spec), |bytes| Method::decode(bytes).err());
        }
    });
    assert_eq!(ContentHeader::decode(&[0; 11]), Err(Malformed::Truncated));
}

#[test]
fn damaged_input_is_refused_or_can_be_written_and_read_again() {
    for_seeds(300, |rng| {
        for spec in METHODS {
            let mut payload = random_method(rng, spec);
            damage(rng, &mut payload);
            if let Ok(method) = Method::decode(&payload) {
                let mut bytes = written(|out| method.encode(1, out));
                assert_eq!(Method::decode(only_frame(&bytes).payload), Ok(method));
                damage(rng, &mut bytes);
                if let Ok(Some(frame)) = Frame::parse(&bytes, FRAME_MAX) {
                    assert_eq!(bytes[frame.wire_bytes() - 1], frame::END);
                }
            }
        }
    });
    for_seeds(5000, |rng| {
        let mut bytes = random_properties(rng);
        damage(rng, &mut bytes);
        if let Ok(properties) = Properties::decode(&bytes) {
            assert_eq!(written(|out| properties.encode(out)), bytes);
        }
        let mut entries = random_field(rng, 't', 0);
        damage(rng, &mut entries);
        if let Ok(table) = Table::parse(entries.get(4..).unwrap_or_default()) {
            assert_eq!(rebuilt(table).as_table().as_bytes().len(), table.as_bytes().len());
        }
    });
}

#[test]
fn unknown_field_types_and_property_flags_are_refused() {
    assert_eq!(Table::parse(b"\x01aA\0\0\0\x01?"), Err(Malformed::FieldType(b'?')));
    assert_eq!(Properties::decode(&[0, 1]), Err(Malformed::PropertyFlags));
    assert_eq!(Properties::decode(&[0, 2]), Err(Malformed::PropertyFlags));
}

#[test]
fn tables_and_arrays_nest_up_to_the_limit() {
    // The bytes that open one more level: a table's entry has a name, an array's item has none.
    for opening in [&b"\0F"[..], b"A"] {
        let error_at = |depth: usize| {
            let mut entries = if opening == b"A" { vec![0] } else { vec![] };
            for inside in (0..depth - 1).rev() {
                entries.extend(opening);
                entries.extend(((inside * (opening.len() + 4)) as u32).to_be_bytes());
            }
            Table::parse(&entries).err()
        };
        assert_eq!(error_at(FIELD_DEPTH_MAX), None);
        assert_eq!(error_at(FIELD_DEPTH_MAX + 1), Some(Malformed::TooDeep));
        assert_eq!(error_at(100_000), Some(Malformed::TooDeep));
    }
}

#[test]
fn type_letters_are_those_of_rabbitmq() {
    for (bytes, value) in [
        (&b"b\xfe"[..], Value::I8(-2)),
        (b"B\xfe", Value::U8(254)),
        (b"s\xff\xfe", Value::I16(-2)),
        (b"u\xff\xfe", Value::U16(65_534)),
        (b"i\xff\xff\xff\xfe", Value::U32(u32::MAX - 1)),
        (b"L\0\0\0\0\0\0\0\x02", Value::I64(2)),
        (b"f\x3f\xc0\0\0", Value::F32(1.5)),
        (b"d\x3f\xf8\0\0\0\0\0\0", Value::F64(1.5)),
    ] {
        assert_eq!(Table::parse(&[b"\x01k", bytes].concat()).unwrap().get("k"), Some(value));
    }
}

/// The byte strings in this test and the next were written by pika 1.5.2.
#[test]
fn methods_agree_with_pika() {
    let check = |channel, method: Method, bytes: &[u8]| {
        assert_eq!(Method::decode(only_frame(bytes).payload), Ok(method));
        assert_eq!(written(|out| method.encode(channel, out)), bytes);
    };
    let open = Method::ConnectionOpen(ConnectionOpen { vhost: b"/" });
    check(0, open, b"\x01\0\0\0\0\0\x08\0\n\0(\x01/\0\0\xce");

    let (exchange, routing_key) = (b"logs", b"a.b");
    let declare = ExchangeDeclare {
        exchange,
        kind: b"topic",
        passive: true,
        internal: true,
        no_wait: true,
        ..Default::default()
    };
    check(
        2,
        Method::ExchangeDeclare(declare),
        b"\x01\0\x02\0\0\0\x16\0(\0\n\0\0\x04logs\x05topic\x19\0\0\0\0\xce",
    );

    let arguments = TableBuf::default().with("x-max-length", Value::I32(10));
    let declare = QueueDeclare {
        queue: b"jobs",
        durable: true,
        auto_delete: true,
        arguments: arguments.as_table(),
        ..Default::default()
    };
    check(
        1,
        Method::QueueDeclare(declare),
        b"\x01\0\x01\0\0\0\"\x002\0\n\0\0\x04jobs\n\0\0\0\x12\x0cx-max-lengthI\0\0\0\n\xce",
    );

    let publish = BasicPublish { exchange, routing_key, mandatory: true, immediate: false };
    check(
        258,
        Method::BasicPublish(publish),
        b"\x01\x01\x02\0\0\0\x10\0<\0(\0\0\x04logs\x03a.b\x01\xce",
    );

    let deliver = BasicDeliver {
        consumer_tag: b"c",
        delivery_tag: 7,
        redelivered: true,
        exchange,
        routing_key,
    };
    check(
        1,
        Method::BasicDeliver(deliver),
        b"\x01\0\x01\0\0\0\x18\0<\0<\x01c\0\0\0\0\0\0\0\x07\x01\x04logs\x03a.b\xce",
    );

    let nack = BasicNack { delivery_tag: 1 << 32, multiple: false, requeue: true };
    check(1, Method::BasicNack(nack), b"\x01\0\x01\0\0\0\r\0<\0x\0\0\0\x01\0\0\0\0\x02\xce");

    assert_eq!(&frame::HEARTBEAT_FRAME, b"\x08\0\0\0\0\0\0\xce");
}

#[test]
fn content_headers_agree_with_pika() {
    let check = |body_bytes, properties: Properties, bytes: &[u8]| {
        let header = ContentHeader::decode(only_frame(bytes).payload).unwrap();
        assert_eq!(Properties::decode(header.properties), Ok(properties));
        let ours =
            written(|out| frame::write_header(out, 1, body_bytes, |out| properties.encode(out)));
        assert_eq!(ours, bytes);
    };
    let all = Properties {
        content_type: Some(b"ct"),
        content_encoding: Some(b"ce"),
        headers: Some(Table::default()),
        delivery_mode: Some(2),
        priority: Some(9),
        correlation_id: Some(b"co"),
        reply_to: Some(b"re"),
        expiration: Some(b"60"),
        message_id: Some(b"id"),
        timestamp: Some(1_700_000_000),
        kind: Some(b"ty"),
        user_id: Some(b"us"),
        app_id: Some(b"ap"),
        cluster_id: Some(b"cl"),
    };
    let bytes = b"\x02\0\x01\0\0\0:\0<\0\0\0\0\0\0\0\0\0\x05\xff\xfc\x02ct\x02ce\0\0\0\0\x02\t\
        \x02co\x02re\x0260\x02id\0\0\0\0eS\xf1\0\x02ty\x02us\x02ap\x02cl\xce";
    check(5, all, bytes);

    let mut array = ArrayBuf::default();
    array.push(Value::I32(1));
    array.push("a");
    let headers = TableBuf::default()
        .with("t", Value::Bool(true))
        .with("I", Value::I32(-2))
        .with("l", Value::I64(1 << 40))
        .with("S", "é")
        .with("x", Value::Bytes(b"\xff"))
        .with("D", Value::Decimal { scale: 2, digits: 314 })
        .with("T", Value::Timestamp(1_577_836_800))
        .with("A", Value::Array(array.as_array()))
        .with("F", Value::Table(TableBuf::default().with("V", Value::Void).as_table()));
    let bytes =
        b"\x02\0\x01\0\0\0h\0<\0\0\0\0\0\0\0\0\0\0 \0\0\0\0V\x01tt\x01\x01II\xff\xff\xff\xfe\
        \x01ll\0\0\x01\0\0\0\0\0\x01SS\0\0\0\x02\xc3\xa9\x01xx\0\0\0\x01\xff\x01DD\x02\0\0\x01:\
        \x01TT\0\0\0\0^\x0b\xe1\0\x01AA\0\0\0\x0bI\0\0\0\x01S\0\0\0\x01a\x01FF\0\0\0\x03\x01VV\xce";
    check(0, Properties { headers: Some(headers.as_table()), ..Properties::default() }, bytes);
}
