//! Accepting clients, and assigning them to the shards in turn.

use std::io;
use std::net::{SocketAddr, TcpListener};
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use anyhow::{Result, bail};
use futures_lite::future::or;
use rustix::net::sockopt;
use rustix::process::{Resource, getrlimit};
use socket2::{Domain, Socket, Type};
use tokio::sync::watch;

use super::MailboxSender;
use super::event_loop::ShardInput;
use super::handshakes::{Client, Handshakes, ListenerOptions};
use crate::base::peer::Peer;

/// The kernel lowers the backlog to `net.core.somaxconn`.
pub(super) const BACKLOG: i32 = 65_535;
/// How many file descriptors are kept from clients, for each shard's files.
const SHARD_DESCRIPTORS: u64 = 40;
/// A silent peer is probed after 60 s and dropped after 120 s, as with the default heartbeat.
const KEEPALIVE_IDLE: Duration = Duration::from_secs(60);
const KEEPALIVE_INTERVAL: Duration = Duration::from_secs(10);
const KEEPALIVE_PROBES: u32 = 6;

/// Somewhere to listen.
#[derive(Clone, Copy)]
pub struct Address {
    pub socket: SocketAddr,
    /// The command-line flag that sets this address.
    pub flag: &'static str,
    /// If false, the broker starts without this listener when it cannot bind the address.
    pub is_required: bool,
}

/// Finds a peer that has vanished and uses no heartbeats. Accepted sockets inherit all of this.
///
/// With data under way, the kernel's limit on retransmissions applies instead. `TCP_USER_TIMEOUT`
/// would be quicker, but it also cuts off a live peer that keeps its window shut.
fn keep_alive(listener: &Socket) -> io::Result<()> {
    sockopt::set_tcp_keepidle(listener, KEEPALIVE_IDLE)?;
    sockopt::set_tcp_keepintvl(listener, KEEPALIVE_INTERVAL)?;
    sockopt::set_tcp_keepcnt(listener, KEEPALIVE_PROBES)?;
    listener.set_keepalive(true)
}

/// Which clients an IPv6 listener takes.
#[derive(Clone, Copy, PartialEq, Eq)]
enum IpStack {
    Dual,
    V6Only,
}

/// glommio's own bind sets `SO_REUSEPORT`, with which a second broker would silently take half
/// the connections.
fn open(address: SocketAddr, stack: IpStack) -> io::Result<TcpListener> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None)?;
    if address.is_ipv6() {
        socket.set_only_v6(stack == IpStack::V6Only)?;
    }
    socket.set_reuse_address(true)?;
    keep_alive(&socket)?;
    // Loopback has no congestion, and where BBR is the default its pacing timers cost much speed.
    // This must be set on the listener: a socket that has been paced once stays paced.
    if address.ip().is_loopback() {
        _ = sockopt::set_tcp_congestion(&socket, "reno");
    }
    socket.bind(&address.into())?;
    socket.listen(BACKLOG)?;
    Ok(socket.into())
}

/// `[::]` takes IPv4 clients too, unless they have a listener of their own on that port.
pub fn bind(what: &str, addresses: &[Address]) -> Result<Vec<TcpListener>> {
    let mut listeners = Vec::new();
    for &Address { socket, flag, is_required } in addresses {
        let has_v4_listener =
            addresses.iter().any(|it| it.socket.is_ipv4() && it.socket.port() == socket.port());
        let stack = if has_v4_listener { IpStack::V6Only } else { IpStack::Dual };
        let error = match open(socket, stack) {
            Ok(listener) => {
                listeners.push(listener);
                continue;
            }
            Err(error) => error,
        };
        let cure = match error.kind() {
            io::ErrorKind::AddrInUse => "stop the program that has it, or choose another",
            io::ErrorKind::PermissionDenied => "choose a port above 1023",
            // A machine without IPv6 is nothing to warn of.
            _ if !is_required && socket.is_ipv6() => continue,
            _ => "choose an address of this machine",
        };
        let message = format!("cannot listen on {socket} for {what}: {error}; {cure} with {flag}");
        if is_required {
            bail!(message);
        }
        tracing::warn!("{message}");
    }
    Ok(listeners)
}

/// Assigns new connections to the shards in turn. All listeners share one.
pub(super) struct RoundRobin {
    shards: Arc<[MailboxSender<ShardInput>]>,
    assigned: AtomicUsize,
    /// How many connections the memory limit allows.
    connections_max: usize,
}

impl RoundRobin {
    pub(super) fn new(
        shards: Arc<[MailboxSender<ShardInput>]>,
        connections_max: usize,
    ) -> Arc<Self> {
        Self { shards, assigned: AtomicUsize::new(0), connections_max }.into()
    }

    fn assign(&self, client: Client) {
        let turn = self.assigned.fetch_add(1, Ordering::Relaxed);
        self.shards[turn % self.shards.len()].send(ShardInput::Client(client));
    }
}

/// Starts the listener's thread, which runs until the process ends.
pub(super) fn start(
    listener: TcpListener,
    options: ListenerOptions,
    round_robin: Arc<RoundRobin>,
    is_suspended: watch::Receiver<bool>,
) -> Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let listener = runtime.block_on(async { listener.try_into() })?;
    let serve = move || runtime.block_on(accept(listener, options, round_robin, is_suspended));
    std::thread::Builder::new().name("listener".into()).spawn(serve)?;
    Ok(())
}

async fn accept(
    mut listener: tokio::net::TcpListener,
    options: ListenerOptions,
    round_robin: Arc<RoundRobin>,
    mut is_suspended: watch::Receiver<bool>,
) {
    let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    let reserved = SHARD_DESCRIPTORS * round_robin.shards.len() as u64;
    let by_files = (
        limit - reserved.min(limit / 2),
        format!("the limit of {limit} open files is nearly reached"),
    );
    let by_memory = (
        reserved + round_robin.connections_max as u64,
        format!("memory-limit has room for only {} connections", round_robin.connections_max),
    );
    let (client_limit, refusal) = by_files.min(by_memory);
    let (mut handshakes, mut is_failing) = (Handshakes::new(round_robin.connections_max), false);
    loop {
        let interrupted = async { is_suspended.changed().await.ok().and(None) };
        let Some(accepted) = or(interrupted, async { Some(listener.accept().await) }).await else {
            is_suspended.wait_for(|is| !is).await.expect("the admin thread keeps the sender");
            // tokio takes a socket that was once shut for ready ever after, unless it is new to it.
            listener = listener.into_std().and_then(TryInto::try_into).expect("it was registered");
            continue;
        };
        let accepted = accepted.and_then(|(stream, remote)| {
            // The kernel gives out the lowest free descriptor, so all below this one are in use.
            if stream.as_raw_fd() as u64 >= client_limit {
                return Err(io::Error::other(refusal.clone()));
            }
            let stream = stream.into_std()?;
            stream.set_nodelay(true)?;
            Ok(Client { peer: Peer::plain(remote, stream.local_addr()?), stream, tls: None })
        });
        let was_failing = std::mem::replace(&mut is_failing, accepted.is_err());
        match accepted {
            Ok(client) => {
                let round_robin = round_robin.clone();
                handshakes.start(client, &options, move |client| round_robin.assign(client)).await;
            }
            Err(error) => {
                if !was_failing {
                    tracing::error!("cannot accept a connection: {error}");
                }
                tokio::time::sleep(Duration::from_millis(1)).await;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn accepted_socket_probes_a_silent_peer_and_never_times_out_a_live_one() {
        let listener = open(([127, 0, 0, 1], 0).into(), IpStack::Dual).unwrap();
        listener.set_nonblocking(false).unwrap();
        let _client = std::net::TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let (accepted, _) = listener.accept().unwrap();
        assert_eq!(sockopt::socket_keepalive(&accepted), Ok(true));
        assert_eq!(sockopt::tcp_keepidle(&accepted), Ok(KEEPALIVE_IDLE));
        assert_eq!(sockopt::tcp_keepintvl(&accepted), Ok(KEEPALIVE_INTERVAL));
        assert_eq!(sockopt::tcp_keepcnt(&accepted), Ok(KEEPALIVE_PROBES));
        assert_eq!(sockopt::tcp_user_timeout(&accepted), Ok(0));
    }
}
