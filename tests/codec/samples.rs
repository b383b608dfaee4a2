//! Random wire bytes, laid out from the specification and without the codec.

use fastrand::Rng;

/// Each method's fields: a number is an integer of so many bytes, `0` a reserved byte, `b` a bit,
/// `s` a short string, `l` a long one and `t` a table.
pub const METHODS: &[(u16, u16, &str, &str)] = &[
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

pub fn random_bytes(rng: &mut Rng, count: usize) -> Vec<u8> {
    (0..count).map(|_| rng.u8(..)).collect()
}

fn long(bytes: &[u8]) -> Vec<u8> {
    [&(bytes.len() as u32).to_be_bytes(), bytes].concat()
}

/// One field, in the notation of `METHODS`, where `a` is an array.
pub fn random_field(rng: &mut Rng, letter: char, depth: usize) -> Vec<u8> {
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

pub fn random_method(
    rng: &mut Rng,
    &(class, method, _, layout): &(u16, u16, &str, &str),
) -> Vec<u8> {
    let mut payload = [class.to_be_bytes(), method.to_be_bytes()].concat();
    for run in layout.as_bytes().chunk_by(|a, b| (a, b) == (&b'b', &b'b')) {
        match run[0] {
            b'b' => payload.push(rng.u8(..1 << run.len())),
            letter => payload.extend(random_field(rng, letter.into(), 0)),
        }
    }
    payload
}

pub fn random_properties(rng: &mut Rng) -> Vec<u8> {
    let flags = rng.u16(..) & !3;
    let present = PROPERTIES.chars().enumerate().filter(|(index, _)| flags & 0x8000 >> index != 0);
    let fields = present.flat_map(|(_, letter)| random_field(rng, letter, 0));
    flags.to_be_bytes().into_iter().chain(fields).collect()
}

pub fn damage(rng: &mut Rng, bytes: &mut Vec<u8>) {
    let at = rng.usize(..bytes.len());
    match rng.u8(..4) {
        0 => bytes[at] ^= 1 << rng.u8(..8),
        1 => bytes[at] = rng.choice(*b"\x00\x7f\xffAFSV").unwrap(),
        2 => bytes.insert(at, rng.u8(..)),
        _ => _ = bytes.remove(at),
    }
}
