//! Field tables and arrays: checked once, then read in place.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::field::{Field, LongStr, Malformed, Reader, Writer};
use crate::base::limits::FIELD_DEPTH_MAX;

/// A field's value, with the type letters of RabbitMQ, which differ from the specification's.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Value<'a> {
    Bool(bool),
    I8(i8),
    U8(u8),
    I16(i16),
    U16(u16),
    I32(i32),
    U32(u32),
    I64(i64),
    F32(f32),
    F64(f64),
    Decimal { scale: u8, digits: u32 },
    String(&'a [u8]),
    Bytes(&'a [u8]),
    Timestamp(u64),
    Array(Array<'a>),
    Table(Table<'a>),
    Void,
}

impl<'a> Value<'a> {
    /// The number in an integer of any width.
    #[inline]
    pub fn as_integer(self) -> Option<i64> {
        match self {
            Self::I8(n) => Some(n.into()),
            Self::U8(n) => Some(n.into()),
            Self::I16(n) => Some(n.into()),
            Self::U16(n) => Some(n.into()),
            Self::I32(n) => Some(n.into()),
            Self::U32(n) => Some(n.into()),
            Self::I64(n) => Some(n),
            _ => None,
        }
    }

    #[inline]
    pub fn as_string(self) -> Option<&'a [u8]> {
        if let Self::String(text) = self { Some(text) } else { None }
    }

    /// Whether two values are equal, whatever the width of an integer.
    pub fn is_equivalent(self, other: Value) -> bool {
        self.as_integer().map_or_else(|| self == other, |n| other.as_integer() == Some(n))
    }

    /// The type's name in RabbitMQ's error messages.
    pub fn type_name(self) -> &'static str {
        match self {
            Self::Bool(_) => "bool",
            Self::I8(_) => "byte",
            Self::U8(_) => "unsignedbyte",
            Self::I16(_) => "short",
            Self::U16(_) => "unsignedshort",
            Self::I32(_) => "signedint",
            Self::U32(_) => "unsignedint",
            Self::I64(_) => "long",
            Self::F32(_) => "float",
            Self::F64(_) => "double",
            Self::Decimal { .. } => "decimal",
            Self::String(_) => "longstr",
            Self::Bytes(_) => "binary",
            Self::Timestamp(_) => "timestamp",
            Self::Array(_) => "array",
            Self::Table(_) => "table",
            Self::Void => "void",
        }
    }

    /// Reads one value without looking inside a table or an array.
    #[inline(always)]
    fn read_shallow(reader: &mut Reader<'a>) -> Result<Self, Malformed> {
        Ok(match reader.read::<u8>()? {
            b'S' => Self::String(reader.read::<LongStr>()?.0),
            b't' => Self::Bool(reader.read::<u8>()? != 0),
            b'b' => Self::I8(reader.read()?),
            b'B' => Self::U8(reader.read()?),
            b's' => Self::I16(reader.read()?),
            b'u' => Self::U16(reader.read()?),
            b'I' => Self::I32(reader.read()?),
            b'i' => Self::U32(reader.read()?),
            b'l' | b'L' => Self::I64(reader.read()?),
            b'f' => Self::F32(reader.read()?),
            b'd' => Self::F64(reader.read()?),
            b'D' => Self::Decimal { scale: reader.read()?, digits: reader.read()? },
            b'x' => Self::Bytes(reader.read::<LongStr>()?.0),
            b'T' => Self::Timestamp(reader.read()?),
            b'A' => Self::Array(Array(reader.read::<LongStr>()?.0)),
            b'F' => Self::Table(Table(reader.read::<LongStr>()?.0)),
            b'V' => Self::Void,
            command => return Err(Malformed::FieldType(command)),
        })
    }

    #[inline]
    fn write(self, writer: &mut Writer) {
        match self {
            Self::Bool(flag) => writer.write(b't').write(u8::from(flag)),
            Self::I8(n) => writer.write(b'b').write(n),
            Self::U8(n) => writer.write(b'B').write(n),
            Self::I16(n) => writer.write(b's').write(n),
            Self::U16(n) => writer.write(b'u').write(n),
            Self::I32(n) => writer.write(b'I').write(n),
            Self::U32(n) => writer.write(b'i').write(n),
            Self::I64(n) => writer.write(b'l').write(n),
            Self::F32(n) => writer.write(b'f').write(n),
            Self::F64(n) => writer.write(b'd').write(n),
            Self::Decimal { scale, digits } => writer.write(b'D').write(scale).write(digits),
            Self::String(text) => writer.write(b'S').write(LongStr(text)),
            Self::Bytes(bytes) => writer.write(b'x').write(LongStr(bytes)),
            Self::Timestamp(seconds) => writer.write(b'T').write(seconds),
            Self::Array(array) => writer.write(b'A').write(LongStr(array.0)),
            Self::Table(table) => writer.write(b'F').write(table),
            Self::Void => writer.write(b'V'),
        };
    }
}

impl<'a> From<&'a str> for Value<'a> {
    fn from(text: &'a str) -> Self {
        Self::String(text.as_bytes())
    }
}

impl fmt::Display for Value<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match (*self, self.as_integer()) {
            (_, Some(n)) => n.fmt(f),
            (Self::Bool(flag), _) => flag.fmt(f),
            (Self::F32(n), _) => n.fmt(f),
            (Self::F64(n), _) => n.fmt(f),
            (Self::Timestamp(seconds), _) => seconds.fmt(f),
            (Self::String(text) | Self::Bytes(text), _) => String::from_utf8_lossy(text).fmt(f),
            (other, _) => write!(f, "{other:?}"),
        }
    }
}

/// Checks the entries of a table (`named`) or of an array, and all that nests in them.
fn check(entries: &[u8], named: bool, depth: usize) -> Result<(), Malformed> {
    if depth > FIELD_DEPTH_MAX {
        return Err(Malformed::TooDeep);
    }
    let mut reader = Reader::new(entries);
    while !reader.rest().is_empty() {
        if named {
            reader.read::<&[u8]>()?;
        }
        match Value::read_shallow(&mut reader)? {
            Value::Table(table) => check(table.0, true, depth + 1)?,
            Value::Array(array) => check(array.0, false, depth + 1)?,
            _ => {}
        }
    }
    Ok(())
}

/// Shows `found` the command of each value's type, in well-formed entries and all that nests in them.
fn commands<'a>(entries: &'a [u8], named: bool, found: &mut impl FnMut(&'a u8)) {
    let mut reader = Reader::new(entries);
    while (!named || reader.read::<&[u8]>().is_ok())
        && let Some(command) = reader.rest().first()
    {
        found(command);
        match Value::read_shallow(&mut reader) {
            Ok(Value::Table(table)) => commands(table.0, true, found),
            Ok(Value::Array(array)) => commands(array.0, false, found),
            _ => {}
        }
    }
}

/// The entries of a well-formed table, without its length.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Table<'a>(&'a [u8]);

impl<'a> Table<'a> {
    #[inline]
    pub fn parse(entries: &'a [u8]) -> Result<Self, Malformed> {
        check(entries, true, 1).map(|()| Self(entries))
    }

    pub fn as_bytes(self) -> &'a [u8] {
        self.0
    }

    pub fn is_empty(self) -> bool {
        self.0.is_empty()
    }

    #[inline]
    pub fn iter(self) -> impl Iterator<Item = (&'a [u8], Value<'a>)> {
        let mut reader = Reader::new(self.0);
        std::iter::from_fn(move || {
            Some((reader.read().ok()?, Value::read_shallow(&mut reader).ok()?))
        })
    }

    /// The first value of that name.
    #[inline]
    pub fn get(self, name: impl AsRef<[u8]>) -> Option<Value<'a>> {
        self.iter().find(|(key, _)| *key == name.as_ref()).map(|(_, value)| value)
    }

    /// A copy with RabbitMQ's command for each 64-bit integer, if any has the specification's.
    /// py-amqp writes that one, and the clients for Go and Node.js cannot read it.
    #[inline]
    pub fn respelt(self) -> Option<TableBuf> {
        let mut copy = None;
        if self.0.contains(&b'L') {
            commands(self.0, true, &mut |command| {
                if let (b'L', Some(at)) = (command, self.0.element_offset(command)) {
                    copy.get_or_insert_with(|| TableBuf::from(self)).0[at] = b'l';
                }
            });
        }
        copy
    }
}

impl<'a> Field<'a> for Table<'a> {
    #[inline]
    fn read(reader: &mut Reader<'a>) -> Result<Self, Malformed> {
        Self::parse(reader.read::<LongStr>()?.0)
    }

    #[inline]
    fn write(self, writer: &mut Writer) {
        writer.write(LongStr(self.0));
    }
}

impl fmt::Debug for Table<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let entries = self.iter().map(|(name, value)| (String::from_utf8_lossy(name), value));
        f.debug_map().entries(entries).finish()
    }
}

/// The items of a well-formed array, without its length.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Array<'a>(&'a [u8]);

impl<'a> Array<'a> {
    pub fn as_bytes(self) -> &'a [u8] {
        self.0
    }

    pub fn iter(self) -> impl Iterator<Item = Value<'a>> {
        let mut reader = Reader::new(self.0);
        std::iter::from_fn(move || Value::read_shallow(&mut reader).ok())
    }
}

impl fmt::Debug for Array<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_list().entries(self.iter()).finish()
    }
}

/// An owned table.
#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct TableBuf(Vec<u8>);

impl TableBuf {
    /// Adds an entry. The name must fit a short string.
    #[inline]
    pub fn push<'v>(&mut self, name: impl AsRef<[u8]>, value: impl Into<Value<'v>>) {
        value.into().write(Writer::new(&mut self.0).write(name.as_ref()));
    }

    #[must_use]
    pub fn with<'v>(mut self, name: impl AsRef<[u8]>, value: impl Into<Value<'v>>) -> Self {
        self.push(name, value);
        self
    }

    pub fn clear(&mut self) {
        self.0.clear();
    }

    #[inline]
    pub fn as_table(&self) -> Table<'_> {
        Table(&self.0)
    }
}

impl From<Table<'_>> for TableBuf {
    fn from(table: Table) -> Self {
        Self(table.0.to_vec())
    }
}

impl<'a> Extend<(&'a [u8], Value<'a>)> for TableBuf {
    fn extend<I: IntoIterator<Item = (&'a [u8], Value<'a>)>>(&mut self, entries: I) {
        entries.into_iter().for_each(|(name, value)| self.push(name, value));
    }
}

impl fmt::Debug for TableBuf {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.as_table().fmt(f)
    }
}

/// An owned array.
#[derive(Clone, Default)]
pub struct ArrayBuf(Vec<u8>);

impl ArrayBuf {
    pub fn push<'v>(&mut self, value: impl Into<Value<'v>>) {
        value.into().write(&mut Writer::new(&mut self.0));
    }

    pub fn clear(&mut self) {
        self.0.clear();
    }

    pub fn as_array(&self) -> Array<'_> {
        Array(&self.0)
    }
}
