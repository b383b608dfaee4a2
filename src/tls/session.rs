//! One TLS connection, between a caller that sees plain bytes and a socket that it is lent.
//!
//! Records are opened and sealed in a buffer that the thread's sessions share, many to a system
//! call. A session keeps only what is left over, so an idle one holds nothing but its keys.

use std::cell::RefCell;
use std::io::{self, ErrorKind, IoSlice};
use std::sync::Arc;

use bytes::{Buf, Bytes};
use rustls::client::{ClientConnectionData, UnbufferedClientConnection};
use rustls::pki_types::ServerName;
use rustls::server::{ServerConnectionData, UnbufferedServerConnection};
use rustls::unbuffered::{
    ConnectionState, EncodeError, EncodeTlsData, UnbufferedStatus, WriteTraffic,
};
use rustls::{ClientConfig, CommonState, ServerConfig};

use crate::base::limits::{KIB, SEALED_MIN_BYTES, SOCKET_BATCH_BYTES, TLS_UNFINISHED_MAX_BYTES};

/// The most that one record carries.
pub const RECORD_BYTES: usize = 16 * KIB;
/// Room for a record's header and tag, and for a change of keys before it.
const SEAL_BYTES: usize = KIB;
/// The least that is asked of the socket, however little the caller has room for.
const RECEIVE_MIN_BYTES: usize = 4 * KIB;

/// About what rustls allocates for a session's keys and their schedule.
const KEYS_BYTES: usize = 2 * KIB;

thread_local! {
    static WIRE: RefCell<Vec<u8>> =
        vec![0; SOCKET_BATCH_BYTES + TLS_UNFINISHED_MAX_BYTES].into();
}

pub type ServerSession = Session<UnbufferedServerConnection>;
pub type ClientSession = Session<UnbufferedClientConnection>;

/// What rustls gives both sides, without a trait for it.
pub trait Side {
    type Data;
    fn process<'c, 'i>(&'c mut self, wire: &'i mut [u8]) -> UnbufferedStatus<'c, 'i, Self::Data>;
    fn state(&self) -> &CommonState;
}

macro_rules! side {
    ($connection:ty, $data:ty) => {
        impl Side for $connection {
            type Data = $data;

            fn process<'c, 'i>(
                &'c mut self,
                wire: &'i mut [u8],
            ) -> UnbufferedStatus<'c, 'i, $data> {
                self.process_tls_records(wire)
            }

            fn state(&self) -> &CommonState {
                self
            }
        }
    };
}

side!(UnbufferedServerConnection, ServerConnectionData);
side!(UnbufferedClientConnection, ClientConnectionData);

pub struct Session<S> {
    side: S,
    /// Received, but not yet a whole record or handshake message.
    unfinished: Vec<u8>,
    /// Opened, when the caller had no room for it. About one record at most.
    unread: Bytes,
    /// Sealed, but not yet taken by the socket. One batch at most.
    unsent: Vec<u8>,
    /// Whether `unsent` ends with a byte that the caller has not been told was taken.
    owes_byte: bool,
    has_ended: bool,
    /// Once set, rustls is asked nothing more: it would look for records that are gone.
    failure: Option<Box<str>>,
}

fn broken(cause: impl std::fmt::Display) -> io::Error {
    io::Error::new(ErrorKind::InvalidData, format!("TLS: {cause}"))
}

impl ServerSession {
    pub fn accept(config: Arc<ServerConfig>) -> io::Result<Self> {
        UnbufferedServerConnection::new(config).map(Self::new).map_err(broken)
    }
}

impl ClientSession {
    pub fn connect(config: Arc<ClientConfig>, host: &str) -> io::Result<Self> {
        let name = ServerName::try_from(host.to_owned()).map_err(broken)?;
        let mut session = Self::new(UnbufferedClientConnection::new(config, name).map_err(broken)?);
        session.open(&mut [], &mut [])?;
        Ok(session)
    }
}

impl<S: Side> Session<S> {
    fn new(side: S) -> Self {
        let (unfinished, unread, unsent) = Default::default();
        Self { side, unfinished, unread, unsent, owes_byte: false, has_ended: false, failure: None }
    }

    pub fn state(&self) -> &CommonState {
        self.side.state()
    }

    /// Whether a read has something to give that the socket will not announce.
    pub fn has_unread(&self) -> bool {
        !self.unread.is_empty() || self.has_ended
    }

    /// The memory that it takes.
    pub fn held_bytes(&self) -> usize {
        size_of::<Self>()
            + KEYS_BYTES
            + self.unfinished.capacity()
            + self.unread.len()
            + self.unsent.capacity()
    }

    /// Whether the handshake waits for the socket to take bytes, rather than to bring them.
    pub fn has_unsent(&self) -> bool {
        !self.unsent.is_empty()
    }

    /// Whether it keeps more than one sealed record.
    pub fn keeps_batch(&self) -> bool {
        self.unsent.len() > RECORD_BYTES + SEAL_BYTES
    }

    /// Takes the handshake as far as the socket allows. After `WouldBlock`, call it again.
    pub fn handshake(
        &mut self,
        mut receive: impl FnMut(&mut [u8]) -> io::Result<usize>,
        mut send: impl FnMut(&[u8]) -> io::Result<usize>,
    ) -> io::Result<()> {
        loop {
            self.flush(&mut send)?;
            if !self.state().is_handshaking() {
                return Ok(());
            } else if self.has_ended {
                return Err(io::Error::new(ErrorKind::UnexpectedEof, "the other side hung up"));
            }
            self.receive(&mut [], &mut receive)?;
        }
    }

    /// As [`io::Read::read`]. An end without `close_notify` is an end like any other, since AMQP
    /// marks its own.
    pub fn read(
        &mut self,
        buffer: &mut [u8],
        mut receive: impl FnMut(&mut [u8]) -> io::Result<usize>,
    ) -> io::Result<usize> {
        while !self.has_unread() {
            if let count @ 1.. = self.receive(buffer, &mut receive)? {
                return Ok(count);
            }
        }
        let count = buffer.len().min(self.unread.len());
        self.unread.copy_to_slice(&mut buffer[..count]);
        if self.unread.is_empty() {
            self.unread = Bytes::new();
        }
        Ok(count)
    }

    /// As [`io::Write::write_vectored`], except that what it did not take must be offered next.
    ///
    /// While the socket has not taken all that was sealed, the last byte is reported as not taken.
    /// So the caller comes back, and never closes a socket that still has bytes to carry.
    pub fn write(
        &mut self,
        slices: &[IoSlice],
        send: impl FnMut(&[u8]) -> io::Result<usize>,
    ) -> io::Result<usize> {
        self.write_within(slices, || usize::MAX, send)
    }

    /// The same for a socket that can say how much it has room for. Little more than that is
    /// sealed, so that little is kept for a client that stops reading.
    pub fn write_within(
        &mut self,
        slices: &[IoSlice],
        room_bytes: impl Fn() -> usize,
        mut send: impl FnMut(&[u8]) -> io::Result<usize>,
    ) -> io::Result<usize> {
        self.flush(&mut send)?;
        let total = slices.iter().map(|slice| slice.len()).sum();
        let mut taken = usize::from(total > 0 && std::mem::take(&mut self.owes_byte));
        WIRE.with_borrow_mut(|wire| {
            while taken < total && !self.owes_byte {
                let max_bytes = match total - taken {
                    ..=RECORD_BYTES => RECORD_BYTES,
                    _ => room_bytes().max(SEALED_MIN_BYTES),
                };
                let (plain_bytes, wire_bytes) = self.seal(slices, taken, max_bytes, wire)?;
                let sent = match send(&wire[..wire_bytes]) {
                    Err(error) if error.kind() == ErrorKind::WouldBlock => 0,
                    outcome => outcome?,
                };
                self.unsent = wire[sent..wire_bytes].to_vec();
                self.owes_byte = sent < wire_bytes;
                taken += plain_bytes - usize::from(self.owes_byte);
            }
            if taken == 0 && total > 0 { Err(ErrorKind::WouldBlock.into()) } else { Ok(taken) }
        })
    }

    /// Offers the socket a `close_notify`, or the alert that says what went wrong.
    pub fn close(&mut self, send: impl FnMut(&[u8]) -> io::Result<usize>) {
        let mut last = [0; SEAL_BYTES];
        if let Ok(mut traffic) = self.traffic()
            && let Ok(count) = traffic.queue_close_notify(&mut last)
        {
            self.unsent.extend_from_slice(&last[..count]);
        }
        // The socket closes next, whether or not the other side still listens.
        _ = self.flush(send);
    }

    fn flush(&mut self, mut send: impl FnMut(&[u8]) -> io::Result<usize>) -> io::Result<()> {
        while self.has_unsent() {
            match send(&self.unsent)? {
                0 => return Err(ErrorKind::WriteZero.into()),
                sent => self.unsent = self.unsent[sent..].to_vec(),
            }
        }
        Ok(())
    }

    /// Reads the socket once, and returns how much of `buffer` that has filled.
    fn receive(
        &mut self,
        buffer: &mut [u8],
        receive: impl FnOnce(&mut [u8]) -> io::Result<usize>,
    ) -> io::Result<usize> {
        self.check()?;
        WIRE.with_borrow_mut(|wire| {
            let kept = self.unfinished.len();
            // Records shrink when opened, so this much seldom leaves any unread.
            let room = buffer.len().saturating_sub(kept);
            let room = room.clamp(RECEIVE_MIN_BYTES, SOCKET_BATCH_BYTES);
            let count = receive(&mut wire[kept..kept + room])?;
            if count == 0 {
                self.has_ended = true;
                return Ok(0);
            }
            wire[..kept].copy_from_slice(&std::mem::take(&mut self.unfinished));
            self.open(&mut wire[..kept + count], buffer).inspect_err(|error| self.fail(error))
        })
    }

    fn check(&self) -> io::Result<()> {
        self.failure.as_deref().map_or(Ok(()), |it| Err(io::Error::new(ErrorKind::InvalidData, it)))
    }

    fn fail(&mut self, error: &io::Error) {
        self.failure = Some(error.to_string().into());
        // rustls hands out what it has queued, the alert, before it looks at any record.
        while self.side.state().wants_write()
            && let Ok(ConnectionState::EncodeTlsData(alert)) = self.side.process(&mut []).state
        {
            append(alert, &mut self.unsent);
        }
    }

    fn traffic(&mut self) -> io::Result<WriteTraffic<'_, S::Data>> {
        self.check()?;
        match self.side.process(&mut self.unfinished).state.map_err(broken)? {
            ConnectionState::WriteTraffic(traffic) => Ok(traffic),
            _ => Err(broken("the session is closed")),
        }
    }

    /// Acts on all whole records, and returns how much of `buffer` they have filled.
    fn open(&mut self, mut wire: &mut [u8], buffer: &mut [u8]) -> io::Result<usize> {
        let mut filled = 0;
        loop {
            let UnbufferedStatus { mut discard, state } = self.side.process(wire);
            let mut is_done = false;
            match state.map_err(broken)? {
                ConnectionState::ReadTraffic(mut traffic) => {
                    while let Some(record) = traffic.next_record().transpose().map_err(broken)? {
                        let count = record.payload.len().min(buffer.len() - filled);
                        let (fitting, rest) = record.payload.split_at(count);
                        buffer[filled..filled + count].copy_from_slice(fitting);
                        filled += count;
                        discard += record.discard;
                        if !rest.is_empty() {
                            let mut unread = Vec::from(std::mem::take(&mut self.unread));
                            unread.extend_from_slice(rest);
                            self.unread = unread.into();
                        }
                    }
                }
                ConnectionState::EncodeTlsData(data) => append(data, &mut self.unsent),
                ConnectionState::TransmitTlsData(data) => data.done(),
                ConnectionState::PeerClosed => self.has_ended = true,
                _ => is_done = true,
            }
            wire = &mut wire[discard..];
            if is_done {
                break;
            }
        }
        // What follows a `close_notify` is never looked at.
        if !self.has_ended {
            if wire.len() > TLS_UNFINISHED_MAX_BYTES {
                return Err(broken("a handshake message is too long"));
            }
            self.unfinished = wire.to_vec();
        }
        Ok(filled)
    }

    /// Seals up to `max_bytes` of what follows the first `skipped`. Returns the size before and after.
    fn seal(
        &mut self,
        slices: &[IoSlice],
        mut skipped: usize,
        mut max_bytes: usize,
        wire: &mut [u8],
    ) -> io::Result<(usize, usize)> {
        let mut batch = Batch { traffic: self.traffic()?, wire, plain_bytes: 0, wire_bytes: 0 };
        // Short slices share a record, as each record costs as much as a kilobyte of text.
        let mut gathered = Vec::new();
        for (index, slice) in slices.iter().enumerate() {
            let mut rest = &slice[skipped.min(slice.len())..];
            skipped -= slice.len() - rest.len();
            rest = &rest[..rest.len().min(max_bytes)];
            max_bytes -= rest.len();
            while !rest.is_empty() && batch.has_room() {
                let part;
                (part, rest) = rest.split_at(rest.len().min(RECORD_BYTES - gathered.len()));
                if gathered.is_empty() && (part.len() == RECORD_BYTES || index + 1 == slices.len())
                {
                    batch.seal(part)?;
                    continue;
                }
                gathered.extend_from_slice(part);
                if gathered.len() == RECORD_BYTES {
                    batch.seal(&gathered)?;
                    gathered.clear();
                }
            }
        }
        batch.seal(&gathered)?;
        Ok((batch.plain_bytes, batch.wire_bytes))
    }
}

fn append<Data>(mut record: EncodeTlsData<Data>, unsent: &mut Vec<u8>) {
    if let Err(EncodeError::InsufficientSize(size)) = record.encode(&mut []) {
        let start = unsent.len();
        unsent.resize(start + size.required_size, 0);
        record.encode(&mut unsent[start..]).expect("it has the room that it asked for");
    }
}

/// The records of one write.
struct Batch<'a, Data> {
    traffic: WriteTraffic<'a, Data>,
    wire: &'a mut [u8],
    plain_bytes: usize,
    wire_bytes: usize,
}

impl<Data> Batch<'_, Data> {
    fn has_room(&self) -> bool {
        self.wire.len() - self.wire_bytes >= RECORD_BYTES + SEAL_BYTES
    }

    fn seal(&mut self, record: &[u8]) -> io::Result<()> {
        let room = &mut self.wire[self.wire_bytes..];
        self.wire_bytes += self.traffic.encrypt(record, room).map_err(broken)?;
        self.plain_bytes += record.len();
        Ok(())
    }
}

#[cfg(test)]
#[path = "session_tests.rs"]
mod tests;
