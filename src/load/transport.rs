//! A socket to a broker, with or without TLS.

use std::io::{self, IoSlice, Read, Write};
use std::net::TcpStream;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use rustix::net::{self, RecvFlags, SendFlags};
use rustls::ClientConfig;

use crate::tls::ClientSession;

pub struct Transport {
    pub socket: TcpStream,
    tls: Option<Box<ClientSession>>,
}

impl Transport {
    pub fn plain(socket: TcpStream) -> Self {
        Self { socket, tls: None }
    }

    /// Shakes hands on a socket that still blocks.
    pub fn encrypted(socket: TcpStream, config: Arc<ClientConfig>, host: &str) -> io::Result<Self> {
        let mut session = ClientSession::connect(config, host)?;
        session
            .handshake(|buffer| (&socket).read(buffer), |bytes| (&socket).write(bytes))
            .inspect_err(|_| session.close(|bytes| (&socket).write(bytes)))?;
        Ok(Self { socket, tls: Some(session.into()) })
    }

    /// Whether a read has something to give that the socket will not announce.
    pub fn has_unread(&self) -> bool {
        self.tls.as_ref().is_some_and(|session| session.has_unread())
    }
}

// The C library wraps both calls in checks for cancelled threads, which cost 2% of a small message.
fn receive(socket: &TcpStream, buffer: &mut [u8]) -> io::Result<usize> {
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
            Some(session) => session.read(buffer, |wire| receive(&self.socket, wire)),
            None => receive(&self.socket, buffer),
        }
    }
}

impl Write for Transport {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        match &mut self.tls {
            Some(session) => session.write(&[IoSlice::new(bytes)], |wire| send(&self.socket, wire)),
            None => send(&self.socket, bytes),
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
