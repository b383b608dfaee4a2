//! Turning a `rabbitmq.conf` into leveret's configuration. Every line is used or reported.

mod conf_file;
mod translations;

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};

pub use self::conf_file::ConfFile;
use self::translations::{SIMPLE, address, member, same};
use super::schema::Schema;
use super::values;
use crate::base::text::harmless;
use crate::topology::UserDef;

pub struct Converted {
    pub toml: String,
    pub remarks: Vec<String>,
}

pub fn convert(conf: ConfFile) -> Result<Converted> {
    Converter { conf, schema: Schema::new(), settings: BTreeMap::new(), notes: Vec::new() }.run()
}

struct Converter {
    conf: ConfFile,
    schema: Schema,
    /// leveret's settings so far.
    settings: BTreeMap<&'static str, Vec<String>>,
    notes: Vec<&'static str>,
}

impl Converter {
    fn run(mut self) -> Result<Converted> {
        self.listeners();
        self.leave_out_unused_default_user();
        for (name, key, translate) in SIMPLE {
            self.convert_line(name, key, translate);
        }
        self.loopback_users()?;
        self.tls()?;
        self.cluster();
        // These say only what leveret does anyway.
        self.conf.take_if("definitions.import_backend", "local_filesystem");
        self.conf.take_if("log.console", "true");
        self.conf.take_if("log.file", "false");
        if self.settings.contains_key("default-user") && !self.settings.contains_key("default-pass")
        {
            self.notes
                .push("default-user needs a default-pass, as leveret will not fall back on guest");
        }

        let set = self.schema.iter().filter_map(|(key, _)| Some((key, self.settings.get(key)?)));
        let mut toml: String =
            set.map(|(key, values)| self.schema.assignment(key, values.clone()) + "\n").collect();
        let remarks =
            self.conf.remarks().chain(self.notes.iter().map(|note| format!("note: {note}")));
        let remarks: Vec<String> = remarks.map(|remark| harmless(&remark).into()).collect();
        for (index, remark) in remarks.iter().enumerate() {
            toml += &format!("{}# {remark}\n", if index == 0 { "\n" } else { "" });
        }
        Ok(Converted { toml, remarks })
    }

    /// Sets `key` from the line `name`, or records why it cannot.
    fn convert_line(
        &mut self,
        name: &str,
        key: &'static str,
        translate: impl FnOnce(&str) -> Result<String>,
    ) {
        let before = self.settings.get(key).cloned().unwrap_or_default();
        let Some(line) = self.conf.find(name) else { return };
        let outcome = translate(&line.value).and_then(|value| {
            ensure!(!line.value.contains("$("), "it names a variable; set the key {key} yourself");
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
                    line.leave_out("RabbitMQ makes no such user when it loads definitions");
                }
            }
        }
    }

    /// A user that RabbitMQ kept to loopback is kept to it here too.
    fn loopback_users(&mut self) -> Result<()> {
        let first = |key: &str| self.settings.get(key).map(|values| &*values[0]);
        let names_guest = first("default-user") == Some(UserDef::GUEST);
        // RabbitMQ's guest may long have had another password, or been deleted.
        let makes_known_guest = first("load-definitions").is_none()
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
        if names_guest {
            self.settings.entry("remote-guest").or_insert(vec!["false".into()]);
        }
        Ok(())
    }

    fn listeners(&mut self) {
        for (kind, key) in [("listeners.tcp", "listen"), ("listeners.ssl", "tls-listen")] {
            if self.conf.take_if(kind, "none") {
                self.settings.insert(key, vec!["off".into()]);
                continue;
            }
            for name in self.conf.names_under(&format!("{kind}.")) {
                self.convert_line(&name, key, address);
            }
        }
        if self.conf.find("prometheus.tcp.port").is_some()
            && self.conf.find("prometheus.tcp.ip").is_none()
        {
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
                names.each_ref().map(|it| self.conf.find(it).map(|it| it.value.clone()));
            let (ip, port) =
                (ip.as_deref().unwrap_or(usual_ip), given_port.as_deref().unwrap_or(port));
            for name in &names {
                self.convert_line(name, key, |_| address(&format!("{ip}:{port}")));
            }
        }
        if self.conf.take_if("prometheus.tcp.listener", "none") {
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
            self.conf.take_if("ssl_options.verify", "verify_none");
            self.conf.take_if("ssl_options.fail_if_no_peer_cert", "false");
            return Ok(());
        }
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
        }
        Ok(())
    }
}
