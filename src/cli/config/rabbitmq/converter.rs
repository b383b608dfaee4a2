//! Turning a `rabbitmq.conf` into leveret's settings. Every line is used or reported.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use serde_json::{Map, Value};

use super::conf_file::ConfFile;
use super::translations::{AS_IT_IS, SIMPLE, address, member, same};
use crate::base::text::harmless;
use crate::cli::config::schema::Schema;
use crate::cli::config::values;
use crate::topology::UserDef;

/// A line of the image's own `conf.d`. RabbitMQ's image lets guest in from anywhere, so there a file
/// that names guest as its `default_user` expects that.
const ADMITS_NAMED_GUEST: &str = "leveret.admit_named_guest";

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    /// A file for the operator to review. What would open the broker is left for them to add.
    Printing,
    /// The operator has given these files to the broker, which does as they say.
    Running,
}

#[derive(Default)]
pub struct Converted {
    pub settings: BTreeMap<&'static str, Vec<String>>,
    pub remarks: Vec<String>,
    /// What guards access, and cannot be honoured.
    pub(super) missed_guards: Vec<String>,
}

impl Converted {
    pub fn toml(&self) -> String {
        let schema = Schema::new();
        let set = schema.iter().filter_map(|(key, _)| Some((key, self.settings.get(key)?)));
        let toml: String =
            set.map(|(key, values)| schema.assignment(key, values.clone()) + "\n").collect();
        let guards =
            self.missed_guards.iter().map(|it| format!("# GUARDS ACCESS, and is left out: {it}\n"));
        let comments: String =
            guards.chain(self.remarks.iter().map(|it| format!("# {it}\n"))).collect();
        if comments.is_empty() { toml } else { format!("{toml}\n{comments}") }
    }

    pub fn check_guards(&self) -> Result<()> {
        ensure!(
            self.missed_guards.is_empty(),
            "leveret cannot honour these settings, which guard access; remove each once you can do without it:\n  {}",
            self.missed_guards.join("\n  ")
        );
        Ok(())
    }
}

pub fn convert(conf: ConfFile, purpose: Purpose) -> Result<Converted> {
    Converter { conf, purpose, schema: Schema::new(), settings: BTreeMap::new(), notes: Vec::new() }
        .run()
}

struct Converter {
    conf: ConfFile,
    purpose: Purpose,
    schema: Schema,
    /// leveret's settings so far.
    settings: BTreeMap<&'static str, Vec<String>>,
    notes: Vec<&'static str>,
}

impl Converter {
    fn run(mut self) -> Result<Converted> {
        for (prefix, value) in AS_IT_IS {
            self.conf
                .names_under(prefix)
                .iter()
                .for_each(|name| _ = self.conf.take_if(name, value));
        }
        self.amqp_listeners();
        self.http_listeners();
        self.leave_out_unused_tls();
        self.leave_out_unused_default_user();
        for (name, key, translate) in SIMPLE {
            self.convert_line(name, key, translate);
        }
        for name in self.conf.names_under("management.cors.allow_origins.") {
            self.convert_line(&name, "cors-origins", same);
        }
        self.vhost_defaults("default_limits.vhosts.", "default-limits");
        self.vhost_defaults("default_policies.operator.", "default-policies");
        self.loopback_users()?;
        self.cluster();
        self.tls()?;
        if self.settings.contains_key("default-user") && !self.settings.contains_key("default-pass")
        {
            self.notes
                .push("default-user needs a default-pass, as leveret will not fall back on guest");
        }
        // The notes tell what to add to a file, and a running broker has other sources too.
        let notes = self.notes.iter().filter(|_| self.purpose == Purpose::Printing);
        let remarks = self.conf.remarks().chain(notes.map(|note| format!("note: {note}")));
        Ok(Converted {
            remarks: remarks.map(|it| harmless(&it).into()).collect(),
            missed_guards: self.conf.missed_guards().map(|it| harmless(&it).into()).collect(),
            settings: self.settings,
        })
    }

    /// Sets `key` from the line `name`, or records why it cannot.
    fn convert_line(
        &mut self,
        name: &str,
        key: &'static str,
        translate: impl FnOnce(&str) -> Result<String>,
    ) {
        let before = self.settings.get(key).cloned().unwrap_or_default();
        let is_expanded = self.purpose == Purpose::Running;
        let Some(line) = self.conf.find(name).filter(|it| !it.is_used()) else { return };
        let outcome = translate(&line.value).and_then(|value| {
            ensure!(
                is_expanded || !line.value.contains("$("),
                "it names a variable; set the key {key} yourself"
            );
            self.schema.check(key, &value.as_str().into())?;
            let is_new = !before.contains(&value);
            ensure!(
                !is_new || before.is_empty() || self.schema.is_list(key),
                "another line has set {key}"
            );
            Ok(is_new.then_some(value))
        });
        match outcome {
            Ok(value) => {
                line.mark_used();
                self.settings.entry(key).or_default().extend(value);
            }
            Err(error) => line.leave_out(&error.to_string()),
        }
    }

    /// RabbitMQ makes no user when it has definitions to load, so that login has never worked.
    fn leave_out_unused_default_user(&mut self) {
        let mut sources = SIMPLE.iter().filter(|(_, key, _)| *key == "load-definitions");
        if sources.any(|(name, ..)| self.conf.find(name).is_some()) {
            for name in ["default_user", "default_pass"] {
                if let Some(line) = self.conf.find(name) {
                    line.leave_out_as_moot("RabbitMQ makes no such user when it loads definitions");
                }
            }
        }
    }

    /// A user that RabbitMQ kept to loopback is kept to it here too.
    fn loopback_users(&mut self) -> Result<()> {
        let first = |key: &str| self.settings.get(key).map(|values| &*values[0]);
        let names_guest = first("default-user") == Some(UserDef::GUEST);
        // RabbitMQ's guest may long have had another password, or been deleted.
        let makes_known_guest = self.purpose == Purpose::Printing
            && first("load-definitions").is_none()
            && ["default-user", "default-pass"]
                .iter()
                .all(|key| first(key).is_none_or(|it| it == UserDef::GUEST));
        let mut opening = Vec::from_iter(
            self.conf
                .find("loopback_users")
                .filter(|it| it.value == "none")
                .map(|it| it.name.clone()),
        );
        for name in self.conf.names_under("loopback_users.") {
            let user = name["loopback_users.".len()..].replace(r"\.", ".");
            let line = self.conf.find(&name).expect("it is listed");
            let is_local = values::switch(&line.value).context(line.place.clone())?;
            match (user == UserDef::GUEST, is_local) {
                (true, true) => self.convert_line(&name, "remote-guest", |_| same("false")),
                (true, false) => opening.push(name),
                (false, true) => self.convert_line(&name, "loopback-users", |_| Ok(user)),
                (false, false) => line.mark_used(),
            }
        }
        for name in &opening {
            self.convert_line(name, "remote-guest", |_| {
                ensure!(
                    !makes_known_guest,
                    "it would open guest/guest to the network; change that password, then set remote-guest"
                );
                same("true")
            });
        }
        // Here, unlike in RabbitMQ, naming guest as the default user lets it in from elsewhere.
        if !self.conf.take_if(ADMITS_NAMED_GUEST, "true") && names_guest {
            self.settings.entry("remote-guest").or_insert(vec!["false".into()]);
        }
        Ok(())
    }

    fn cluster(&mut self) {
        let nodes = self.conf.names_under("cluster_formation.classic_config.nodes.");
        for name in &nodes {
            self.convert_line(name, "cluster", member);
        }
        if self.settings.get("cluster").is_some_and(|members| members.len() > 1) {
            for backend in ["classic_config", "rabbit_peer_discovery_classic_config"] {
                self.conf.take_if("cluster_formation.peer_discovery_backend", backend);
            }
            self.notes.push(
                "cluster needs a cluster-key-file, with the same secret of 32 bytes or more on every node",
            );
        } else {
            self.settings.remove("cluster");
            for name in &nodes {
                if let Some(line) = self.conf.find(name) {
                    line.leave_out("one host needs no cluster");
                }
            }
        }
    }

    fn amqp_listeners(&mut self) {
        for (kind, key) in [("listeners.tcp", "listen"), ("listeners.ssl", "tls-listen")] {
            if self.conf.take_if(kind, "none") {
                self.settings.insert(key, vec!["off".into()]);
                continue;
            }
            for name in self.conf.names_under(&format!("{kind}.")) {
                self.convert_line(&name, key, address);
            }
        }
        if !self.settings.contains_key("listen") {
            self.notes
                .push("AMQP stays on loopback; for other machines, set listen = \"0.0.0.0:5672\"");
        }
    }

    fn http_listeners(&mut self) {
        let metrics_ip = if self.purpose == Purpose::Running { "0.0.0.0" } else { "127.0.0.1" };
        let has_port = ["prometheus.tcp", "prometheus.ssl"].iter().any(|kind| {
            self.conf.find(&format!("{kind}.port")).is_some()
                && self.conf.find(&format!("{kind}.ip")).is_none()
        });
        if has_port {
            self.notes
                .push("the metrics need no login, so they stay on loopback unless you move them");
        }
        let is_tls = self.conf.take("management.listener.ssl").is_some_and(|it| it == "true");
        for (kind, key, usual_ip, port) in [
            ("management.tcp", "http", "0.0.0.0", "15672"),
            ("management.ssl", "https", "0.0.0.0", "15671"),
            ("management.listener", if is_tls { "https" } else { "http" }, "0.0.0.0", "15672"),
            ("prometheus.tcp", "metrics", metrics_ip, "15692"),
            ("prometheus.ssl", "metrics-tls", metrics_ip, "15691"),
        ] {
            let names = [format!("{kind}.ip"), format!("{kind}.port")];
            let [ip, given_port] =
                names.each_ref().map(|it| self.conf.find(it).map(|it| it.value.clone()));
            let (ip, port) =
                (ip.as_deref().unwrap_or(usual_ip), given_port.as_deref().unwrap_or(port));
            for name in &names {
                self.convert_line(name, key, |_| address(&format!("{ip}:{port}")));
            }
        }
        if is_tls {
            self.settings.entry("https").or_insert(vec!["0.0.0.0:15672".into()]);
        }
        // Unless told otherwise, Erlang requires the certificate that it verifies.
        for options in ["management.ssl", "management.listener.ssl_opts", "prometheus.ssl"] {
            if self.conf.take_if(&format!("{options}.fail_if_no_peer_cert"), "false")
                && let Some(line) = self.conf.find(&format!("{options}.verify"))
            {
                line.leave_out_as_moot("a client without a certificate was let in anyway");
            }
        }
        if self.conf.take_if("prometheus.tcp.listener", "none") {
            self.settings.insert("metrics", vec!["off".into()]);
        }
        // With only a TLS port given, RabbitMQ opens no plain one.
        for (encrypted, plain) in [("https", "http"), ("metrics-tls", "metrics")] {
            if self.settings.contains_key(encrypted) {
                self.settings.entry(plain).or_insert(vec!["off".into()]);
            }
        }
        match self.settings.get("http") {
            // By default the metrics would go with the plain API.
            Some(http) if http[0] == "off" => {
                self.settings.entry("metrics").or_insert(vec!["127.0.0.1:15692".into()]);
            }
            Some(_) => {}
            None => self.notes.push(
                "the API stays on loopback; for other machines, set http = \"0.0.0.0:15672\"",
            ),
        }
    }

    /// RabbitMQ passes over the certificate of a listener that it does not have.
    fn leave_out_unused_tls(&mut self) {
        for (key, prefix) in [
            ("tls-listen", "ssl_options."),
            ("tls-listen", "ssl_cert_login_"),
            ("https", "management.ssl."),
            ("https", "management.listener.ssl_opts."),
            ("metrics-tls", "prometheus.ssl."),
        ] {
            if self.settings.get(key).is_none_or(|values| values.iter().all(|it| it == "off")) {
                for name in self.conf.names_under(prefix) {
                    let line = self.conf.find(&name).expect("it is listed");
                    line.leave_out_as_moot("there is no such TLS listener");
                }
            }
        }
    }

    /// Gathers the lines `PREFIX.ID.FIELD` into one JSON object for each `ID`.
    fn vhost_defaults(&mut self, prefix: &str, key: &'static str) {
        let mut entries: Vec<(String, Vec<String>, Map<String, Value>)> = Vec::new();
        for name in self.conf.names_under(prefix) {
            let Some((id, field)) = name[prefix.len()..].split_once('.') else { continue };
            // These are about mirrors and RabbitMQ's files.
            if field.starts_with("classic_queues.") {
                continue;
            }
            let text = self.conf.find(&name).expect("it is listed").value.clone();
            let duration = || Some(humantime::parse_duration(&text).ok()?.as_millis() as i64);
            let bytes = || Some(text.parse::<bytesize::ByteSize>().ok()?.as_u64() as i64);
            let (field, number) = match field {
                "pattern" | "vhost_pattern" => ("vhosts", None),
                "queue_pattern" => ("queues", None),
                "expires" | "message_ttl" => (field, text.parse().ok().or_else(duration)),
                _ => (field, text.parse().ok().or_else(bytes)),
            };
            let index = entries.iter().position(|it| it.0 == id).unwrap_or_else(|| {
                let name = (key == "default-policies").then(|| ("name".into(), id.into()));
                entries.push((id.into(), Vec::new(), name.into_iter().collect()));
                entries.len() - 1
            });
            let (_, names, object) = &mut entries[index];
            object.insert(field.replace('_', "-"), number.map_or(text.into(), Value::from));
            names.push(name);
        }
        for (_, names, object) in entries {
            let json = Value::from(object).to_string();
            names.iter().for_each(|name| self.convert_line(name, key, |_| same(&json)));
        }
    }

    fn tls(&mut self) -> Result<()> {
        let versions = self.conf.names_under("ssl_options.versions.");
        let has_old = versions.iter().any(|name| self.conf.take_if(name, "tlsv1.2"));
        for name in &versions {
            if self.conf.take_if(name, "tlsv1.3") && !has_old {
                self.settings.insert("tls-min-version", vec!["1.3".into()]);
            } else if let Some(line) = self.conf.find(name) {
                line.leave_out_if_unused("only TLS 1.2 and 1.3 are built in");
            }
        }

        let mechanisms = self.conf.names_under("auth_mechanisms.");
        let [plain, amqplain, external] = ["PLAIN", "AMQPLAIN", "EXTERNAL"].map(|known| {
            mechanisms.iter().filter(|name| self.conf.take_if(name, known)).count() > 0
        });
        if !mechanisms.is_empty() && !plain && !amqplain {
            self.settings.insert("tls-login-only", vec!["true".into()]);
        }

        if !self.conf.take_if("ssl_options.verify", "verify_peer") {
            self.conf.take_if("ssl_options.fail_if_no_peer_cert", "false");
            self.leave_out_certificate_login();
            return Ok(());
        }
        self.convert_line("ssl_options.depth", "tls-client-depth", same);
        self.convert_line("ssl_options.cacertfile", "tls-client-ca", same);
        self.convert_line("ssl_options.fail_if_no_peer_cert", "tls-client-cert", |is_required| {
            same(if values::switch(is_required)? { "required" } else { "optional" })
        });
        // With this key set and no authority, the broker refuses to start rather than check nobody.
        self.settings.entry("tls-client-cert").or_insert(vec!["required".into()]);
        if external {
            let part = match self.conf.take("ssl_cert_login_from") {
                Some(part) if part.starts_with("subject_alt") => {
                    self.conf.take_if("ssl_cert_login_san_index", "0");
                    self.conf.take("ssl_cert_login_san_type").unwrap_or("dns".into())
                }
                part => part.unwrap_or("distinguished_name".into()).replace('_', "-"),
            };
            self.schema.check("tls-login", &part.as_str().into()).context("ssl_cert_login_from")?;
            self.settings.insert("tls-login", vec![part]);
        } else {
            self.leave_out_certificate_login();
        }
        Ok(())
    }

    fn leave_out_certificate_login(&mut self) {
        for name in self.conf.names_under("ssl_cert_login_") {
            let line = self.conf.find(&name).expect("it is listed");
            line.leave_out_as_moot("a certificate logs in only with verify_peer and EXTERNAL");
        }
    }
}
