//! A client that sends and reads single frames, for what a real one will not do or show.

use std::io::{self, BufReader, Read, Write};
use std::net::{SocketAddr, TcpStream};

use leveret::message::frame::{self, ContentHeader};
use leveret::message::{LongStr, Properties, TableBuf, Value};
use leveret::protocol::amqp091::codec::PROTOCOL_HEADER;
use leveret::protocol::amqp091::codec::method::*;

use super::TIMEOUT;

const FRAME_MAX: usize = 131_072;

#[derive(Debug, PartialEq)]
pub struct Delivered {
    pub tag: u64,
    pub redelivered: bool,
    pub body: Vec<u8>,
}

pub struct Raw {
    stream: BufReader<TcpStream>,
    /// Of the latest frame.
    payload: Vec<u8>,
}

impl Raw {
    /// Connected, with nothing sent.
    pub fn connect(address: SocketAddr) -> Self {
        let stream = TcpStream::connect(address).unwrap();
        stream.set_nodelay(true).unwrap();
        stream.set_read_timeout(Some(TIMEOUT)).unwrap();
        stream.set_write_timeout(Some(TIMEOUT)).unwrap();
        Self { stream: BufReader::new(stream), payload: Vec::new() }
    }

    /// Logged in as guest, without heartbeats, and with channel 1 open.
    pub fn open(address: SocketAddr) -> Self {
        Self::with_heartbeat(address, 0)
    }

    pub fn with_heartbeat(address: SocketAddr, heartbeat: u16) -> Self {
        let mut raw = Self::connect(address);
        let answer = raw.log_in("guest", "guest");
        assert!(matches!(answer, Method::ConnectionTune(_)), "{answer:?}");
        raw.send(0, ConnectionTuneOk { channel_max: 2047, frame_max: FRAME_MAX as u32, heartbeat });
        let answer = raw.call(0, ConnectionOpen { vhost: b"/" });
        assert!(matches!(answer, Method::ConnectionOpenOk(_)), "{answer:?}");
        let answer = raw.call(1, ChannelOpen {});
        assert!(matches!(answer, Method::ChannelOpenOk(_)), "{answer:?}");
        raw
    }

    /// Greets and gives a password. The answer is a tune or a close.
    pub fn log_in(&mut self, user: &str, password: &str) -> Method<'_> {
        self.send_login(user, password);
        self.method()
    }

    /// Does not wait for the answer.
    pub fn send_login(&mut self, user: &str, password: &str) {
        self.write(PROTOCOL_HEADER);
        assert!(matches!(self.method(), Method::ConnectionStart(_)));
        let mut capabilities = TableBuf::default();
        for name in ["authentication_failure_close", "connection.blocked", "consumer_cancel_notify"]
        {
            capabilities.push(name, Value::Bool(true));
        }
        let properties =
            TableBuf::default().with("capabilities", Value::Table(capabilities.as_table()));
        let response = format!("\0{user}\0{password}");
        self.send(
            0,
            ConnectionStartOk {
                client_properties: properties.as_table(),
                mechanism: b"PLAIN",
                response: LongStr(response.as_bytes()),
                locale: b"en_US",
            },
        )
    }

    pub fn socket(&self) -> &TcpStream {
        self.stream.get_ref()
    }

    pub fn write(&mut self, bytes: &[u8]) {
        self.socket().write_all(bytes).unwrap();
    }

    pub fn send(&mut self, channel: u16, method: impl Encode) {
        let mut out = Vec::new();
        method.encode(channel, &mut out);
        self.write(&out);
    }

    /// Sends a method, and returns the next that comes.
    pub fn call(&mut self, channel: u16, method: impl Encode) -> Method<'_> {
        self.send(channel, method);
        self.method()
    }

    /// The frames of a publish on channel 1.
    pub fn publish_frames(
        exchange: &str,
        key: &str,
        properties: Properties,
        body: &[u8],
    ) -> Vec<u8> {
        let (exchange, routing_key, mut out) = (exchange.as_bytes(), key.as_bytes(), Vec::new());
        BasicPublish { exchange, routing_key, ..Default::default() }.encode(1, &mut out);
        frame::write_header(&mut out, 1, body.len(), |out| properties.encode(out));
        frame::write_body(&mut out, 1, body, FRAME_MAX);
        out
    }

    pub fn publish(&mut self, exchange: &str, key: &str, properties: Properties, body: &[u8]) {
        self.write(&Self::publish_frames(exchange, key, properties, body));
    }

    /// Starts a consumer on channel 1.
    pub fn consume(&mut self, queue: &str, no_ack: bool) {
        let answer =
            self.call(1, BasicConsume { queue: queue.as_bytes(), no_ack, ..Default::default() });
        assert!(matches!(answer, Method::BasicConsumeOk(_)), "{answer:?}");
    }

    /// Takes direct replies on channel 1, and returns the address for them.
    pub fn reply_address(&mut self) -> String {
        const PSEUDO_QUEUE: &str = "amq.rabbitmq.reply-to";
        self.consume(PSEUDO_QUEUE, true);
        self.must(QueueDeclare { queue: b"mirror", exclusive: true, ..Default::default() });
        let reply_to = Some(PSEUDO_QUEUE.as_bytes());
        self.publish("", "mirror", Properties { reply_to, ..Default::default() }, b"");
        self.must(BasicGet { queue: b"mirror", no_ack: true });
        let header = ContentHeader::decode(self.frame().unwrap().2).unwrap();
        let address = Properties::decode(header.properties).unwrap().reply_to.unwrap();
        String::from_utf8(address.into()).unwrap()
    }

    /// The next frame's kind, channel and payload, or `None` once the broker has hung up.
    pub fn frame(&mut self) -> Option<(u8, u16, &[u8])> {
        use io::ErrorKind::{ConnectionReset, UnexpectedEof};
        let mut head = [0; frame::HEAD_BYTES];
        let read = self.stream.read_exact(&mut head).and_then(|()| {
            let [_, _, _, size @ ..] = head;
            self.payload.resize(u32::from_be_bytes(size) as usize + 1, 0);
            self.stream.read_exact(&mut self.payload)
        });
        match read {
            Err(error) if matches!(error.kind(), ConnectionReset | UnexpectedEof) => return None,
            other => other.expect("no frame came"),
        }
        assert_eq!(self.payload.pop(), Some(frame::END));
        Some((head[0], u16::from_be_bytes([head[1], head[2]]), &self.payload))
    }

    /// The next method, past any heartbeats and content, or `None` once the broker has hung up.
    pub fn try_method(&mut self) -> Option<Method<'_>> {
        while self.frame()?.0 != frame::METHOD {}
        Some(Method::decode(&self.payload).unwrap())
    }

    pub fn method(&mut self) -> Method<'_> {
        self.try_method().expect("the broker hung up")
    }

    /// The next method, which must be a delivery, with its body.
    pub fn delivery(&mut self) -> Delivered {
        self.try_delivery().expect("the broker hung up")
    }

    pub fn try_delivery(&mut self) -> Option<Delivered> {
        let (tag, redelivered) = match self.try_method()? {
            Method::BasicDeliver(it) => (it.delivery_tag, it.redelivered),
            Method::BasicGetOk(it) => (it.delivery_tag, it.redelivered),
            other => panic!("expected a delivery, got {other:?}"),
        };
        Some(Delivered { tag, redelivered, body: self.body()? })
    }

    /// The body that follows a delivery's method.
    pub fn body(&mut self) -> Option<Vec<u8>> {
        let body_bytes = ContentHeader::decode(self.frame()?.2).unwrap().body_bytes;
        let mut body = Vec::new();
        while body.len() < body_bytes as usize {
            body.extend_from_slice(self.frame()?.2);
        }
        Some(body)
    }

    /// Reads up to the close of a channel or of the connection, and returns its code and text.
    pub fn close_reason(&mut self) -> (u16, String) {
        loop {
            if let Method::ConnectionClose(ConnectionClose { reply_code, reply_text, .. })
            | Method::ChannelClose(ChannelClose { reply_code, reply_text, .. }) = self.method()
            {
                return (reply_code, String::from_utf8_lossy(reply_text).into_owned());
            }
        }
    }
}
