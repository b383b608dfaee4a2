//! The progress bar of `leveret backup` and `leveret restore`.

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use crate::runtime::backup::Part;

/// It is drawn on stderr, and only if that is a terminal. It goes when it is dropped.
pub(super) struct BackupProgress(ProgressBar);

impl BackupProgress {
    pub(super) fn new() -> Self {
        let template = "{wide_bar} {bytes}/{total_bytes}, {bytes_per_sec}, {eta} left";
        let style = ProgressStyle::with_template(template).expect("it is well-formed");
        Self(ProgressBar::no_length().with_style(style).with_finish(ProgressFinish::AndClear))
    }

    pub(super) fn follow(&self, part: &Part) {
        match part {
            Part::Summary(summary) => self.0.set_length(summary.bytes),
            Part::Begin(_) => {}
            Part::Bytes(bytes) => self.0.inc(bytes.len() as u64),
        }
    }

    /// Shows what is done after the last byte.
    pub(super) fn show(&self, step: &'static str) {
        let style = ProgressStyle::with_template("{spinner} {msg}").expect("it is well-formed");
        self.0.set_style(style);
        self.0.set_message(step);
        self.0.enable_steady_tick(std::time::Duration::from_millis(100));
    }
}
