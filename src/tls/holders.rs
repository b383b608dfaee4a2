//! The certificates of open connections, kept so that new revocation lists apply to them too.

use std::sync::{Arc, Weak};

use rustls::pki_types::{CertificateDer, UnixTime};
use rustls::server::danger::ClientCertVerifier;

use crate::base::peer::Encryption;

#[derive(Clone)]
pub(super) struct Holder {
    /// It ends with the connection.
    encryption: Weak<Encryption>,
    chain: Arc<[CertificateDer<'static>]>,
    since: UnixTime,
}

impl Holder {
    pub(super) fn new(encryption: &Arc<Encryption>, chain: &[CertificateDer<'static>]) -> Self {
        Self { encryption: Arc::downgrade(encryption), chain: chain.into(), since: UnixTime::now() }
    }

    /// Verifies it as of its handshake, so that a certificate which has merely expired passes.
    pub(super) fn review(&self, verifier: &dyn ClientCertVerifier) {
        if let Some(encryption) = self.encryption.upgrade()
            && let Some((own, others)) = self.chain.split_first()
            && let Err(error) = verifier.verify_client_cert(own, others, self.since)
        {
            encryption.distrust.get_or_init(|| error.to_string());
        }
    }
}

#[derive(Clone, Default)]
pub(super) struct Holders(Vec<Holder>);

impl Holders {
    /// Those that have left are dropped whenever the list is full, which keeps it within a small
    /// multiple of the most that were open at once.
    pub(super) fn add(&mut self, holder: Holder) {
        if self.0.len() == self.0.capacity() {
            self.0.retain(|it| it.encryption.strong_count() > 0);
            self.0.reserve(self.0.len());
        }
        self.0.push(holder);
    }

    pub(super) fn review(&self, verifier: &dyn ClientCertVerifier) {
        self.0.iter().for_each(|holder| holder.review(verifier));
    }
}
