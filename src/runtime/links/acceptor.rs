//! Accepting connections, each on a thread that greets it and then reads it.

use std::io::{self, ErrorKind};
use std::net::TcpStream;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use super::dialler::Dialler;
use super::faults::Fault;
use super::hello::{self, Call};
use super::lobby::{Lobby, Seat};
use super::reader::Reader;
use super::wire::Wire;
use super::{Message, Shared};

/// How long to wait when the process is out of descriptors or threads.
const PAUSE: Duration = Duration::from_millis(50);

pub(super) fn run<M: Message>(shared: &Arc<Shared<M>>) {
    let lobby = Arc::default();
    while !shared.is_closed() {
        if let Err(error) = accept(shared, &lobby)
            && error.kind() != ErrorKind::ConnectionAborted
            && !shared.is_closed()
        {
            shared.faults.warn_once(format!("cannot accept on the cluster's port: {error}"));
            thread::sleep(PAUSE);
        }
    }
}

fn accept<M: Message>(shared: &Arc<Shared<M>>, lobby: &Arc<Lobby>) -> io::Result<()> {
    let (socket, from) = shared.listener.accept()?;
    let (socket, shared) = (Arc::new(socket), shared.clone());
    let seat = lobby.enter(from.ip(), socket.clone());
    thread::Builder::new().name("link-read".into()).spawn(move || {
        if let Err(fault) = serve(&shared, socket, seat) {
            shared.faults.report(from.ip(), &fault);
        }
    })?;
    Ok(())
}

fn serve<M: Message>(
    shared: &Arc<Shared<M>>,
    socket: Arc<TcpStream>,
    seat: Seat,
) -> Result<(), Fault> {
    let mut wire = Wire::new(socket, shared.key.accept()?, shared.message_max_bytes)?;
    wire.send_hello(&shared.own)?;
    let Call { from, channel } = wire.receive_hello()?;
    drop(seat);
    let from = hello::check(&shared.own, from)?;
    let peer = shared.peers.get(from.node, from.incarnation);
    Dialler::start(shared, &from.address);
    Err(Reader::run(shared, wire, &peer, channel))
}
