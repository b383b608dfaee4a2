//! Running a shard's disk jobs on its own io_uring, with one task for each [`Track`].

use std::cell::{Cell, RefCell};
use std::io;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;

use glommio::channels::local_channel::{self, LocalReceiver, LocalSender};
use glommio::io::{BufferedFile, OpenOptions};

use super::DataFolder;
use super::files::{Gather, exit_if_sync_failed, os_error};
use super::journal_writer::{JournalWriter, ZEROS_MAX_BYTES};
use super::open_files::OpenFiles;
use super::wakeups::WakeSource;
use crate::shard::Shard;
use crate::store::{DiskOp, FileKind, FileName, Job, JobToken, Track};

/// The zeros behind a journal take no more than one of this many parts of the free room.
const ZEROS_ROOM_PARTS: u64 = 256;
/// A shard polls for a commit for this long, if the last took no longer. Parking for one and waking again
/// would add a sixth to it.
const QUICK_COMMIT: Duration = Duration::from_micros(200);

/// What the tasks of the tracks share.
struct Worker {
    /// glommio reads into and writes from buffers of its own, so large jobs go in pieces.
    piece_bytes: usize,
    folder: Arc<DataFolder>,
    files: RefCell<OpenFiles<BufferedFile>>,
    /// The room on the disk at the last report.
    free_bytes: Cell<u64>,
    /// The jobs that have ended since the last report.
    done: RefCell<Vec<(JobToken, io::Result<Bytes>)>>,
    /// How long each commit, which is a write of the journal and its sync, has taken since the last report.
    commits: RefCell<Vec<Duration>>,
    /// When the commit that is under way began.
    commit_start: Cell<Option<Instant>>,
}

pub(super) struct Disk {
    worker: Rc<Worker>,
    /// By [`Track`].
    tracks: [LocalSender<Job>; Track::Reads as usize + 1],
    needs_reactor: bool,
    /// How many jobs have been started and not yet reported.
    jobs: usize,
    was_commit_quick: bool,
}

impl Disk {
    pub(super) fn new(folder: Arc<DataFolder>, piece_bytes: usize) -> Self {
        let worker = Worker::new(folder, piece_bytes);
        let tracks = std::array::from_fn(|_| {
            let (sender, jobs) = local_channel::new_unbounded();
            glommio::spawn_local(worker.clone().run_track(jobs)).detach();
            sender
        });
        Self { worker, tracks, needs_reactor: false, jobs: 0, was_commit_quick: false }
    }

    pub(super) fn start(&mut self, job: Job) {
        self.needs_reactor = true;
        self.jobs += 1;
        assert!(self.tracks[job.track() as usize].try_send(job).is_ok(), "a track runs for ever");
    }

    /// Whether a job has been started since the last call. Only the reactor submits its I/O.
    pub(super) fn take_reactor_request(&mut self) -> bool {
        std::mem::take(&mut self.needs_reactor)
    }

    pub(super) fn is_busy(&self) -> bool {
        self.jobs > 0
    }

    /// Whether a commit is under way that is likely to end before parking would pay.
    pub(super) fn is_about_to_commit(&self, now: Instant) -> bool {
        self.was_commit_quick
            && self.worker.commit_start.get().is_some_and(|it| now < it + QUICK_COMMIT)
    }

    /// Tells the shard of the jobs that have ended.
    pub(super) fn report(&mut self, shard: &mut Shard) {
        for (token, outcome) in self.worker.done.take() {
            self.jobs -= 1;
            shard.complete(token, outcome);
        }
        for took in self.worker.commits.borrow_mut().drain(..) {
            self.was_commit_quick = took < QUICK_COMMIT;
            shard.note_sync(took);
        }
        self.worker.free_bytes.set(self.worker.folder.free_bytes());
        shard.set_free_disk(self.worker.free_bytes.get());
    }
}

/// Whether a restart may need the bytes of a write.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Durability {
    /// The file stays open until it is synced, so that no write-back error is missed.
    Durable,
    /// The file is never synced. If its write-back fails, a read finds that by the checksums.
    Transient,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum IfMissing {
    Create,
    Fail,
}

impl Worker {
    fn new(folder: Arc<DataFolder>, piece_bytes: usize) -> Rc<Self> {
        let (files, free_bytes, done, commits, commit_start) = Default::default();
        Rc::new(Self { piece_bytes, folder, files, free_bytes, done, commits, commit_start })
    }

    async fn run_track(self: Rc<Self>, jobs: LocalReceiver<Job>) {
        // Only the journal's track ever has one.
        let mut journal = None;
        while let Some(job) = jobs.recv().await {
            let outcome = self.run_job(&job, &mut journal).await;
            self.done.borrow_mut().push((job.token, outcome));
            WakeSource::Disk.wake();
        }
    }

    async fn run_job(
        self: &Rc<Self>,
        job: &Job,
        journal: &mut Option<JournalWriter>,
    ) -> io::Result<Bytes> {
        let durability = if job.is_durable() { Durability::Durable } else { Durability::Transient };
        let mut read = Bytes::new();
        for op in &job.steps {
            match *op {
                DiskOp::Write { file, offset, ref parts } if file.kind == FileKind::Journal => {
                    self.commit_start.set(Some(Instant::now()));
                    while let Err(error) = self.write_journal(journal, file, offset, parts).await {
                        if !self.folder.space().spend_reserve_on(&error) {
                            return Err(error);
                        }
                    }
                }
                DiskOp::Write { file, offset, ref parts } => {
                    let written = self.write(file, offset, parts, durability).await;
                    written.inspect_err(|error| self.folder.space().note_failure(error))?;
                }
                DiskOp::Sync(name) => {
                    match journal {
                        Some(writer) => exit_if_sync_failed(writer.sync().await, name),
                        None => self.sync(name, &*self.open(name, IfMissing::Fail).await?).await,
                    }
                    if name.kind == FileKind::Journal {
                        self.commits
                            .borrow_mut()
                            .extend(self.commit_start.take().map(|it| it.elapsed()));
                    }
                }
                DiskOp::Rename { from, to } => {
                    self.close(from).await?;
                    let [from, to] = [from, to].map(|name| self.folder.path_of(name));
                    glommio::io::rename(from, to).await.map_err(os_error)?;
                }
                DiskOp::SyncFolder => self.sync_folder().await,
                DiskOp::Close(name) => self.close(name).await?,
                DiskOp::Remove(name) => self.remove(name).await?,
                DiskOp::Read { file, offset, bytes } => {
                    read = self.read(file, offset, bytes).await?;
                }
            }
        }
        Ok(read)
    }

    async fn write_journal(
        self: &Rc<Self>,
        journal: &mut Option<JournalWriter>,
        name: FileName,
        offset: u64,
        parts: &[Bytes],
    ) -> io::Result<()> {
        if offset == 0 {
            if let Some(writer) = journal.take() {
                writer.close().await?;
            }
            *journal = JournalWriter::open(&self.folder.path_of(name)).await?;
        }
        let zeros_max_bytes =
            ZEROS_MAX_BYTES.min((self.free_bytes.get() / ZEROS_ROOM_PARTS) as usize);
        match journal {
            Some(writer) => writer
                .write(offset, parts, zeros_max_bytes)
                .await
                .inspect_err(|_| self.free_bytes.set(0)),
            None => self.write(name, offset, parts, Durability::Durable).await,
        }
    }

    async fn write(
        self: &Rc<Self>,
        name: FileName,
        mut offset: u64,
        parts: &[Bytes],
        durability: Durability,
    ) -> io::Result<()> {
        if durability == Durability::Durable {
            self.limit_unsynced_files(name).await;
        }
        let (file, mut bytes) =
            (self.open(name, IfMissing::Create).await?, Gather::new(&[], parts));
        if durability == Durability::Durable {
            self.files.borrow_mut().note_write(name);
        }
        while let count @ 1.. = bytes.len().min(self.piece_bytes) {
            let mut piece = Vec::with_capacity(count);
            bytes.take(count, |_, part| piece.extend_from_slice(part));
            // On a disk that is filling up, a write first succeeds in part.
            if file.write_at(piece, offset).await.map_err(os_error)? < count {
                return Err(io::ErrorKind::StorageFull.into());
            }
            offset += count as u64;
        }
        Ok(())
    }

    async fn read(&self, name: FileName, offset: u64, bytes: usize) -> io::Result<Bytes> {
        let (file, mut read) = (self.open(name, IfMissing::Fail).await?, Vec::with_capacity(bytes));
        while read.len() < bytes {
            let piece_bytes = self.piece_bytes.min(bytes - read.len());
            let piece = file.read_at(offset + read.len() as u64, piece_bytes).await;
            match &*piece.map_err(os_error)? {
                [] => break,
                piece => read.extend_from_slice(piece),
            }
        }
        Ok(read.into())
    }

    async fn close(&self, name: FileName) -> io::Result<()> {
        let open = self.files.borrow_mut().remove(name).and_then(Rc::into_inner);
        if let Some(file) = open {
            file.close().await?;
        }
        Ok(())
    }

    async fn remove(&self, name: FileName) -> io::Result<()> {
        // A file's room comes back only once it is closed.
        self.close(name).await?;
        match glommio::io::remove(self.folder.path_of(name)).await.map_err(os_error) {
            Err(error) if error.kind() != io::ErrorKind::NotFound => Err(error),
            _ => Ok(()),
        }
    }

    async fn sync(&self, name: FileName, file: &BufferedFile) {
        exit_if_sync_failed(file.fdatasync().await.map_err(os_error), name);
        self.files.borrow_mut().note_sync(name);
    }

    async fn sync_folder(&self) {
        let folder = self.folder.clone();
        let synced = glommio::executor().spawn_blocking(move || folder.sync_messages()).await;
        exit_if_sync_failed(synced, "the message folder");
    }

    /// Syncs the unsynced segments if writing `name` would make them too many to keep open. The
    /// syncs run concurrently, so that they share the disk's flushes.
    async fn limit_unsynced_files(self: &Rc<Self>, name: FileName) {
        let unsynced = self.files.borrow().to_sync_before(name);
        let start = |name| {
            let file = self.files.borrow_mut().get(name).expect("an unsynced file is open");
            let worker = self.clone();
            glommio::spawn_local(async move { worker.sync(name, &file).await })
        };
        for sync in unsynced.into_iter().map(start).collect::<Vec<_>>() {
            sync.await;
        }
    }

    async fn open(&self, name: FileName, if_missing: IfMissing) -> io::Result<Rc<BufferedFile>> {
        if let Some(file) = self.files.borrow_mut().get(name) {
            return Ok(file);
        }
        let mut options = OpenOptions::new();
        options.read(true).write(true).create(if_missing == IfMissing::Create).mode(0o600);
        let file = options.buffered_open(self.folder.path_of(name)).await.map_err(os_error)?;
        Ok(self.files.borrow_mut().insert(name, file))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::ids::ShardId;
    use crate::runtime::executor;

    fn segment(number: u64) -> FileName {
        FileName { kind: FileKind::Segment, epoch: 1, shard: ShardId(0), number }
    }

    /// Writes one durable segment and then 100 others. Returns whether the first is still open.
    fn first_stays_open_beside(others: Durability) -> bool {
        let root = tempfile::tempdir().unwrap();
        let worker = Worker::new(DataFolder::open(root.path()).unwrap().into(), 4096);
        executor::new(None).unwrap().run(async move {
            worker.write(segment(0), 0, &["first".into()], Durability::Durable).await.unwrap();
            let first = Rc::downgrade(&worker.files.borrow_mut().get(segment(0)).unwrap());
            for name in (1..=100).map(segment) {
                worker.write(name, 0, &["other".into()], others).await.unwrap();
                assert_eq!(worker.read(name, 0, 100).await.unwrap(), &b"other"[..]);
            }
            first.strong_count() > 0
        })
    }

    #[test]
    fn transient_segments_neither_close_an_unsynced_segment_nor_force_its_sync() {
        assert!(first_stays_open_beside(Durability::Transient));
    }

    #[test]
    fn many_durable_segments_are_synced_early_so_that_they_can_be_closed() {
        assert!(!first_stays_open_beside(Durability::Durable));
    }
}
