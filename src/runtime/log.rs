//! The log. A thread of its own writes it, so a stderr that nobody reads stalls no shard.

use std::io::{self, Write};
use std::sync::OnceLock;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use crossbeam_channel::{Receiver, Sender};
use tracing::Level;
use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::prelude::*;
use tracing_subscriber::{Registry, reload};

use crate::base::limits::LOG_BACKLOG_MAX_BYTES;
use crate::base::text::harmless;

/// How long the process waits for its last lines to be taken before it ends.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(1);

/// The target of a line that programs wait for, which no level hides.
pub const ALWAYS: &str = "always";

static FILTER: OnceLock<reload::Handle<Targets, Registry>> = OnceLock::new();
static ENTRIES: OnceLock<Sender<LogItem>> = OnceLock::new();
static BACKLOG_BYTES: AtomicUsize = AtomicUsize::new(0);
static DROPPED_LINES: AtomicUsize = AtomicUsize::new(0);

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
pub enum Format {
    Text,
    Json,
}

enum LogItem {
    Line(String),
    /// The sender is dropped once all earlier lines are written, which wakes [`flush`].
    Flush(Sender<()>),
}

/// Queues events for the log's thread. tracing writes each event in one call.
struct EventWriter(Format);

impl Write for EventWriter {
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
            entries.send(LogItem::Line(line)).map_err(|_| io::ErrorKind::BrokenPipe)?;
        }
        Ok(event.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Starts the log's thread. To be called once.
pub fn start(level: Level, format: Format) -> io::Result<()> {
    let (entries, backlog) = crossbeam_channel::unbounded();
    std::thread::Builder::new().name("log".into()).spawn(move || write_out(&backlog))?;
    ENTRIES.get_or_init(|| entries);
    let (filter, handle) = reload::Layer::new(filter_for(level));
    FILTER.get_or_init(|| handle);
    let filtered = tracing_subscriber::registry().with(filter);
    let lines = tracing_subscriber::fmt::layer()
        .with_ansi(false)
        .with_writer(move || EventWriter(format))
        .with_target(false)
        .log_internal_errors(false);
    match format {
        Format::Text => filtered.with(lines).init(),
        Format::Json => filtered.with(lines.json().flatten_event(true)).init(),
    }
    Ok(())
}

fn filter_for(level: Level) -> Targets {
    // Raft warns of every call that fails, and a node that is away fails many each second.
    let raft_level = if level == Level::TRACE { LevelFilter::DEBUG } else { LevelFilter::OFF };
    Targets::new()
        .with_default(level)
        .with_target(ALWAYS, Level::INFO)
        .with_target("openraft", raft_level)
}

pub fn set_level(level: Level) {
    let handle = FILTER.get().expect("the log has started");
    handle.reload(filter_for(level)).expect("the subscriber is never dropped");
}

fn write_out(backlog: &Receiver<LogItem>) {
    for entry in backlog {
        let flushed = match entry {
            LogItem::Line(line) => {
                // There is nowhere left to report that the log cannot be written.
                _ = io::stderr().write_all(line.as_bytes());
                BACKLOG_BYTES.fetch_sub(line.len(), Relaxed);
                None
            }
            LogItem::Flush(flushed) => Some(flushed),
        };
        if (flushed.is_some() || backlog.is_empty())
            && let count @ 1.. = DROPPED_LINES.swap(0, Relaxed)
        {
            tracing::warn!("{count} lines of this log were dropped, as it was not read in time");
            // A flush must wait for that warning too.
            if let Some((entries, flushed)) = ENTRIES.get().zip(flushed) {
                _ = entries.send(LogItem::Flush(flushed));
            }
        }
    }
}

/// Gives the lines so far a moment to be written. To be called before the process ends.
pub fn flush() {
    let (flushed, written) = crossbeam_channel::bounded(0);
    if ENTRIES.get().is_some_and(|entries| entries.send(LogItem::Flush(flushed)).is_ok()) {
        _ = written.recv_timeout(FLUSH_TIMEOUT);
    }
}
