//! An exchange or a queue as errors and permissions name it.

use std::fmt;

use crate::base::error::{Error, ErrorKind};

#[derive(Clone, Copy)]
pub struct Resource<'a> {
    pub kind: &'static str,
    pub vhost: &'a [u8],
    pub name: &'a [u8],
}

impl<'a> Resource<'a> {
    pub fn queue(vhost: &'a [u8], name: &'a [u8]) -> Self {
        Self { kind: "queue", vhost, name }
    }

    pub fn exchange(vhost: &'a [u8], name: &'a [u8]) -> Self {
        Self { kind: "exchange", vhost, name }
    }

    pub fn not_found(self) -> Error {
        ErrorKind::NotFound.because(format_args!("no {self}"))
    }

    /// Refuses a name that only the broker may give.
    pub fn check_unreserved(self) -> Result<(), Error> {
        if self.name.starts_with(b"amq.") {
            let (kind, name) = (self.kind, String::from_utf8_lossy(self.name));
            let reason = format!("{kind} name '{name}' contains reserved prefix 'amq.*'");
            return Err(ErrorKind::AccessRefused.because(reason));
        }
        Ok(())
    }

    pub(super) fn inequivalent(self, what: &str, received: String, current: String) -> Error {
        ErrorKind::PreconditionFailed.because(format_args!(
            "inequivalent arg '{what}' for {self}: received {received} but current is {current}"
        ))
    }

    /// Refuses a redeclaration in which `what` differs.
    pub(super) fn check_same<T: PartialEq + fmt::Display>(
        self,
        what: &str,
        received: T,
        current: T,
    ) -> Result<(), Error> {
        if received != current {
            return Err(self.inequivalent(what, format!("'{received}'"), format!("'{current}'")));
        }
        Ok(())
    }
}

impl fmt::Display for Resource<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let [name, vhost] = [self.name, self.vhost].map(String::from_utf8_lossy);
        write!(f, "{} '{name}' in vhost '{vhost}'", self.kind)
    }
}
