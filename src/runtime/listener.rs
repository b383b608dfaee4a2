//! Accepting clients, and dealing them to the shards in turn.

use std::io;
use std::net::{SocketAddr, TcpListener};
use std::os::fd::AsRawFd;
use std::time::Duration;

use anyhow::{Result, anyhow};
use rustix::process::{Resource, getrlimit};

use super::Postbox;
use super::event_loop::Envelope;
use crate::connection::Peer;

/// The kernel lowers it to `net.core.somaxconn`.
const BACKLOG: i32 = 65_535;
/// Descriptors that clients leave for each shard's files.
const SHARD_DESCRIPTORS: u64 = 40;

/// glommio's own bind sets `SO_REUSEPORT`, with which a second broker would silently take half
/// the connections.
pub(super) fn bind(address: SocketAddr) -> Result<TcpListener> {
    let listener = TcpListener::bind(address).map_err(|error| {
        let cure = match error.kind() {
            io::ErrorKind::AddrInUse => {
                "; stop the program that has it, or choose another with --listen"
            }
            io::ErrorKind::PermissionDenied => "; choose a port above 1023 with --listen",
            _ => "",
        };
        anyhow!("cannot listen on {address}: {error}{cure}")
    })?;
    rustix::net::listen(&listener, BACKLOG)?;
    Ok(listener)
}

pub(super) fn accept(listener: &TcpListener, shards: &[Postbox<Envelope>]) {
    let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    let client_limit = limit - (SHARD_DESCRIPTORS * shards.len() as u64).min(limit / 2);
    let mut is_failing = false;
    for shard in shards.iter().cycle() {
        let accepted = listener.accept().and_then(|(stream, remote)| {
            // The lowest free number is given out, so all below this one are in use.
            if stream.as_raw_fd() as u64 >= client_limit {
                return Err(io::Error::other(format!(
                    "the limit of {limit} open files is nearly reached"
                )));
            }
            stream.set_nonblocking(true)?;
            stream.set_nodelay(true)?;
            let local = stream.local_addr()?;
            Ok(Envelope::Client(stream, Peer { remote, local }))
        });
        if let (Err(error), false) =
            (&accepted, std::mem::replace(&mut is_failing, accepted.is_err()))
        {
            tracing::error!("cannot accept a connection: {error}");
        }
        match accepted {
            Ok(client) => shard.send(client),
            Err(_) => std::thread::sleep(Duration::from_millis(1)),
        }
    }
}
