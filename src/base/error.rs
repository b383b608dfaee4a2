//! Why the broker refuses a request, in terms that any protocol can translate.

use serde::{Deserialize, Serialize};
use std::fmt;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ErrorKind {
    /// The user lacks the permission.
    AccessRefused,
    NotFound,
    /// Another connection has exclusive use of it.
    ResourceLocked,
    /// The request is invalid, or at odds with what exists.
    PreconditionFailed,
    /// The broker lacks the memory or the disk for it.
    ResourceExhausted,
    /// It would pass a limit, or reuse what must be unique.
    NotAllowed,
    NotImplemented,
    /// A name or a message is not in the form that it must have.
    Malformed,
    /// An operator, a change of rights or a stop ends the connection.
    ConnectionForced,
}

impl ErrorKind {
    #[cold]
    pub fn because(self, reason: impl fmt::Display) -> Error {
        Error { kind: self, reason: reason.to_string().into() }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[error("{reason}")]
pub struct Error {
    pub kind: ErrorKind,
    pub reason: Box<str>,
}
