//! The physical limit of a broker on one core: it copies each publisher's bytes to its consumers'
//! sockets without looking at them.
//!
//! A client greets it with a group and a role. What consumers send is dropped. Confirms come from
//! arithmetic alone: bytes copied, divided by the size of a message.

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use hashbrown::HashMap;
use rustix::buffer::spare_capacity;
use rustix::event::Timespec;
use rustix::event::epoll::{self, EventData, EventFlags};

use super::address::Address;
use super::client::{CHANNEL, Client};
use super::consumer::Consumer;
use super::plan::Plan;
use super::publisher::Publisher;
use super::session::{self, Tuning};
use super::transport::Transport;
use crate::amqp::Encode;
use crate::amqp::method::BasicAck;
use crate::config::LOAD_IO_BYTES;

/// Greetings are four words: this one, the group, whether it publishes, and the size of a message
/// if it wants confirms.
const MAGIC: u64 = u64::from_le_bytes(*b"relay\0\0\x01");
const TUNING: Tuning = Tuning { frame_max: 128 << 10, heartbeat_seconds: 0 };

struct Peer {
    stream: TcpStream,
    group: u64,
    is_publisher: bool,
    /// Zero without confirms.
    message_bytes: u64,
    copied_bytes: u64,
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
    epoll::add(&poller, listener, EventData::new_u64(0), EventFlags::IN)?;
    let mut peers = HashMap::<u64, Peer>::new();
    let mut consumers = HashMap::<u64, Vec<TcpStream>>::new();
    let (mut events, mut buffer) = (Vec::with_capacity(256), vec![0; LOAD_IO_BYTES]);
    let (mut last_id, mut ack) = (0, Vec::new());
    loop {
        let timeout = spin.then(Timespec::default);
        rustix::io::retry_on_intr(|| {
            epoll::wait(&poller, spare_capacity(&mut events), timeout.as_ref())
        })?;
        for id in events.drain(..).map(|event| event.data.u64()) {
            let Some(peer) = peers.get_mut(&id) else {
                let Ok(peer) = greet(listener.accept()?.0) else { continue };
                if !peer.is_publisher {
                    consumers.entry(peer.group).or_default().push(peer.stream.try_clone()?);
                }
                last_id += 1;
                epoll::add(&poller, &peer.stream, EventData::new_u64(last_id), EventFlags::IN)?;
                peers.insert(last_id, peer);
                continue;
            };
            let Ok(bytes @ 1..) = peer.stream.read(&mut buffer) else {
                epoll::delete(&poller, &peer.stream)?;
                consumers.remove(&peer.group);
                peers.remove(&id);
                continue;
            };
            if let (true, Some(group)) = (peer.is_publisher, consumers.get_mut(&peer.group)) {
                group.retain_mut(|consumer| consumer.write_all(&buffer[..bytes]).is_ok());
                peer.confirm(bytes as u64, &mut ack);
            }
        }
    }
}

impl Peer {
    fn confirm(&mut self, bytes: u64, ack: &mut Vec<u8>) {
        let Some(before) = self.copied_bytes.checked_div(self.message_bytes) else { return };
        self.copied_bytes += bytes;
        let delivery_tag = self.copied_bytes / self.message_bytes;
        if delivery_tag > before {
            ack.clear();
            BasicAck { delivery_tag, multiple: true }.encode(CHANNEL, ack);
            // A publisher that has gone is noticed at its next read.
            let _ = self.stream.write_all(ack);
        }
    }
}

fn greet(mut stream: TcpStream) -> Result<Peer> {
    stream.set_nodelay(true)?;
    stream.set_read_timeout(Some(Duration::from_secs(1)))?;
    stream.set_write_timeout(Some(Duration::from_secs(30)))?;
    let mut words = [[0; 8]; 4];
    stream.read_exact(words.as_flattened_mut())?;
    let [magic, group, is_publisher, message_bytes] = words.map(u64::from_le_bytes);
    ensure!(magic == MAGIC, "not a greeting");
    stream.write_all(&words[0])?;
    Ok(Peer { stream, group, is_publisher: is_publisher != 0, message_bytes, copied_bytes: 0 })
}

#[derive(Debug, thiserror::Error)]
#[error("the relay cannot run this workload: {0}")]
pub struct Unfit(pub(super) &'static str);

/// Why copying bytes cannot stand in for a broker in this workload.
pub(super) fn obstacle(plan: &Plan) -> Option<&'static str> {
    let workload = &plan.workload;
    if workload.producers == 0 || workload.consumers == 0 {
        Some("it stores nothing, so it needs publishers and consumers")
    } else if workload.rpc || workload.polling || workload.nack {
        Some("it cannot answer requests")
    } else if plan.routes.is_broadcast() && workload.producers > 1 {
        Some("it cannot merge publishers")
    } else {
        None
    }
}

fn join(address: &Address, plan: &Plan, publisher: usize, role: [u64; 2]) -> Result<Transport> {
    let mut stream = session::connect(address, plan.workload.patience)?;
    let words = [MAGIC, plan.flow_id(publisher, 0).into(), role[0], role[1]];
    stream.write_all(words.map(u64::to_le_bytes).as_flattened())?;
    let mut answer = [0; 8];
    let is_relay = stream.read_exact(&mut answer).is_ok() && answer == MAGIC.to_le_bytes();
    is_relay.then_some(stream).with_context(|| format!("{address} is not a relay"))
}

pub(super) fn connect_consumer(
    address: &Address,
    plan: &Plan,
    index: usize,
) -> Result<(Transport, Client)> {
    let stream = join(address, plan, index % plan.workload.producers, [0, 0])?;
    let consumer = Consumer::new(plan, index, "", TUNING.frame_max);
    Ok((stream, Client::new(format!("consumer {index}"), TUNING, None, Some(consumer))))
}

pub(super) fn connect_publisher(
    address: &Address,
    plan: &Plan,
    index: usize,
) -> Result<(Transport, Client)> {
    let publisher = Publisher::new(plan, index, TUNING.frame_max)?;
    let is_confirmed = plan.workload.confirm.is_some();
    ensure!(
        !is_confirmed || publisher.batches.is_uniform(),
        Unfit("it can confirm only messages that are all of one size")
    );
    let message_bytes = if is_confirmed { publisher.batches.message_bytes() } else { 0 };
    let stream = join(address, plan, index, [1, message_bytes as u64])?;
    Ok((stream, Client::new(format!("publisher {index}"), TUNING, Some(publisher), None)))
}
