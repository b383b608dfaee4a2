//! Header values in the form in which they are compared and hashed.

use crate::message::Value;

/// Values of different classes never match. The numbers seed consistent hashing, so they are
/// fixed for ever.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Class {
    Text = 0,
    Integer = 1,
    Float = 2,
    Bool = 3,
    Decimal = 4,
    Timestamp = 5,
    Array = 6,
    Table = 7,
    Void = 8,
}

/// Calls `read` with the class of a value and bytes that are equal exactly when two values of
/// that class match. As in RabbitMQ, a number's width does not count, nor whether text came as a
/// string or as a byte array: client libraries choose those by themselves.
#[inline(always)]
pub(super) fn with_operand<R>(value: Value, read: impl FnOnce(Class, &[u8]) -> R) -> R {
    let mut number = [0; 8];
    let mut bytes_of = |bits: u64| {
        number = bits.to_le_bytes();
        None
    };
    let (class, bytes) = match value {
        Value::String(text) | Value::Bytes(text) => (Class::Text, Some(text)),
        Value::Array(array) => (Class::Array, Some(array.as_bytes())),
        Value::Table(table) => (Class::Table, Some(table.as_bytes())),
        Value::Void => (Class::Void, None),
        Value::Bool(flag) => (Class::Bool, bytes_of(flag.into())),
        Value::F32(n) => (Class::Float, bytes_of(f64::from(n).to_bits())),
        Value::F64(n) => (Class::Float, bytes_of(n.to_bits())),
        Value::Timestamp(seconds) => (Class::Timestamp, bytes_of(seconds)),
        Value::Decimal { scale, digits } => {
            (Class::Decimal, bytes_of(u64::from(scale) << 32 | u64::from(digits)))
        }
        integer => {
            let n = integer.as_integer().expect("every other value is an integer");
            (Class::Integer, bytes_of(n.cast_unsigned()))
        }
    };
    read(class, bytes.unwrap_or(&number))
}
