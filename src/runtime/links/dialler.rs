//! The thread that keeps one channel to one address connected, and finds out when a peer has died.

use std::io::{self, ErrorKind};
use std::net::{SocketAddr, TcpStream, ToSocketAddrs};
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use rustix::event::{EventfdFlags, eventfd};
use rustix::net::sockopt;
use socket2::{Domain, Socket, Type};

use super::faults::Fault;
use super::hello::{self, Call};
use super::peer::Peer;
use super::status::End;
use super::wire::Wire;
use super::writer;
use super::{Channel, Identity, Message, Shared, lock};

const CONNECT_TIMEOUT: Duration = Duration::from_millis(500);
/// Before each attempt after a break. A dying process may close its listener after its
/// connections, so the first few are quick.
const PAUSES_MS: [u64; 10] = [0, 1, 2, 4, 8, 50, 100, 150, 200, 250];
/// After this many connections in a row that were brief, a break no longer restarts the pauses.
const BRIEF_MAX: u32 = 3;
const BRIEF: Duration = Duration::from_millis(250);
/// Between calls to an address that leads to this node, or to one that is reached by another.
const STANDBY: Duration = Duration::from_secs(1);

pub(super) struct Dialler<M> {
    shared: Arc<Shared<M>>,
    address: String,
    channel: Channel,
    /// Who was last reached and where, until it is known to be dead.
    last: Option<(Arc<Peer<M>>, SocketAddr)>,
}

/// How a call ended that was answered with a hello.
enum Outcome {
    Lasted(Duration),
    Redundant,
    OwnAddress,
}

impl<M: Message> Dialler<M> {
    /// Starts one for each channel, unless the address has them.
    pub(super) fn start(shared: &Arc<Shared<M>>, address: &str) {
        if !lock(&shared.dialled).insert(address.into()) {
            return;
        }
        for (channel, name) in [(Channel::Control, "link-control"), (Channel::Bulk, "link-bulk")] {
            let dialler =
                Self { shared: shared.clone(), address: address.into(), channel, last: None };
            let thread = thread::Builder::new().name(name.into()).spawn(move || dialler.run());
            thread.expect("a node cannot work without threads for its links");
        }
    }

    fn run(mut self) {
        let (mut attempts, mut brief) = (0, 0);
        while !self.shared.is_closed() {
            attempts += 1;
            match self.attempt() {
                Some(Outcome::Lasted(time)) => {
                    brief = if time < BRIEF { brief + 1 } else { 0 };
                    attempts = if brief > BRIEF_MAX { attempts } else { 0 };
                }
                Some(Outcome::Redundant) => thread::sleep(STANDBY),
                Some(Outcome::OwnAddress) => return,
                None => {}
            }
            thread::sleep(Duration::from_millis(PAUSES_MS[attempts.min(PAUSES_MS.len() - 1)]));
        }
    }

    /// Tries where the peer was first, so that the news of its death waits for no name server.
    fn attempt(&mut self) -> Option<Outcome> {
        let known = self.last.as_ref().map(|(_, target)| *target);
        known.and_then(|target| self.try_target(target)).or_else(|| {
            let targets = self.address.to_socket_addrs().inspect_err(|error| {
                let line = format!("cannot resolve {:?}, and keeps trying: {error}", self.address);
                self.shared.faults.warn_once(line);
            });
            targets.ok()?.filter(|it| Some(*it) != known).find_map(|it| self.try_target(it))
        })
    }

    fn try_target(&mut self, target: SocketAddr) -> Option<Outcome> {
        let dialled_at = Instant::now();
        let socket = connect(target).inspect_err(|error| {
            if error.kind() == ErrorKind::ConnectionRefused {
                self.bury_if(|_, known| known == target);
            }
        });
        let outcome = self.call(socket.ok()?, target, dialled_at);
        outcome.inspect_err(|fault| self.shared.faults.report(target.ip(), fault)).ok()
    }

    fn bury_if(&mut self, is_dead: impl FnOnce(&Peer<M>, SocketAddr) -> bool) {
        if let Some((peer, _)) = self.last.take_if(|(peer, target)| is_dead(peer, *target)) {
            peer.update(&self.shared, |status| status.vanished(self.channel));
        }
    }

    fn call(
        &mut self,
        socket: TcpStream,
        target: SocketAddr,
        dialled_at: Instant,
    ) -> Result<Outcome, Fault> {
        let (shared, channel) = (self.shared.clone(), self.channel);
        let mut wire = Wire::new(socket.into(), shared.key.connect(target.ip())?, 0)?;
        let call = Call { from: shared.own.clone(), channel };
        let identity = wire.receive_hello().and_then(|identity: Identity| {
            self.bury_if(|peer, _| peer.incarnation != identity.incarnation);
            hello::check(&shared.own, identity)
        });
        // From this hello the other end learns of a refusal's cause too.
        let identity = identity.inspect_err(|_| _ = wire.send_hello(&call))?;
        if identity == shared.own {
            let is_own = self.address == identity.address;
            return Ok(if is_own { Outcome::OwnAddress } else { Outcome::Redundant });
        }

        let peer = shared.peers.get(identity.node, identity.incarnation);
        let (outbox, flags) =
            (peer.outbox(channel), EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK);
        let eventfd = Arc::new(eventfd(0, flags).map_err(io::Error::from)?);
        if !shared.peers.promote(&peer, dialled_at) || !outbox.attach(&eventfd) {
            return Ok(Outcome::Redundant);
        }
        self.last = Some((peer.clone(), target));
        peer.introduce(identity);
        let Err(fault) = wire.send_hello(&call).and_then(|()| {
            peer.update(&shared, |status| status.opened(End::Dialled(channel)));
            writer::run(&shared, wire, outbox, &eventfd)
        });
        shared.faults.report(target.ip(), &fault);
        peer.update(&shared, |status| status.broke(End::Dialled(channel)));
        outbox.detach();
        Ok(Outcome::Lasted(dialled_at.elapsed()))
    }
}

fn connect(target: SocketAddr) -> io::Result<TcpStream> {
    let socket = Socket::new(Domain::for_address(target), Type::STREAM, None)?;
    // As on the listeners: BBR's pacing costs much speed on loopback.
    if target.ip().is_loopback() {
        _ = sockopt::set_tcp_congestion(&socket, "reno");
    }
    socket.connect_timeout(&target.into(), CONNECT_TIMEOUT)?;
    Ok(socket.into())
}
