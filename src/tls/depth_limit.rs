//! A limit on the intermediate certificates between a client's own and its authority.

use std::sync::Arc;

use rustls::client::danger::HandshakeSignatureValid;
use rustls::pki_types::{CertificateDer, UnixTime};
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::{DigitallySignedStruct, DistinguishedName, Error, SignatureScheme};

#[derive(Debug)]
pub(super) struct DepthLimit {
    pub verifier: Arc<dyn ClientCertVerifier>,
    pub intermediates_max: usize,
}

impl ClientCertVerifier for DepthLimit {
    /// What a client sends beyond the limit is passed over, as it is often just the authority's own.
    fn verify_client_cert(
        &self,
        own: &CertificateDer,
        intermediates: &[CertificateDer],
        now: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        let usable = &intermediates[..intermediates.len().min(self.intermediates_max)];
        self.verifier.verify_client_cert(own, usable, now)
    }

    fn client_auth_mandatory(&self) -> bool {
        self.verifier.client_auth_mandatory()
    }

    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        self.verifier.root_hint_subjects()
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.verifier.verify_tls12_signature(message, certificate, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.verifier.verify_tls13_signature(message, certificate, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.verifier.supported_verify_schemes()
    }
}

#[cfg(test)]
mod tests {
    use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
    use rustls::RootCertStore;
    use rustls::server::WebPkiClientVerifier;

    use super::*;

    fn authority(name: &str) -> CertificateParams {
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.distinguished_name.push(DnType::CommonName, name);
        params
    }

    #[test]
    fn chain_may_not_be_longer_than_the_limit_but_may_end_with_its_root() {
        let key = || KeyPair::generate().unwrap();
        let root = CertifiedIssuer::self_signed(authority("root"), key()).unwrap();
        let middle = CertifiedIssuer::signed_by(authority("middle"), key(), &root).unwrap();
        let client = CertificateParams::default().signed_by(&key(), &middle).unwrap();
        let mut roots = RootCertStore::empty();
        roots.add(root.der().clone()).unwrap();
        let builder =
            WebPkiClientVerifier::builder_with_provider(roots.into(), crate::tls::provider());
        let (verifier, chain) =
            (builder.build().unwrap(), [middle.der().clone(), root.der().clone()]);
        let passes = |intermediates_max| {
            let limit = DepthLimit { verifier: verifier.clone(), intermediates_max };
            limit.verify_client_cert(client.der(), &chain, UnixTime::now()).is_ok()
        };
        assert_eq!([0, 1].map(passes), [false, true]);
    }
}
