//! Clients that use many features, and are cut off at a random byte with a reset. All that they
//! make is theirs alone, so the broker should keep nothing of them.

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use leveret::message::{LongStr, Properties, TableBuf, Value, frame};
use leveret::protocol::amqp091::codec::PROTOCOL_HEADER;
use leveret::protocol::amqp091::codec::method::*;
use rustls::{ClientConfig, ClientConnection, StreamOwned};

use super::{Broker, Raw, TIMEOUT, encoded};

/// About what a client writes in a TLS handshake.
const TLS_HANDSHAKE_BYTES: usize = 400;

/// A socket that takes only so many bytes.
struct LimitedSocket {
    socket: TcpStream,
    left_bytes: usize,
}

impl Read for LimitedSocket {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.left_bytes == 0 {
            return Err(io::ErrorKind::WriteZero.into());
        }
        self.socket.read(buffer)
    }
}

impl Write for LimitedSocket {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.left_bytes == 0 {
            return Err(io::ErrorKind::WriteZero.into());
        }
        let written = self.socket.write(&bytes[..bytes.len().min(self.left_bytes)])?;
        self.left_bytes -= written;
        Ok(written)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// What a client sends in one go.
struct Step {
    frames: Vec<u8>,
    is_answered: bool,
}

fn request(frames: Vec<u8>) -> Step {
    Step { frames, is_answered: true }
}

fn one_way(frames: Vec<u8>) -> Step {
    Step { frames, is_answered: false }
}

fn call(method: impl Encode) -> Step {
    request(encoded(1, method))
}

fn activity(rng: &mut Rng) -> Vec<Step> {
    let name = format!("own-{}", rng.u64(..));
    let own = name.as_bytes();
    let shared = rng.choice(ResettingClients::QUEUES).unwrap();
    let consume = |queue, no_ack| call(BasicConsume { queue, no_ack, ..Default::default() });
    let publish = |exchange, key: &str, properties, bytes| {
        one_way(Raw::publish_frames(exchange, key, properties, &vec![0; bytes]))
    };
    let headers = TableBuf::default()
        .with("x-deduplication-header", &*name)
        .with("x-delay", Value::I64(rng.i64(1..50)));
    let rich = Properties {
        delivery_mode: Some(rng.u8(1..=2)),
        priority: Some(rng.u8(..5)),
        headers: Some(headers.as_table()),
        ..Default::default()
    };
    match rng.u8(..6) {
        0 | 1 => {
            let expiring = TableBuf::default().with("x-expires", Value::I64(2000));
            let (exclusive, arguments) = (rng.u8(..4) > 0, expiring.as_table());
            let exchange = rng.choice(["amq.direct", "amq.topic", "amq.headers"]).unwrap();
            let arguments = if exclusive { Default::default() } else { arguments };
            let only_own = TableBuf::default().with("for", &*name);
            let bind = QueueBind {
                queue: own,
                exchange: exchange.as_bytes(),
                routing_key: own,
                arguments: only_own.as_table(),
                no_wait: false,
            };
            vec![
                call(QueueDeclare { queue: own, exclusive, arguments, ..Default::default() }),
                call(bind),
                publish(exchange, &name, rich, 100),
                consume(own, rng.bool()),
            ]
        }
        2 => vec![
            call(BasicQos { prefetch_size: 0, prefetch_count: 3, global: shared == "classic" }),
            consume(shared.as_bytes(), false),
        ],
        3 => vec![call(BasicGet { queue: b"classic", no_ack: false })],
        4 => vec![publish("", shared, rich, rng.choice([10, 10, 1000, 140_000]).unwrap())],
        _ => vec![publish(rng.choice(["delayed", "amq.fanout"]).unwrap(), &name, rich, 100)],
    }
}

fn script(rng: &mut Rng) -> Vec<Step> {
    let (mechanism, response) = (&b"PLAIN"[..], LongStr(b"\0guest\0guest"));
    let mut steps = vec![
        request(PROTOCOL_HEADER.to_vec()),
        request(encoded(0, ConnectionStartOk { mechanism, response, ..Default::default() })),
        one_way(encoded(0, ConnectionTuneOk::default())),
        request(encoded(0, ConnectionOpen { vhost: b"/" })),
        call(ChannelOpen {}),
    ];
    let is_transactional = rng.u8(..4) == 0;
    steps.push(if is_transactional { call(TxSelect {}) } else { call(ConfirmSelect::default()) });
    if rng.u8(..4) == 0 {
        let queue = b"amq.rabbitmq.reply-to";
        steps.push(call(BasicConsume { queue, no_ack: true, ..Default::default() }));
    }
    (0..rng.u8(1..6)).for_each(|_| steps.extend(activity(rng)));
    steps.push(one_way(encoded(
        1,
        BasicNack { delivery_tag: 0, multiple: true, requeue: rng.bool() },
    )));
    steps.extend(is_transactional.then(|| call(TxCommit {})));
    steps.push(call(ChannelClose::default()));
    steps.push(request(encoded(0, ConnectionClose::default())));
    steps
}

/// Waits for the answers to the first `awaited` steps, and sends the others in a rush.
fn perform(mut stream: impl Read + Write, steps: &[Step], awaited: usize) -> io::Result<()> {
    for (index, Step { frames, is_answered }) in steps.iter().enumerate() {
        stream.write_all(frames)?;
        let mut waits = *is_answered && index < awaited;
        while waits {
            let mut head = [0; frame::HEAD_BYTES];
            stream.read_exact(&mut head)?;
            let [kind, _, _, size @ ..] = head;
            let mut payload = vec![0; u32::from_be_bytes(size) as usize + 1];
            stream.read_exact(&mut payload)?;
            waits = kind != frame::METHOD
                || match Method::decode(&payload[..payload.len() - 1]).unwrap() {
                    Method::BasicDeliver(_) | Method::BasicAck(_) | Method::BasicNack(_) => true,
                    close @ (Method::ChannelClose(_) | Method::ConnectionClose(_)) => {
                        panic!("a client was refused: {close:?}")
                    }
                    _ => false,
                };
        }
    }
    Ok(())
}

pub struct ResettingClients {
    plain: SocketAddr,
    tls: (SocketAddr, Arc<ClientConfig>),
}

impl ResettingClients {
    /// The queues that all clients share. Each stays short.
    pub const QUEUES: [&str; 5] = ["classic", "quorum", "stream", "priority", "unique"];

    /// The broker must be [`Broker::with_tls`].
    pub fn of(broker: &Broker) -> Self {
        let mut raw = broker.raw();
        let short = || TableBuf::default().with("x-max-length", Value::I64(8));
        let typed = |table: TableBuf, kind| table.with("x-queue-type", kind);
        let kinds = [
            short(),
            typed(short(), "quorum"),
            typed(TableBuf::default(), "stream").with("x-max-length-bytes", Value::I64(500_000)),
            short().with("x-max-priority", Value::I64(4)).with("x-message-ttl", Value::I64(100)),
            short().with("x-message-deduplication", Value::Bool(true)),
        ];
        Self::QUEUES.iter().zip(&kinds).for_each(|(name, arguments)| raw.queue(name, arguments));
        let delaying = TableBuf::default().with("x-delayed-type", "fanout");
        raw.must(ExchangeDeclare {
            exchange: b"delayed",
            kind: b"x-delayed-message",
            durable: true,
            arguments: delaying.as_table(),
            ..Default::default()
        });
        raw.bind("classic", "delayed", "");
        let config = leveret::tls::client_config(Some(&broker.path("ca.pem")), None).unwrap();
        let tls = broker.logged("listening for AMQPS on ").parse().unwrap();
        Self { plain: broker.address(), tls: (tls, config.into()) }
    }

    /// Runs one client until its reset. One in five uses TLS.
    pub fn send_one(&self, rng: &mut Rng) {
        let (steps, is_encrypted) = (script(rng), rng.u8(..5) == 0);
        let socket =
            TcpStream::connect(if is_encrypted { self.tls.0 } else { self.plain }).unwrap();
        socket.set_nodelay(true).unwrap();
        socket.set_read_timeout(Some(TIMEOUT)).unwrap();
        socket2::SockRef::from(&socket).set_linger(Some(Duration::ZERO)).unwrap();
        // Each step is as likely to be the last, whatever its size.
        let last = rng.usize(..steps.len());
        let left_bytes = steps[..last].iter().map(|it| it.frames.len()).sum::<usize>()
            + rng.usize(..=2 * steps[last].frames.len());
        let awaited = rng.usize(..2 * steps.len());
        let outcome = if is_encrypted {
            let left_bytes = match rng.bool() {
                true => rng.usize(..TLS_HANDSHAKE_BYTES),
                false => left_bytes + TLS_HANDSHAKE_BYTES,
            };
            let session =
                ClientConnection::new(self.tls.1.clone(), self.plain.ip().into()).unwrap();
            perform(
                StreamOwned::new(session, LimitedSocket { socket, left_bytes }),
                &steps,
                awaited,
            )
        } else {
            perform(LimitedSocket { socket, left_bytes }, &steps, awaited)
        };
        if let Err(error) = outcome {
            assert_eq!(error.kind(), io::ErrorKind::WriteZero, "the broker failed a client");
        }
    }
}
