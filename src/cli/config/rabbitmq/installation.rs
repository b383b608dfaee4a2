//! RabbitMQ's files and variables, found where RabbitMQ looks for them.

use std::collections::BTreeMap;
use std::fs;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use super::conf_file::ConfFile;
use super::converter::{Converted, Purpose, convert};
use super::{classic, peers, plugins};
use crate::base::text::harmless;
use crate::cli::config::{Config, cluster};
use crate::cli::input;

pub const USUAL_DIR: &str = "/etc/rabbitmq";
const ERLANG_ARGUMENTS: [&str; 2] = ["SERVER_ADDITIONAL_ERL_ARGS", "SERVER_START_ARGS"];
/// Only RabbitMQ's old images read these, after `RABBITMQ_SSL_` or `RABBITMQ_MANAGEMENT_SSL_`. Its
/// newer ones refuse them too.
const RETIRED_TLS: [&str; 6] =
    ["CACERTFILE", "CERTFILE", "DEPTH", "FAIL_IF_NO_PEER_CERT", "KEYFILE", "VERIFY"];

/// A variable's name, with the key that it sets and the values.
type Assignment = (String, &'static str, Vec<String>);

pub struct Installation {
    /// Without it no file is read.
    dir: Option<PathBuf>,
    /// The assignments of `rabbitmq-env.conf`, without `RABBITMQ_`.
    env_conf: BTreeMap<String, String>,
}

/// The folder that has been set aside for RabbitMQ's data, if there is one.
pub fn volume() -> Option<PathBuf> {
    let mounts = fs::read_to_string("/proc/self/mountinfo").unwrap_or_default();
    let is_mounted = |path: &&str| mounts.lines().any(|line| line.split(' ').nth(4) == Some(path));
    let mounted = ["/var/lib/rabbitmq/mnesia", "/var/lib/rabbitmq"].into_iter().find(is_mounted);
    input::variable("RABBITMQ_MNESIA_BASE").or(mounted.map(Into::into)).map(Into::into)
}

/// The `.conf` files of a folder, in the order of their names.
fn conf_files(folder: &Path) -> Result<Vec<PathBuf>> {
    if !folder.is_dir() {
        return Ok(Vec::from_iter(folder.exists().then(|| folder.into())));
    }
    let list = || {
        fs::read_dir(folder)?.map(|entry| Ok(entry?.path())).collect::<std::io::Result<Vec<_>>>()
    };
    let mut files = list().with_context(|| format!("cannot read {}", folder.display()))?;
    files.retain(|it| it.extension().is_some_and(|it| it == "conf") && !it.is_dir());
    files.sort();
    Ok(files)
}

impl Installation {
    pub fn new(dir: Option<PathBuf>) -> Result<Self> {
        let mut this = Self { dir, env_conf: BTreeMap::new() };
        if let Some(file) =
            this.path("CONF_ENV_FILE", "rabbitmq-env.conf").filter(|it| it.is_file())
        {
            for line in input::text(&file)?.split(['\r', '\n']) {
                let line =
                    line.trim().trim_start_matches("export ").trim_start_matches("RABBITMQ_");
                let Some((name, value)) = line.split_once('=') else { continue };
                let quoted =
                    ['"', '\''].iter().find_map(|it| value.strip_prefix(*it)?.rsplit_once(*it));
                let value =
                    quoted.map_or(value.split(" #").next().unwrap_or(value).trim(), |it| it.0);
                this.env_conf.insert(name.into(), value.into());
            }
        }
        Ok(this)
    }

    /// `name` is without `RABBITMQ_`.
    pub fn variable(&self, name: &str) -> Option<String> {
        input::variable(&format!("RABBITMQ_{name}"))
            .or_else(|| self.env_conf.get(name).filter(|it| !it.is_empty()).cloned())
    }

    fn path(&self, variable: &str, usual_name: &str) -> Option<PathBuf> {
        let usual = self.dir.as_ref()?.join(usual_name);
        Some(self.variable(variable).map_or(usual, Into::into))
    }

    /// On a machine that has no folder of RabbitMQ's, it is kept with the data.
    pub fn plugins_file(&self, config: &Config) -> Result<PathBuf> {
        let usual = self.path("ENABLED_PLUGINS_FILE", "enabled_plugins");
        let usable = usual.filter(|file| file.parent().is_some_and(Path::exists));
        usable.map_or_else(|| Ok(config.data_dir()?.join("enabled_plugins")), Ok)
    }

    /// Those that exist, in the order in which they override each other.
    pub fn files(&self) -> Result<Vec<PathBuf>> {
        let Some(named) = self.path("CONFIG_FILE", "rabbitmq") else { return Ok(Vec::new()) };
        // A folder counts, so that it is reported: Docker makes one for a file that it cannot find.
        let mut choices =
            [named.with_added_extension("config"), named.with_added_extension("conf")].to_vec();
        choices.extend(named.extension().map(|_| named.clone()));
        let main = choices.into_iter().find(|it| it.exists());
        ensure!(
            main.is_some() || self.variable("CONFIG_FILE").is_none(),
            "RABBITMQ_CONFIG_FILE names {}, which does not exist",
            named.display()
        );
        let more = self.path("CONFIG_FILES", "conf.d").expect("there is a folder");
        let more = conf_files(if more.ends_with("*.conf") {
            more.parent().unwrap_or(&more)
        } else {
            &more
        })?;
        let advanced =
            self.path("ADVANCED_CONFIG_FILE", "advanced.config").filter(|it| it.exists());
        let (classic, main): (Vec<_>, Vec<_>) =
            main.into_iter().partition(|it| it.extension().is_some_and(|it| it == "config"));
        Ok(main.into_iter().chain(more).chain(classic).chain(advanced).collect())
    }

    /// What the files come to. Fails if something in them that guards access or makes a cluster
    /// cannot be honoured.
    pub(in crate::cli::config) fn convert(&self, config: &Config) -> Result<Converted> {
        if self.dir.is_none() {
            return Ok(Converted::default());
        }
        let mut conf = ConfFile::default();
        for name in ERLANG_ARGUMENTS {
            let (text, place) =
                (self.variable(name).unwrap_or_default(), format!("RABBITMQ_{name}"));
            conf.add_groups(&place, classic::of_arguments(&text).context(place.clone())?);
        }
        for file in self.files()? {
            conf.read(&file.display().to_string(), &input::text(&file)?)?;
        }
        conf.expand_variables()?;
        let finder_of_peers = peers::line_that_finds(&conf);
        let mut converted = convert(conf, Purpose::Running)?;
        let is_alone = config.cluster.is_empty() && !converted.settings.contains_key("cluster");
        if let Some(line) = finder_of_peers.filter(|_| is_alone) {
            bail!(
                "{}: leveret cannot find other nodes that way, and each would keep queues of its own; list them in the setting cluster (LEVERET_CLUSTER), or remove this line to run alone",
                harmless(&line)
            );
        }
        self.apply_plugins(&mut converted, config)?;
        let of_tls = RETIRED_TLS
            .map(|it| [format!("RABBITMQ_SSL_{it}"), format!("RABBITMQ_MANAGEMENT_SSL_{it}")]);
        let retired = of_tls.into_iter().flatten().chain(["RABBITMQ_DEFAULT_USER_FILE".into()]);
        for name in retired.filter(|name| input::variable(name).is_some()) {
            converted.missed_guards.push(format!("{name}: put this setting into rabbitmq.conf"));
        }
        converted.remarks.extend(old_data().map(|folder| {
            format!(
                "{folder:?} holds RabbitMQ's data, which leveret cannot read and leaves as it is"
            )
        }));
        converted.check_guards().map(|()| converted)
    }

    /// Two plugins decide whether their ports are open, and one whether there are events. The rest are built in, or missing.
    fn apply_plugins(&self, converted: &mut Converted, config: &Config) -> Result<()> {
        let file = self.plugins_file(config)?;
        let (enabled, settings) = (plugins::read(&file)?, &mut converted.settings);
        if !enabled.iter().any(|it| it.ends_with("_management")) {
            settings.extend(["http", "https"].map(|key| (key, vec!["off".into()])));
            let (plugin, file) = (plugins::MANAGEMENT, file.display());
            converted
                .remarks
                .push(format!("the API and the console are off, as {file} lacks {plugin}"));
        }
        if file.exists() && !enabled.contains(plugins::PROMETHEUS) {
            let [plain, encrypted] = ["metrics", "metrics-tls"].map(|key| settings.remove(key));
            if plain.or(encrypted).is_some_and(|it| it != ["off"]) {
                let (plugin, file) = (plugins::PROMETHEUS, file.display());
                converted
                    .remarks
                    .push(format!("the metrics stay on loopback, as {file} lacks {plugin}"));
            }
        }
        let is_on = |key| settings.get(key).is_some_and(|it| *it != ["off"]);
        if !["tls-listen", "https", "metrics-tls"].into_iter().any(is_on) {
            settings.retain(|key, _| !["tls-cert", "tls-key"].contains(key));
        }
        if enabled.contains(plugins::PROMETHEUS) && config.metrics.is_none() {
            settings.entry("metrics").or_insert(vec!["0.0.0.0:15692".into()]);
        }
        if enabled.contains(plugins::EVENT_EXCHANGE) {
            let named =
                config.default_vhost.as_ref().or_else(|| settings.get("default-vhost")?.first());
            let vhost = named.map_or("/".into(), Clone::clone);
            settings.entry("event-exchange").or_insert(vec![vhost]);
        } else {
            settings.remove("event-exchange");
        }
        for plugin in enabled.iter().filter(|it| !plugins::BUILT_IN.contains(&it.as_str())) {
            let remark = format!(
                "the plugin {} ({}): leveret does not have it",
                harmless(plugin),
                file.display()
            );
            match plugin.as_str() {
                plugins::TRUST_STORE => converted.missed_guards.push(remark),
                _ => converted.remarks.push(format!("left out {remark}")),
            }
        }
        Ok(())
    }

    /// What `RABBITMQ_NODENAME`, `RABBITMQ_NODE_PORT` and `RABBITMQ_NODE_IP_ADDRESS` set.
    pub(in crate::cli::config) fn variables(&self, config: &Config) -> Result<Vec<Assignment>> {
        let mut assignments = Vec::new();
        if let Some(name) = self.variable("NODENAME") {
            for (key, part) in ["node-prefix", "node"].into_iter().zip(name.splitn(2, '@')) {
                let part = cluster::node_name(part).context("RABBITMQ_NODENAME")?;
                assignments.push(("RABBITMQ_NODENAME".into(), key, vec![part]));
            }
        }
        let port = self.variable("NODE_PORT").map(|it| it.trim().parse::<u16>());
        let port = port.transpose().context("RABBITMQ_NODE_PORT is not a port")?;
        let ip = self
            .variable("NODE_IP_ADDRESS")
            .filter(|it| it != "auto")
            .map(|it| it.trim().parse::<IpAddr>());
        let ip = ip.transpose().context("RABBITMQ_NODE_IP_ADDRESS is not an IP address")?;
        let before =
            config.listen.first().map_or(Some((Ipv4Addr::LOCALHOST, 5672).into()), |it| it.0);
        if let Some(before) = before.filter(|_| port.is_some() || ip.is_some()) {
            let address = SocketAddr::new(ip.unwrap_or(before.ip()), port.unwrap_or(before.port()));
            let name =
                if port.is_some() { "RABBITMQ_NODE_PORT" } else { "RABBITMQ_NODE_IP_ADDRESS" };
            assignments.push((name.into(), "listen", vec![address.to_string()]));
        }
        Ok(assignments)
    }
}

/// A folder in the volume that is named after a node.
fn old_data() -> Option<PathBuf> {
    let volume = volume()?;
    let entries =
        [volume.join("mnesia"), volume].into_iter().flat_map(fs::read_dir).flatten().flatten();
    entries
        .filter(|it| it.file_name().as_encoded_bytes().contains(&b'@'))
        .map(|it| it.path())
        .find(|it| it.is_dir())
}
