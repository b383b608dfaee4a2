//! The properties of a message, as a content header carries them.

use super::field::{Malformed, Reader, Writer};
use super::table::Table;

macro_rules! properties {
    ($($bit:literal $name:ident: $type:ty,)*) => {
        #[derive(Clone, Copy, Debug, Default, PartialEq)]
        pub struct Properties<'a> {
            $(pub $name: Option<$type>,)*
        }

        impl<'a> Properties<'a> {
            /// Reads the flags and the properties that they announce.
            #[inline]
            pub fn decode(bytes: &'a [u8]) -> Result<Self, Malformed> {
                let mut reader = Reader::new(bytes);
                let flags: u16 = reader.read()?;
                if flags & !(0 $(| 1 << $bit)*) != 0 {
                    return Err(Malformed::PropertyFlags);
                }
                let properties = Self {
                    $($name: if flags & 1 << $bit != 0 { Some(reader.read()?) } else { None },)*
                };
                reader.finish().map(|()| properties)
            }

            pub fn encode(&self, out: &mut Vec<u8>) {
                let mut writer = Writer::new(out);
                writer.write(0 $(| u16::from(self.$name.is_some()) << $bit)*);
                $(if let Some(value) = self.$name {
                    writer.write(value);
                })*
            }
        }
    };
}

properties! {
    15 content_type: &'a [u8],
    14 content_encoding: &'a [u8],
    13 headers: Table<'a>,
    12 delivery_mode: u8,
    11 priority: u8,
    10 correlation_id: &'a [u8],
    9 reply_to: &'a [u8],
    8 expiration: &'a [u8],
    7 message_id: &'a [u8],
    6 timestamp: u64,
    5 kind: &'a [u8],
    4 user_id: &'a [u8],
    3 app_id: &'a [u8],
    2 cluster_id: &'a [u8],
}

impl Properties<'_> {
    /// The `delivery_mode` of a message that is to survive a restart.
    pub const PERSISTENT: u8 = 2;
}
