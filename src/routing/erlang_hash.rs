//! The values of Erlang's `phash2`, which RabbitMQ lets its users see: in the name of a binding that
//! has arguments, and in the queue that a modulus-hash exchange chooses. Erlang promises never to
//! change them.
//!
//! Each part of a term is stirred into one word, in order, with Bob Jenkins's `lookup2`. Each kind
//! of part has a multiple of the golden ratio as its seed.

use crate::message::{Table, Value};

const GOLDEN_RATIO: u32 = 0x9e37_79b9;

#[derive(Clone, Copy)]
enum Part {
    SmallInteger = 1,
    EndOfList = 2,
    Atom = 3,
    Tuple = 9,
    LargeNegative = 10,
    LargePositive = 11,
    Float = 12,
    Binary = 13,
}

impl Part {
    fn seed(self) -> u32 {
        GOLDEN_RATIO.wrapping_mul(self as u32)
    }
}

fn mix(mut words: [u32; 3]) -> [u32; 3] {
    for (round, shift) in [13, 8, 13, 12, 16, 5, 3, 10, 15].into_iter().enumerate() {
        let [own, next, last] = [0, 1, 2].map(|step| words[(round + step) % 3]);
        let shifted = if round % 3 == 1 { last << shift } else { last >> shift };
        words[round % 3] = own.wrapping_sub(next).wrapping_sub(last) ^ shifted;
    }
    words
}

/// Adds twelve bytes to the three words, and mixes them.
fn absorb(words: [u32; 3], block: &[u8; 12]) -> [u32; 3] {
    let (parts, _) = block.as_chunks();
    mix([0, 1, 2].map(|at| words[at].wrapping_add(u32::from_le_bytes(parts[at]))))
}

#[derive(Default)]
struct Hash(u32);

impl Hash {
    fn words(&mut self, part: Part, one: u32, other: u32) {
        [_, _, self.0] =
            mix([part.seed().wrapping_add(one), part.seed().wrapping_add(other), self.0]);
    }

    fn binary(&mut self, bytes: &[u8]) {
        self.0 = self.0.wrapping_add(Part::Binary.seed());
        if bytes.is_empty() {
            return;
        }
        let (blocks, rest) = bytes.as_chunks();
        let [a, b, c] = blocks.iter().fold([GOLDEN_RATIO, GOLDEN_RATIO, self.0], absorb);
        // The last block leaves its ninth byte to the length.
        let mut last = [0; 12];
        (0..).zip(rest).for_each(|(at, &byte)| last[at + usize::from(at >= 8)] = byte);
        [_, _, self.0] = absorb([a, b, c.wrapping_add(bytes.len() as u32)], &last);
    }

    /// An atom counts as the PJW hash of its name.
    fn atom(&mut self, name: &str) {
        let hash = name.bytes().fold(0_u32, |hash, byte| {
            let hash = (hash << 4).wrapping_add(byte.into());
            let top = hash & 0xf000_0000;
            hash ^ top >> 24 ^ top
        });
        self.words(Part::Atom, hash, 0);
    }

    fn integer(&mut self, number: i128) {
        let size = number.unsigned_abs();
        if !(-1 << 27..1 << 27).contains(&number) {
            let part = if number < 0 { Part::LargeNegative } else { Part::LargePositive };
            return self.words(part, size as u32, (size >> 32) as u32);
        }
        if number < 0 {
            self.words(Part::SmallInteger, size as u32, 0);
        }
        self.words(Part::SmallInteger, number as u32, 0);
    }

    fn float(&mut self, number: f64) {
        // The sum is never a negative zero.
        let bits = (number + 0.0).to_bits();
        self.words(Part::Float, (bits >> 32) as u32, bits as u32);
    }

    fn begin_tuple(&mut self, size: u32) {
        self.words(Part::Tuple, size, 0);
    }

    fn end_list(&mut self) {
        self.words(Part::EndOfList, 2, 0);
    }

    /// RabbitMQ holds a table as a list of `{Name, Type, Value}`, and an array as one of `{Type, Value}`.
    fn table(&mut self, table: Table) {
        for (name, value) in table.iter() {
            self.begin_tuple(3);
            self.binary(name);
            self.typed(value);
        }
        self.end_list();
    }

    fn typed(&mut self, value: Value) {
        self.atom(value.type_name());
        match value {
            Value::Bool(flag) => self.atom(if flag { "true" } else { "false" }),
            Value::Void => self.atom("undefined"),
            Value::F32(number) => self.float(number.into()),
            Value::F64(number) => self.float(number),
            Value::String(bytes) | Value::Bytes(bytes) => self.binary(bytes),
            Value::Timestamp(seconds) => self.integer(seconds.into()),
            Value::Table(table) => self.table(table),
            Value::Decimal { scale, digits } => {
                self.begin_tuple(2);
                self.integer(scale.into());
                self.integer(digits.into());
            }
            Value::Array(items) => {
                for item in items.iter() {
                    self.begin_tuple(2);
                    self.typed(item);
                }
                self.end_list();
            }
            integer => {
                self.integer(integer.as_integer().expect("the other types are above").into())
            }
        }
    }
}

/// The hash of a table that is not empty, with its entries in this order.
pub fn of_table(table: Table) -> u32 {
    let mut hash = Hash::default();
    hash.table(table);
    hash.0
}

/// The hash of a list of one routing key.
pub(super) fn of_key(key: &[u8]) -> u32 {
    let mut hash = Hash::default();
    hash.binary(key);
    hash.end_list();
    hash.0
}

#[cfg(test)]
mod tests {
    use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};

    use super::*;
    use crate::message::{ArrayBuf, TableBuf};

    /// The expected values are from the `properties_key` of bindings in RabbitMQ 4.2.5.
    #[test]
    fn tables_have_the_hashes_that_rabbitmq_shows() {
        let table = |entries: &[(&str, Value)]| {
            entries.iter().fold(TableBuf::default(), |table, &(name, it)| table.with(name, it))
        };
        let array = |items: &[Value]| {
            let mut array = ArrayBuf::default();
            items.iter().for_each(|&item| array.push(item));
            array
        };
        let (long, inner) = (Value::I64, array(&[Value::I64(3)]));
        let list = array(&[long(1), "two".into(), Value::Array(inner.as_array())]);
        let inner = table(&[("k", long(2))]);
        let nested = table(&[("a", Value::Table(inner.as_table())), ("z", long(1))]);
        let text = "a longer value of text".into();
        let cases: [(&[(&str, Value)], _); _] = [
            (&[("a", "b".into())], "KCO9yA"),
            (&[("n", Value::I32(7)), ("s", "x".into())], "PF0y4A"),
            (&[("n", long(7)), ("region", text), ("x-match", "all".into())], "XBSSUw"),
            (
                &[
                    ("big", long(1 << 40)),
                    ("m", long(1 << 27)),
                    ("n", long(-5)),
                    ("neg", long(-1 << 33)),
                ],
                "R4gQrA",
            ),
            (
                &[
                    ("e", "".into()),
                    ("f", Value::F64(1.5)),
                    ("t", Value::Bool(true)),
                    ("u", Value::Bool(false)),
                ],
                "5PYSyA",
            ),
            (
                &[("l", Value::Array(list.as_array())), ("t", Value::Table(nested.as_table()))],
                "6p_ctA",
            ),
        ];
        for (entries, expected) in cases {
            let hash = of_table(table(entries).as_table());
            assert_eq!(BASE64_URL_SAFE_NO_PAD.encode(hash.to_be_bytes()), expected);
        }
    }
}
