//! RabbitMQ's settings that have a key of their own in leveret, and how their values are rewritten.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use anyhow::{Context, Result, ensure};

type Translation = fn(&str) -> Result<String>;

/// The settings that depend on no other: RabbitMQ's name, leveret's key, and the translation. Of
/// several for one key, the first that is present decides.
pub(super) const SIMPLE: [(&str, &str, Translation); 25] = [
    ("proxy_protocol", "proxy-protocol", same),
    ("ssl_options.certfile", "tls-cert", same),
    ("ssl_options.keyfile", "tls-key", same),
    ("management.ssl.certfile", "tls-cert", same),
    ("management.ssl.keyfile", "tls-key", same),
    ("vm_memory_high_watermark.absolute", "memory-limit", same),
    ("vm_memory_high_watermark.relative", "memory-limit", share),
    ("disk_free_limit.absolute", "disk-free-limit", same),
    ("heartbeat", "heartbeat", same),
    ("frame_max", "frame-max", same),
    ("channel_max", "channel-max", |count| same(if count == "0" { "65535" } else { count })),
    ("max_message_size", "max-message-size", same),
    ("consumer_timeout", "consumer-timeout", milliseconds),
    ("default_queue_type", "default-queue-type", same),
    ("default_user", "default-user", same),
    ("default_pass", "default-pass", password),
    ("default_vhost", "default-vhost", same),
    ("load_definitions", "load-definitions", same),
    ("definitions.local.path", "load-definitions", same),
    ("management.load_definitions", "load-definitions", same),
    ("log.console.level", "log-level", level),
    ("log.file.level", "log-level", level),
    ("log.default.level", "log-level", level),
    ("log.console.formatter", "log-format", |name| same(&name.replace("plaintext", "text"))),
    ("log.file.formatter", "log-format", |name| same(&name.replace("plaintext", "text"))),
];

/// Why the settings with each prefix are left out. The first match counts.
pub(super) const REASONS: [(&str, &str); 13] = [
    ("include", "name the included files on the command line as well"),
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
    ("disk_free_limit.relative", "set disk-free-limit to a size"),
    ("prometheus.ssl", "metrics are served without TLS"),
];

pub(super) fn same(text: &str) -> Result<String> {
    Ok(text.into())
}

fn share(text: &str) -> Result<String> {
    let share: f64 = text.parse().context("write a fraction, as in 0.6")?;
    Ok(format!("{}%", (share * 1e4).round() / 1e2))
}

fn milliseconds(text: &str) -> Result<String> {
    let time = std::time::Duration::from_millis(text.parse().context("write milliseconds")?);
    Ok(humantime::format_duration(time).to_string())
}

fn password(text: &str) -> Result<String> {
    ensure!(!text.starts_with("encrypted:"), "it is encrypted, and leveret needs it plain");
    same(text)
}

fn level(text: &str) -> Result<String> {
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
