//! The socket in the data folder, by which the folder's owner manages the broker without a login.
//!
//! During the start, a socket for datagrams stands in its place. Nobody can connect to that, but the
//! refusal differs from that of a socket whose process has ended. So a command can tell a broker that
//! recovers from one that is gone, and no thread has to answer it.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;

use rustix::io::Errno;
use socket2::{Domain, SockAddr, Socket, Type};

pub const FILE: &str = "control.sock";
const BACKLOG: i32 = 128;

/// An address holds about 100 bytes of path, so a deeper folder is reached by its descriptor.
fn with_address(root: &Path, act: impl FnOnce(&SockAddr) -> io::Result<()>) -> io::Result<()> {
    if let Ok(address) = SockAddr::unix(root.join(FILE)) {
        return act(&address);
    }
    let folder = File::open(root)?;
    act(&SockAddr::unix(format!("/proc/self/fd/{}/{FILE}", folder.as_raw_fd()))?)
}

/// The caller has locked the folder, so a socket that is there is its own or was left by a crash.
fn bind(root: &Path, kind: Type) -> io::Result<Socket> {
    remove(root);
    let socket = Socket::new(Domain::UNIX, kind, None)?;
    with_address(root, |address| socket.bind(address))?;
    // Nobody can connect before `listen`, so the mode that the umask gave lets nobody in.
    fs::set_permissions(root.join(FILE), Permissions::from_mode(0o600))?;
    Ok(socket)
}

/// Holds the socket's name for this process, and removes it when dropped.
pub(super) struct Presence<'a> {
    root: &'a Path,
    _stand_in: Option<Socket>,
}

impl<'a> Presence<'a> {
    /// A folder that takes no socket is reported by [`listen`].
    pub(super) fn announce(root: &'a Path) -> Self {
        Self { root, _stand_in: bind(root, Type::DGRAM).ok() }
    }
}

impl Drop for Presence<'_> {
    fn drop(&mut self) {
        remove(self.root);
    }
}

pub(super) fn listen(root: &Path) -> io::Result<UnixListener> {
    let socket = bind(root, Type::STREAM.nonblocking())?;
    socket.listen(BACKLOG)?;
    Ok(socket.into())
}

/// A socket that stays harms nothing: it refuses connections, and the next start replaces it.
fn remove(root: &Path) {
    _ = fs::remove_file(root.join(FILE));
}

pub fn connect(root: &Path) -> io::Result<UnixStream> {
    let socket = Socket::new(Domain::UNIX, Type::STREAM, None)?;
    match with_address(root, |address| socket.connect(address)) {
        Err(error) if Errno::from_io_error(&error) == Some(Errno::PROTOTYPE) => {
            Err(io::Error::new(io::ErrorKind::ResourceBusy, "the broker is still starting"))
        }
        outcome => outcome.map(|()| socket.into()),
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    /// Or this user may not reach the socket.
    Absent,
    /// It recovers its data, or waits for the other nodes.
    Starting,
    Serving,
}

/// How far the folder's broker has come.
pub fn phase(root: &Path) -> Phase {
    match connect(root) {
        Ok(_) => Phase::Serving,
        Err(error) if error.kind() == io::ErrorKind::ResourceBusy => Phase::Starting,
        Err(_) => Phase::Absent,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn socket_is_private_at_any_depth_and_replaces_a_stale_one() {
        let scratch = tempfile::tempdir().unwrap();
        for root in [scratch.path().join("near"), scratch.path().join("far".repeat(50))] {
            fs::create_dir(&root).unwrap();
            drop(listen(&root).unwrap());
            assert_eq!(connect(&root).unwrap_err().kind(), io::ErrorKind::ConnectionRefused);
            let _listener = listen(&root).unwrap();
            connect(&root).unwrap();
            assert_eq!(fs::metadata(root.join(FILE)).unwrap().permissions().mode() & 0o777, 0o600);
        }
    }

    #[test]
    fn a_start_shows_from_before_the_socket_listens() {
        let scratch = tempfile::tempdir().unwrap();
        let root = scratch.path();
        let presence = Presence::announce(root);
        assert_eq!(phase(root), Phase::Starting);
        let _listener = listen(root).unwrap();
        assert_eq!(phase(root), Phase::Serving);
        drop(presence);
        assert_eq!(phase(root), Phase::Absent);
    }
}
