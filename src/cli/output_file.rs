//! Writing a file that is replaced whole or not at all.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::iterator::Signals;
use tempfile::TempPath;

use crate::base::limits::MIB;

/// A broker on the same disk waits behind a sync of this file, so no sync has more to write.
const SYNC_INTERVAL_BYTES: usize = 16 * MIB;

/// Until [`Self::finish`], the bytes are in a draft beside the file, which goes if this is dropped.
/// Only its owner can read it, as that is how `tempfile` makes it.
pub(super) struct OutputFile {
    file: File,
    /// The draft, and the file that it is to replace.
    replacement: Option<(TempPath, PathBuf)>,
    /// `None` for a pipe or a device, which has nothing to sync.
    unsynced_bytes: Option<usize>,
}

impl OutputFile {
    /// `-` is stdout.
    pub(super) fn create(path: &Path) -> io::Result<Self> {
        let target = match fs::metadata(path) {
            _ if path == "-" => {
                return Self::of(io::stdout().as_fd().try_clone_to_owned()?.into(), None);
            }
            // A pipe or a device, such as /dev/stdout, has no content to lose.
            Ok(found) if !found.is_file() => return Self::of(File::create(path)?, None),
            // A symbolic link stays, and the file that it points to is replaced.
            Ok(_) => fs::canonicalize(path)?,
            Err(_) => std::path::absolute(path)?,
        };
        let folder = target.parent().ok_or(io::ErrorKind::IsADirectory)?;
        let mut signals = Signals::new([SIGINT, SIGTERM])?;
        let draft =
            tempfile::Builder::new().prefix(".leveret-").suffix(".partial").tempfile_in(folder);
        let draft_path = draft.as_ref().ok().map(|it| it.path().to_owned());
        std::thread::spawn(move || {
            for signal in signals.forever() {
                _ = draft_path.as_ref().map(fs::remove_file);
                _ = signal_hook::low_level::emulate_default_handler(signal);
            }
        });
        let (file, draft) = draft?.into_parts();
        Self::of(file, Some((draft, target)))
    }

    fn of(file: File, replacement: Option<(TempPath, PathBuf)>) -> io::Result<Self> {
        Ok(Self { unsynced_bytes: file.metadata()?.is_file().then_some(0), file, replacement })
    }

    pub(super) fn is_terminal(&self) -> bool {
        io::IsTerminal::is_terminal(&self.file)
    }

    pub(super) fn write_all(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.file.write_all(bytes)?;
        if let Some(unsynced_bytes) = &mut self.unsynced_bytes {
            *unsynced_bytes += bytes.len();
            if *unsynced_bytes >= SYNC_INTERVAL_BYTES {
                *unsynced_bytes = 0;
                self.file.sync_data()?;
            }
        }
        Ok(())
    }

    pub(super) fn finish(self) -> io::Result<()> {
        if self.unsynced_bytes.is_some() {
            self.file.sync_all()?;
        }
        let Some((draft, target)) = self.replacement else { return Ok(()) };
        draft.persist(&target)?;
        File::open(target.parent().expect("the draft was in it"))?.sync_all()
    }
}
