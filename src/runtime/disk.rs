//! Doing a shard's disk jobs on its own ring: one task for each track.

use std::cell::RefCell;
use std::io;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use glommio::GlommioError;
use glommio::channels::local_channel::{self, LocalReceiver, LocalSender};
use glommio::io::{BufferedFile, OpenOptions};

use super::DataFolder;
use super::open_files::OpenFiles;
use super::ready::Source;
use crate::config::MIB;
use crate::shard::Shard;
use crate::store::{FileKind, FileName, Job, Purpose, Step};

/// glommio reads into and writes from buffers of its own, so large jobs go in pieces.
const PIECE_BYTES: usize = 2 * MIB;

struct Shared {
    folder: Arc<DataFolder>,
    open: RefCell<OpenFiles<BufferedFile>>,
    done: RefCell<Vec<(Purpose, io::Result<Bytes>)>>,
    /// How long each sync of the journal has taken, since the last report.
    syncs: RefCell<Vec<Duration>>,
}

pub(super) struct Disk {
    shared: Rc<Shared>,
    /// By [`crate::store::Track`].
    tracks: [LocalSender<Job>; 3],
    has_news: bool,
    /// How many jobs have been started and not yet reported.
    jobs: usize,
}

impl Disk {
    pub(super) fn new(folder: Arc<DataFolder>) -> Self {
        let shared = Rc::new(Shared {
            folder,
            open: RefCell::default(),
            done: RefCell::default(),
            syncs: RefCell::default(),
        });
        let tracks = std::array::from_fn(|_| {
            let (sender, jobs) = local_channel::new_unbounded();
            glommio::spawn_local(shared.clone().work(jobs)).detach();
            sender
        });
        Self { shared, tracks, has_news: false, jobs: 0 }
    }

    pub(super) fn start(&mut self, job: Job) {
        self.has_news = true;
        self.jobs += 1;
        assert!(self.tracks[job.track() as usize].try_send(job).is_ok(), "a track runs for ever");
    }

    /// Whether a job has been started since the last call. It needs the reactor to get going.
    pub(super) fn take_news(&mut self) -> bool {
        std::mem::take(&mut self.has_news)
    }

    pub(super) fn is_busy(&self) -> bool {
        self.jobs > 0
    }

    /// Tells the shard of the jobs that have ended.
    pub(super) fn report(&mut self, shard: &mut Shard) {
        for (purpose, outcome) in self.shared.done.take() {
            self.jobs -= 1;
            shard.complete(purpose, outcome);
        }
        self.shared.syncs.borrow_mut().drain(..).for_each(|took| shard.note_sync(took));
        shard.set_free_disk(self.shared.folder.free_bytes());
    }
}

impl Shared {
    async fn work(self: Rc<Self>, jobs: LocalReceiver<Job>) {
        while let Some(Job { steps, purpose }) = jobs.recv().await {
            let mut outcome = Ok(Bytes::new());
            for step in &steps {
                let start = Instant::now();
                outcome = self.take(step).await;
                if matches!(step, Step::Sync(file) if file.kind == FileKind::Journal) {
                    self.syncs.borrow_mut().push(start.elapsed());
                }
                let is_journal =
                    matches!(step, Step::Write { file, .. } if file.kind == FileKind::Journal);
                while is_journal
                    && outcome.as_ref().is_err_and(|error| self.folder.spend_reserve_on(error))
                {
                    outcome = self.take(step).await;
                }
                if outcome.is_err() {
                    break;
                }
            }
            self.done.borrow_mut().push((purpose, outcome));
            Source::Disk.wake();
        }
    }

    async fn take(self: &Rc<Self>, step: &Step) -> io::Result<Bytes> {
        match *step {
            Step::Write { file: name, offset, ref bytes } => {
                self.make_room_to_write(name).await;
                let (file, mut written) = (self.file(name, true).await?, 0);
                self.open.borrow_mut().note_write(name);
                // On a disk that is filling up, a write first succeeds short.
                while written < bytes.len() {
                    let part = bytes[written..bytes.len().min(written + PIECE_BYTES)].to_vec();
                    match file.write_at(part, offset + written as u64).await.map_err(bare)? {
                        0 => return Err(io::ErrorKind::WriteZero.into()),
                        count => written += count,
                    }
                }
            }
            Step::Sync(name) => self.sync(name, &*self.file(name, false).await?).await,
            Step::SyncFolder => {
                let folder = self.folder.clone();
                or_die(
                    glommio::executor().spawn_blocking(move || folder.sync_messages()).await,
                    "the message folder",
                );
            }
            Step::Remove(name) => {
                // Its room comes back only once it is closed.
                let open = self.open.borrow_mut().remove(name).and_then(Rc::into_inner);
                if let Some(file) = open {
                    file.close().await?;
                }
                match glommio::io::remove(self.folder.path_of(name)).await.map_err(bare) {
                    Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
                    _ => {}
                }
            }
            Step::Read { file, offset, bytes } => {
                let (file, mut read) = (self.file(file, false).await?, Vec::with_capacity(bytes));
                while read.len() < bytes {
                    let piece_bytes = PIECE_BYTES.min(bytes - read.len());
                    match &*file
                        .read_at(offset + read.len() as u64, piece_bytes)
                        .await
                        .map_err(bare)?
                    {
                        [] => break,
                        part => read.extend_from_slice(part),
                    }
                }
                return Ok(read.into());
            }
        }
        Ok(Bytes::new())
    }

    async fn sync(&self, name: FileName, file: &BufferedFile) {
        or_die(file.fdatasync().await.map_err(bare), name);
        self.open.borrow_mut().note_sync(name);
    }

    /// Syncs what could not be closed otherwise. Side by side, the syncs share the disk's flushes.
    async fn make_room_to_write(self: &Rc<Self>, name: FileName) {
        let unsynced = self.open.borrow().to_sync_before(name);
        let start = |name| {
            let file = self.open.borrow_mut().get(name).expect("an unsynced file is open");
            let shared = self.clone();
            glommio::spawn_local(async move { shared.sync(name, &file).await })
        };
        for sync in unsynced.into_iter().map(start).collect::<Vec<_>>() {
            sync.await;
        }
    }

    async fn file(&self, name: FileName, create: bool) -> io::Result<Rc<BufferedFile>> {
        if let Some(file) = self.open.borrow_mut().get(name) {
            return Ok(file);
        }
        let mut options = OpenOptions::new();
        options.read(true).write(true).create(create).mode(0o600);
        let file = options.buffered_open(self.folder.path_of(name)).await.map_err(bare)?;
        Ok(self.open.borrow_mut().insert(name, file))
    }
}

/// The system's error alone. Whoever logs it names the file.
fn bare(error: GlommioError<()>) -> io::Error {
    match error {
        GlommioError::EnhancedIoError { source, .. } => source,
        other => other.into(),
    }
}

/// After a failed sync the kernel may have dropped the data and still let the next sync succeed.
/// Only recovery from what is really on disk is safe.
pub(super) fn or_die(synced: io::Result<()>, what: impl std::fmt::Display) {
    if let Err(error) = synced {
        tracing::error!(
            "cannot sync {what}: {error}; stopping, so that nothing unstored is confirmed"
        );
        super::log::flush();
        std::process::exit(1);
    }
}
