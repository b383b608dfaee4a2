//! Turning a `rabbitmq.conf` into leveret's configuration. Every line is used or reported.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use anyhow::{Context, Result, bail, ensure};

use super::layers::Keys;
use super::{assignment, values};
use crate::base::text::harmless;
use crate::topology::UserDef;

type Translation = fn(&str) -> Result<String>;

/// Settings that stand alone. Of several for one key, the first that is present decides.
const SIMPLE: [(&str, &str, Translation); 25] = [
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

/// Why settings that begin so are left out. The first match counts.
const REASONS: [(&str, &str); 13] = [
    ("include", "name the included files on the command line as well"),
    ("log.", "leveret has one log, on stderr"),
    ("cluster_", "leveret runs as one node"),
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

fn same(text: &str) -> Result<String> {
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

/// A port alone means every interface, and an IPv6 address may come without brackets.
fn address(text: &str) -> Result<String> {
    let (ip, port) = text.rsplit_once(':').unwrap_or(("0.0.0.0", text));
    let ip = match ip.trim_matches(['[', ']']) {
        "localhost" => Ipv4Addr::LOCALHOST.into(),
        ip => ip.parse::<IpAddr>().context("write an IP address")?,
    };
    Ok(SocketAddr::new(ip, port.parse().context("write a port from 1 to 65535")?).to_string())
}

struct Line {
    name: String,
    value: String,
    /// The file and the line's number.
    place: String,
    is_used: bool,
    /// Why it is left out, where [`REASONS`] does not say.
    reason: Option<String>,
}

#[derive(Default)]
pub struct Conf {
    lines: Vec<Line>,
    settings: BTreeMap<&'static str, Vec<String>>,
    notes: Vec<&'static str>,
}

pub struct Converted {
    pub toml: String,
    pub remarks: Vec<String>,
}

impl Conf {
    pub fn read(&mut self, file: &str, text: &str) -> Result<()> {
        for (index, line) in text.replace("\r\n", "\n").split(['\n', '\r']).enumerate() {
            let (line, place) = (line.trim(), format!("{file}, line {}", index + 1));
            if line.is_empty() || line.starts_with('#') {
                continue;
            }
            let (name, value) = split(line).context(place.clone())?;
            for earlier in self.lines.iter_mut().filter(|it| it.name == name && name != "include") {
                earlier.reason = Some(format!("{place} overrides it"));
            }
            let (name, value) = (name.into(), value.into());
            self.lines.push(Line { name, value, place, is_used: false, reason: None });
        }
        Ok(())
    }

    pub fn convert(mut self) -> Result<Converted> {
        let keys = Keys::new();
        self.listeners(&keys);
        self.leave_out_unused_default_user();
        for (name, key, translate) in SIMPLE {
            self.carry(&keys, name, key, translate);
        }
        self.loopback_users(&keys)?;
        self.tls(&keys)?;
        // These say only what leveret does anyway.
        self.take_if("definitions.import_backend", "local_filesystem");
        self.take_if("log.console", "true");
        self.take_if("log.file", "false");
        if self.settings.contains_key("default-user") && !self.settings.contains_key("default-pass")
        {
            self.notes
                .push("default-user needs a default-pass, as leveret will not fall back on guest");
        }

        let set = keys.iter().filter_map(|(key, _)| Some((key, self.settings.get(key)?)));
        let mut toml: String =
            set.map(|(key, values)| assignment(&keys, key, values.clone()) + "\n").collect();
        let left_out = self.lines.iter().filter(|line| !line.is_used).map(|line| {
            let known = REASONS.iter().find(|(start, _)| line.name.starts_with(start));
            let known = known.map_or("leveret has no such setting", |(_, reason)| reason);
            let reason = line.reason.as_deref().unwrap_or(known);
            format!("left out {} ({}): {reason}", line.name, line.place)
        });
        let quoted = self.lines.iter().filter(|line| line.value.starts_with('"')).map(|line| {
            format!(
                "note: the double quotes are part of {} ({}), as for RabbitMQ",
                line.name, line.place
            )
        });
        let remarks =
            left_out.chain(quoted).chain(self.notes.iter().map(|note| format!("note: {note}")));
        let remarks: Vec<String> = remarks.map(|remark| harmless(&remark).into()).collect();
        for (index, remark) in remarks.iter().enumerate() {
            toml += &format!("{}# {remark}\n", if index == 0 { "\n" } else { "" });
        }
        Ok(Converted { toml, remarks })
    }

    fn find(&mut self, name: &str) -> Option<&mut Line> {
        self.lines.iter_mut().find(|line| line.name == name && line.reason.is_none())
    }

    fn take(&mut self, name: &str) -> Option<String> {
        let line = self.find(name)?;
        line.is_used = true;
        Some(line.value.clone())
    }

    fn take_if(&mut self, name: &str, value: &str) -> bool {
        self.find(name).is_some_and(|line| line.value == value) && self.take(name).is_some()
    }

    fn names_under(&self, prefix: &str) -> Vec<String> {
        let lines = self.lines.iter().filter(|line| line.reason.is_none());
        lines.map(|line| line.name.clone()).filter(|name| name.starts_with(prefix)).collect()
    }

    /// Sets `key` from the line `name`, or records why it cannot.
    fn carry(
        &mut self,
        keys: &Keys,
        name: &str,
        key: &'static str,
        translate: impl FnOnce(&str) -> Result<String>,
    ) {
        let before = self.settings.get(key).cloned().unwrap_or_default();
        let Some(line) = self.find(name) else { return };
        let outcome = translate(&line.value).and_then(|value| {
            ensure!(!line.value.contains("$("), "it names a variable; set the key {key} yourself");
            keys.check(key, &value.as_str().into())?;
            let is_new = !before.contains(&value);
            ensure!(
                !is_new || before.is_empty() || keys.is_list(key),
                "another line has set {key}"
            );
            Ok(is_new.then_some(value))
        });
        line.is_used = outcome.is_ok();
        match outcome {
            Ok(value) => self.settings.entry(key).or_default().extend(value),
            Err(error) => line.reason = Some(error.to_string()),
        }
    }

    /// RabbitMQ makes no user when it has definitions to load, so that login has never worked.
    fn leave_out_unused_default_user(&mut self) {
        let mut sources = SIMPLE.iter().filter(|(_, key, _)| *key == "load-definitions");
        if sources.any(|(name, ..)| self.find(name).is_some()) {
            for name in ["default_user", "default_pass"] {
                self.leave_out(name, "RabbitMQ makes no such user when it loads definitions");
            }
        }
    }

    /// No user may come from further than it could before.
    fn loopback_users(&mut self, keys: &Keys) -> Result<()> {
        let first = |key: &str| self.settings.get(key).map(|values| &*values[0]);
        let names_guest = first("default-user") == Some(UserDef::GUEST);
        // RabbitMQ's guest may long have had another password, or been deleted.
        let makes_known_guest = first("load-definitions").is_none()
            && ["default-user", "default-pass"]
                .iter()
                .all(|key| first(key).is_none_or(|it| it == UserDef::GUEST));
        let mut opening = Vec::from_iter(
            self.find("loopback_users").filter(|it| it.value == "none").map(|it| it.name.clone()),
        );
        for name in self.names_under("loopback_users.") {
            let user = name["loopback_users.".len()..].replace(r"\.", ".");
            let line = self.find(&name).expect("it is listed");
            let is_local = values::switch(&line.value).context(line.place.clone())?;
            match (user == UserDef::GUEST, is_local) {
                (true, true) => self.carry(keys, &name, "remote-guest", |_| same("false")),
                (true, false) => opening.push(name),
                (false, true) => self.carry(keys, &name, "loopback-users", |_| Ok(user)),
                (false, false) => line.is_used = true,
            }
        }
        for name in &opening {
            self.carry(keys, name, "remote-guest", |_| {
                ensure!(
                    !makes_known_guest,
                    "it would open guest/guest to the network; change that password, then set remote-guest"
                );
                same("true")
            });
        }
        // Here, unlike in RabbitMQ, naming guest as the default user lets it in from elsewhere.
        if names_guest {
            self.settings.entry("remote-guest").or_insert(vec!["false".into()]);
        }
        Ok(())
    }

    fn leave_out(&mut self, name: &str, reason: &str) {
        if let Some(line) = self.find(name) {
            line.reason = Some(reason.into());
        }
    }

    fn listeners(&mut self, keys: &Keys) {
        for (kind, key) in [("listeners.tcp", "listen"), ("listeners.ssl", "tls-listen")] {
            if self.take_if(kind, "none") {
                self.settings.insert(key, vec!["off".into()]);
                continue;
            }
            for name in self.names_under(&format!("{kind}.")) {
                self.carry(keys, &name, key, address);
            }
        }
        if self.find("prometheus.tcp.port").is_some() && self.find("prometheus.tcp.ip").is_none() {
            self.notes
                .push("the metrics need no login, so they stay on loopback unless you move them");
        }
        for (kind, key, usual_ip, port) in [
            ("management.tcp", "http", "0.0.0.0", "15672"),
            ("management.ssl", "https", "0.0.0.0", "15671"),
            ("prometheus.tcp", "metrics", "127.0.0.1", "15692"),
        ] {
            let names = [format!("{kind}.ip"), format!("{kind}.port")];
            let [ip, given_port] =
                names.each_ref().map(|it| self.find(it).map(|it| it.value.clone()));
            let (ip, port) =
                (ip.as_deref().unwrap_or(usual_ip), given_port.as_deref().unwrap_or(port));
            for name in &names {
                self.carry(keys, name, key, |_| address(&format!("{ip}:{port}")));
            }
        }
        if self.take_if("prometheus.tcp.listener", "none") {
            self.settings.insert("metrics", vec!["off".into()]);
        }
        if self.settings.contains_key("https") {
            // With only a TLS port given, RabbitMQ opens no plain one.
            self.settings.entry("http").or_insert(vec!["off".into()]);
        }
        for (key, note) in [
            ("listen", "AMQP stays on loopback; for other machines, set listen = \"0.0.0.0:5672\""),
            ("http", "the API stays on loopback; for other machines, set http = \"0.0.0.0:15672\""),
        ] {
            self.notes.extend((!self.settings.contains_key(key)).then_some(note));
        }
    }

    fn tls(&mut self, keys: &Keys) -> Result<()> {
        let versions = self.names_under("ssl_options.versions.");
        let has_old = versions.iter().any(|name| self.take_if(name, "tlsv1.2"));
        for name in &versions {
            if self.take_if(name, "tlsv1.3") && !has_old {
                self.settings.insert("tls-min-version", vec!["1.3".into()]);
            } else if let Some(line) = self.find(name).filter(|line| !line.is_used) {
                line.reason = Some("only TLS 1.2 and 1.3 are built in".into());
            }
        }

        let mechanisms = self.names_under("auth_mechanisms.");
        let [plain, amqplain, external] = ["PLAIN", "AMQPLAIN", "EXTERNAL"]
            .map(|known| mechanisms.iter().filter(|name| self.take_if(name, known)).count() > 0);
        if !mechanisms.is_empty() && !plain && !amqplain {
            self.settings.insert("tls-login-only", vec!["true".into()]);
        }

        if !self.take_if("ssl_options.verify", "verify_peer") {
            self.take_if("ssl_options.verify", "verify_none");
            self.take_if("ssl_options.fail_if_no_peer_cert", "false");
            return Ok(());
        }
        self.carry(keys, "ssl_options.cacertfile", "tls-client-ca", same);
        self.carry(keys, "ssl_options.fail_if_no_peer_cert", "tls-client-cert", |is_required| {
            same(if values::switch(is_required)? { "required" } else { "optional" })
        });
        // With this key set and no authority, the broker refuses to start rather than check nobody.
        self.settings.entry("tls-client-cert").or_insert(vec!["required".into()]);
        if external {
            let part = match self.take("ssl_cert_login_from") {
                Some(part) if part.starts_with("subject_alt") => {
                    self.take_if("ssl_cert_login_san_index", "0");
                    self.take("ssl_cert_login_san_type").unwrap_or("dns".into())
                }
                part => part.unwrap_or("distinguished_name".into()).replace('_', "-"),
            };
            keys.check("tls-login", &part.as_str().into()).context("ssl_cert_login_from")?;
            self.settings.insert("tls-login", vec![part]);
        }
        Ok(())
    }
}

/// A line's name and value. Only single quotes are quotes, and outside them `#` begins a comment.
fn split(line: &str) -> Result<(&str, &str)> {
    if let Some(("include", files)) = line.split_once([' ', '\t']) {
        return Ok(("include", files));
    }
    if line.starts_with(['[', '{', '%']) {
        bail!(
            "this is not rabbitmq.conf's format; Erlang terms (advanced.config) are not converted"
        );
    }
    let is_name =
        |name: &str| name.chars().all(|c| c.is_ascii_alphanumeric() || "._-\\".contains(c));
    let parts = line.split_once('=').map(|(name, value)| (name.trim(), value.trim()));
    let (name, value) =
        parts.filter(|(name, _)| is_name(name)).context("expected `name = value`")?;
    let quoted = value.strip_prefix('\'').and_then(|rest| rest.split_once('\''));
    let (value, rest) = quoted.unwrap_or((value.split('#').next().unwrap_or(value).trim(), ""));
    ensure!(rest.is_empty() || rest.trim().starts_with('#'), "text follows the closing quote");
    ensure!(!value.is_empty(), "{name} has no value");
    Ok((name, value))
}
