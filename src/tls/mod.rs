//! TLS with rustls: keys and certificates from files, and sessions that do no I/O.

mod acceptor;
mod client_certificates;
mod depth_limit;
mod identity;
mod pem;
mod session;
mod shared_key;
mod subject;

use std::sync::Arc;

use rustls::crypto::CryptoProvider;

pub use self::acceptor::{Acceptor, ClientCheck, Options};
pub use self::identity::LoginName;
pub use self::pem::{client_config, trusted};
pub use self::session::{ClientSession, RECORD_BYTES, ServerSession};
pub use self::shared_key::SharedKey;

/// ring, because it builds with nothing but a C compiler.
#[expect(deprecated, reason = "it has no post-quantum key exchange, as docs/tls.md says")]
pub fn provider() -> Arc<CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}
