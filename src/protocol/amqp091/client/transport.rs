//! A socket to a broker, with or without TLS.

use std::io::{self, ErrorKind, IoSlice, Read, Write};
use std::net::{SocketAddr, TcpStream, ToSocketAddrs};
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType};

use super::address::{Address, Tls};
use crate::tls::ClientSession;

const CACHE_LINE_BYTES: usize = 64;

pub struct Transport {
    socket: TcpStream,
    tls: Option<Box<ClientSession>>,
}

impl Transport {
    /// The socket blocks, for at most `timeout` in each call.
    pub fn connect(address: &Address, timeout: Duration) -> Result<Self> {
        let connect = || {
            let none = Err(ErrorKind::AddrNotAvailable.into());
            let peers = address.endpoint.to_socket_addrs()?;
            let socket = peers.fold(none, |found, peer| found.or_else(|_| dial(peer, timeout)))?;
            let tls = address.tls.as_ref().map(|tls| shake_hands(&socket, tls)).transpose()?;
            io::Result::Ok(Self { socket, tls })
        };
        connect().with_context(|| format!("cannot connect to {address}"))
    }

    pub fn set_nonblocking(&self) -> io::Result<()> {
        self.socket.set_nonblocking(true)
    }

    pub(super) fn set_read_timeout(&self, timeout: Duration) -> io::Result<()> {
        self.socket.set_read_timeout(Some(timeout))
    }

    /// Whether TLS holds decrypted bytes, for which the socket will not become readable.
    pub fn has_buffered_input(&self) -> bool {
        self.tls.as_ref().is_some_and(|tls| tls.has_unread())
    }

    /// Reads up to `max_bytes` into `buffer`, and returns them with a copy of `unparsed` in front.
    /// Returns `None` if nothing came in time.
    #[inline]
    pub fn receive<'a>(
        &mut self,
        unparsed: &[u8],
        buffer: &'a mut Vec<u8>,
        max_bytes: usize,
    ) -> Result<Option<&'a [u8]>> {
        // Reading to the start of a cache line keeps the kernel's copy on its fast path.
        let at = unparsed.len().next_multiple_of(CACHE_LINE_BYTES);
        if buffer.len() < at + max_bytes {
            buffer.resize(at + max_bytes, 0);
        }
        let bytes = loop {
            match self.read(&mut buffer[at..at + max_bytes]) {
                Ok(0) => bail!("the broker hung up"),
                Ok(bytes) => break bytes,
                Err(error) => match error.kind() {
                    ErrorKind::Interrupted => {}
                    ErrorKind::WouldBlock => return Ok(None),
                    ErrorKind::UnexpectedEof => bail!("the broker hung up"),
                    _ => return Err(error).context("the connection broke"),
                },
            }
        };
        let start = at - unparsed.len();
        buffer[start..at].copy_from_slice(unparsed);
        Ok(Some(&buffer[start..at + bytes]))
    }
}

fn dial(peer: SocketAddr, timeout: Duration) -> io::Result<TcpStream> {
    let family = if peer.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    let socket = net::socket_with(family, SocketType::STREAM, SocketFlags::CLOEXEC, None)?;
    // Loopback has no congestion, and where BBR is the default its pacing timers would cost the
    // load generator much of its speed. Every user may choose Reno.
    if peer.ip().is_loopback() {
        net::sockopt::set_tcp_congestion(&socket, "reno")?;
    }
    let socket = TcpStream::from(socket);
    socket.set_nodelay(true)?;
    socket.set_read_timeout(Some(timeout))?;
    // The write timeout bounds `connect` as well.
    socket.set_write_timeout(Some(timeout))?;
    match net::connect(&socket, &peer) {
        Err(Errno::INPROGRESS) => Err(ErrorKind::TimedOut.into()),
        other => Ok(other.map(|()| socket)?),
    }
}

fn shake_hands(socket: &TcpStream, tls: &Tls) -> io::Result<Box<ClientSession>> {
    let mut session = ClientSession::connect(tls.config.clone(), &tls.server_name)?;
    session
        .handshake(|buffer| { socket }.read(buffer), |bytes| { socket }.write(bytes))
        .inspect_err(|_| session.close(|bytes| { socket }.write(bytes)))?;
    Ok(session.into())
}

// The C library wraps both calls in checks for cancelled threads, which cost 2% of a small message.
fn recv(socket: &TcpStream, buffer: &mut [u8]) -> io::Result<usize> {
    Ok(net::recv(socket, buffer, RecvFlags::empty())?.0)
}

fn send(socket: &TcpStream, bytes: &[u8]) -> io::Result<usize> {
    Ok(net::send(socket, bytes, SendFlags::NOSIGNAL)?)
}

impl AsFd for Transport {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl Read for Transport {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        match &mut self.tls {
            Some(tls) => tls.read(buffer, |wire| recv(&self.socket, wire)),
            None => recv(&self.socket, buffer),
        }
    }
}

impl Write for Transport {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        match &mut self.tls {
            Some(tls) => tls.write(&[IoSlice::new(bytes)], |wire| send(&self.socket, wire)),
            None => send(&self.socket, bytes),
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
