//! A client of the management API.

use std::io::Read;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use fluent_uri::Uri;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::Value;
use ureq::Body;
use ureq::config::ConfigBuilder;
use ureq::http::{Method, Request, StatusCode};
use ureq::tls::{Certificate, RootCerts, TlsConfig};
use ureq::typestate::AgentScope;

use super::socket;
use crate::base::text::harmless;
use crate::cli::config::Layers;
use crate::cli::input;
use crate::runtime::control_socket::{self, Phase};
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
    /// Use the socket in the data folder that LEVERET_DATA_DIR or LEVERET_CONFIG names, with all rights and no login
    #[arg(long, global = true)]
    local: bool,
    /// The authorities to trust for https://, as PEM [default: the system's]
    #[arg(long, env = "LEVERET_CA", value_name = "FILE", global = true)]
    ca: Option<PathBuf>,
    /// How long to wait for an answer
    #[arg(long, default_value = "60s", value_name = "TIME", global = true)]
    timeout: humantime::Duration,
}

pub struct Credentials {
    pub user: String,
    pub password: String,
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

/// Turns the refusal that there is no such thing into `None`.
pub fn if_found<T>(outcome: Result<T>) -> Result<Option<T>> {
    let is_absent = |it: &Refusal| it.status == StatusCode::NOT_FOUND;
    match outcome {
        Err(error) if error.downcast_ref().is_some_and(is_absent) => Ok(None),
        found => found.map(Some),
    }
}

/// The broker could not be reached, or did not answer.
#[derive(Debug, thiserror::Error)]
#[error("no answer from {place}: {cause}; {advice}")]
pub struct NoAnswer {
    place: String,
    pub cause: ureq::Error,
    advice: &'static str,
}

enum Route {
    Url {
        base: String,
        login: Credentials,
    },
    /// The socket in this data folder.
    Socket(PathBuf),
}

pub struct Api {
    agent: ureq::Agent,
    route: Route,
}

fn agent_config(timeout: Duration) -> ConfigBuilder<AgentScope> {
    ureq::Agent::config_builder()
        .http_status_as_error(false)
        .timeout_global(Some(timeout))
        // The password goes to the address that was named, and nowhere else.
        .proxy(None)
        .max_redirects(0)
}

impl Api {
    pub fn new(options: &ApiOptions) -> Result<Self> {
        let timeout = options.timeout.into();
        if options.local {
            return Ok(Self::local(Layers::default().gather_own()?.parse()?.data_dir()?, timeout));
        }
        let url = options.url.as_deref().unwrap_or(DEFAULT_URL);
        Self::at(url, options.ca.as_deref(), timeout, || options.credentials())
    }

    pub fn local(data_dir: PathBuf, timeout: Duration) -> Self {
        let agent = socket::agent(agent_config(timeout).build(), &data_dir);
        Self { agent, route: Route::Socket(data_dir) }
    }

    /// `login` is not called for a URL that is wrong.
    pub fn at(
        url: &str,
        authorities: Option<&std::path::Path>,
        timeout: Duration,
        login: impl FnOnce() -> Result<Credentials>,
    ) -> Result<Self> {
        let base = url.trim().trim_end_matches('/');
        ensure!(!base.contains('@'), "--url takes no login; give --user and LEVERET_PASSWORD");
        let scheme = Uri::parse(base).ok().map(|uri| uri.scheme().as_str().to_ascii_lowercase());
        let mut config = agent_config(timeout);
        match scheme.as_deref() {
            Some("http") => {}
            Some("https") => {
                let roots = tls::trusted(authorities)?;
                let roots = roots.iter().map(|der| Certificate::from_der(der).to_owned());
                let tls = TlsConfig::builder()
                    .unversioned_rustls_crypto_provider(tls::provider())
                    .root_certs(RootCerts::from(roots));
                config = config.tls_config(tls.build());
            }
            _ => bail!("--url looks like {DEFAULT_URL}"),
        }
        let route = Route::Url { base: base.trim_end_matches("/api").into(), login: login()? };
        Ok(Self { agent: config.build().into(), route })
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
        let request = Request::builder().method(method).header("content-type", "application/json");
        match &self.route {
            Route::Socket(_) => request.uri(format!("http://localhost{path}")),
            Route::Url { base, login: Credentials { user, password } } => {
                let login = BASE64_STANDARD.encode(format!("{user}:{password}"));
                request
                    .uri(format!("{base}{path}"))
                    .header("authorization", format!("Basic {login}"))
            }
        }
    }

    fn place(&self) -> String {
        match &self.route {
            Route::Url { base, .. } => base.clone(),
            Route::Socket(data_dir) => data_dir.join(control_socket::FILE).display().to_string(),
        }
    }

    fn no_answer(&self, cause: ureq::Error) -> anyhow::Error {
        let advice = match &self.route {
            Route::Url { .. } => "is --url right, and the broker up?",
            Route::Socket(data_dir) if control_socket::phase(data_dir) == Phase::Starting => {
                "`rabbitmqctl await_startup` waits for it"
            }
            Route::Socket(_) => {
                "is the broker up, is that its data folder (LEVERET_DATA_DIR), and are you its owner or root?"
            }
        };
        NoAnswer { place: self.place(), cause, advice }.into()
    }

    fn read_all(&self, body: Body) -> Result<Vec<u8>> {
        body.into_with_config().read_to_vec().map_err(|error| self.no_answer(error))
    }

    /// Fails with a [`Refusal`] unless the status is one of success.
    fn run(&self, request: Request<&[u8]>, path: &str) -> Result<Body> {
        let response = self.agent.run(request).map_err(|error| self.no_answer(error))?;
        let status = response.status();
        if status.is_success() {
            return Ok(response.into_body());
        }
        let answer = self.read_all(response.into_body())?;
        let said: Value = serde_json::from_slice(&answer).unwrap_or_default();
        let said =
            harmless(said["reason"].as_str().or(status.canonical_reason()).unwrap_or_default());
        let reason = match (status, &self.route) {
            (StatusCode::UNAUTHORIZED, Route::Url { login, .. }) => {
                format!("{:?} was refused: {said}", login.user)
            }
            (StatusCode::NOT_FOUND, _) => {
                format!("{said}: {}", path.split('?').next().unwrap_or(path))
            }
            _ => said.into(),
        };
        Err(Refusal { status, reason }.into())
    }

    pub fn get<T: serde::de::DeserializeOwned>(&self, path: Path) -> Result<T> {
        let answer = self.send(Method::GET, path, &[])?;
        serde_json::from_slice(&answer)
            .with_context(|| format!("{} is not a management API", self.place()))
    }

    /// `None` if there is no such thing.
    pub fn find(&self, path: Path) -> Result<Option<Value>> {
        if_found(self.get(path))
    }

    pub fn post(&self, path: Path, body: Value) -> Result<Value> {
        let answer = self.send(Method::POST, path, body.to_string().as_bytes())?;
        Ok(serde_json::from_slice(&answer).unwrap_or_default())
    }

    /// The client is told the reason.
    pub fn close_connection(&self, name: &str, reason: &str) -> Result<()> {
        let Path(path) = Path::new("connections").name(name);
        let reason = reason.replace(|c: char| !c.is_ascii_graphic(), " ");
        let request = self.request(Method::DELETE, &path).header("x-reason", reason);
        self.run(request.body(&[][..])?, &path).map(drop)
    }

    pub fn put(&self, path: Path, body: Value) -> Result<()> {
        self.send(Method::PUT, path, body.to_string().as_bytes()).map(drop)
    }

    pub fn delete(&self, path: Path) -> Result<()> {
        self.send(Method::DELETE, path, &[]).map(drop)
    }
}
