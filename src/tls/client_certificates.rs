//! The certificates of open connections, kept so that new revocation lists apply to them too.

use std::sync::{Arc, Weak};

use rustls::pki_types::{CertificateDer, UnixTime};
use rustls::server::danger::ClientCertVerifier;

use crate::base::peer::Encryption;

#[derive(Clone)]
pub(super) struct ClientCertificate {
    /// This reference dies with the connection.
    encryption: Weak<Encryption>,
    chain: Arc<[CertificateDer<'static>]>,
    since: UnixTime,
}

impl ClientCertificate {
    pub(super) fn new(encryption: &Arc<Encryption>, chain: &[CertificateDer<'static>]) -> Self {
        Self { encryption: Arc::downgrade(encryption), chain: chain.into(), since: UnixTime::now() }
    }

    /// Verifies the certificate as of its handshake, so that one which has merely expired passes.
    pub(super) fn verify_again(&self, verifier: &dyn ClientCertVerifier) {
        if let Some(encryption) = self.encryption.upgrade()
            && let Some((own, others)) = self.chain.split_first()
            && let Err(error) = verifier.verify_client_cert(own, others, self.since)
        {
            encryption.distrust.get_or_init(|| error.to_string());
        }
    }
}

#[derive(Clone, Default)]
pub(super) struct ClientCertificates(Vec<ClientCertificate>);

impl ClientCertificates {
    /// Closed connections are dropped whenever the list is full, which keeps it within a small
    /// multiple of the most that were open at once.
    pub(super) fn add(&mut self, certificate: ClientCertificate) {
        if self.0.len() == self.0.capacity() {
            self.0.retain(|it| it.encryption.strong_count() > 0);
            self.0.reserve(self.0.len());
        }
        self.0.push(certificate);
    }

    pub(super) fn verify_again(&self, verifier: &dyn ClientCertVerifier) {
        self.0.iter().for_each(|certificate| certificate.verify_again(verifier));
    }
}
