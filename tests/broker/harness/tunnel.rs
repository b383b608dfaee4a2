//! Certificates, and a stand-in for a load balancer that takes plain clients to a guarded port.

use std::net::{SocketAddr, TcpListener};
use std::path::Path;

use rcgen::*;
use rustls::ClientConfig;
use tokio::io::{AsyncWriteExt, copy_bidirectional};
use tokio::net::TcpStream;

pub struct Authority(CertifiedIssuer<'static, KeyPair>);

fn named(name: &str, alternatives: &[&str]) -> CertificateParams {
    let alternatives: Vec<_> = alternatives.iter().map(ToString::to_string).collect();
    let mut params = CertificateParams::new(alternatives).unwrap();
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::OrganizationName, "Acme");
    params.distinguished_name.push(DnType::CommonName, name);
    params
}

fn serial(name: &str) -> SerialNumber {
    name.as_bytes().to_vec().into()
}

impl Authority {
    /// Writes its certificate to `file`.
    pub fn new(file: &Path) -> Self {
        let mut params = named(&file.file_name().unwrap().to_string_lossy(), &[]);
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        let issuer = CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap();
        std::fs::write(file, issuer.pem()).unwrap();
        Self(issuer)
    }

    /// Writes a certificate and its key to `file`. It is good for `<name>.test` and for loopback.
    pub fn issue(&self, name: &str, file: &Path) {
        let mut params = named(name, &[&format!("{name}.test"), "127.0.0.1"]);
        params.serial_number = Some(serial(name));
        let key = KeyPair::generate().unwrap();
        let certificate = params.signed_by(&key, &self.0).unwrap();
        std::fs::write(file, certificate.pem() + &key.serialize_pem()).unwrap();
    }

    pub fn revoke(&self, name: &str, file: &Path) {
        self.revoke_until(name, 4000, file);
    }

    /// The list expires as that year begins.
    pub fn revoke_until(&self, name: &str, year: i32, file: &Path) {
        let revoked = RevokedCertParams {
            serial_number: serial(name),
            revocation_time: date_time_ymd(2020, 1, 1),
            reason_code: None,
            invalidity_date: None,
        };
        let list = CertificateRevocationListParams {
            this_update: date_time_ymd(2020, 1, 1),
            next_update: date_time_ymd(year, 1, 1),
            crl_number: 1.into(),
            issuing_distribution_point: None,
            revoked_certs: vec![revoked],
            key_identifier_method: KeyIdMethod::Sha256,
        };
        std::fs::write(file, list.signed_by(&self.0).unwrap().pem().unwrap()).unwrap();
    }
}

/// An address whose one client is taken to `broker`, behind `header` and then inside TLS.
pub fn tunnel(broker: SocketAddr, header: &[u8], tls: Option<ClientConfig>) -> SocketAddr {
    let (listener, header) = (TcpListener::bind("127.0.0.1:0").unwrap(), header.to_vec());
    let address = listener.local_addr().unwrap();
    let carry = async move {
        let (client, _) = listener.accept()?;
        client.set_nonblocking(true)?;
        let mut client = TcpStream::from_std(client)?;
        let mut socket = TcpStream::connect(broker).await?;
        socket.write_all(&header).await?;
        let Some(config) = tls else { return copy_bidirectional(&mut client, &mut socket).await };
        let connector = tokio_rustls::TlsConnector::from(std::sync::Arc::new(config));
        let mut socket = connector.connect(broker.ip().into(), socket).await?;
        copy_bidirectional(&mut client, &mut socket).await
    };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build().unwrap();
    std::thread::spawn(move || runtime.block_on(carry));
    address
}
