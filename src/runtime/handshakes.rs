//! What comes before AMQP: the PROXY header and the TLS handshake.
//!
//! Both run on the listener's thread, as a TLS signature would keep a shard from its sockets for
//! too long. Each client is a task, so a slow one delays nobody.

use std::collections::VecDeque;
use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use tokio::io::{AsyncReadExt, Interest};
use tokio::net::TcpStream;
use tokio::task::JoinHandle;

use super::proxy_header;
use crate::base::limits::{HANDSHAKE_TIMEOUT_MS, PENDING_HANDSHAKES_MAX, PROXY_HEADER_MAX_BYTES};
use crate::base::peer::Peer;
use crate::tls::{Acceptor, ServerSession};

/// An accepted connection that no shard has yet.
pub(super) struct Client {
    pub stream: std::net::TcpStream,
    pub peer: Peer,
    pub tls: Option<Box<ServerSession>>,
}

/// What a listener expects of its clients before AMQP.
#[derive(Clone)]
pub(super) struct ListenerOptions {
    pub has_proxy_header: bool,
    pub tls: Option<Arc<Acceptor>>,
}

struct Handshake {
    remote: SocketAddr,
    task: JoinHandle<()>,
}

/// One listener's handshakes, oldest first. Those that have finished are removed lazily.
pub(super) struct Handshakes {
    pending: VecDeque<Handshake>,
    pending_max: usize,
}

impl Handshakes {
    /// A handshake takes the memory of several connections.
    pub(super) fn new(connections_max: usize) -> Self {
        Self {
            pending: VecDeque::new(),
            pending_max: PENDING_HANDSHAKES_MAX.min(connections_max / 3),
        }
    }
    /// Calls `admit` when the handshake has succeeded, or at once if the listener needs none.
    pub(super) async fn start(
        &mut self,
        client: Client,
        options: &ListenerOptions,
        admit: impl FnOnce(Client) + Send + 'static,
    ) {
        if !options.has_proxy_header && options.tls.is_none() {
            return admit(client);
        }
        self.make_room();
        let (Client { stream, mut peer, .. }, options) = (client, options.clone());
        let remote = peer.remote;
        let task = tokio::spawn(async move {
            let limit = Duration::from_millis(HANDSHAKE_TIMEOUT_MS);
            let outcome = tokio::time::timeout(limit, options.complete(stream, &mut peer));
            match outcome
                .await
                .unwrap_or_else(|_| Err(anyhow!("its handshake took over {limit:?}")))
            {
                Ok(Some(client)) => admit(client),
                Ok(None) => tracing::debug!("{} left without a word", peer.remote),
                Err(error) => {
                    tracing::warn!("refused the connection from {}: {error}", peer.remote)
                }
            }
        });
        self.pending.push_back(Handshake { remote, task });
        // Running handshakes advance before the next accept, so a burst waits in the listen
        // backlog.
        tokio::task::yield_now().await;
    }

    /// Aborts the oldest handshake if there are too many. Refusing new clients instead would let
    /// silent sockets lock everybody out.
    fn make_room(&mut self) {
        while self.pending.pop_front_if(|it| it.task.is_finished()).is_some() {}
        if self.pending.len() >= self.pending_max {
            self.pending.retain(|it| !it.task.is_finished());
        }
        if self.pending.len() >= self.pending_max
            && let Some(Handshake { remote, task }) = self.pending.pop_front()
        {
            task.abort();
            tracing::warn!(
                "refused the connection from {remote}: its handshake is the slowest of {}",
                self.pending_max
            );
        }
    }
}

impl ListenerOptions {
    /// Gives `None` for a health check, which connects and leaves.
    async fn complete(
        &self,
        stream: std::net::TcpStream,
        peer: &mut Peer,
    ) -> Result<Option<Client>> {
        let mut stream = TcpStream::from_std(stream)?;
        if self.has_proxy_header {
            if has_hung_up(&stream).await {
                return Ok(None);
            }
            if let Some((remote, local)) = read_proxy_header(&mut stream).await?.ends {
                *peer = Peer::plain(remote, local);
            }
            peer.is_proxied = true;
        }
        let mut session = None;
        if let Some(acceptor) = &self.tls {
            if has_hung_up(&stream).await {
                return Ok(None);
            }
            let config = acceptor.amqp();
            let session = session.insert(Box::new(ServerSession::accept(config.clone())?));
            if let Err(error) = tls_handshake(&stream, session).await {
                session.close(|bytes| stream.try_write(bytes));
                return Err(error);
            }
            peer.encryption = Some(acceptor.admit(session.state(), &config));
        }
        Ok(Some(Client { stream: stream.into_std()?, peer: peer.clone(), tls: session }))
    }
}

async fn has_hung_up(stream: &TcpStream) -> bool {
    !matches!(stream.peek(&mut [0]).await, Ok(1))
}

/// Reads the PROXY header, and leaves every byte after it in the socket.
async fn read_proxy_header(stream: &mut TcpStream) -> Result<proxy_header::Header> {
    let (mut input, mut taken) = (vec![0; PROXY_HEADER_MAX_BYTES], 0);
    loop {
        let seen = taken + stream.peek(&mut input[taken..]).await?;
        ensure!(seen > taken, "it hung up inside its PROXY header");
        let header = proxy_header::parse(&input[..seen])?;
        let end = header.as_ref().map_or(seen, |header| header.bytes);
        taken += stream.read_exact(&mut input[taken..end]).await?;
        if let Some(header) = header {
            return Ok(header);
        }
    }
}

async fn tls_handshake(stream: &TcpStream, session: &mut ServerSession) -> Result<()> {
    let mut first = [0];
    stream.peek(&mut first).await?;
    ensure!(first != *b"A", "it speaks plain AMQP, and this port is for TLS (amqps://)");
    loop {
        let outcome: io::Result<()> =
            session.handshake(|buffer| stream.try_read(buffer), |bytes| stream.try_write(bytes));
        match outcome {
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            outcome => return Ok(outcome?),
        }
        stream
            .ready(if session.has_unsent() { Interest::WRITABLE } else { Interest::READABLE })
            .await?;
    }
}
