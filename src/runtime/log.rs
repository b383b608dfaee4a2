//! The log. A thread of its own writes it, so a stderr that nobody reads stalls no shard.

use std::io::{self, Write};
use std::sync::OnceLock;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use crossbeam_channel::{Receiver, Sender};
use tracing::Level;

use crate::base::limits::LOG_BACKLOG_MAX_BYTES;
use crate::base::text::harmless;

/// How long the process waits for its last lines to be taken before it ends.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(1);

static ENTRIES: OnceLock<Sender<Entry>> = OnceLock::new();
static BACKLOG_BYTES: AtomicUsize = AtomicUsize::new(0);
static DROPPED_LINES: AtomicUsize = AtomicUsize::new(0);

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
pub enum Format {
    Text,
    Json,
}

enum Entry {
    Line(String),
    /// Dropped once all before it is written.
    Mark(Sender<()>),
}

/// tracing hands it each event in one piece.
struct Intake(Format);

impl Write for Intake {
    fn write(&mut self, event: &[u8]) -> io::Result<usize> {
        let text = String::from_utf8_lossy(event);
        let line = match self.0 {
            // Whatever a client's text holds, one event stays one line.
            Format::Text => harmless(text.trim_end_matches('\n')).into_owned() + "\n",
            Format::Json => text.into_owned(),
        };
        if BACKLOG_BYTES.load(Relaxed) > LOG_BACKLOG_MAX_BYTES {
            DROPPED_LINES.fetch_add(1, Relaxed);
        } else if let Some(entries) = ENTRIES.get() {
            BACKLOG_BYTES.fetch_add(line.len(), Relaxed);
            entries.send(Entry::Line(line)).map_err(|_| io::ErrorKind::BrokenPipe)?;
        }
        Ok(event.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// To be called once.
pub fn start(level: Level, format: Format) -> io::Result<()> {
    let (entries, backlog) = crossbeam_channel::unbounded();
    std::thread::Builder::new().name("log".into()).spawn(move || write_out(&backlog))?;
    ENTRIES.get_or_init(|| entries);
    let builder = tracing_subscriber::fmt()
        .with_ansi(false)
        .with_writer(move || Intake(format))
        .with_max_level(level)
        .with_target(false)
        .log_internal_errors(false);
    match format {
        Format::Text => builder.init(),
        Format::Json => builder.json().flatten_event(true).init(),
    }
    Ok(())
}

fn write_out(backlog: &Receiver<Entry>) {
    for entry in backlog {
        let mark = match entry {
            Entry::Line(line) => {
                // There is nowhere left to report that the log cannot be written.
                _ = io::stderr().write_all(line.as_bytes());
                BACKLOG_BYTES.fetch_sub(line.len(), Relaxed);
                None
            }
            Entry::Mark(mark) => Some(mark),
        };
        if (mark.is_some() || backlog.is_empty())
            && let count @ 1.. = DROPPED_LINES.swap(0, Relaxed)
        {
            tracing::warn!("{count} lines of this log were dropped, as it was not read in time");
            // The process is to wait for that line too.
            if let Some((entries, mark)) = ENTRIES.get().zip(mark) {
                _ = entries.send(Entry::Mark(mark));
            }
        }
    }
}

/// Gives the lines so far a moment to be written. To be called before the process ends.
pub fn flush() {
    let (mark, written) = crossbeam_channel::bounded(0);
    if ENTRIES.get().is_some_and(|entries| entries.send(Entry::Mark(mark)).is_ok()) {
        _ = written.recv_timeout(FLUSH_TIMEOUT);
    }
}
