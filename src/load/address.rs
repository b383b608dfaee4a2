//! Where a broker is and how to log in. Nothing here prints a password, errors included.

use std::fmt;

use anyhow::{Context, Result, anyhow, bail, ensure};
use fluent_uri::Uri;

use super::fields::short;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Protocol {
    Amqp,
    Relay,
}

#[derive(Clone)]
pub struct Address {
    pub(super) protocol: Protocol,
    /// The host and the port.
    pub(super) endpoint: String,
    pub(super) user: String,
    pub(super) password: String,
    pub(super) vhost: String,
}

impl Address {
    pub fn parse(text: &str) -> Result<Self> {
        const ESCAPES: &str = "percent-encode any of @ / ? # % and space in a name or password";
        let uri =
            Uri::parse(text.trim()).map_err(|error| anyhow!("bad URI: {error}; {ESCAPES}"))?;
        let protocol = match uri.scheme().as_str().to_ascii_lowercase().as_str() {
            "amqp" => Protocol::Amqp,
            "relay" => Protocol::Relay,
            "amqps" => bail!("the load generator does not speak TLS (amqps://)"),
            _ => bail!("a URI begins with amqp:// or relay://"),
        };
        let authority = uri.authority().context("a URI begins with amqp:// or relay://")?;
        // An unescaped password can end up in any of these parts.
        ensure!(!uri.path().as_str().contains('@'), "bad URI: {ESCAPES}");
        ensure!(!uri.has_query() && !uri.has_fragment(), "a URI takes no options; {ESCAPES}");

        let port = authority.port_to_u16().context("bad port in the URI")?.unwrap_or(5672);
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
        short(&vhost)?;
        Ok(Self { protocol, endpoint: format!("{host}:{port}"), user, password, vhost })
    }

    /// URIs with commas between them. A password may hold a comma too.
    pub fn parse_list(text: &str) -> Result<Vec<Self>> {
        text.replace(",amqp", "\namqp").split('\n').map(Self::parse).collect()
    }

    pub fn is_relay(&self) -> bool {
        self.protocol == Protocol::Relay
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match (self.protocol, self.vhost.as_str()) {
            (Protocol::Relay, _) => write!(f, "relay://{}", self.endpoint),
            (Protocol::Amqp, "/") => write!(f, "amqp://{}", self.endpoint),
            (Protocol::Amqp, vhost) => write!(f, "amqp://{}/{vhost}", self.endpoint),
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
