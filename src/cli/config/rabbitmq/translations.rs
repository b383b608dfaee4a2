//! RabbitMQ's settings that have a key of their own in leveret, and how their values are rewritten.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use anyhow::{Context, Result, ensure};

type Translation = fn(&str) -> Result<String>;

/// The settings that depend on no other: RabbitMQ's name, leveret's key, and the translation. Of
/// several for one key, the first that is present decides.
pub(super) const SIMPLE: &[(&str, &str, Translation)] = &[
    ("proxy_protocol", "proxy-protocol", same),
    ("ssl_options.certfile", "tls-cert", same),
    ("ssl_options.keyfile", "tls-key", same),
    ("management.ssl.certfile", "tls-cert", same),
    ("management.ssl.keyfile", "tls-key", same),
    ("management.listener.ssl_opts.certfile", "tls-cert", same),
    ("management.listener.ssl_opts.keyfile", "tls-key", same),
    ("prometheus.ssl.certfile", "tls-cert", same),
    ("prometheus.ssl.keyfile", "tls-key", same),
    ("management.path_prefix", "http-path-prefix", same),
    ("management.cors.max_age", "cors-max-age", same),
    ("prometheus.return_per_object_metrics", "metrics-per-object", same),
    ("cluster_name", "cluster-name", same),
    ("total_memory_available_override_value", "total-memory", size),
    ("vm_memory_high_watermark.absolute", "memory-limit", size),
    ("vm_memory_high_watermark.relative", "memory-limit", share),
    ("disk_free_limit.absolute", "disk-free-limit", size),
    ("disk_free_limit.relative", "disk-free-limit", share),
    ("disk_free_limit.mem_relative", "disk-free-limit", share),
    ("connection_max", "connection-max", same),
    ("default_consumer_prefetch.false", "default-prefetch", same),
    ("default_consumer_prefetch", "default-prefetch", same),
    ("heartbeat", "heartbeat", same),
    ("frame_max", "frame-max", same),
    ("channel_max", "channel-max", |count| same(if count == "0" { "65535" } else { count })),
    ("max_message_size", "max-message-size", same),
    ("consumer_timeout", "consumer-timeout", milliseconds),
    ("default_queue_type", "default-queue-type", same),
    ("default_user", "default-user", same),
    ("default_pass", "default-pass", password),
    ("default_vhost", "default-vhost", same),
    ("event_exchange.vhost", "event-exchange", same),
    ("load_definitions", "load-definitions", same),
    ("definitions.local.path", "load-definitions", same),
    ("management.load_definitions", "load-definitions", same),
    ("definitions.skip_if_unchanged", "skip-unchanged-definitions", same),
    ("log.console.level", "log-level", level),
    ("log.file.level", "log-level", level),
    ("log.default.level", "log-level", level),
    ("log.console.formatter", "log-format", |name| same(&name.replace("plaintext", "text"))),
    ("log.file.formatter", "log-format", |name| same(&name.replace("plaintext", "text"))),
];

/// Why the settings with each prefix are left out. The first match counts.
pub(super) const REASONS: &[(&str, &str)] = &[
    ("include", "put the included files into conf.d, or give them to `config convert` too"),
    ("log.", "leveret has one log, on stderr"),
    ("cluster_", "a cluster needs only its list of nodes and a key file"),
    ("auth_backends", "leveret keeps its users itself"),
    ("auth_ldap", "leveret keeps its users itself"),
    ("auth_oauth2", "leveret keeps its users itself"),
    ("auth_http", "leveret keeps its users itself"),
    ("ssl_options.password", "remove the key's passphrase with `openssl pkey`"),
    ("ssl_options.ciphers", "only forward-secret AEAD suites are built in"),
    ("ssl_options.crl_", "put the revocation lists in a file, and set tls-client-crl"),
    (
        "ssl_options.cacertfile",
        "without verify_peer no client is checked; intermediate certificates go in tls-cert",
    ),
    ("default_permissions", "the first user has all permissions; narrow them by definitions"),
    ("default_user_tags", "the first user is an administrator; change that by definitions"),
    ("default_users", "add these users by definitions"),
    ("default_consumer_prefetch", "only a prefetch for each consumer can be the default"),
    ("management.ssl.fail_if_no_peer_cert", "only AMQP clients are asked for a certificate"),
    ("prometheus.ssl.fail_if_no_peer_cert", "only AMQP clients are asked for a certificate"),
    ("management.ssl.verify", "only AMQP clients are asked for a certificate"),
    ("prometheus.ssl.verify", "only AMQP clients are asked for a certificate"),
    ("prometheus.authentication", "the metrics have no login"),
];

/// The lines that say only what leveret does anyway: how the name begins, and the value.
pub(super) const AS_IT_IS: &[(&str, &str)] = &[
    ("auth_backends.", "internal"),
    ("auth_backends.", "rabbit_auth_backend_internal"),
    ("connection_max", "infinity"),
    ("credential_validator.validation_backend", "rabbit_credential_validator_accept_everything"),
    ("default_permissions.", ".*"),
    ("default_user_tags.", "administrator"),
    ("default_user_tags.administrator", "true"),
    ("default_user_tags.management", "true"),
    ("default_user_tags.monitoring", "true"),
    ("default_user_tags.policymaker", "true"),
    ("definitions.import_backend", "local_filesystem"),
    ("log.console", "true"),
    ("log.file", "false"),
    ("management.cors.allow_origins", "none"),
    ("ssl_options.crl_check", "false"),
    ("ssl_options.verify", "verify_none"),
];

pub(super) fn same(text: &str) -> Result<String> {
    Ok(text.into())
}

/// A unit without its B is a power of 1024 in RabbitMQ.
fn size(text: &str) -> Result<String> {
    Ok(if text.ends_with(['k', 'K', 'M', 'G', 'T']) { format!("{text}iB") } else { text.into() })
}

fn share(text: &str) -> Result<String> {
    let share: f64 = text.parse().context("write a fraction, as in 0.6")?;
    Ok(format!("{}%", (share * 1e4).round() / 1e2))
}

fn milliseconds(text: &str) -> Result<String> {
    if text == "undefined" {
        return same("off");
    }
    let time = std::time::Duration::from_millis(text.parse().context("write milliseconds")?);
    Ok(humantime::format_duration(time).to_string())
}

fn password(text: &str) -> Result<String> {
    ensure!(!text.starts_with("encrypted:"), "it is encrypted, and leveret needs it plain");
    same(text)
}

pub fn level(text: &str) -> Result<String> {
    same(match text {
        "notice" => "info",
        "warning" => "warn",
        "critical" | "alert" | "emergency" | "none" => "error",
        other => other,
    })
}

/// A node such as `rabbit@mq1` is named after its host, and keeps RabbitMQ's port for peers.
pub(super) fn member(text: &str) -> Result<String> {
    let (_, host) = text.split_once('@').context("write a node, as in rabbit@mq1")?;
    Ok(format!("{host}={host}:25672"))
}

/// A port alone means every interface, and an IPv6 address may come without brackets.
pub(super) fn address(text: &str) -> Result<String> {
    let (ip, port) = text.rsplit_once(':').unwrap_or(("0.0.0.0", text));
    let ip = match ip.trim_matches(['[', ']']) {
        "localhost" => Ipv4Addr::LOCALHOST.into(),
        ip => ip.parse::<IpAddr>().context("write an IP address")?,
    };
    Ok(SocketAddr::new(ip, port.parse().context("write a port from 1 to 65535")?).to_string())
}
