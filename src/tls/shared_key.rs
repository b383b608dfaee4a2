//! TLS 1.3 between nodes that share a secret. Each derives the same Ed25519 key from it, and
//! requires that key of the other. It is a raw public key (RFC 7250), so no clock or name matters.

use std::net::IpAddr;
use std::sync::Arc;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{AlwaysResolvesClientRawPublicKeys, Resumption};
use rustls::crypto::{WebPkiSupportedAlgorithms, verify_tls13_signature_with_raw_key};
use rustls::pki_types::{
    CertificateDer, PrivatePkcs8KeyDer, ServerName, SubjectPublicKeyInfoDer, UnixTime,
};
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::server::{AlwaysResolvesServerRawPublicKeys, NoServerSessionStorage};
use rustls::sign::CertifiedKey;
use rustls::version::TLS13;
use rustls::{
    AlertDescription, CertificateError, ClientConfig, ClientConnection, Connection,
    DigitallySignedStruct, DistinguishedName, Error, PeerIncompatible, ServerConfig,
    ServerConnection, SignatureScheme,
};
use sha2::{Digest, Sha256};

/// What comes before the seed in an Ed25519 key's PKCS #8 form (RFC 8410).
const PKCS8_PREFIX: &[u8] = b"\x30\x2e\x02\x01\x00\x30\x05\x06\x03\x2b\x65\x70\x04\x22\x04\x20";

pub struct SharedKey {
    client: Arc<ClientConfig>,
    server: Arc<ServerConfig>,
}

impl SharedKey {
    pub const SECRET_MIN_BYTES: usize = 32;

    pub fn derive(secret: &[u8]) -> Result<Self, Error> {
        let provider = super::provider();
        let seed = Sha256::new_with_prefix("leveret cluster key\0").chain_update(secret).finalize();
        let private = PrivatePkcs8KeyDer::from([PKCS8_PREFIX, &seed[..]].concat());
        let private = provider.key_provider.load_private_key(private.into())?;
        let public = private.public_key().expect("ring has an Ed25519 key's public half").to_vec();
        let key = Arc::new(CertifiedKey::new(vec![public.clone().into()], private));
        let algorithms = provider.signature_verification_algorithms;
        let verifier = Arc::new(SameKey { public: public.into(), algorithms });

        let mut client = ClientConfig::builder_with_provider(provider.clone())
            .with_protocol_versions(&[&TLS13])?
            .dangerous()
            .with_custom_certificate_verifier(verifier.clone())
            .with_client_cert_resolver(Arc::new(AlwaysResolvesClientRawPublicKeys::new(
                key.clone(),
            )));
        client.resumption = Resumption::disabled();
        let mut server = ServerConfig::builder_with_provider(provider)
            .with_protocol_versions(&[&TLS13])?
            .with_client_cert_verifier(verifier)
            .with_cert_resolver(Arc::new(AlwaysResolvesServerRawPublicKeys::new(key)));
        server.session_storage = Arc::new(NoServerSessionStorage {});
        server.send_tls13_tickets = 0;
        Ok(Self { client: client.into(), server: server.into() })
    }

    pub fn connect(&self, ip: IpAddr) -> Result<Connection, Error> {
        Ok(ClientConnection::new(self.client.clone(), ip.into())?.into())
    }

    pub fn accept(&self) -> Result<Connection, Error> {
        Ok(ServerConnection::new(self.server.clone())?.into())
    }

    /// Whether a handshake failed because either end found that the other has another secret.
    pub fn is_mismatch(error: &Error) -> bool {
        matches!(
            error,
            Error::InvalidCertificate(_) | Error::AlertReceived(AlertDescription::UnknownCA)
        )
    }
}

#[derive(Debug)]
struct SameKey {
    public: SubjectPublicKeyInfoDer<'static>,
    algorithms: WebPkiSupportedAlgorithms,
}

impl SameKey {
    fn check(&self, shown: &CertificateDer) -> Result<(), Error> {
        let is_same = shown[..] == self.public[..];
        is_same.then_some(()).ok_or(CertificateError::UnknownIssuer.into())
    }
}

/// The methods that rustls's two verifier traits have in common.
macro_rules! signature_checks {
    () => {
        fn verify_tls12_signature(
            &self,
            _: &[u8],
            _: &CertificateDer,
            _: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            Err(PeerIncompatible::Tls12NotOfferedOrEnabled.into())
        }

        fn verify_tls13_signature(
            &self,
            message: &[u8],
            _: &CertificateDer,
            signature: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            verify_tls13_signature_with_raw_key(message, &self.public, signature, &self.algorithms)
        }

        fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
            vec![SignatureScheme::ED25519]
        }

        fn requires_raw_public_keys(&self) -> bool {
            true
        }
    };
}

impl ServerCertVerifier for SameKey {
    signature_checks!();

    fn verify_server_cert(
        &self,
        shown: &CertificateDer,
        _: &[CertificateDer],
        _: &ServerName,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        self.check(shown).map(|()| ServerCertVerified::assertion())
    }
}

impl ClientCertVerifier for SameKey {
    signature_checks!();

    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        shown: &CertificateDer,
        _: &[CertificateDer],
        _: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        self.check(shown).map(|()| ClientCertVerified::assertion())
    }
}

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;

    use super::*;

    fn handshake(client: &SharedKey, server: &SharedKey) -> Result<(), Error> {
        let (mut from, mut to) = (client.connect(Ipv4Addr::LOCALHOST.into())?, server.accept()?);
        while from.is_handshaking() || to.is_handshaking() {
            let mut flight = Vec::new();
            from.write_tls(&mut flight).unwrap();
            to.read_tls(&mut &flight[..]).unwrap();
            to.process_new_packets()?;
            std::mem::swap(&mut from, &mut to);
        }
        Ok(())
    }

    #[test]
    fn knowing_the_public_key_is_not_enough_to_be_let_in() {
        let [real, other] = [b"one", b"two"].map(|secret| SharedKey::derive(secret).unwrap());
        assert_eq!(handshake(&real, &real), Ok(()));
        let [real_key, other_key] = [&real, &other]
            .map(|it| it.client.client_auth_cert_resolver.resolve(&[], &[]).unwrap());
        for shown in [&real_key.cert, &other_key.cert] {
            let key = Arc::new(CertifiedKey::new(shown.clone(), other_key.key.clone()));
            let mut client = ClientConfig::clone(&real.client);
            client.client_auth_cert_resolver =
                Arc::new(AlwaysResolvesClientRawPublicKeys::new(key));
            let stranger = SharedKey { client: client.into(), server: other.server.clone() };
            assert!(SharedKey::is_mismatch(&handshake(&stranger, &real).unwrap_err()));
        }
    }
}
