//! What the broker writes to one client, held to the protocol whatever that client has sent.

use std::collections::BTreeMap;

use leveret::message::Properties;
use leveret::message::frame::{self, ContentHeader, Frame};
use leveret::protocol::amqp091::codec::{Method, PROTOCOL_HEADER};

#[derive(Clone, Copy, Debug, Default, PartialEq)]
enum Next {
    #[default]
    Method,
    Header,
    Body {
        bytes: u64,
    },
}

#[derive(Default)]
struct Channel {
    next: Next,
    last_tag: u64,
}

#[derive(Default)]
pub struct Output {
    unparsed: Vec<u8>,
    /// The open channels.
    channels: BTreeMap<u16, Channel>,
    has_ended: bool,
    /// Known unless the client makes its own handshake.
    pub frame_max: Option<usize>,
    pub deliveries: u64,
    pub acks: u64,
    /// The name in the last `queue.declare-ok`.
    pub queue: Vec<u8>,
    /// The last `reply_to` of a message.
    pub reply_to: Vec<u8>,
    /// The texts of the broker's closes.
    pub refusals: Vec<String>,
}

impl Output {
    pub fn receive(&mut self, bytes: &[u8]) {
        let mut unparsed = std::mem::take(&mut self.unparsed);
        unparsed.extend_from_slice(bytes);
        let mut at = 0;
        // The answer to a foreign greeting is no frame.
        while !PROTOCOL_HEADER.starts_with(&unparsed)
            && let Some(frame) = Frame::parse(&unparsed[at..], 1 << 20).expect("a frame is whole")
        {
            at += frame.wire_bytes();
            self.take(frame);
        }
        unparsed.drain(..at);
        self.unparsed = unparsed;
    }

    fn take(&mut self, frame: Frame) {
        if frame.kind == frame::HEARTBEAT {
            return assert_eq!((frame.channel, frame.payload), (0, &[][..]));
        }
        assert!(!self.has_ended, "{frame:?} follows connection.close-ok");
        let channel = self.channels.get_mut(&frame.channel);
        match (frame.kind, channel.map(|it| &mut it.next)) {
            (frame::METHOD, None | Some(Next::Method)) => {
                self.take_method(frame.channel, Method::decode(frame.payload).expect("a method"))
            }
            (frame::HEADER, Some(next @ Next::Header)) => {
                let header = ContentHeader::decode(frame.payload).expect("a content header");
                let properties = Properties::decode(header.properties).expect("properties");
                properties.reply_to.into_iter().for_each(|name| self.reply_to = name.into());
                assert_eq!(header.class, frame::BASIC_CLASS);
                *next = body_of(header.body_bytes);
            }
            (frame::BODY, Some(next @ &mut Next::Body { bytes })) => {
                assert!(self.frame_max.is_none_or(|max| frame.wire_bytes() <= max));
                let left = bytes.checked_sub(frame.payload.len() as u64);
                *next = body_of(left.expect("a body has the size that its header gives"));
            }
            (_, next) => panic!("{frame:?} comes where {next:?} is due"),
        }
    }

    fn take_method(&mut self, number: u16, method: Method) {
        match (method, self.channels.get_mut(&number)) {
            (Method::ChannelOpenOk(_), _) => _ = self.channels.insert(number, Channel::default()),
            (Method::ChannelCloseOk(_), _) => _ = self.channels.remove(&number),
            (Method::ConnectionCloseOk(_), _) => self.has_ended = true,
            (Method::ConnectionClose(close), _) => self.note_refusal(close.reply_text),
            (_, None) => assert_eq!(number, 0, "{method:?} is for a channel that is not open"),
            (Method::ChannelClose(close), _) => {
                self.channels.remove(&number);
                self.note_refusal(close.reply_text);
            }
            (Method::BasicDeliver(deliver), Some(channel)) => {
                channel.deliver(deliver.delivery_tag);
                self.deliveries += 1;
            }
            (Method::BasicGetOk(got), Some(channel)) => channel.deliver(got.delivery_tag),
            (Method::BasicReturn(_), Some(channel)) => channel.next = Next::Header,
            (Method::BasicAck(_), _) => self.acks += 1,
            (Method::QueueDeclareOk(declared), _) => self.queue = declared.queue.into(),
            _ => {}
        }
    }

    fn note_refusal(&mut self, text: &[u8]) {
        self.refusals.push(String::from_utf8(text.into()).expect("a reply's text is UTF-8"));
    }
}

impl Channel {
    fn deliver(&mut self, tag: u64) {
        assert_eq!(tag, self.last_tag + 1, "delivery tags count up");
        (self.last_tag, self.next) = (tag, Next::Header);
    }
}

fn body_of(bytes: u64) -> Next {
    if bytes == 0 { Next::Method } else { Next::Body { bytes } }
}
