//! Suspending the AMQP listeners, so that the kernel refuses new clients and balancers move on.

use std::io;
use std::net::{Shutdown, SocketAddr, TcpListener};

use socket2::Socket;
use tokio::sync::watch;

use super::listener::BACKLOG;

pub struct Suspension {
    /// A second descriptor of each listener, with its address.
    sockets: Vec<(Socket, SocketAddr)>,
    /// True from before the first socket is shut until after the last listens again.
    is_suspended: watch::Sender<bool>,
}

impl Suspension {
    pub(super) fn of<'a>(listeners: impl Iterator<Item = &'a TcpListener>) -> io::Result<Self> {
        let sockets = listeners.map(|it| Ok((it.try_clone()?.into(), it.local_addr()?)));
        Ok(Self {
            sockets: sockets.collect::<io::Result<_>>()?,
            is_suspended: watch::Sender::new(false),
        })
    }

    pub(super) fn subscribe(&self) -> watch::Receiver<bool> {
        self.is_suspended.subscribe()
    }

    pub fn is_suspended(&self) -> bool {
        *self.is_suspended.borrow()
    }

    /// Open connections stay open.
    pub fn suspend(&self) -> io::Result<()> {
        self.is_suspended.send_replace(true);
        self.sockets.iter().try_for_each(|(socket, _)| match socket.shutdown(Shutdown::Read) {
            Err(error) if error.kind() == io::ErrorKind::NotConnected => Ok(()),
            outcome => outcome,
        })
    }

    pub fn resume(&self) -> io::Result<()> {
        for (socket, address) in &self.sockets {
            // A socket that is shut gives up a port that the kernel chose, and keeps any other.
            match socket.bind(&(*address).into()) {
                Err(error) if error.kind() != io::ErrorKind::InvalidInput => return Err(error),
                _ => socket.listen(BACKLOG)?,
            }
        }
        self.is_suspended.send_replace(false);
        Ok(())
    }
}
