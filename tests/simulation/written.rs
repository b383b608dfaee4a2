//! Records which deliveries the broker has written whole to a socket, even if no client reads them.

use std::collections::BTreeMap;

use leveret::message::frame::{self, ContentHeader, Frame};
use leveret::protocol::amqp091::codec::Method;

use crate::history::{History, id_of};

#[derive(Default)]
struct Partial {
    subscription: Option<usize>,
    message: Option<usize>,
    missing_bytes: usize,
}

#[derive(Default)]
pub struct WrittenDeliveries {
    unparsed: Vec<u8>,
    /// By channel.
    deliveries: BTreeMap<u16, Partial>,
}

impl WrittenDeliveries {
    pub fn observe(&mut self, bytes: &[u8], history: &mut History) {
        self.unparsed.extend_from_slice(bytes);
        let mut at = 0;
        while let Some(frame) =
            Frame::parse(&self.unparsed[at..], usize::MAX).expect("a sound frame")
        {
            at += frame.wire_bytes();
            match (frame.kind, self.deliveries.get_mut(&frame.channel)) {
                (frame::METHOD, _) => {
                    let subscription = match Method::decode(frame.payload) {
                        Ok(Method::BasicDeliver(it)) => {
                            str::from_utf8(it.consumer_tag).unwrap().parse().ok()
                        }
                        Ok(Method::BasicGetOk(_)) => None,
                        _ => continue,
                    };
                    self.deliveries
                        .insert(frame.channel, Partial { subscription, ..Partial::default() });
                }
                (frame::HEADER, Some(partial)) => {
                    let header = ContentHeader::decode(frame.payload).expect("a sound header");
                    partial.missing_bytes = header.body_bytes as usize;
                }
                (frame::BODY, Some(partial)) => {
                    let message = *partial.message.get_or_insert_with(|| id_of(frame.payload));
                    partial.missing_bytes -= frame.payload.len();
                    if partial.missing_bytes == 0 {
                        history.written.insert((message, partial.subscription));
                        self.deliveries.remove(&frame.channel);
                    }
                }
                _ => {}
            }
        }
        self.unparsed.drain(..at);
    }
}
