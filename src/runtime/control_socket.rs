//! The socket in the data folder, by which the folder's owner manages the broker without a login.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;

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

/// The caller has locked the folder, so a socket that is there was left by a crash.
pub(super) fn listen(root: &Path) -> io::Result<UnixListener> {
    remove(root);
    let socket = Socket::new(Domain::UNIX, Type::STREAM.nonblocking(), None)?;
    with_address(root, |address| socket.bind(address))?;
    // Nobody can connect before `listen`, so the mode that the umask gave lets nobody in.
    fs::set_permissions(root.join(FILE), Permissions::from_mode(0o600))?;
    socket.listen(BACKLOG)?;
    Ok(socket.into())
}

/// A socket that stays harms nothing: it refuses connections, and the next start replaces it.
pub(super) fn remove(root: &Path) {
    _ = fs::remove_file(root.join(FILE));
}

pub fn connect(root: &Path) -> io::Result<UnixStream> {
    let socket = Socket::new(Domain::UNIX, Type::STREAM, None)?;
    with_address(root, |address| socket.connect(address))?;
    Ok(socket.into())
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
}
