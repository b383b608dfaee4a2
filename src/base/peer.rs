//! Who is at the other end of a client's socket, and how it came.

use std::borrow::Cow;
use std::net::SocketAddr;
use std::sync::{Arc, OnceLock};

use serde::{Deserialize, Serialize};

use crate::base::ids::Name;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Peer {
    pub remote: SocketAddr,
    pub local: SocketAddr,
    /// Whether the addresses are only what a PROXY header claimed.
    pub is_proxied: bool,
    pub encryption: Option<Arc<Encryption>>,
}

/// What a TLS handshake has settled.
#[derive(Debug, Serialize, Deserialize)]
pub struct Encryption {
    pub protocol: Cow<'static, str>,
    pub cipher: Cow<'static, str>,
    /// Of the client's verified certificate.
    pub subject: Option<String>,
    /// Who that certificate may log in as, without a password.
    pub user: Option<Name>,
    /// Why that certificate has failed verification after the TLS files were reloaded, if it has.
    #[serde(skip)]
    pub distrust: OnceLock<String>,
}

/// A connection's name, as the API, events and traces give it.
#[derive(Clone, Copy, Debug)]
pub struct ConnectionName {
    remote: SocketAddr,
    local: SocketAddr,
}

impl std::fmt::Display for ConnectionName {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "{} -> {}", self.remote, self.local)
    }
}

impl Peer {
    pub fn connection_name(&self) -> ConnectionName {
        ConnectionName { remote: self.remote, local: self.local }
    }

    pub fn plain(remote: SocketAddr, local: SocketAddr) -> Self {
        // A listener on `[::]` sees IPv4 clients as `::ffff:a.b.c.d`.
        let [remote, local] =
            [remote, local].map(|end| SocketAddr::new(end.ip().to_canonical(), end.port()));
        Self { remote, local, is_proxied: false, encryption: None }
    }

    /// Whether the client is known to be on this machine.
    pub fn is_loopback(&self) -> bool {
        !self.is_proxied && self.remote.ip().is_loopback()
    }

    pub fn certificate_error(&self) -> Option<&String> {
        self.encryption.as_ref()?.distrust.get()
    }

    pub fn certified_user(&self) -> Option<&Name> {
        self.encryption.as_ref()?.user.as_ref()
    }
}
