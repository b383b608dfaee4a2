//! The properties of a published message that the broker acts on.

use smallvec::{SmallVec, smallvec};

use crate::base::error::{Error, ErrorKind};
use crate::base::ids::Name;
use crate::base::limits::{DURATION_MAX_MS, ROUTING_KEYS_MAX};
use crate::message::{self, BatchMeta, Properties, Value};

/// The routing key, and those of the `CC` and `BCC` headers.
pub fn routing_keys<'a>(
    key: &'a [u8],
    properties: &Properties<'a>,
) -> Result<SmallVec<[&'a [u8]; 2]>, Error> {
    let mut keys = smallvec![key];
    let headers = properties.headers.unwrap_or_default().iter();
    for (name, value) in headers.filter(|(name, _)| matches!(*name, b"CC" | b"BCC")) {
        let refuse = |fault: String| {
            ErrorKind::PreconditionFailed.because(format_args!("invalid message: {fault}"))
        };
        let Value::Array(more) = value else {
            let name = Name::from(name);
            return Err(refuse(format!(
                "{{unacceptable_type_in_header,\"{name}\",{}}}",
                value.type_name()
            )));
        };
        keys.extend(more.iter().filter_map(Value::as_string).filter(|key| key.len() <= 255));
        if keys.len() > ROUTING_KEYS_MAX {
            return Err(refuse(format!("more than {ROUTING_KEYS_MAX} routing keys")));
        }
    }
    Ok(keys)
}

#[inline]
pub(super) fn batch_meta(properties: &Properties) -> Result<BatchMeta, Error> {
    let ttl_ms = properties.expiration.map(|text| {
        let ttl_ms = str::from_utf8(text).ok().and_then(|text| text.parse::<i64>().ok());
        let fault = match ttl_ms {
            Some(ms @ ..0) => format!("{{value_negative,{ms}}}"),
            Some(ms) if ms as u64 <= DURATION_MAX_MS => return Ok(ms as u64),
            Some(ms) => format!("{{value_too_large,{ms}}}"),
            None => "no_integer".into(),
        };
        Err(ErrorKind::PreconditionFailed
            .because(format_args!("invalid expiration '{}': {fault}", Name::from(text))))
    });
    Ok(BatchMeta {
        format: message::Format::Amqp091,
        persistent: properties.delivery_mode == Some(Properties::PERSISTENT),
        priority: properties.priority.unwrap_or(0),
        ttl_ms: ttl_ms.transpose()?,
        has_bcc: properties.headers.is_some_and(|headers| headers.get(message::BCC).is_some()),
        has_died: false,
    })
}

/// A protocol calls this as soon as it knows a body's size, so that it stages none that is too large.
pub fn check_size(body_bytes: u64, max_bytes: usize) -> Result<(), Error> {
    if body_bytes > max_bytes as u64 {
        let reason =
            format!("message size {body_bytes} is larger than configured max size {max_bytes}");
        return Err(ErrorKind::PreconditionFailed.because(reason));
    }
    Ok(())
}
