//! The accepted connections that have yet to prove that they have the key.

use std::cmp::Reverse;
use std::net::{IpAddr, Shutdown, TcpStream};
use std::sync::{Arc, Condvar, Mutex};

use super::lock;

/// Each has a thread and three buffers.
pub(super) const HANDSHAKES_MAX: usize = 64;

#[derive(Default)]
pub(super) struct Lobby {
    /// The oldest first.
    waiting: Mutex<Vec<(IpAddr, Arc<TcpStream>)>>,
    vacancy: Condvar,
}

/// A place in the lobby, which is free again when this is dropped.
pub(super) struct Seat {
    lobby: Arc<Lobby>,
    socket: Arc<TcpStream>,
}

impl Lobby {
    /// If it is full, the address with the most connections loses its oldest. So a stranger pushes
    /// out only its own.
    pub(super) fn enter(self: &Arc<Self>, ip: IpAddr, socket: Arc<TcpStream>) -> Seat {
        let mut waiting = lock(&self.waiting);
        if waiting.len() == HANDSHAKES_MAX {
            let count = |ip: &IpAddr| waiting.iter().filter(|(other, _)| other == ip).count();
            if let Some((_, oldest)) = waiting.iter().min_by_key(|(ip, _)| Reverse(count(ip))) {
                _ = oldest.shutdown(Shutdown::Both);
            }
            let vacated = self.vacancy.wait_while(waiting, |it| it.len() == HANDSHAKES_MAX);
            waiting = vacated.expect("a panic ends the process");
        }
        waiting.push((ip, socket.clone()));
        Seat { lobby: self.clone(), socket }
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        lock(&self.lobby.waiting).retain(|(_, socket)| !Arc::ptr_eq(socket, &self.socket));
        self.lobby.vacancy.notify_one();
    }
}
