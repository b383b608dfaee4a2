//! The files that results are written to.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use clap::Args;

use super::report;
use super::results::Results;

#[derive(Args)]
pub struct Outputs {
    /// Write the results as JSON
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,
    /// Write a report with plots, as one HTML file
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
}

impl Outputs {
    /// Fails now, not after an hour of runs, if a file cannot be written.
    pub fn check(&self) -> Result<()> {
        [&self.json, &self.html].into_iter().flatten().try_for_each(|path| {
            let opened = match path.exists() {
                true => std::fs::File::options().append(true).open(path),
                false => tempfile::tempfile_in(Path::new(".").join(path).with_file_name("")),
            };
            opened.map(drop).with_context(|| failure(path))
        })
    }

    pub fn write(&self, results: &Results) -> Result<()> {
        if let Some(path) = &self.json {
            let text = serde_json::to_string_pretty(results)? + "\n";
            std::fs::write(path, text).with_context(|| failure(path))?;
        }
        self.html.iter().try_for_each(|path| write_report(std::slice::from_ref(results), path))
    }
}

pub fn write_report(files: &[Results], path: &Path) -> Result<()> {
    std::fs::write(path, report::render(files)?).with_context(|| failure(path))
}

fn failure(path: &Path) -> String {
    format!("cannot write {}", path.display())
}
