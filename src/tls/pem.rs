//! Reading certificates and keys, with errors that name the file.

use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use rustls::pki_types::pem::{self, PemObject};
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ClientConfig, RootCertStore};

fn read(path: &Path) -> Result<Vec<u8>> {
    let bytes = std::fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
    // Behind a byte-order mark, the first section would be taken for a comment.
    Ok(bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes).to_vec())
}

/// Every `what` in the file, and at least one.
pub(super) fn all<T: PemObject>(path: &Path, what: &str) -> Result<Vec<T>> {
    let found: Vec<T> = T::pem_slice_iter(&read(path)?)
        .collect::<Result<_, _>>()
        .with_context(|| format!("{} is not valid PEM", path.display()))?;
    ensure!(!found.is_empty(), "{} holds no {what} in PEM form", path.display());
    Ok(found)
}

pub(super) fn key(path: &Path) -> Result<PrivateKeyDer<'static>> {
    let bytes = read(path)?;
    let is_encrypted = String::from_utf8_lossy(&bytes).contains("ENCRYPTED");
    let path = path.display();
    // The parser's own errors can quote the file.
    PrivateKeyDer::from_pem_slice(&bytes).map_err(|error| match error {
        _ if is_encrypted => {
            anyhow!("the key in {path} has a passphrase; `openssl pkey` removes it")
        }
        pem::Error::NoItemsFound => anyhow!("{path} holds no private key in PEM form"),
        _ => anyhow!("{path} is not valid PEM"),
    })
}

/// The authorities in `file`, or else those of the system.
pub fn trusted(file: Option<&Path>) -> Result<Vec<CertificateDer<'static>>> {
    let Some(file) = file else {
        let found = rustls_native_certs::load_native_certs().certs;
        ensure!(!found.is_empty(), "this system trusts no certificate authority; name one");
        return Ok(found);
    };
    all(file, "certificate")
}

pub(super) fn roots(file: Option<&Path>) -> Result<RootCertStore> {
    let mut roots = RootCertStore::empty();
    let (_, unusable) = roots.add_parsable_certificates(trusted(file)?);
    if let Some(file) = file {
        ensure!(unusable == 0, "{} holds a certificate that cannot be read", file.display());
    }
    Ok(roots)
}

/// For a client that verifies its server, and may have a certificate and a key to show it.
pub fn client_config(ca: Option<&Path>, own: Option<(&Path, &Path)>) -> Result<ClientConfig> {
    let builder = ClientConfig::builder_with_provider(super::provider())
        .with_safe_default_protocol_versions()?
        .with_root_certificates(roots(ca)?);
    Ok(match own {
        Some((chain, secret)) => {
            builder.with_client_auth_cert(all(chain, "certificate")?, key(secret)?)?
        }
        None => builder.with_no_client_auth(),
    })
}
