//! Carrying HTTP over the socket in a data folder.

use std::io::{ErrorKind, Read, Write};
use std::net::Ipv4Addr;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use ureq::config::Config;
use ureq::http::Uri;
use ureq::unversioned::resolver::{ResolvedSocketAddrs, Resolver};
use ureq::unversioned::transport::{
    Buffers, ConnectionDetails, Connector, LazyBuffers, NextTimeout, Transport,
};
use ureq::{Agent, Error};

use crate::runtime::control_socket;

pub(super) fn agent(config: Config, data_dir: &Path) -> Agent {
    Agent::with_parts(config, SocketConnector(data_dir.into()), NoResolver)
}

/// The host in a request's URL means nothing here.
#[derive(Debug)]
struct NoResolver;

impl Resolver for NoResolver {
    fn resolve(&self, _: &Uri, _: &Config, _: NextTimeout) -> Result<ResolvedSocketAddrs, Error> {
        let mut addresses = self.empty();
        addresses.push((Ipv4Addr::LOCALHOST, 0).into());
        Ok(addresses)
    }
}

#[derive(Debug)]
struct SocketConnector(PathBuf);

impl Connector for SocketConnector {
    type Out = SocketTransport;

    fn connect(
        &self,
        details: &ConnectionDetails,
        _: Option<()>,
    ) -> Result<Option<Self::Out>, Error> {
        let config = details.config;
        let buffers = LazyBuffers::new(config.input_buffer_size(), config.output_buffer_size());
        Ok(Some(SocketTransport { stream: control_socket::connect(&self.0)?, buffers }))
    }
}

#[derive(Debug)]
struct SocketTransport {
    stream: UnixStream,
    buffers: LazyBuffers,
}

fn explain(error: std::io::Error, timeout: NextTimeout) -> Error {
    if error.kind() == ErrorKind::WouldBlock {
        Error::Timeout(timeout.reason)
    } else {
        error.into()
    }
}

impl Transport for SocketTransport {
    fn buffers(&mut self) -> &mut dyn Buffers {
        &mut self.buffers
    }

    fn transmit_output(&mut self, amount: usize, timeout: NextTimeout) -> Result<(), Error> {
        let timeout = timeout.for_write();
        self.stream.set_write_timeout(timeout.not_zero().map(|it| *it))?;
        match self.stream.write_all(&self.buffers.output()[..amount]) {
            // The broker may answer and close without reading the body. Its answer is still to be had.
            Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
            outcome => outcome.map_err(|it| explain(it, timeout)),
        }
    }

    fn await_input(&mut self, timeout: NextTimeout) -> Result<bool, Error> {
        let timeout = timeout.for_read();
        self.stream.set_read_timeout(timeout.not_zero().map(|it| *it))?;
        let read = self.stream.read(self.buffers.input_append_buf());
        let amount = read.map_err(|it| explain(it, timeout))?;
        self.buffers.input_appended(amount);
        Ok(amount > 0)
    }

    /// A new connection costs no more than finding out.
    fn is_open(&mut self) -> bool {
        false
    }
}
