//! What a finished handshake says about a client.

use rustls::CommonState;
use x509_cert::Certificate;
use x509_cert::der::Decode;
use x509_cert::ext::pkix::SubjectAltName;
use x509_cert::ext::pkix::name::GeneralName;

use super::subject;
use crate::base::peer::Encryption;

/// The part of a client's certificate that is its user's name.
#[derive(Clone, Copy, Debug, clap::ValueEnum)]
pub enum LoginName {
    /// The whole subject, such as CN=orders,O=Acme
    DistinguishedName,
    /// The subject's CN, or all of them with commas between
    CommonName,
    /// The first DNS name among the alternative names
    Dns,
    /// The first e-mail address among them
    Email,
    /// The first URI among them
    Uri,
}

impl LoginName {
    fn find(self, certificate: &Certificate) -> Option<String> {
        let signed = certificate.tbs_certificate();
        match self {
            Self::DistinguishedName => subject::distinguished_name(signed.subject()),
            Self::CommonName => subject::common_name(signed.subject()),
            Self::Dns | Self::Email | Self::Uri => {
                let (_, SubjectAltName(names)) = signed.get_extension().ok()??;
                names.iter().find_map(|name| match (self, name) {
                    (Self::Dns, GeneralName::DnsName(text))
                    | (Self::Email, GeneralName::Rfc822Name(text))
                    | (Self::Uri, GeneralName::UniformResourceIdentifier(text)) => {
                        Some(text.to_string())
                    }
                    _ => None,
                })
            }
        }
    }
}

pub(super) fn describe(state: &CommonState, login: Option<LoginName>) -> Encryption {
    let verified = state.peer_certificates().and_then(<[_]>::first);
    let certificate = verified.and_then(|der| Certificate::from_der(der).ok());
    let name = |part: LoginName| part.find(certificate.as_ref()?).filter(|name| !name.is_empty());
    let suite = state.negotiated_cipher_suite().and_then(|suite| suite.suite().as_str());
    Encryption {
        protocol: match state.protocol_version() {
            Some(rustls::ProtocolVersion::TLSv1_2) => "tlsv1.2".into(),
            _ => "tlsv1.3".into(),
        },
        cipher: suite.unwrap_or_default().into(),
        subject: name(LoginName::DistinguishedName),
        user: login.and_then(name).map(|name| name.as_str().into()),
        distrust: Default::default(),
    }
}
