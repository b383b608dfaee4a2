//! Values as bytes, for what nodes store and send to each other.

use std::io;

use bytes::Bytes;
use serde::Serialize;
use serde::de::DeserializeOwned;

/// It allocates once, as the value may hold megabytes of messages.
pub fn encode(value: &impl Serialize) -> Bytes {
    const PLAIN: &str = "the value is plain data";
    let size = postcard::serialize_with_flavor(value, postcard::ser_flavors::Size::default());
    postcard::to_io(value, Vec::with_capacity(size.expect(PLAIN))).expect(PLAIN).into()
}

pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> io::Result<T> {
    postcard::from_bytes(bytes).map_err(|error| io::Error::new(io::ErrorKind::InvalidData, error))
}
