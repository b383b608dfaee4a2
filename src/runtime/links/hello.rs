//! The first frame in each direction. The acceptor speaks first, so that a dialler which already
//! has a connection to that process can leave without disturbing it.

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::faults::Fault;
use super::frame::{Frame, Kind};
use super::{Channel, Identity};

/// Raised whenever the frames or the messages in them change so that older nodes cannot read them.
pub(super) const VERSION: u64 = 1;

/// A dialler's hello. An acceptor's is its [`Identity`] alone.
#[derive(Serialize, Deserialize)]
pub(super) struct Call {
    pub from: Identity,
    pub channel: Channel,
}

pub(super) fn decode<T: DeserializeOwned>(frame: &Frame) -> Result<T, Fault> {
    match *frame {
        Frame { kind: Kind::Hello, number: VERSION, body: Some(body) } => {
            postcard::from_bytes(body).map_err(|_| Fault::Garbage)
        }
        Frame { kind: Kind::Hello, number, .. } if number != VERSION => Err(Fault::Version(number)),
        _ => Err(Fault::Garbage),
    }
}

/// Refuses another process that passes for this node. Both ends come to the same verdict.
pub(super) fn check(own: &Identity, other: Identity) -> Result<Identity, Fault> {
    match other {
        _ if other == *own => Ok(other),
        Identity { name, .. } if name == own.name => Err(Fault::SameName(name)),
        Identity { node, .. } if node == own.node => Err(Fault::SameFolder),
        _ => Ok(other),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn another_version_is_named_whatever_its_hello_holds() {
        let hello = |number| Frame { kind: Kind::Hello, number, body: Some(b"\xff") };
        assert!(matches!(decode::<Call>(&hello(99)), Err(Fault::Version(99))));
        assert!(matches!(decode::<Call>(&hello(VERSION)), Err(Fault::Garbage)));
    }
}
