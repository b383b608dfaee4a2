//! `leveret backup`.

use std::io::{self, BufReader, Read};
use std::path::PathBuf;

use anyhow::{Context, Result, anyhow, ensure};
use clap::Args;

use super::api::Path;
use super::client::Client;
use super::output::print_json;
use crate::cli::backup_progress::BackupProgress;
use crate::cli::output_file::OutputFile;
use crate::runtime::backup::{PIECE_BYTES, read_archive};

#[derive(Args)]
pub struct Backup {
    /// The file, or - for stdout. It holds password hashes, so only its owner can read it
    file: PathBuf,
    /// In a cluster: go on if the node has no copy of some durable queues. They are restored empty
    #[arg(long)]
    partial: bool,
}

/// Writes out all that is read through it.
struct Tee<'a, R> {
    input: R,
    output: &'a mut OutputFile,
    write_error: &'a mut Option<io::Error>,
}

impl<R: Read> Read for Tee<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.input.read(buffer)?;
        *self.write_error = self.output.write_all(&buffer[..count]).err();
        if self.write_error.is_some() { Err(io::ErrorKind::Other.into()) } else { Ok(count) }
    }
}

/// The archive is verified on its way, so success means that a restore will find it whole.
pub(super) fn backup(Backup { file, partial }: Backup, client: &Client) -> Result<()> {
    let cannot_write = || match file == *"-" {
        true => "cannot write the backup to stdout".into(),
        false => format!("cannot write {}", file.display()),
    };
    ensure!(!(client.json && file == *"-"), "--json needs stdout, so name a file for the backup");
    let mut output = OutputFile::create(&file).with_context(cannot_write)?;
    ensure!(!output.is_terminal(), "a backup is not text; name a file, or pipe it to a program");
    let path = Path::new("backup").query("partial", &partial.to_string());
    let (input, progress) = (client.api.download(path)?, BackupProgress::new());
    let mut write_error = None;
    let tee = Tee { input, output: &mut output, write_error: &mut write_error };
    let outcome = read_archive(BufReader::with_capacity(PIECE_BYTES, tee), |part| {
        progress.follow(&part);
        Ok(())
    });
    write_error.map_or(Ok(()), Err).with_context(cannot_write)?;
    let summary = outcome.map_err(|fault| anyhow!("the backup {fault}"))?;
    output.finish().with_context(cannot_write)?;
    drop(progress);
    if client.json { print_json(&summary) } else { Ok(()) }
}
