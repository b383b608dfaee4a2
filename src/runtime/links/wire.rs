//! One TLS connection, as bytes to send and frames received.

use std::io::{BufRead, ErrorKind, Read, Write};
use std::net::{IpAddr, TcpStream};
use std::sync::Arc;
use std::time::Instant;

use rustls::Connection;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::faults::Fault;
use super::frame::{self, Decoder, Frame};
use super::{SILENCE_MAX, hello};

/// rustls by itself reads 4 KiB with each system call.
const READ_BYTES: usize = 128 << 10;

pub(super) struct Wire {
    socket: Arc<TcpStream>,
    ip: IpAddr,
    tls: Connection,
    ciphertext: Box<[u8]>,
    decoder: Decoder,
}

impl Wire {
    pub(super) fn new(
        socket: Arc<TcpStream>,
        mut tls: Connection,
        message_max_bytes: usize,
    ) -> Result<Self, Fault> {
        socket.set_nodelay(true)?;
        socket.set_write_timeout(Some(SILENCE_MAX))?;
        tls.set_buffer_limit(None);
        let (ip, ciphertext) = (socket.peer_addr()?.ip(), vec![0; READ_BYTES].into());
        Ok(Self { socket, ip, tls, ciphertext, decoder: Decoder::new(message_max_bytes) })
    }

    pub(super) fn shared_socket(&self) -> Arc<TcpStream> {
        self.socket.clone()
    }

    pub(super) fn ip(&self) -> IpAddr {
        self.ip
    }

    /// Before the end of TLS's handshake, rustls holds it back.
    pub(super) fn send_hello(&mut self, body: &impl Serialize) -> Result<(), Fault> {
        self.send(&frame::hello(hello::VERSION, body)?)
    }

    /// Carries out TLS's handshake, and waits for the other end's hello.
    pub(super) fn receive_hello<T: DeserializeOwned>(&mut self) -> Result<T, Fault> {
        let deadline = Instant::now() + SILENCE_MAX;
        loop {
            self.flush()?;
            // A timeout of zero is an error, which ends the handshake.
            let left = deadline.saturating_duration_since(Instant::now());
            self.socket.set_read_timeout(Some(left))?;
            self.receive()?;
            if let Some(frame) = self.decoder.next_frame()? {
                self.socket.set_read_timeout(Some(SILENCE_MAX))?;
                return hello::decode(&frame);
            }
        }
    }

    /// What the socket does not take waits for [`Self::flush`].
    pub(super) fn send(&mut self, plaintext: &[u8]) -> Result<(), Fault> {
        self.tls.writer().write_all(plaintext)?;
        self.flush()
    }

    pub(super) fn flush(&mut self) -> Result<(), Fault> {
        while self.tls.wants_write() {
            match self.tls.write_tls(&mut &*self.socket) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                Err(error) if error.kind() != ErrorKind::Interrupted => return Err(error.into()),
                _ => {}
            }
        }
        Ok(())
    }

    pub(super) fn is_blocked(&self) -> bool {
        self.tls.wants_write()
    }

    /// Reads the socket once, and returns how many bytes came. Finding none is a break.
    pub(super) fn receive(&mut self) -> Result<usize, Fault> {
        let read_bytes = match (&*self.socket).read(&mut self.ciphertext) {
            Err(error) if error.kind() == ErrorKind::Interrupted => return Ok(0),
            Ok(0) | Err(_) => return Err(Fault::Broken),
            Ok(bytes) => bytes,
        };
        let mut ciphertext = &self.ciphertext[..read_bytes];
        while !ciphertext.is_empty() {
            if self.tls.read_tls(&mut ciphertext)? == 0 {
                return Err(Fault::Broken);
            }
            if let Err(error) = self.tls.process_new_packets() {
                // The alert tells the other end why.
                _ = self.flush();
                return Err(error.into());
            }
            let mut reader = self.tls.reader();
            while let Ok(plaintext @ [_, ..]) = reader.fill_buf() {
                self.decoder.push(plaintext);
                let bytes = plaintext.len();
                reader.consume(bytes);
            }
        }
        Ok(read_bytes)
    }

    pub(super) fn next_frame(&mut self) -> Result<Option<Frame<'_>>, Fault> {
        self.decoder.next_frame()
    }

    pub(super) fn shrink(&mut self) {
        self.decoder.shrink();
    }
}
