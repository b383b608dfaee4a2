//! The broker's configuration, and `leveret config`.

mod cluster;
mod keys;
mod layers;
mod memory;
mod options;
pub mod rabbitmq;
mod schema;
mod values;
mod vhost_defaults;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;

pub use self::keys::Config;
use self::layers::Setting;
pub use self::layers::{Layers, variables};
pub use self::options::Options;
use self::schema::Schema;
pub use self::values::name;
use super::input;
use super::stdout::print;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Check a configuration as `serve` would, and print what is set and where
    Check(Layers),
    /// Print a rabbitmq.conf as leveret's configuration, and list what was left out
    Convert {
        /// The file, those of its conf.d, and an advanced.config. A later one overrides an earlier
        #[arg(required = true, value_name = "FILE")]
        files: Vec<PathBuf>,
    },
}

pub fn run(command: Command) -> Result<ExitCode> {
    match command {
        Command::Check(layers) => {
            let (layers, schema) = (layers.gather()?, Schema::new());
            layers.parse()?.options()?;
            layers.warnings().iter().for_each(|warning| eprintln!("warning: {warning}"));
            for (key, Setting { values, source }) in layers.settings() {
                let values = values.iter().map(|value| value.to_string_lossy().into_owned());
                print(|out| match key.as_str() {
                    "default-pass" => writeln!(out, "# {key} is set by {source}"),
                    _ => writeln!(out, "{} # {source}", schema.assignment(key, values.collect())),
                })?;
            }
        }
        Command::Convert { files } => {
            let mut conf = rabbitmq::ConfFile::default();
            for file in &files {
                conf.read(&file.display().to_string(), &input::text(file)?)?;
            }
            let converted = rabbitmq::convert(conf, rabbitmq::Purpose::Printing)?;
            print(|out| out.write_all(converted.toml().as_bytes()))?;
            converted.remarks.iter().for_each(|remark| eprintln!("{remark}"));
            converted.check_guards()?;
        }
    }
    Ok(ExitCode::SUCCESS)
}
