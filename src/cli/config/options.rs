//! From the settings as they were given to what the broker runs with.

use std::collections::HashSet;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};

use super::cluster;
use super::keys::{ClientCert, Config, QueueType, TlsVersion};
use super::memory::{self, Fit, Given};
use super::rabbitmq;
use super::values::{ListenAddress, Size};
use crate::admin::{Cors, DefinitionsFile, Presentation};
use crate::base::limits::{MIB, SHARDS_MAX};
use crate::base::settings::Settings;
use crate::catalog::Defaults;
use crate::cli::input;
use crate::runtime::{self, Address, DataFolder, host};
use crate::tls;
use crate::topology::{QueueKind, UserDef, VhostDefaults};

/// Open files. A shard holds about ten at rest, and half of the limit may be kept from clients.
const FILES_MIN: u64 = 64;
const SHARD_FILES_MIN: u64 = 32;
const AMQP_PORT: u16 = 5672;
const HTTP_PORT: u16 = 15672;
/// How far above the API's port RabbitMQ has that of its metrics.
const METRICS_PORT_OFFSET: u16 = 20;

static ONLY_TLS13: &[&rustls::SupportedProtocolVersion] = &[&rustls::version::TLS13];

pub struct Options {
    pub runtime: runtime::Options,
    pub http: Option<Address>,
    pub https: Option<Address>,
    pub metrics: Option<Address>,
    pub metrics_tls: Option<Address>,
    pub definitions: Option<DefinitionsFile>,
    pub presentation: Presentation,
}

fn given(flag: &'static str, endpoint: &ListenAddress) -> Option<Address> {
    endpoint.0.map(|socket| Address { socket, flag, is_required: true })
}

/// An address that the operator did not choose may well be another broker's.
fn if_free(flag: &'static str, socket: impl Into<SocketAddr>) -> Address {
    Address { socket: socket.into(), flag, is_required: false }
}

fn all_given(flag: &'static str, endpoints: &[ListenAddress]) -> Result<Vec<Address>> {
    let addresses: Vec<_> = endpoints.iter().filter_map(|it| given(flag, it)).collect();
    ensure!([0, endpoints.len()].contains(&addresses.len()), "{flag} is both off and an address");
    Ok(addresses)
}

/// Under a CPU quota the mask is shared with other containers, and every broker among them would
/// pin itself to the same first few.
fn own_cpus(mask: Vec<usize>, parallelism: usize) -> Vec<usize> {
    if parallelism < mask.len() { Vec::new() } else { mask }
}

fn shards(cores: Option<u16>, usable_cpus: usize, files_max: u64) -> Result<u16> {
    let affordable = files_max.saturating_sub(FILES_MIN) / SHARD_FILES_MIN;
    let shards = cores.unwrap_or(affordable.clamp(1, usable_cpus.min(SHARDS_MAX) as u64) as u16);
    ensure!(
        u64::from(shards) <= affordable,
        "{shards} cores need {} open files, and the limit (`ulimit -Hn`) is {files_max}; raise it, \
         or lower --cores",
        FILES_MIN + u64::from(shards) * SHARD_FILES_MIN
    );
    Ok(shards)
}

impl Config {
    pub fn data_dir(&self) -> Result<PathBuf> {
        let default = || {
            let own = xdg::BaseDirectories::new().data_home.map(|home| home.join("leveret"));
            let is_used = |it: &PathBuf| DataFolder::has_catalog(it).unwrap_or(true);
            let may_move = self.rabbitmq_dir.is_some() && !own.as_ref().is_some_and(is_used);
            may_move.then(rabbitmq::volume).flatten().map(|it| it.join("leveret")).or(own)
        };
        self.data_dir
            .clone()
            .or_else(default)
            .context("this user has no home folder; give --data-dir")
    }

    /// Checks all that can be checked without a port or the data folder.
    pub fn options(&self) -> Result<Options> {
        let listen = match &self.listen[..] {
            // For many clients `localhost` is the second.
            [] => vec![
                Address {
                    is_required: true,
                    ..if_free("--listen", (Ipv4Addr::LOCALHOST, AMQP_PORT))
                },
                if_free("--listen", (Ipv6Addr::LOCALHOST, AMQP_PORT)),
            ],
            endpoints => all_given("--listen", endpoints)?,
        };
        let tls_listen = all_given("--tls-listen", &self.tls_listen)?;
        ensure!(listen.len() + tls_listen.len() > 0, "listen is off, and there is no tls-listen");
        let http = match &self.http {
            Some(endpoint) => given("--http", endpoint),
            None => Some(if_free("--http", (Ipv4Addr::LOCALHOST, HTTP_PORT))),
        };
        let https = self.https.and_then(|endpoint| given("--https", &endpoint));
        let metrics = match &self.metrics {
            Some(endpoint) => given("--metrics", endpoint),
            None => http.and_then(|Address { socket, .. }| {
                let offset = if socket.port() == 0 { 0 } else { METRICS_PORT_OFFSET };
                // The metrics need no login, so they stay on loopback wherever the API is.
                let ip = Some(socket.ip()).filter(IpAddr::is_loopback);
                let ip = ip.unwrap_or(Ipv4Addr::LOCALHOST.into());
                Some(if_free("--metrics", (ip, socket.port().checked_add(offset)?)))
            }),
        };
        let metrics_tls = self.metrics_tls.and_then(|endpoint| given("--metrics-tls", &endpoint));
        let definitions =
            self.load_definitions.as_deref().map(DefinitionsFile::read).transpose()?;
        let definitions = match self.skip_unchanged_definitions {
            true => definitions.map(DefinitionsFile::skipped_if_unchanged),
            false => definitions,
        };
        let cpus: Vec<_> = self.cpus.iter().flat_map(|list| &list.0).copied().collect();
        let runtime = runtime::Options {
            tls: self.tls(!tls_listen.is_empty() || https.or(metrics_tls).is_some())?,
            listen,
            tls_listen,
            proxy_protocol: self.proxy_protocol,
            data_dir: self.data_dir()?,
            settings: self.settings(
                if cpus.is_empty() { host::parallelism() } else { cpus.len() },
                definitions.as_ref(),
            )?,
            cpus: if cpus.is_empty() { own_cpus(host::cpus(), host::parallelism()) } else { cpus },
            defaults: self.defaults()?,
            cluster: cluster::options(self)?,
        };
        let presentation = Presentation {
            cluster_name: self.cluster_name.clone(),
            path_prefix: self.http_path_prefix.clone().unwrap_or_default(),
            cors: Cors {
                origins: self.cors_origins.clone().into(),
                max_age_seconds: self.cors_max_age,
            },
            are_metrics_per_object: self.metrics_per_object,
        };
        Ok(Options { runtime, http, https, metrics, metrics_tls, definitions, presentation })
    }

    /// Such as `rabbit@mq1`. As in RabbitMQ, the host's name counts only up to its first dot.
    pub fn full_node_name(&self) -> String {
        format!("{}@{}", self.node_prefix, self.node_name())
    }

    pub fn node_name(&self) -> String {
        let host = rustix::system::uname().nodename().to_string_lossy().into_owned();
        self.node.as_deref().or(host.split('.').next()).unwrap_or_default().into()
    }

    fn bytes(&self, size: Size) -> Result<usize> {
        let total_bytes = || self.total_memory.map_or_else(host::memory_bytes, |it| Ok(it as u64));
        Ok(match size {
            Size::Bytes(bytes) => bytes,
            Size::Percent(percent) => (total_bytes()? as f64 * percent / 100.0) as usize,
        })
    }

    fn settings(
        &self,
        usable_cpus: usize,
        definitions: Option<&DefinitionsFile>,
    ) -> Result<Settings> {
        let limit_bytes = self.memory_limit.map(|size| self.bytes(size)).transpose()?;
        let floor_bytes = self.disk_free_limit.map(|size| self.bytes(size)).transpose()?;
        let Fit { limit_bytes: memory_limit_bytes, shards, message_max_bytes, overhead_bytes } =
            memory::fit(
                Given {
                    limit_bytes,
                    shards: self.cores,
                    message_max_bytes: self.max_message_size,
                    is_clustered: !self.cluster.is_empty(),
                },
                limit_bytes.map_or_else(|| self.bytes(Size::Percent(40.0)), Ok)?,
                shards(self.cores, usable_cpus, host::open_files_hard_limit())?,
            )?;
        let default = Settings::default();
        Ok(Settings {
            shards,
            busy_poll: self.busy_poll,
            fixed_connections: self.fixed_connections,
            memory_limit_bytes,
            overhead_bytes,
            disk_floor_bytes: floor_bytes.map_or(default.disk_floor_bytes, |it| it.max(MIB) as u64),
            frame_max: self.frame_max.map_or(default.frame_max, |bytes| bytes as u32),
            channel_max: self.channel_max.unwrap_or(default.channel_max),
            connection_limit: self.connection_max,
            default_prefetch: self.default_prefetch,
            heartbeat_seconds: self.heartbeat.unwrap_or(default.heartbeat_seconds),
            message_max_bytes,
            consumer_timeout_ms: (self.consumer_timeout)
                .map_or(default.consumer_timeout_ms, |time| time.as_millis() as u64),
            admits_remote_guest: (self.remote_guest)
                .unwrap_or(self.default_user.as_deref() == Some(UserDef::GUEST)),
            // With a definitions file, a guest that it lacks may be one that nobody meant to make.
            admits_known_password: (self.remote_guest == Some(true)
                || self.default_pass.as_deref() == Some(UserDef::GUEST))
                && definitions.is_none_or(DefinitionsFile::defines_known_guest),
            loopback_users: self.loopback_users.clone(),
            admits_amqp_passwords: !self.tls_login_only,
            node: self.full_node_name(),
            event_vhost: self.event_exchange.clone(),
        })
    }

    fn defaults(&self) -> Result<Defaults> {
        let default = Defaults::default();
        let user = self.default_user.as_deref().unwrap_or(UserDef::GUEST);
        let password = match (&self.default_pass, &self.default_pass_file) {
            (Some(_), Some(_)) => bail!("default-pass and default-pass-file are both set"),
            (Some(password), None) => password.clone().into(),
            (None, Some(file)) => input::password_in(file)?.into(),
            (None, None) if user == UserDef::GUEST => default.password,
            (None, None) => bail!("default-user needs default-pass or default-pass-file"),
        };
        let is_wanted = self.default_user.is_some() || self.load_definitions.is_none();
        let mut names = HashSet::new();
        for name in self.default_policies.iter().map(|it| &it.def.name) {
            ensure!(names.insert(name), "default-policies has the name {name:?} twice");
        }
        Ok(Defaults {
            of_vhosts: VhostDefaults {
                limits: self.default_limits.clone(),
                policies: self.default_policies.clone(),
            },
            user: is_wanted.then(|| user.into()),
            password,
            vhost: self.default_vhost.as_deref().map_or(default.vhost, Into::into),
            queue_type: match self.default_queue_type {
                QueueType::Classic => QueueKind::Classic,
                QueueType::Quorum => QueueKind::Quorum,
                QueueType::Stream => QueueKind::Stream,
            },
            ..default
        })
    }

    /// A setting that would have no effect is refused, so that the operator does not rely on it.
    fn tls(&self, has_listener: bool) -> Result<Option<Arc<tls::Acceptor>>> {
        let about_clients = [
            ("tls-client-cert", self.tls_client_cert.is_some()),
            ("tls-client-depth", self.tls_client_depth.is_some()),
            ("tls-client-crl", self.tls_client_crl.is_some()),
            ("tls-login", self.tls_login.is_some()),
        ];
        for (key, is_set) in about_clients {
            ensure!(!is_set || self.tls_client_ca.is_some(), "{key} needs tls-client-ca");
        }
        ensure!(!self.tls_login_only || self.tls_login.is_some(), "tls-login-only needs tls-login");
        ensure!(
            self.tls_client_ca.is_none() || self.tls_listen.iter().any(|it| it.0.is_some()),
            "tls-client-ca needs tls-listen, as only AMQP clients are asked for a certificate"
        );
        let chain = match (self.tls_cert.clone(), has_listener) {
            (Some(chain), true) => chain,
            (None, true) => bail!("tls-listen, https and metrics-tls need tls-cert"),
            (None, false) if self.tls_key.is_none() => return Ok(None),
            (_, false) => bail!("tls-cert and tls-key need tls-listen, https or metrics-tls"),
        };
        let options = tls::Options {
            key: self.tls_key.clone().unwrap_or(chain.clone()),
            chain,
            versions: match self.tls_min_version {
                TlsVersion::Tls12 => rustls::ALL_VERSIONS,
                TlsVersion::Tls13 => ONLY_TLS13,
            },
            clients: self.tls_client_ca.clone().map(|authorities| tls::ClientCheck {
                authorities,
                revocations: self.tls_client_crl.clone(),
                is_optional: self.tls_client_cert == Some(ClientCert::Optional),
                intermediates_max: self.tls_client_depth.map(usize::from),
                login: self.tls_login,
            }),
        };
        Ok(Some(tls::Acceptor::load(options)?.into()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn open_files_bound_the_default_number_of_shards_and_refuse_a_larger_one() {
        assert_eq!(shards(None, 8, 1024).unwrap(), 8);
        assert_eq!(shards(None, 128, 1024).unwrap(), 30);
        assert!(shards(Some(31), 128, 1024).unwrap_err().to_string().contains("need 1056"));
        assert!(shards(None, 1, 64).is_err());
    }

    #[test]
    fn shards_are_pinned_only_if_the_quota_covers_the_mask() {
        assert_eq!(own_cpus(vec![2, 3], 2), [2, 3]);
        assert!(own_cpus((0..64).collect(), 2).is_empty());
    }
}
