//! AMQP's strings, which are bytes, as JSON's, which are text.

use std::borrow::Cow;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::Deserialize;
use serde_json::Value as Json;

use crate::base::ids::Name;

/// What RabbitMQ puts before the Base64 of a string that JSON cannot hold.
const NOT_UTF8: &str = "Not UTF-8, base64 is: ";

/// For names and binding keys, which are refused when they are declared unless they are UTF-8.
pub(in crate::admin) fn text(bytes: &[u8]) -> Json {
    String::from_utf8_lossy(bytes).into()
}

/// Text that begins with the prefix is escaped too, or it would be read back as other bytes.
fn needs_escape(bytes: &[u8]) -> bool {
    str::from_utf8(bytes).is_err() || bytes.starts_with(NOT_UTF8.as_bytes())
}

/// Text from which [`decoded`] gives these very bytes back.
pub(in crate::admin) fn encoded(bytes: &[u8]) -> String {
    match needs_escape(bytes) {
        true => format!("{NOT_UTF8}{}", BASE64_STANDARD.encode(bytes)),
        false => String::from_utf8_lossy(bytes).into(),
    }
}

pub(super) fn decoded(text: &str) -> Cow<'_, [u8]> {
    let bytes = text.strip_prefix(NOT_UTF8).and_then(|rest| BASE64_STANDARD.decode(rest).ok());
    bytes.filter(|it| needs_escape(it)).map_or(text.as_bytes().into(), Cow::Owned)
}

/// Text that fits one of AMQP's short strings.
#[derive(Clone, Default, Deserialize)]
#[serde(try_from = "String")]
pub(in crate::admin) struct ShortText(pub Name);

impl TryFrom<String> for ShortText {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        short(text.as_bytes()).map(Self)
    }
}

/// A short string whose bytes need not be text, such as a routing key or a property.
#[derive(Default, Deserialize)]
#[serde(try_from = "String")]
pub(in crate::admin) struct ShortBytes(pub Name);

impl TryFrom<String> for ShortBytes {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        short(&decoded(&text)).map(Self)
    }
}

pub(super) fn short(bytes: &[u8]) -> Result<Name, &'static str> {
    (bytes.len() <= 255).then(|| bytes.into()).ok_or("it has more than 255 bytes")
}
