//! Running a shard's disk jobs in order, one at a time on each [`Track`].

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};
use std::{fs, io};

use bytes::Bytes;
use futures_lite::FutureExt;
use futures_lite::future::BoxedLocal;

use super::DataFolder;
use super::file_io::{File, FileIo, IfMissing};
use super::files::{Gather, exit_if_sync_failed};
use super::journal_writer::{JournalWriter, ZEROS_MAX_BYTES};
use super::open_files::OpenFiles;
use super::wakeups::{WakeSource, join_all};
use crate::shard::Shard;
use crate::store::{DiskOp, FileKind, FileName, Job, JobToken, Track};

/// The zeros behind a journal take no more than one of this many parts of the free room.
const ZEROS_ROOM_PARTS: u64 = 256;
/// A shard polls for a commit for this long, if the last took no longer. Parking for one and waking again
/// would add a sixth to it.
const QUICK_COMMIT: Duration = Duration::from_micros(200);

/// What the tracks share.
struct Worker {
    io: FileIo,
    /// An operation needs a buffer of its own, so large jobs go in pieces.
    piece_bytes: usize,
    folder: Arc<DataFolder>,
    files: RefCell<OpenFiles<File>>,
    /// The room on the disk at the last report.
    free_bytes: Cell<u64>,
    /// The jobs that have ended since the last report.
    done: RefCell<Vec<(JobToken, io::Result<Bytes>)>>,
    /// How long each commit, which is a write of the journal and its sync, has taken since the last report.
    commits: RefCell<Vec<Duration>>,
    /// When the commit that is under way began.
    commit_start: Cell<Option<Instant>>,
}

/// The jobs of one [`Track`].
struct TrackJobs {
    waiting: VecDeque<Job>,
    /// The job that is under way has the track's `journal`, and gives it back at its end.
    running: Option<BoxedLocal<Option<JournalWriter>>>,
    /// Only the journal's track ever has one.
    journal: Option<JournalWriter>,
    waker: Waker,
}

pub(super) struct Disk {
    worker: Rc<Worker>,
    /// By [`Track`].
    tracks: [TrackJobs; Track::Reads as usize + 1],
    has_begun_operation: bool,
    /// How many jobs have been started and not yet reported.
    jobs: usize,
    was_commit_quick: bool,
}

impl Disk {
    pub(super) fn new(io: FileIo, folder: Arc<DataFolder>, piece_bytes: usize) -> Self {
        let tracks = [Track::Journal, Track::Segments, Track::Reads].map(|track| TrackJobs {
            waiting: VecDeque::new(),
            running: None,
            journal: None,
            waker: WakeSource::Disk(track).waker(),
        });
        let worker = Worker::new(io, folder, piece_bytes);
        Self { worker, tracks, has_begun_operation: false, jobs: 0, was_commit_quick: false }
    }

    pub(super) fn start(&mut self, job: Job) {
        self.jobs += 1;
        let track = &mut self.tracks[job.track() as usize];
        if track.running.is_none() && track.waiting.is_empty() {
            track.waker.wake_by_ref();
        }
        track.waiting.push_back(job);
    }

    /// Runs a track that has been woken, until it has to wait or has no job left.
    pub(super) fn advance(&mut self, track: Track) {
        let TrackJobs { waiting, running, journal, waker } = &mut self.tracks[track as usize];
        let begin = |job, journal| self.worker.clone().run(job, journal).boxed_local();
        while let Some(mut job) =
            running.take().or_else(|| Some(begin(waiting.pop_front()?, journal.take())))
        {
            let Poll::Ready(writer) = job.poll(&mut Context::from_waker(waker)) else {
                (*running, self.has_begun_operation) = (Some(job), true);
                return;
            };
            *journal = writer;
        }
    }

    /// Lets the jobs that are under way end, and drops the others. glommio's blocking thread panics if
    /// its executor goes during a call.
    pub(super) async fn finish(self) {
        if matches!(self.worker.io, FileIo::Ring) {
            for job in self.tracks.into_iter().filter_map(|track| track.running) {
                job.await;
            }
        }
    }

    /// Whether an operation has begun since the last call. It goes on only once the shard gives way.
    pub(super) fn take_begun_operation(&mut self) -> bool {
        std::mem::take(&mut self.has_begun_operation)
    }

    pub(super) fn is_busy(&self) -> bool {
        self.jobs > 0
    }

    /// Whether a commit is under way that is likely to end before parking would pay.
    pub(super) fn is_about_to_commit(&self, now: Instant) -> bool {
        self.was_commit_quick
            && self.worker.commit_start.get().is_some_and(|it| now < it + QUICK_COMMIT)
    }

    /// Tells the shard of the jobs that have ended. Returns whether there were any.
    pub(super) fn report(&mut self, shard: &mut Shard) -> bool {
        if self.worker.done.borrow().is_empty() {
            return false;
        }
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
        true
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

impl Worker {
    fn new(io: FileIo, folder: Arc<DataFolder>, piece_bytes: usize) -> Rc<Self> {
        let (files, free_bytes, done, commits, commit_start) = Default::default();
        Rc::new(Self { io, piece_bytes, folder, files, free_bytes, done, commits, commit_start })
    }

    async fn run(
        self: Rc<Self>,
        job: Job,
        mut journal: Option<JournalWriter>,
    ) -> Option<JournalWriter> {
        let outcome = self.run_job(&job, &mut journal).await;
        self.done.borrow_mut().push((job.token, outcome));
        journal
    }

    async fn run_job(&self, job: &Job, journal: &mut Option<JournalWriter>) -> io::Result<Bytes> {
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
                    self.io.call(|| fs::rename(from, to)).await?;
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
        &self,
        journal: &mut Option<JournalWriter>,
        name: FileName,
        offset: u64,
        parts: &[Bytes],
    ) -> io::Result<()> {
        if offset == 0 {
            if let Some(writer) = journal.take() {
                writer.close().await?;
            }
            *journal = JournalWriter::open(&self.io, &self.folder.path_of(name)).await?;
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
        &self,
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
            if file.write_at(piece, offset).await? < count {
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
            if file.read_at(offset + read.len() as u64, piece_bytes, &mut read).await? == 0 {
                break;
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
        let path = self.folder.path_of(name);
        match self.io.call(|| fs::remove_file(path)).await {
            Err(error) if error.kind() != io::ErrorKind::NotFound => Err(error),
            _ => Ok(()),
        }
    }

    async fn sync(&self, name: FileName, file: &File) {
        exit_if_sync_failed(file.sync().await, name);
        self.files.borrow_mut().note_sync(name);
    }

    async fn sync_folder(&self) {
        let folder = self.folder.clone();
        let synced = self.io.call(move || folder.sync_messages()).await;
        exit_if_sync_failed(synced, "the message folder");
    }

    /// Syncs the unsynced segments if writing `name` would make them too many to keep open. The
    /// syncs run concurrently, so that they share the disk's flushes.
    async fn limit_unsynced_files(&self, name: FileName) {
        let unsynced = self.files.borrow().to_sync_before(name);
        let start = |name| {
            let file = self.files.borrow_mut().get(name).expect("an unsynced file is open");
            async move { self.sync(name, &file).await }
        };
        join_all(unsynced.into_iter().map(start)).await;
    }

    async fn open(&self, name: FileName, if_missing: IfMissing) -> io::Result<Rc<File>> {
        if let Some(file) = self.files.borrow_mut().get(name) {
            return Ok(file);
        }
        let file = self.io.open(self.folder.path_of(name), if_missing).await?;
        Ok(self.files.borrow_mut().insert(name, file))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::ids::ShardId;
    use crate::runtime::file_io::in_each_form;

    fn segment(number: u64) -> FileName {
        FileName { kind: FileKind::Segment, epoch: 1, shard: ShardId(0), number }
    }

    /// Writes one durable segment and then 100 others. Returns whether the first is still open.
    async fn first_stays_open_beside(io: FileIo, others: Durability) -> bool {
        let root = tempfile::tempdir().unwrap();
        let worker = Worker::new(io, DataFolder::open(root.path()).unwrap().into(), 4096);
        worker.write(segment(0), 0, &["first".into()], Durability::Durable).await.unwrap();
        let first = Rc::downgrade(&worker.files.borrow_mut().get(segment(0)).unwrap());
        for name in (1..=100).map(segment) {
            worker.write(name, 0, &["other".into()], others).await.unwrap();
            assert_eq!(worker.read(name, 0, 100).await.unwrap(), &b"other"[..]);
        }
        first.strong_count() > 0
    }

    #[test]
    fn transient_segments_neither_close_an_unsynced_segment_nor_force_its_sync() {
        in_each_form(async |io| assert!(first_stays_open_beside(io, Durability::Transient).await));
    }

    #[test]
    fn many_durable_segments_are_synced_early_so_that_they_can_be_closed() {
        in_each_form(async |io| assert!(!first_stays_open_beside(io, Durability::Durable).await));
    }
}
