//! The broker's side of TLS, as its files stood when they were last read.

use std::path::PathBuf;
use std::sync::{Arc, RwLock};

use anyhow::{Context, Result, anyhow};
use rustls::server::WebPkiClientVerifier;
use rustls::server::danger::ClientCertVerifier;
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{ServerConfig, SupportedProtocolVersion};

use super::{LoginName, pem};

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
    /// Without this, a certificate logs nobody in.
    pub login: Option<LoginName>,
}

struct Configs {
    amqp: Arc<ServerConfig>,
    /// Asks for no certificate, as a browser would put that question to its user.
    http: Arc<ServerConfig>,
}

pub struct Acceptor {
    options: Options,
    current: RwLock<Configs>,
}

impl Acceptor {
    pub fn load(options: Options) -> Result<Self> {
        Ok(Self { current: options.read()?.into(), options })
    }

    /// Reads the files again, for the handshakes to come. After an error nothing has changed.
    pub fn reload(&self) -> Result<()> {
        let configs = self.options.read()?;
        *self.current.write().expect("a panic aborts") = configs;
        Ok(())
    }

    pub fn amqp(&self) -> Arc<ServerConfig> {
        self.current.read().expect("a panic aborts").amqp.clone()
    }

    pub fn http(&self) -> Arc<ServerConfig> {
        self.current.read().expect("a panic aborts").http.clone()
    }

    pub fn login(&self) -> Option<LoginName> {
        self.options.clients.as_ref()?.login
    }
}

impl Options {
    fn read(&self) -> Result<Configs> {
        let (chain, key) = (pem::all(&self.chain, "certificate")?, pem::key(&self.key)?);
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
            Ok(Arc::new(
                builder.with_client_cert_verifier(verifier).with_cert_resolver(own.clone()),
            ))
        };
        let http = config(WebPkiClientVerifier::no_client_auth())?;
        let amqp = match &self.clients {
            Some(check) => config(check.verifier()?)?,
            None => http.clone(),
        };
        Ok(Configs { amqp, http })
    }
}

impl ClientCheck {
    fn verifier(&self) -> Result<Arc<dyn ClientCertVerifier>> {
        let roots = pem::roots(Some(&self.authorities))?;
        let mut builder =
            WebPkiClientVerifier::builder_with_provider(roots.into(), super::provider());
        if let Some(file) = &self.revocations {
            builder = builder.with_crls(pem::all(file, "revocation list")?);
        }
        if self.is_optional {
            builder = builder.allow_unauthenticated();
        }
        builder.build().context("cannot use the revocation lists")
    }
}
