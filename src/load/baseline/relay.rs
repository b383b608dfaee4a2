//! The physical limit of a broker on one core: it copies each publisher's bytes to its consumers'
//! sockets without looking at them.
//!
//! A client first sends its group and its role. Confirms, prefetch and `basic.get` then come from
//! arithmetic alone: bytes read, divided by the size of a message or of a request.

use std::io::{self, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::time::Duration;

use anyhow::{Result, ensure};
use bytes::{Buf, BytesMut};
use hashbrown::HashMap;
use rustix::buffer::spare_capacity;
use rustix::event::Timespec;
use rustix::event::epoll::{self, EventData, EventFlags};
use serde::{Deserialize, Serialize};
use slab::Slab;

use crate::base::limits::{LOAD_IO_BYTES, LOAD_RELAY_HELD_BYTES_MAX};
use crate::protocol::amqp091::codec::Encode;
use crate::protocol::amqp091::codec::method::BasicAck;

/// A greeting begins with this, and the relay answers with it.
pub const MAGIC: [u8; 8] = *b"relay\0\0\x02";
/// After the magic come the group and the role, in postcard's format, and then padding.
pub const GREETING_BYTES: usize = 64;

/// An epoll event names a group and a member. The member is a consumer's index, or this.
const PUBLISHER: u32 = u32::MAX;
const LISTENER: u64 = u64::MAX;

#[derive(Serialize, Deserialize)]
pub enum RelayRole {
    Publisher { message_bytes: u64, is_confirmed: bool },
    Consumer(ConsumerInput),
}

/// What the relay makes of the bytes that a consumer sends.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum ConsumerInput {
    Nothing,
    /// The bytes are copied to the publisher.
    Replies,
    /// The consumer may have `first` messages, and `each` more for every request that it sends.
    Credit {
        first: u64,
        each: u64,
        request_bytes: u64,
    },
}

struct RelayPublisher {
    stream: TcpStream,
    is_confirmed: bool,
    read_bytes: u64,
}

struct RelayConsumer {
    stream: TcpStream,
    input: ConsumerInput,
    read_bytes: u64,
    written_bytes: u64,
    /// The bytes that wait for credit.
    held: BytesMut,
}

/// A publisher, and the consumers that get its bytes.
#[derive(Default)]
struct Group {
    publisher: Option<RelayPublisher>,
    consumers: Slab<RelayConsumer>,
    message_bytes: u64,
}

pub fn listen(address: SocketAddr) -> io::Result<TcpListener> {
    let listener = TcpListener::bind(address)?;
    // As leveret does, so that the limit is not understated.
    if address.ip().is_loopback() {
        rustix::net::sockopt::set_tcp_congestion(&listener, "reno")?;
    }
    Ok(listener)
}

/// Serves until the process ends. Writes block, which is what makes it simple and fast.
pub fn serve(listener: &TcpListener, spin: bool) -> io::Result<()> {
    let poller = epoll::create(epoll::CreateFlags::CLOEXEC)?;
    epoll::add(&poller, listener, EventData::new_u64(LISTENER), EventFlags::IN)?;
    let mut groups = HashMap::<u32, Group>::new();
    let (mut events, mut buffer) = (Vec::with_capacity(256), vec![0; LOAD_IO_BYTES]);
    let mut ack = Vec::new();
    loop {
        let timeout = spin.then(Timespec::default);
        rustix::io::retry_on_intr(|| {
            epoll::wait(&poller, spare_capacity(&mut events), timeout.as_ref())
        })?;
        for event in events.drain(..).map(|event| event.data.u64()) {
            if event == LISTENER {
                let stream = listener.accept()?.0;
                let Ok((id, role)) = greet(&stream) else { continue };
                let (member, stream) = groups.entry(id).or_default().admit(stream, role);
                let event = EventData::new_u64(u64::from(id) << 32 | u64::from(member));
                epoll::add(&poller, stream, event, EventFlags::IN)?;
                continue;
            }
            let (id, member) = ((event >> 32) as u32, event as u32);
            let Some(group) = groups.get_mut(&id) else { continue };
            match member {
                PUBLISHER => group.read_publisher(&mut buffer, &mut ack),
                _ => group.read_consumer(member as usize, &mut buffer),
            }
            if group.publisher.is_none() && group.consumers.is_empty() {
                groups.remove(&id);
            }
        }
    }
}

fn greet(mut stream: &TcpStream) -> Result<(u32, RelayRole)> {
    stream.set_nodelay(true)?;
    stream.set_read_timeout(Some(Duration::from_secs(1)))?;
    stream.set_write_timeout(Some(Duration::from_secs(30)))?;
    let mut greeting = [0; GREETING_BYTES];
    stream.read_exact(&mut greeting)?;
    let (magic, group, role): ([u8; 8], _, _) = postcard::from_bytes(&greeting)?;
    ensure!(magic == MAGIC && group != u32::MAX, "not a greeting");
    stream.write_all(&MAGIC)?;
    Ok((group, role))
}

impl Group {
    fn admit(&mut self, stream: TcpStream, role: RelayRole) -> (u32, &TcpStream) {
        match role {
            RelayRole::Publisher { message_bytes, is_confirmed } => {
                self.message_bytes = message_bytes.max(1);
                let publisher =
                    self.publisher.insert(RelayPublisher { stream, is_confirmed, read_bytes: 0 });
                (PUBLISHER, &publisher.stream)
            }
            RelayRole::Consumer(input) => {
                let held = BytesMut::new();
                let consumer =
                    RelayConsumer { stream, input, read_bytes: 0, written_bytes: 0, held };
                let member = self.consumers.insert(consumer);
                (member as u32, &self.consumers[member].stream)
            }
        }
    }

    fn read_publisher(&mut self, buffer: &mut [u8], ack: &mut Vec<u8>) {
        let Some(publisher) = &mut self.publisher else { return };
        let Ok(bytes @ 1..) = publisher.stream.read(buffer) else {
            self.publisher = None;
            return;
        };
        for (_, consumer) in &mut self.consumers {
            consumer.forward(&buffer[..bytes], self.message_bytes);
        }
        let before = publisher.read_bytes / self.message_bytes;
        publisher.read_bytes += bytes as u64;
        let delivery_tag = publisher.read_bytes / self.message_bytes;
        if publisher.is_confirmed && delivery_tag > before {
            ack.clear();
            BasicAck { delivery_tag, multiple: true }.encode(1, ack);
            send(&publisher.stream, ack);
        }
    }

    fn read_consumer(&mut self, member: usize, buffer: &mut [u8]) {
        let Some(consumer) = self.consumers.get_mut(member) else { return };
        let Ok(bytes @ 1..) = consumer.stream.read(buffer) else {
            self.consumers.remove(member);
            return;
        };
        consumer.read_bytes += bytes as u64;
        if let (ConsumerInput::Replies, Some(publisher)) = (consumer.input, &self.publisher) {
            send(&publisher.stream, &buffer[..bytes]);
        }
        let released = consumer.use_credit(consumer.held.len(), self.message_bytes);
        send(&consumer.stream, &consumer.held[..released]);
        consumer.held.advance(released);
    }
}

impl RelayConsumer {
    /// Nothing is held while there is credit, so what goes at once overtakes nothing.
    fn forward(&mut self, bytes: &[u8], message_bytes: u64) {
        let (now, later) = bytes.split_at(self.use_credit(bytes.len(), message_bytes));
        send(&self.stream, now);
        if self.held.len() + later.len() <= LOAD_RELAY_HELD_BYTES_MAX {
            self.held.extend_from_slice(later);
        } else {
            hang_up(&self.stream);
        }
    }

    /// Takes as many of the bytes as the consumer has credit for.
    fn use_credit(&mut self, bytes: usize, message_bytes: u64) -> usize {
        let ConsumerInput::Credit { first, each, request_bytes } = self.input else { return bytes };
        let requests = self.read_bytes / request_bytes.max(1);
        let messages = first.saturating_add(each.saturating_mul(requests));
        let credit = messages.saturating_mul(message_bytes).saturating_sub(self.written_bytes);
        let spent = credit.min(bytes as u64);
        self.written_bytes += spent;
        spent as usize
    }
}

fn send(mut stream: &TcpStream, bytes: &[u8]) {
    if stream.write_all(bytes).is_err() {
        hang_up(stream);
    }
}

/// Shuts a socket down. The next read then finds that the peer has gone.
fn hang_up(stream: &TcpStream) {
    // Shutting down fails only if the peer has hung up first.
    let _ = stream.shutdown(Shutdown::Both);
}
