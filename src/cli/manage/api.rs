//! A client of the management API.

use std::io::Read;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use fluent_uri::Uri;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::Value;
use ureq::Body;
use ureq::http::{Method, Request, StatusCode};
use ureq::tls::{Certificate, RootCerts, TlsConfig};

use crate::base::text::harmless;
use crate::cli::input;
use crate::tls;

const DEFAULT_URL: &str = "http://127.0.0.1:15672";
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');

#[derive(clap::Args)]
#[command(next_help_heading = "Reaching the broker")]
pub struct ApiOptions {
    /// The management API [default: http://127.0.0.1:15672]
    #[arg(long, env = "LEVERET_URL", hide_env_values = true, global = true)]
    url: Option<String>,
    /// Who to log in as. The password is LEVERET_PASSWORD, a line of stdin, or asked for [default: guest]
    #[arg(long, short, env = "LEVERET_USER", value_name = "NAME", global = true)]
    user: Option<String>,
    /// The authorities to trust for https://, as PEM [default: the system's]
    #[arg(long, env = "LEVERET_CA", value_name = "FILE", global = true)]
    ca: Option<PathBuf>,
    /// How long to wait for an answer
    #[arg(long, default_value = "60s", value_name = "TIME", global = true)]
    timeout: humantime::Duration,
}

struct Credentials {
    user: String,
    password: String,
}

impl ApiOptions {
    fn credentials(&self) -> Result<Credentials> {
        let password = input::variable("LEVERET_PASSWORD");
        if let Some(user) = &self.user {
            let ask = || input::password(&format!("Password of {user:?}"));
            return Ok(Credentials {
                user: user.clone(),
                password: password.map_or_else(ask, Ok)?,
            });
        }
        // Where the broker's own variables are set, as in its container, its default user is
        // taken from them. That password is never sent to an address that somebody gave.
        let default = |key: &str| {
            let mut names = ["LEVERET_", "RABBITMQ_"].iter().filter(|_| self.url.is_none());
            names.find_map(|prefix| input::variable(&format!("{prefix}DEFAULT_{key}")))
        };
        let guest = || "guest".to_owned();
        let password = match (password.or(default("PASS")), default("PASS_FILE")) {
            (Some(password), _) => password,
            (None, Some(file)) => input::password_in(file.as_ref())?,
            (None, None) => guest(),
        };
        Ok(Credentials { user: default("USER").unwrap_or_else(guest), password })
    }
}

/// A path below `/api`, whose names are escaped.
pub struct Path(String);

impl Path {
    pub fn new(fixed: &str) -> Self {
        Self(format!("/api/{fixed}"))
    }

    pub fn name(self, name: &str) -> Self {
        Self(format!("{}/{}", self.0, utf8_percent_encode(name, ESCAPED)))
    }

    pub fn within(self, vhost: Option<&str>) -> Self {
        vhost.into_iter().fold(self, Self::name)
    }

    pub fn query(self, key: &str, value: &str) -> Self {
        let mark = if self.0.contains('?') { '&' } else { '?' };
        Self(format!("{}{mark}{key}={}", self.0, utf8_percent_encode(value, ESCAPED)))
    }
}

/// The broker's answer to a request that it did not carry out.
#[derive(Debug, thiserror::Error)]
#[error("{reason} (HTTP {})", status.as_u16())]
pub struct Refusal {
    pub status: StatusCode,
    pub reason: String,
}

pub struct Api {
    agent: ureq::Agent,
    base: String,
    user: String,
    authorization: String,
}

impl Api {
    pub fn new(options: &ApiOptions) -> Result<Self> {
        let base = options.url.as_deref().unwrap_or(DEFAULT_URL).trim().trim_end_matches('/');
        ensure!(!base.contains('@'), "--url takes no login; give --user and LEVERET_PASSWORD");
        let scheme = Uri::parse(base).ok().map(|uri| uri.scheme().as_str().to_ascii_lowercase());
        let mut config = ureq::Agent::config_builder()
            .http_status_as_error(false)
            .timeout_global(Some(Duration::from(options.timeout)))
            // The password goes to the address that was named, and nowhere else.
            .proxy(None)
            .max_redirects(0);
        match scheme.as_deref() {
            Some("http") => {}
            Some("https") => {
                let roots = tls::trusted(options.ca.as_deref())?;
                let roots = roots.iter().map(|der| Certificate::from_der(der).to_owned());
                let tls = TlsConfig::builder()
                    .unversioned_rustls_crypto_provider(tls::provider())
                    .root_certs(RootCerts::from(roots));
                config = config.tls_config(tls.build());
            }
            _ => bail!("--url looks like {DEFAULT_URL}"),
        }
        let Credentials { user, password } = options.credentials()?;
        Ok(Self {
            agent: config.build().into(),
            base: base.trim_end_matches("/api").into(),
            authorization: format!(
                "Basic {}",
                BASE64_STANDARD.encode(format!("{user}:{password}"))
            ),
            user,
        })
    }

    pub fn send(&self, method: Method, Path(path): Path, body: &[u8]) -> Result<Vec<u8>> {
        let response = self.run(self.request(method, &path).body(body)?, &path)?;
        self.read_all(response)
    }

    /// An answer of any length. The timeout holds for each read, and not for all of them.
    pub fn download(&self, Path(path): Path) -> Result<impl Read + use<>> {
        let timeout = self.agent.config().timeouts().global;
        let request = self.agent.configure_request(self.request(Method::GET, &path).body(&[][..])?);
        let request =
            request.timeout_global(None).timeout_resolve(timeout).timeout_connect(timeout);
        let request = request.timeout_per_write(timeout).timeout_per_read(timeout).build();
        Ok(self.run(request, &path)?.into_reader())
    }

    fn request(&self, method: Method, path: &str) -> ureq::http::request::Builder {
        Request::builder()
            .method(method)
            .uri(format!("{}{path}", self.base))
            .header("authorization", &self.authorization)
            .header("content-type", "application/json")
    }

    fn no_answer(&self, error: ureq::Error) -> anyhow::Error {
        anyhow!("no answer from {}: {error}; is --url right, and the broker up?", self.base)
    }

    fn read_all(&self, body: Body) -> Result<Vec<u8>> {
        body.into_with_config().read_to_vec().map_err(|error| self.no_answer(error))
    }

    /// Fails with a [`Refusal`] unless the status is one of success.
    fn run(&self, request: Request<&[u8]>, path: &str) -> Result<Body> {
        let response = self.agent.run(request).map_err(|error| self.no_answer(error))?;
        let (user, status) = (&self.user, response.status());
        if status.is_success() {
            return Ok(response.into_body());
        }
        let answer = self.read_all(response.into_body())?;
        let said: Value = serde_json::from_slice(&answer).unwrap_or_default();
        let said =
            harmless(said["reason"].as_str().or(status.canonical_reason()).unwrap_or_default());
        let reason = match status {
            StatusCode::UNAUTHORIZED => format!("{user:?} was refused: {said}"),
            StatusCode::NOT_FOUND => format!("{said}: {}", path.split('?').next().unwrap_or(path)),
            _ => said.into(),
        };
        Err(Refusal { status, reason }.into())
    }

    pub fn get<T: serde::de::DeserializeOwned>(&self, path: Path) -> Result<T> {
        let answer = self.send(Method::GET, path, &[])?;
        serde_json::from_slice(&answer)
            .with_context(|| format!("{} is not a management API", self.base))
    }

    /// `None` if there is no such thing.
    pub fn find(&self, path: Path) -> Result<Option<Value>> {
        let is_absent = |it: &Refusal| it.status == StatusCode::NOT_FOUND;
        match self.get(path) {
            Err(error) if error.downcast_ref().is_some_and(is_absent) => Ok(None),
            found => found.map(Some),
        }
    }

    pub fn put(&self, path: Path, body: Value) -> Result<()> {
        self.send(Method::PUT, path, body.to_string().as_bytes()).map(drop)
    }

    pub fn delete(&self, path: Path) -> Result<()> {
        self.send(Method::DELETE, path, &[]).map(drop)
    }
}
