//! The broker's side of TLS, as its files stood when they were last read.

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::SystemTime;

use anyhow::{Context, Result, anyhow, bail};
use rustls::pki_types::{CertificateDer, CertificateRevocationListDer, UnixTime};
use rustls::server::danger::ClientCertVerifier;
use rustls::server::{NoServerSessionStorage, WebPkiClientVerifier};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{CommonState, ServerConfig, SupportedProtocolVersion};
use x509_cert::certificate::Rfc5280;
use x509_cert::crl::CertificateList;
use x509_cert::der::Decode;

use super::client_certificates::{ClientCertificate, ClientCertificates};
use super::depth_limit::DepthLimit;
use super::{LoginName, identity, pem};
use crate::base::peer::Encryption;

#[derive(Clone)]
pub struct Options {
    /// The broker's certificate, and then any intermediate ones.
    pub chain: PathBuf,
    pub key: PathBuf,
    pub versions: &'static [&'static SupportedProtocolVersion],
    /// Without this, AMQP clients are not asked for a certificate.
    pub clients: Option<ClientCheck>,
}

#[derive(Clone)]
pub struct ClientCheck {
    pub authorities: PathBuf,
    pub revocations: Option<PathBuf>,
    pub is_optional: bool,
    pub intermediates_max: Option<usize>,
    /// Without this, a certificate logs nobody in.
    pub login: Option<LoginName>,
}

struct Configs {
    amqp: Arc<ServerConfig>,
    /// Asks for no certificate, as a browser would put that question to its user.
    http: Arc<ServerConfig>,
    /// The verifier that `amqp` uses.
    verifier: Arc<dyn ClientCertVerifier>,
    first_expiry: Option<SystemTime>,
}

/// Both are under one lock, so that at a reload a client's certificate is either in the list
/// already or is verified with the new configuration.
struct Current {
    configs: Configs,
    client_certificates: ClientCertificates,
}

pub struct Acceptor {
    options: Options,
    current: Mutex<Current>,
}

impl Acceptor {
    pub fn load(options: Options) -> Result<Self> {
        let current = Current {
            configs: options.read()?,
            client_certificates: ClientCertificates::default(),
        };
        Ok(Self { current: current.into(), options })
    }

    fn current(&self) -> MutexGuard<'_, Current> {
        self.current.lock().expect("a panic aborts")
    }

    /// Reads the files again, and marks the connections whose certificates they no longer admit.
    /// After an error nothing has changed.
    pub fn reload(&self) -> Result<()> {
        let configs = self.options.read()?;
        let (verifier, mut current) = (configs.verifier.clone(), self.current());
        current.configs = configs;
        let client_certificates = current.client_certificates.clone();
        // Handshakes go on meanwhile.
        drop(current);
        client_certificates.verify_again(&*verifier);
        Ok(())
    }

    pub fn amqp(&self) -> Arc<ServerConfig> {
        self.current().configs.amqp.clone()
    }

    pub fn http(&self) -> Arc<ServerConfig> {
        self.current().configs.http.clone()
    }

    /// When the first certificate ends, of the broker's chain and the authorities for its clients.
    pub fn first_expiry(&self) -> Option<SystemTime> {
        self.current().configs.first_expiry
    }

    /// Registers an AMQP client that has finished its handshake under `config`.
    pub fn admit(&self, state: &CommonState, config: &Arc<ServerConfig>) -> Arc<Encryption> {
        let login = self.options.clients.as_ref().and_then(|it| it.login);
        let encryption = Arc::new(identity::describe(state, login));
        if let Some(chain) = state.peer_certificates() {
            let (certificate, mut current) =
                (ClientCertificate::new(&encryption, chain), self.current());
            if !Arc::ptr_eq(config, &current.configs.amqp) {
                certificate.verify_again(&*current.configs.verifier);
            }
            current.client_certificates.add(certificate);
        }
        encryption
    }
}

impl Options {
    fn read(&self) -> Result<Configs> {
        let (chain, key) = (pem::all(&self.chain, "certificate")?, pem::key(&self.key)?);
        let authorities = self.clients.as_ref().map(|it| pem::trusted(Some(&it.authorities)));
        let first_expiry =
            first_expiry(chain.iter().chain(authorities.transpose()?.iter().flatten()));
        let own = CertifiedKey::from_der(chain, key, &super::provider()).map_err(|error| {
            let (chain, key) = (self.chain.display(), self.key.display());
            match error {
                rustls::Error::InconsistentKeys(_) => {
                    anyhow!("the key in {key} is not that of the first certificate in {chain}")
                }
                error => anyhow!("cannot use {chain} with {key}: {error}"),
            }
        })?;
        let own = Arc::new(SingleCertAndKey::from(own));
        let config = |verifier| -> Result<_> {
            let builder = ServerConfig::builder_with_provider(super::provider())
                .with_protocol_versions(self.versions)?;
            Ok(builder.with_client_cert_verifier(verifier).with_cert_resolver(own.clone()))
        };
        let no_check = WebPkiClientVerifier::no_client_auth();
        let http = Arc::new(config(no_check.clone())?);
        let Some(check) = &self.clients else {
            return Ok(Configs { amqp: http.clone(), http, verifier: no_check, first_expiry });
        };
        let verifier = check.verifier()?;
        let mut amqp = config(verifier.clone())?;
        // A resumed session is not verified, so it would outlive its certificate and the lists.
        (amqp.session_storage, amqp.send_tls13_tickets) = (Arc::new(NoServerSessionStorage {}), 0);
        Ok(Configs { amqp: amqp.into(), http, verifier, first_expiry })
    }
}

fn first_expiry<'a>(
    certificates: impl Iterator<Item = &'a CertificateDer<'a>>,
) -> Option<SystemTime> {
    let parsed = certificates.filter_map(|it| x509_cert::Certificate::from_der(it).ok());
    let ends = parsed.map(|it| it.tbs_certificate().validity().not_after.to_unix_duration());
    ends.min().map(|end| SystemTime::UNIX_EPOCH + end)
}

/// A list that has expired is refused, as every client of its authority would be.
fn revocation_lists(file: &Path) -> Result<Vec<CertificateRevocationListDer<'static>>> {
    let lists: Vec<CertificateRevocationListDer> = pem::all(file, "revocation list")?;
    let (file, now) = (file.display(), UnixTime::now().as_secs());
    for list in &lists {
        let list = CertificateList::<Rfc5280>::from_der(list)
            .map_err(|error| anyhow!("{file} holds a list that cannot be read: {error}"))?
            .tbs_cert_list;
        if let Some(end) = list.next_update.filter(|it| it.to_unix_duration().as_secs() <= now) {
            let issuer = list.issuer.to_string();
            bail!("the revocation list of {issuer:?} in {file} expired at {end}; get a new one");
        }
    }
    Ok(lists)
}

impl ClientCheck {
    fn verifier(&self) -> Result<Arc<dyn ClientCertVerifier>> {
        let roots = pem::roots(Some(&self.authorities))?;
        let mut builder =
            WebPkiClientVerifier::builder_with_provider(roots.into(), super::provider());
        if let Some(file) = &self.revocations {
            builder = builder.with_crls(revocation_lists(file)?).enforce_revocation_expiration();
        }
        if self.is_optional {
            builder = builder.allow_unauthenticated();
        }
        let verifier = builder.build().context("cannot use the revocation lists")?;
        Ok(match self.intermediates_max {
            Some(intermediates_max) => Arc::new(DepthLimit { verifier, intermediates_max }),
            None => verifier,
        })
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use rcgen::*;
    use rustls::CertificateError;

    use super::*;

    #[test]
    fn a_client_is_refused_once_the_loaded_list_has_expired() {
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        let issuer = CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap();
        let list = CertificateRevocationListParams {
            this_update: date_time_ymd(2020, 1, 1),
            next_update: date_time_ymd(3000, 1, 1),
            crl_number: 1.into(),
            issuing_distribution_point: None,
            revoked_certs: Vec::new(),
            key_identifier_method: KeyIdMethod::Sha256,
        };
        let file = tempfile::NamedTempFile::new().unwrap();
        let text = issuer.pem() + &list.signed_by(&issuer).unwrap().pem().unwrap();
        std::fs::write(&file, text).unwrap();
        let (authorities, revocations) = (file.path().into(), Some(file.path().into()));
        let check = ClientCheck {
            authorities,
            revocations,
            is_optional: false,
            intermediates_max: None,
            login: None,
        };
        let client = CertificateParams::default().signed_by(&KeyPair::generate().unwrap(), &issuer);
        let verify = |year| {
            let seconds = date_time_ymd(year, 1, 1).unix_timestamp() as u64;
            let time = UnixTime::since_unix_epoch(Duration::from_secs(seconds));
            check.verifier().unwrap().verify_client_cert(client.as_ref().unwrap().der(), &[], time)
        };
        assert!(verify(2999).is_ok());
        assert!(matches!(
            verify(3001),
            Err(rustls::Error::InvalidCertificate(
                CertificateError::ExpiredRevocationListContext { .. }
            ))
        ));
    }
}
