//! The codec against the specification's layouts, a real client's bytes, and damaged input.

use fastrand::Rng;
use leveret::amqp::frame::{self, ContentHeader, Frame, FrameError};
use leveret::amqp::method::*;
use leveret::amqp::{ArrayBuf, Malformed, Properties, Table, TableBuf, Value};
use leveret::config::FIELD_DEPTH_MAX;

const FRAME_MAX: usize = 131_072;

/// Each method's fields: a number is an integer of so many bytes, `0` a reserved byte, `b` a bit,
/// `s` a short string, `l` a long one and `t` a table.
const METHODS: &[(u16, u16, &str, &str)] = &[
    (10, 10, "connection.start", "11tll"),
    (10, 11, "connection.start-ok", "tsls"),
    (10, 20, "connection.secure", "l"),
    (10, 21, "connection.secure-ok", "l"),
    (10, 30, "connection.tune", "242"),
    (10, 31, "connection.tune-ok", "242"),
    (10, 40, "connection.open", "s00"),
    (10, 41, "connection.open-ok", "0"),
    (10, 50, "connection.close", "2s22"),
    (10, 51, "connection.close-ok", ""),
    (10, 60, "connection.blocked", "s"),
    (10, 61, "connection.unblocked", ""),
    (10, 70, "connection.update-secret", "ls"),
    (10, 71, "connection.update-secret-ok", ""),
    (20, 10, "channel.open", "0"),
    (20, 11, "channel.open-ok", "0000"),
    (20, 20, "channel.flow", "b"),
    (20, 21, "channel.flow-ok", "b"),
    (20, 40, "channel.close", "2s22"),
    (20, 41, "channel.close-ok", ""),
    (30, 10, "access.request", "sbbbbb"),
    (30, 11, "access.request-ok", "2"),
    (40, 10, "exchange.declare", "00ssbbbbbt"),
    (40, 11, "exchange.declare-ok", ""),
    (40, 20, "exchange.delete", "00sbb"),
    (40, 21, "exchange.delete-ok", ""),
    (40, 30, "exchange.bind", "00sssbt"),
    (40, 31, "exchange.bind-ok", ""),
    (40, 40, "exchange.unbind", "00sssbt"),
    (40, 51, "exchange.unbind-ok", ""),
    (50, 10, "queue.declare", "00sbbbbbt"),
    (50, 11, "queue.declare-ok", "s44"),
    (50, 20, "queue.bind", "00sssbt"),
    (50, 21, "queue.bind-ok", ""),
    (50, 30, "queue.purge", "00sb"),
    (50, 31, "queue.purge-ok", "4"),
    (50, 40, "queue.delete", "00sbbb"),
    (50, 41, "queue.delete-ok", "4"),
    (50, 50, "queue.unbind", "00ssst"),
    (50, 51, "queue.unbind-ok", ""),
    (60, 10, "basic.qos", "42b"),
    (60, 11, "basic.qos-ok", ""),
    (60, 20, "basic.consume", "00ssbbbbt"),
    (60, 21, "basic.consume-ok", "s"),
    (60, 30, "basic.cancel", "sb"),
    (60, 31, "basic.cancel-ok", "s"),
    (60, 40, "basic.publish", "00ssbb"),
    (60, 50, "basic.return", "2sss"),
    (60, 60, "basic.deliver", "s8bss"),
    (60, 70, "basic.get", "00sb"),
    (60, 71, "basic.get-ok", "8bss4"),
    (60, 72, "basic.get-empty", "0"),
    (60, 80, "basic.ack", "8b"),
    (60, 90, "basic.reject", "8b"),
    (60, 100, "basic.recover-async", "b"),
    (60, 110, "basic.recover", "b"),
    (60, 111, "basic.recover-ok", ""),
    (60, 120, "basic.nack", "8bb"),
    (85, 10, "confirm.select", "b"),
    (85, 11, "confirm.select-ok", ""),
    (90, 10, "tx.select", ""),
    (90, 11, "tx.select-ok", ""),
    (90, 20, "tx.commit", ""),
    (90, 21, "tx.commit-ok", ""),
    (90, 30, "tx.rollback", ""),
    (90, 31, "tx.rollback-ok", ""),
];

/// The properties in the same notation, from the highest flag down.
const PROPERTIES: &str = "sst11ssss8ssss";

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

fn random_bytes(rng: &mut Rng, count: usize) -> Vec<u8> {
    (0..count).map(|_| rng.u8(..)).collect()
}

fn long(bytes: &[u8]) -> Vec<u8> {
    [&(bytes.len() as u32).to_be_bytes(), bytes].concat()
}

/// One field, written without the codec.
fn random_field(rng: &mut Rng, letter: char, depth: usize) -> Vec<u8> {
    let length = rng.choice([0, 1, 2, 3, 5, 8, 13, 255]).unwrap();
    match letter {
        '0' => vec![0],
        'b' => vec![rng.u8(0..2)],
        's' => [vec![length as u8], random_bytes(rng, length)].concat(),
        'l' => long(&random_bytes(rng, length * 2)),
        't' | 'a' => {
            let mut entries = Vec::new();
            for _ in 0..rng.usize(..5 - depth) {
                let kind = rng.usize(..17);
                if letter == 't' {
                    entries.extend(random_field(rng, 's', depth));
                }
                entries.push(b"tbBsuIilfdDSxTAFV"[kind]);
                if let Some(layout) = "b1122448485ll8at".chars().nth(kind) {
                    entries.extend(random_field(rng, layout, depth + 1));
                }
            }
            long(&entries)
        }
        width => random_bytes(rng, width.to_digit(10).unwrap() as usize),
    }
}

fn random_method(rng: &mut Rng, &(class, method, _, layout): &(u16, u16, &str, &str)) -> Vec<u8> {
    let mut payload = [class.to_be_bytes(), method.to_be_bytes()].concat();
    for run in layout.as_bytes().chunk_by(|a, b| (a, b) == (&b'b', &b'b')) {
        match run[0] {
            b'b' => payload.push(rng.u8(..1 << run.len())),
            letter => payload.extend(random_field(rng, letter.into(), 0)),
        }
    }
    payload
}

fn random_properties(rng: &mut Rng) -> Vec<u8> {
    let flags = rng.u16(..) & !3;
    let present = PROPERTIES.chars().enumerate().filter(|(index, _)| flags & 0x8000 >> index != 0);
    let fields = present.flat_map(|(_, letter)| random_field(rng, letter, 0));
    flags.to_be_bytes().into_iter().chain(fields).collect()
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

fn damage(rng: &mut Rng, bytes: &mut Vec<u8>) {
    let at = rng.usize(..bytes.len());
    match rng.u8(..4) {
        0 => bytes[at] ^= 1 << rng.u8(..8),
        1 => bytes[at] = rng.choice(*b"\x00\x7f\xffAFSV").unwrap(),
        2 => bytes.insert(at, rng.u8(..)),
        _ => _ = bytes.remove(at),
    }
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
