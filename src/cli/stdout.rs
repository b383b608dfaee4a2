//! Writing a command's output.

use std::io::{self, Write};

/// Whoever reads stdout, such as `head`, has seen enough.
#[derive(Debug, thiserror::Error)]
#[error("stdout is closed")]
pub(super) struct OutputClosed;

/// Writes to stdout. Unlike `println!`, it does not panic if that fails.
pub(super) fn print(write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> anyhow::Result<()> {
    let mut out = io::BufWriter::new(io::stdout().lock());
    write(&mut out).and_then(|()| out.flush()).map_err(|error| match error.kind() {
        io::ErrorKind::BrokenPipe => OutputClosed.into(),
        _ => anyhow::anyhow!("cannot write to stdout: {error}"),
    })
}
