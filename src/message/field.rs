//! The primitive types that methods, tables and properties are made of.

use crate::base::error::{Error, ErrorKind};

/// Why bytes are not valid AMQP.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Malformed {
    #[error("a field runs past the end of its frame")]
    Truncated,
    #[error("bytes are left over after the last field")]
    TrailingBytes,
    #[error("unknown field type {0:#04x}")]
    FieldType(u8),
    #[error("tables nest deeper than {}", crate::base::limits::FIELD_DEPTH_MAX)]
    TooDeep,
    #[error("unknown method {0}.{1}")]
    UnknownMethod(u16, u16),
    #[error("unknown property flags")]
    PropertyFlags,
}

impl From<Malformed> for Error {
    fn from(cause: Malformed) -> Self {
        ErrorKind::Malformed.because(format_args!("cannot decode frame: {cause}"))
    }
}

/// A string with a 32-bit length. A plain `&[u8]` field is a short string.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct LongStr<'a>(pub &'a [u8]);

pub(crate) struct Reader<'a> {
    rest: &'a [u8],
    /// The unread bits of the last octet of booleans, below a marker bit. At most 1 if none are.
    bits: u16,
}

impl<'a> Reader<'a> {
    #[inline]
    pub(crate) fn new(bytes: &'a [u8]) -> Self {
        Self { rest: bytes, bits: 0 }
    }

    #[inline]
    pub(crate) fn rest(&self) -> &'a [u8] {
        self.rest
    }

    #[inline]
    pub(crate) fn read<T: Field<'a>>(&mut self) -> Result<T, Malformed> {
        T::read(self)
    }

    #[inline]
    pub(crate) fn finish(self) -> Result<(), Malformed> {
        if self.rest.is_empty() { Ok(()) } else { Err(Malformed::TrailingBytes) }
    }

    #[inline]
    fn take(&mut self, count: usize) -> Result<&'a [u8], Malformed> {
        self.rest.split_off(..count).ok_or(Malformed::Truncated)
    }

    #[inline]
    fn array<const N: usize>(&mut self) -> Result<[u8; N], Malformed> {
        let (first, rest) = self.rest.split_first_chunk().ok_or(Malformed::Truncated)?;
        (self.rest, self.bits) = (rest, 0);
        Ok(*first)
    }
}

pub(crate) struct Writer<'a> {
    out: &'a mut Vec<u8>,
    /// The next free bit of the last octet, or 0 if that octet does not hold booleans.
    next_bit: u8,
}

impl<'a> Writer<'a> {
    #[inline]
    pub(crate) fn new(out: &'a mut Vec<u8>) -> Self {
        Self { out, next_bit: 0 }
    }

    #[inline]
    pub(crate) fn write<'f>(&mut self, field: impl Field<'f>) -> &mut Self {
        field.write(self);
        self
    }

    #[inline]
    fn bytes(&mut self, bytes: &[u8]) {
        self.out.extend_from_slice(bytes);
        self.next_bit = 0;
    }
}

pub(crate) trait Field<'a>: Copy {
    fn read(reader: &mut Reader<'a>) -> Result<Self, Malformed>;
    fn write(self, writer: &mut Writer);
}

macro_rules! big_endian_fields {
    ($($number:ty),*) => {$(
        impl Field<'_> for $number {
            #[inline]
            fn read(reader: &mut Reader) -> Result<Self, Malformed> {
                reader.array().map(Self::from_be_bytes)
            }

            #[inline]
            fn write(self, writer: &mut Writer) {
                writer.bytes(&self.to_be_bytes());
            }
        }
    )*};
}

big_endian_fields!(u8, u16, u32, u64, i8, i16, i32, i64, f32, f64);

/// Neighbouring booleans share an octet, lowest bit first.
impl Field<'_> for bool {
    #[inline]
    fn read(reader: &mut Reader) -> Result<Self, Malformed> {
        if reader.bits <= 1 {
            reader.bits = 0x100 | u16::from(reader.read::<u8>()?);
        }
        let bit = reader.bits & 1 == 1;
        reader.bits >>= 1;
        Ok(bit)
    }

    #[inline]
    fn write(self, writer: &mut Writer) {
        if writer.next_bit == 0 {
            writer.out.push(0);
            writer.next_bit = 1;
        }
        if let (true, Some(octet)) = (self, writer.out.last_mut()) {
            *octet |= writer.next_bit;
        }
        writer.next_bit <<= 1;
    }
}

impl<'a> Field<'a> for &'a [u8] {
    #[inline]
    fn read(reader: &mut Reader<'a>) -> Result<Self, Malformed> {
        let length = reader.read::<u8>()?;
        reader.take(length.into())
    }

    #[inline]
    fn write(self, writer: &mut Writer) {
        writer.write(u8::try_from(self.len()).expect("a short string holds 255 bytes"));
        writer.bytes(self);
    }
}

impl<'a> Field<'a> for LongStr<'a> {
    #[inline]
    fn read(reader: &mut Reader<'a>) -> Result<Self, Malformed> {
        let length = reader.read::<u32>()?;
        reader.take(length as usize).map(LongStr)
    }

    #[inline]
    fn write(self, writer: &mut Writer) {
        writer.write(u32::try_from(self.0.len()).expect("a long string holds 4 GiB"));
        writer.bytes(self.0);
    }
}
