//! Where a broker is and how to log in. Nothing here prints a password, errors included.

use std::collections::BTreeMap;
use std::fmt;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, bail, ensure};
use fluent_uri::Uri;
use rustls::ClientConfig;

use super::error::short_string;
use crate::tls;

/// What an `amqps://` URI may have after its `?`, by RabbitMQ's names.
const TLS_OPTIONS: [&str; 5] =
    ["cacertfile", "certfile", "keyfile", "server_name_indication", "auth_mechanism"];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Protocol {
    Amqp,
    /// The load generator's stand-in for a broker, which has a transport and no handshake.
    Relay,
}

#[derive(Clone)]
pub(super) struct Tls {
    pub config: Arc<ClientConfig>,
    /// The name that the broker's certificate must have.
    pub server_name: String,
}

#[derive(Clone)]
pub struct Address {
    protocol: Protocol,
    /// The host and the port.
    pub(super) endpoint: String,
    pub(super) user: String,
    pub(super) password: String,
    pub(super) vhost: String,
    pub(super) tls: Option<Tls>,
    /// Whether the client's certificate logs it in.
    pub(super) is_external: bool,
}

impl Address {
    pub fn parse(text: &str) -> Result<Self> {
        const ESCAPES: &str = "percent-encode any of @ / ? # % and space in a name or password";
        let uri =
            Uri::parse(text.trim()).map_err(|error| anyhow!("bad URI: {error}; {ESCAPES}"))?;
        const SCHEMES: &str = "a URI begins with amqp://, amqps:// or relay://";
        let (protocol, is_tls) = match uri.scheme().as_str().to_ascii_lowercase().as_str() {
            "amqp" => (Protocol::Amqp, false),
            "amqps" => (Protocol::Amqp, true),
            "relay" => (Protocol::Relay, false),
            _ => bail!(SCHEMES),
        };
        let authority = uri.authority().context(SCHEMES)?;
        let query = uri.query().unwrap_or_default();
        // An unescaped password can end up in any of these parts.
        let has_at = uri.path().as_str().contains('@') || query.as_str().contains('@');
        ensure!(!has_at && !uri.has_fragment(), "bad URI: {ESCAPES}");
        let mut options = BTreeMap::new();
        for option in query.split('&').filter(|option| !option.is_empty()) {
            let known = option
                .split_once('=')
                .filter(|(name, _)| is_tls && TLS_OPTIONS.contains(&name.as_str()));
            let (name, value) = known.with_context(|| {
                format!("only amqps:// takes options, which are {}", TLS_OPTIONS.join(", "))
            })?;
            options.insert(name.as_str(), value.decode().to_string_lossy());
        }

        let port = authority.port_to_u16().context("bad port in the URI")?;
        let port = port.unwrap_or(if is_tls { 5671 } else { 5672 });
        let host = Some(authority.host()).filter(|host| !host.is_empty()).unwrap_or("localhost");
        let [user, password] = match authority.userinfo() {
            None => ["guest".into(), "guest".into()],
            Some(info) => {
                let (user, password) = info.split_once(':').unwrap_or((info, <&_>::default()));
                [user, password].map(|part| part.decode().to_string_lossy().into_owned())
            }
        };
        let path = uri.path().decode().to_string_lossy();
        let vhost = path.get(1..).filter(|name| !name.is_empty()).unwrap_or("/").to_owned();
        short_string(&vhost)?;

        let option = |name| options.get(name).map(|value| &**value);
        let is_external = match option("auth_mechanism").map(str::to_ascii_lowercase).as_deref() {
            None | Some("plain") => false,
            Some("external") => true,
            Some(_) => bail!("auth_mechanism is plain or external"),
        };
        let mut tls = None;
        if is_tls {
            let file = |name| option(name).map(Path::new);
            ensure!(
                file("certfile").is_some() || file("keyfile").is_none(),
                "keyfile needs certfile"
            );
            let own = file("certfile").map(|chain| (chain, file("keyfile").unwrap_or(chain)));
            let name = option("server_name_indication").unwrap_or(host.trim_matches(['[', ']']));
            let config = tls::client_config(file("cacertfile"), own)?.into();
            tls = Some(Tls { config, server_name: name.into() });
        }
        let endpoint = format!("{host}:{port}");
        Ok(Self { protocol, endpoint, user, password, vhost, tls, is_external })
    }

    /// URIs with commas between them. A password may hold a comma too.
    pub fn parse_list(text: &str) -> Result<Vec<Self>> {
        text.replace(",amqp", "\namqp").split('\n').map(Self::parse).collect()
    }

    pub fn with_vhost(&self, vhost: &str) -> Self {
        Self { vhost: vhost.into(), ..self.clone() }
    }

    pub fn is_tls(&self) -> bool {
        self.tls.is_some()
    }

    pub fn is_relay(&self) -> bool {
        self.protocol == Protocol::Relay
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let scheme = if self.tls.is_some() { "amqps" } else { "amqp" };
        match (self.protocol, self.vhost.as_str()) {
            (Protocol::Relay, _) => write!(f, "relay://{}", self.endpoint),
            (Protocol::Amqp, "/") => write!(f, "{scheme}://{}", self.endpoint),
            (Protocol::Amqp, vhost) => write!(f, "{scheme}://{}/{vhost}", self.endpoint),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn escapes_are_decoded_and_defaults_filled_in() {
        let address = Address::parse("amqp://us%40er:p%2Fw@[::1]/a%2Fb").unwrap();
        let parts = [address.user, address.password, address.endpoint, address.vhost];
        assert_eq!(parts, ["us@er", "p/w", "[::1]:5672", "a/b"]);
        assert_eq!(Address::parse("amqp://").unwrap().to_string(), "amqp://localhost:5672");
    }

    #[test]
    fn password_is_never_shown_however_it_is_mangled() {
        for password in ["secret", "1/secret", "1?secret", "1#secret", "se@secret", "a secret"] {
            let shown = match Address::parse(&format!("amqp://user:{password}@localhost")) {
                Ok(address) => address.to_string(),
                Err(error) => format!("{error:#}"),
            };
            assert!(!shown.contains("secret"), "{shown}");
        }
    }
}
