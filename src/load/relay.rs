//! The physical limit of a broker on one core: it copies each publisher's bytes to its consumers'
//! sockets without looking at them.
//!
//! A client greets it with a group and a role. Confirms, prefetch and `basic.get` then come from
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
pub(super) const MAGIC: [u8; 8] = *b"relay\0\0\x02";
/// After the magic come the group and the role, in postcard's format, and then padding.
pub(super) const GREETING_BYTES: usize = 64;

/// An event names a group and a member: one of its consumers, or this.
const PUBLISHER: u32 = u32::MAX;
const LISTENER: u64 = u64::MAX;

#[derive(Serialize, Deserialize)]
pub(super) enum Role {
    Publisher { message_bytes: u64, is_confirmed: bool },
    Consumer(Answer),
}

/// What the relay makes of the bytes that a consumer sends.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) enum Answer {
    Nothing,
    /// They go to the publisher.
    Replies,
    /// The consumer may have `first` messages, and `each` more for every request that it sends.
    Credit {
        first: u64,
        each: u64,
        request_bytes: u64,
    },
}

struct Inlet {
    stream: TcpStream,
    is_confirmed: bool,
    read_bytes: u64,
}

struct Outlet {
    stream: TcpStream,
    answer: Answer,
    read_bytes: u64,
    written_bytes: u64,
    /// What waits for credit.
    held: BytesMut,
}

#[derive(Default)]
struct Group {
    publisher: Option<Inlet>,
    consumers: Slab<Outlet>,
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

fn greet(mut stream: &TcpStream) -> Result<(u32, Role)> {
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
    fn admit(&mut self, stream: TcpStream, role: Role) -> (u32, &TcpStream) {
        match role {
            Role::Publisher { message_bytes, is_confirmed } => {
                self.message_bytes = message_bytes.max(1);
                let inlet = self.publisher.insert(Inlet { stream, is_confirmed, read_bytes: 0 });
                (PUBLISHER, &inlet.stream)
            }
            Role::Consumer(answer) => {
                let held = BytesMut::new();
                let outlet = Outlet { stream, answer, read_bytes: 0, written_bytes: 0, held };
                let member = self.consumers.insert(outlet);
                (member as u32, &self.consumers[member].stream)
            }
        }
    }

    fn read_publisher(&mut self, buffer: &mut [u8], ack: &mut Vec<u8>) {
        let Some(inlet) = &mut self.publisher else { return };
        let Ok(bytes @ 1..) = inlet.stream.read(buffer) else {
            self.publisher = None;
            return;
        };
        for (_, outlet) in &mut self.consumers {
            outlet.give(&buffer[..bytes], self.message_bytes);
        }
        let before = inlet.read_bytes / self.message_bytes;
        inlet.read_bytes += bytes as u64;
        let delivery_tag = inlet.read_bytes / self.message_bytes;
        if inlet.is_confirmed && delivery_tag > before {
            ack.clear();
            BasicAck { delivery_tag, multiple: true }.encode(1, ack);
            send(&inlet.stream, ack);
        }
    }

    fn read_consumer(&mut self, member: usize, buffer: &mut [u8]) {
        let Some(outlet) = self.consumers.get_mut(member) else { return };
        let Ok(bytes @ 1..) = outlet.stream.read(buffer) else {
            self.consumers.remove(member);
            return;
        };
        outlet.read_bytes += bytes as u64;
        if let (Answer::Replies, Some(inlet)) = (outlet.answer, &self.publisher) {
            send(&inlet.stream, &buffer[..bytes]);
        }
        let released = outlet.spend(outlet.held.len(), self.message_bytes);
        send(&outlet.stream, &outlet.held[..released]);
        outlet.held.advance(released);
    }
}

impl Outlet {
    /// Nothing is held while there is credit, so what goes at once overtakes nothing.
    fn give(&mut self, bytes: &[u8], message_bytes: u64) {
        let (now, later) = bytes.split_at(self.spend(bytes.len(), message_bytes));
        send(&self.stream, now);
        if self.held.len() + later.len() <= LOAD_RELAY_HELD_BYTES_MAX {
            self.held.extend_from_slice(later);
        } else {
            hang_up(&self.stream);
        }
    }

    /// Takes as many of the bytes as the consumer has credit for.
    fn spend(&mut self, bytes: usize, message_bytes: u64) -> usize {
        let Answer::Credit { first, each, request_bytes } = self.answer else { return bytes };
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

/// The next read then finds that the peer has gone.
fn hang_up(stream: &TcpStream) {
    // It fails only if the peer has hung up first.
    let _ = stream.shutdown(Shutdown::Both);
}
