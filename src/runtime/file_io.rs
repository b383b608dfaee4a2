//! Each operation on a shard's files in its two forms: on the ring, and on file threads.

use std::fs;
use std::io;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::PathBuf;
use std::rc::Rc;
use std::sync::Arc;

use glommio::io::{BufferedFile, DmaFile, OpenOptions};
use rustix::fs::{AtFlags, OFlags, StatxFlags, fcntl_setfl, statx};

use super::executor::os_error;
use super::file_threads::FileThreads;
use super::files::private_file;
use crate::base::limits::KIB;

/// A direct write begins and ends at a multiple of this, in the file and in memory. It suits nearly
/// every device, and no file system has to read for it.
pub(super) const BLOCK_BYTES: usize = 4 * KIB;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum IfMissing {
    Create,
    Fail,
}

pub(super) enum FileIo {
    Ring,
    Threads(Rc<FileThreads>),
}

impl FileIo {
    /// Makes a blocking call on another thread.
    pub(super) async fn call<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> T {
        match self {
            Self::Ring => glommio::executor().spawn_blocking(work).await,
            Self::Threads(threads) => threads.call(work).await,
        }
    }

    pub(super) async fn open(&self, path: PathBuf, if_missing: IfMissing) -> io::Result<File> {
        let creates = if_missing == IfMissing::Create;
        match self {
            Self::Ring => {
                let mut options = OpenOptions::new();
                options.read(true).write(true).create(creates).mode(0o600);
                options.buffered_open(path).await.map(File::Ring).map_err(os_error)
            }
            Self::Threads(threads) => {
                let file = threads.call(move || private_file().create(creates).open(path)).await?;
                Ok(File::Threads(ThreadFile { file: file.into(), threads: threads.clone() }))
            }
        }
    }

    /// Creates the file if need be. `None` if it takes no direct writes of [`BLOCK_BYTES`].
    pub(super) async fn open_direct(
        &self,
        path: PathBuf,
        flags: libc::c_int,
    ) -> io::Result<Option<DirectFile>> {
        let opened = match self {
            Self::Ring => {
                let mut options = OpenOptions::new();
                options.write(true).create(true).mode(0o600).custom_flags(flags);
                let opened = options.dma_open(path).await.map_err(os_error);
                opened.map(|file| (file.alignment(), DirectFile::Ring(file)))
            }
            Self::Threads(threads) => {
                threads.call(move || open_direct(path, flags)).await.map(|(alignment, file)| {
                    let file = ThreadFile { file: file.into(), threads: threads.clone() };
                    (alignment, DirectFile::Threads(file))
                })
            }
        };
        match opened {
            Ok((alignment, file)) => Ok((alignment <= BLOCK_BYTES as u64).then_some(file)),
            Err(error) if error.kind() == io::ErrorKind::InvalidInput => Ok(None),
            Err(error) => Err(error),
        }
    }
}

/// Returns the alignment that the file's writes need, or 0 if the kernel does not tell. Those that
/// do not (before Linux 6.1) have no devices with blocks larger than a page.
fn open_direct(path: PathBuf, flags: libc::c_int) -> io::Result<(u64, fs::File)> {
    let file = private_file().custom_flags(flags).open(path)?;
    fcntl_setfl(&file, OFlags::DIRECT)?;
    let status = statx(&file, "", AtFlags::EMPTY_PATH, StatxFlags::DIOALIGN);
    Ok((status.map_or(0, |it| it.stx_dio_offset_align.into()), file))
}

pub(super) struct ThreadFile {
    file: Arc<fs::File>,
    threads: Rc<FileThreads>,
}

impl ThreadFile {
    async fn call<T: Send + 'static>(
        &self,
        work: impl FnOnce(&fs::File) -> T + Send + 'static,
    ) -> T {
        let file = self.file.clone();
        self.threads.call(move || work(&file)).await
    }

    /// The buffer comes back, since the allocator reuses it sooner if its own thread frees it.
    async fn write_at(&self, buffer: Vec<u8>, start: usize, offset: u64) -> io::Result<usize> {
        self.call(move |file| (file.write_at(&buffer[start..], offset), buffer)).await.0
    }

    async fn close(self) -> io::Result<()> {
        let Self { file, threads } = self;
        threads.call(move || drop(file)).await;
        Ok(())
    }
}

/// A file that is read and written through the page cache.
pub(super) enum File {
    Ring(BufferedFile),
    Threads(ThreadFile),
}

impl File {
    /// Returns how many bytes were written.
    pub(super) async fn write_at(&self, bytes: Vec<u8>, offset: u64) -> io::Result<usize> {
        match self {
            Self::Ring(file) => file.write_at(bytes, offset).await.map_err(os_error),
            Self::Threads(file) => file.write_at(bytes, 0, offset).await,
        }
    }

    /// Appends up to `count` bytes to `read`, and returns how many. That is 0 at the file's end.
    pub(super) async fn read_at(
        &self,
        offset: u64,
        count: usize,
        read: &mut Vec<u8>,
    ) -> io::Result<usize> {
        let start = read.len();
        match self {
            Self::Ring(file) => {
                read.extend_from_slice(&file.read_at(offset, count).await.map_err(os_error)?);
            }
            Self::Threads(file) => {
                let mut buffer = std::mem::take(read);
                let fill = move |file: &fs::File| {
                    buffer.resize(start + count, 0);
                    let count = file.read_at(&mut buffer[start..], offset)?;
                    buffer.truncate(start + count);
                    io::Result::Ok(buffer)
                };
                *read = file.call(fill).await?;
            }
        }
        Ok(read.len() - start)
    }
}

/// A file that is written past the page cache.
pub(super) enum DirectFile {
    Ring(DmaFile),
    Threads(ThreadFile),
}

impl DirectFile {
    pub(super) async fn length(&self) -> io::Result<u64> {
        match self {
            Self::Ring(file) => file.file_size().await.map_err(os_error),
            Self::Threads(file) => file.call(|file| Ok(file.metadata()?.len())).await,
        }
    }

    /// Writes `count` bytes, all of which `fill` must set. Returns how many were written.
    pub(super) async fn write_at(
        &self,
        offset: u64,
        count: usize,
        fill: impl FnOnce(&mut [u8]),
    ) -> io::Result<usize> {
        match self {
            Self::Ring(file) => {
                let mut buffer = file.alloc_dma_buffer(count);
                fill(buffer.as_bytes_mut());
                file.write_at(buffer, offset).await.map_err(os_error)
            }
            Self::Threads(file) => {
                let mut buffer = vec![0; count + BLOCK_BYTES];
                let start = buffer.as_ptr().align_offset(BLOCK_BYTES);
                buffer.truncate(start + count);
                fill(&mut buffer[start..]);
                file.write_at(buffer, start, offset).await
            }
        }
    }
}

/// glommio's two kinds of file share these methods, but no trait.
macro_rules! impl_sync_and_close {
    ($file:ty) => {
        impl $file {
            pub(super) async fn sync(&self) -> io::Result<()> {
                match self {
                    Self::Ring(file) => file.fdatasync().await.map_err(os_error),
                    Self::Threads(file) => file.call(fs::File::sync_data).await,
                }
            }

            pub(super) async fn close(self) -> io::Result<()> {
                match self {
                    Self::Ring(file) => file.close().await.map(drop).map_err(os_error),
                    Self::Threads(file) => file.close().await,
                }
            }
        }
    };
}

impl_sync_and_close!(File);
impl_sync_and_close!(DirectFile);

/// Runs a test on file threads, and on the ring too if this machine allows one.
#[cfg(test)]
pub(super) fn in_each_form(test: impl AsyncFn(FileIo)) {
    use super::executor::Executor;

    let threads = FileThreads::start(std::task::Waker::wake).unwrap();
    futures_lite::future::block_on(test(FileIo::Threads(threads.into())));
    if let Executor::Ring(executor) = Executor::new() {
        executor.run(test(FileIo::Ring));
    }
}
