//! The acceptor's end of a connection: it delivers messages, and acknowledges them.

use std::convert::Infallible;
use std::time::{Duration, Instant};

use super::faults::Fault;
use super::frame::{self, Frame, Kind};
use super::inbox::Generation;
use super::peer::Peer;
use super::status::End;
use super::wire::Wire;
use super::writer::SHRINK_INTERVAL;
use super::{Channel, Event, Message, Shared};

/// A reliable message is answered, but only once in this time or for this many bytes.
const ACK_INTERVAL: Duration = Duration::from_millis(20);
const ACK_BYTES: usize = 1 << 20;
/// Anything else is answered once in this time, to show that the connection is alive.
const SIGN_OF_LIFE_INTERVAL: Duration = Duration::from_millis(400);

pub(super) struct Reader<'a, M> {
    shared: &'a Shared<M>,
    wire: Wire,
    peer: &'a Peer<M>,
    channel: Channel,
    generation: Generation,
}

impl<'a, M: Message> Reader<'a, M> {
    /// Returns why the connection ended.
    pub(super) fn run(
        shared: &'a Shared<M>,
        wire: Wire,
        peer: &'a Peer<M>,
        channel: Channel,
    ) -> Fault {
        let end = End::Accepted(channel);
        let mut inbox = peer.inbox(channel);
        let generation = inbox.take_over();
        // The peer may have seen a break that this end has not.
        peer.update(shared, |status| status.broke(end));
        peer.update(shared, |status| status.opened(end));
        drop(inbox);

        let Err(fault) = Self { shared, wire, peer, channel, generation }.read();
        let inbox = peer.inbox(channel);
        if inbox.belongs_to(generation) {
            peer.update(shared, |status| status.broke(end));
        }
        fault
    }

    fn read(mut self) -> Result<Infallible, Fault> {
        let (mut acked_at, mut shrunk_at) = (Instant::now(), Instant::now());
        let (mut acked, mut unanswered_bytes) = (None, 0);
        while !self.shared.is_closed() {
            let received = self.deliver()?;
            let now = Instant::now();
            let interval =
                if acked == Some(received) { SIGN_OF_LIFE_INTERVAL } else { ACK_INTERVAL };
            if acked.is_none() || now >= acked_at + interval || unanswered_bytes >= ACK_BYTES {
                self.wire.send(&frame::ack(received))?;
                (acked, acked_at, unanswered_bytes) = (Some(received), now, 0);
            }
            if now - shrunk_at > SHRINK_INTERVAL {
                self.wire.shrink();
                shrunk_at = now;
            }
            unanswered_bytes += self.wire.receive()?;
        }
        Err(Fault::Broken)
    }

    /// Delivers the frames that are whole, and returns the number to acknowledge.
    fn deliver(&mut self) -> Result<u64, Fault> {
        let (mut inbox, ip) = (self.peer.inbox(self.channel), self.wire.ip());
        if !inbox.belongs_to(self.generation) {
            return Err(Fault::Broken);
        }
        let Peer { node, incarnation, .. } = *self.peer;
        while let Some(Frame { kind, number, body }) = self.wire.next_frame()? {
            match kind {
                Kind::Hello => return Err(Fault::Garbage),
                Kind::Ack => continue,
                Kind::Reliable if !inbox.admit(number)? => continue,
                Kind::Reliable | Kind::BestEffort => {}
            }
            // A bad message counts as received. A break would only bring it again.
            match body.map(postcard::from_bytes) {
                Some(Ok(message)) => {
                    (self.shared.deliver)(Event::Received { node, incarnation, message });
                }
                Some(Err(_)) => self.shared.faults.report(ip, &Fault::Undecodable),
                None => self.shared.faults.report(ip, &Fault::Oversized),
            }
        }
        Ok(inbox.received())
    }
}
