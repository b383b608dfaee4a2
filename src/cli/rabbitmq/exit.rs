//! RabbitMQ's exit codes, which are those of `sysexits.h`.

use std::fmt::Display;
use std::process::ExitCode;

use anyhow::{Error, Result};

use crate::cli::complain;
use crate::cli::manage::api::NoAnswer;
use crate::cli::stdout::OutputClosed;

#[derive(Clone, Copy, Debug)]
pub(super) enum Code {
    Usage = 64,
    BadData = 65,
    NoUser = 67,
    /// Also that of every failure that has none of its own.
    Unavailable = 69,
    Software = 70,
    TimedOut = 75,
}

#[derive(Debug, thiserror::Error)]
#[error("{reason}")]
struct Failure {
    code: Code,
    reason: String,
}

impl Code {
    pub(super) fn because(self, reason: impl Display) -> Error {
        Failure { code: self, reason: reason.to_string() }.into()
    }
}

pub(super) fn code_of(outcome: Result<()>) -> ExitCode {
    let Err(error) = outcome else { return ExitCode::SUCCESS };
    if let Some(mistake) = error.downcast_ref::<clap::Error>() {
        // There is nowhere left to report that this cannot be written.
        _ = mistake.print();
        return if mistake.use_stderr() { (Code::Usage as u8).into() } else { ExitCode::SUCCESS };
    } else if error.is::<OutputClosed>() {
        return ExitCode::SUCCESS;
    }
    complain(&format!("Error:\n{error:#}"));
    let code = match error.downcast_ref::<NoAnswer>() {
        Some(it) if matches!(it.cause, ureq::Error::Timeout(_)) => Code::TimedOut,
        _ => error.downcast_ref::<Failure>().map_or(Code::Unavailable, |it| it.code),
    };
    (code as u8).into()
}
