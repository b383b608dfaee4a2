//! The errors that close a channel or a connection.

use std::fmt;

use crate::base::error::{Error, ErrorKind};
use crate::message::Malformed;
use crate::message::frame::FrameError;

macro_rules! reply_codes {
    ($($variant:ident = $code:literal $name:literal,)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[repr(u16)]
        pub enum ReplyCode {
            $($variant = $code,)*
        }

        impl ReplyCode {
            pub fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)*
                }
            }
        }
    };
}

reply_codes! {
    NoRoute = 312 "NO_ROUTE",
    ConnectionForced = 320 "CONNECTION_FORCED",
    AccessRefused = 403 "ACCESS_REFUSED",
    NotFound = 404 "NOT_FOUND",
    ResourceLocked = 405 "RESOURCE_LOCKED",
    PreconditionFailed = 406 "PRECONDITION_FAILED",
    FrameError = 501 "FRAME_ERROR",
    SyntaxError = 502 "SYNTAX_ERROR",
    CommandInvalid = 503 "COMMAND_INVALID",
    ChannelError = 504 "CHANNEL_ERROR",
    UnexpectedFrame = 505 "UNEXPECTED_FRAME",
    ResourceError = 506 "RESOURCE_ERROR",
    NotAllowed = 530 "NOT_ALLOWED",
    NotImplemented = 540 "NOT_IMPLEMENTED",
    InternalError = 541 "INTERNAL_ERROR",
}

impl ReplyCode {
    /// An exception with this code.
    #[cold]
    pub fn because(self, reason: impl fmt::Display) -> Exception {
        Exception { code: self, reason: reason.to_string().into() }
    }

    /// Whether it costs the connection, not only the channel.
    pub fn is_hard(self) -> bool {
        self == Self::ConnectionForced || self as u16 >= 500
    }
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{} - {reason}", code.name())]
pub struct Exception {
    pub code: ReplyCode,
    pub reason: Box<str>,
}

impl Exception {
    /// The text for a close method, cut to fit a short string.
    pub fn reply_text(&self) -> String {
        let mut text = self.to_string();
        if text.len() > 255 {
            text.truncate(text.floor_char_boundary(252));
            text.push_str("...");
        }
        text
    }
}

impl From<Malformed> for Exception {
    fn from(cause: Malformed) -> Self {
        Error::from(cause).into()
    }
}

impl From<FrameError> for Exception {
    fn from(cause: FrameError) -> Self {
        ReplyCode::FrameError.because(cause)
    }
}

impl From<Error> for Exception {
    fn from(Error { kind, reason }: Error) -> Self {
        let code = match kind {
            ErrorKind::AccessRefused => ReplyCode::AccessRefused,
            ErrorKind::NotFound => ReplyCode::NotFound,
            ErrorKind::ResourceLocked => ReplyCode::ResourceLocked,
            ErrorKind::PreconditionFailed => ReplyCode::PreconditionFailed,
            ErrorKind::ResourceExhausted => ReplyCode::ResourceError,
            ErrorKind::NotAllowed => ReplyCode::NotAllowed,
            ErrorKind::NotImplemented => ReplyCode::NotImplemented,
            ErrorKind::Malformed => ReplyCode::FrameError,
            ErrorKind::ConnectionForced => ReplyCode::ConnectionForced,
        };
        Self { code, reason }
    }
}
