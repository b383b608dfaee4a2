//! Where each setting's text comes from: a flag, else the environment, else RabbitMQ's files,
//! else the file.

use std::any::TypeId;
use std::collections::btree_map::{BTreeMap, Entry};
use std::ffi::OsString;
use std::fmt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::parser::ValueSource;
use clap::{Arg, ArgMatches, Args, Command, FromArgMatches, value_parser};
use toml::de::{DeTable, DeValue};

use super::keys::Config;
use super::rabbitmq::{self, Installation};
use super::schema::{Schema, flag};
use crate::cli::input;

const FILE_FLAG: &str = "config";
const RABBITMQ_DIR: &str = "rabbitmq-dir";
const PREFIX: &str = "LEVERET_";
/// RabbitMQ's container image has these keys, under its own prefix.
const RABBITMQ_KEYS: [&str; 4] =
    ["default-user", "default-pass", "default-pass-file", "default-vhost"];

pub enum Source {
    Flag,
    Variable(String),
    Line(usize),
    RabbitMqFiles,
    /// The name by which the program was called.
    Command,
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Flag => write!(f, "a flag"),
            Self::Variable(name) => write!(f, "{name}"),
            Self::Line(line) => write!(f, "line {line}"),
            Self::RabbitMqFiles => write!(f, "RabbitMQ's files"),
            Self::Command => write!(f, "the command"),
        }
    }
}

/// A key's values as text, each of which has been checked.
pub struct Setting {
    pub values: Vec<OsString>,
    pub source: Source,
}

/// The settings that have been given, by key.
#[derive(Default)]
pub struct Layers {
    file: Option<PathBuf>,
    given: BTreeMap<String, Setting>,
    /// What was found while gathering, and does not stop a start.
    warnings: Vec<String>,
}

fn variable(prefix: &str, key: &str) -> String {
    prefix.to_owned() + &key.to_ascii_uppercase().replace('-', "_")
}

/// The name and the key of each variable that configures a broker.
pub fn variables() -> Vec<(String, String)> {
    let schema = Schema::new();
    let own = schema.iter().map(|(key, _)| key).chain([FILE_FLAG]).map(|key| (PREFIX, key));
    let all = own.chain(RABBITMQ_KEYS.map(|key| ("RABBITMQ_", key)));
    all.map(|(prefix, key)| (variable(prefix, key), key.into())).collect()
}

/// A warning for each variable that looks like a typo. Other unknown ones are ignored in silence,
/// as Kubernetes, for one, sets several for a service named leveret.
fn misspelt_variables() -> Vec<String> {
    let known = variables();
    let names = std::env::vars_os().filter_map(|(name, _)| name.into_string().ok());
    let unknown = names.filter(|name| known.iter().all(|(known, _)| known != name));
    let warning = |name: String| {
        let own = name.strip_prefix(PREFIX)?;
        let is_near = |it: &str| strsim::damerau_levenshtein(own, it) <= 1 + own.len() / 8;
        let (near, _) =
            known.iter().find(|(it, _)| it.strip_prefix(PREFIX).is_some_and(is_near))?;
        Some(format!("the variable {name} is unknown and ignored; did you mean {near}?"))
    };
    unknown.filter_map(warning).collect()
}

impl Layers {
    pub fn of_file(file: Option<PathBuf>) -> Self {
        Self { file, ..Self::default() }
    }

    /// For RabbitMQ's commands, which find a package's file and RabbitMQ's folder unasked.
    pub fn of_rabbitmq_command() -> Result<Self> {
        let is_told =
            ["LEVERET_CONFIG", "LEVERET_DATA_DIR"].iter().any(|it| input::variable(it).is_some());
        let packaged =
            Some(PathBuf::from("/etc/leveret/leveret.toml")).filter(|it| !is_told && it.exists());
        let mut layers = Self::of_file(packaged).gather_own()?;
        let usual = Setting { values: vec![rabbitmq::USUAL_DIR.into()], source: Source::Command };
        layers.given.entry(RABBITMQ_DIR.into()).or_insert(usual);
        Ok(layers)
    }

    pub fn gather(self) -> Result<Self> {
        self.gather_own()?.gather_rabbitmq()
    }

    /// Adds the settings of RabbitMQ's files and variables. They replace only those of the file.
    pub fn gather_rabbitmq(mut self) -> Result<Self> {
        self.warnings = misspelt_variables();
        let config = self.parse()?;
        let installation = Installation::new(config.rabbitmq_dir.clone())?;
        let converted = installation.convert(&config)?;
        self.warnings.extend(converted.remarks);
        let of_files = converted.settings.into_iter().map(|it| (it, Source::RabbitMqFiles));
        let of_variables = installation.variables(&config)?.into_iter();
        let of_variables =
            of_variables.map(|(name, key, values)| ((key, values), Source::Variable(name)));
        for ((key, values), source) in of_files.chain(of_variables) {
            if self.given.get(key).is_none_or(|it| matches!(it.source, Source::Line(_))) {
                let values = values.into_iter().map(Into::into).collect();
                self.given.insert(key.into(), Setting { values, source });
            }
        }
        Ok(self)
    }

    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }

    /// Adds the settings of the environment, and then of the file, for keys that are not set yet.
    pub fn gather_own(mut self) -> Result<Self> {
        let schema = Schema::new();
        for (name, key) in variables() {
            // Compose and its like pass on a variable that is not set as an empty one.
            let Some(value) = std::env::var_os(&name).filter(|it| !it.is_empty()) else { continue };
            if key == FILE_FLAG {
                self.file.get_or_insert(value.into());
            } else if let Entry::Vacant(entry) = self.given.entry(key) {
                schema.check(entry.key(), &value).context(name.clone())?;
                entry.insert(Setting { values: vec![value], source: Source::Variable(name) });
            }
        }
        if let Some(path) = &self.file {
            let text = input::text(path)?;
            let folder = path.parent().unwrap_or(Path::new(""));
            let mut file =
                FileReader { schema: &schema, text: &text, folder, layer: Self::default() };
            file.read().map_err(|error| anyhow!("{}, {error:#}", path.display()))?;
            file.layer.given.append(&mut self.given);
            self.given = file.layer.given;
        }
        Ok(self)
    }

    pub fn settings(&self) -> &BTreeMap<String, Setting> {
        &self.given
    }

    pub fn parse(&self) -> Result<Config> {
        let given = self.given.iter();
        let flags = given.flat_map(|(key, setting)| setting.values.iter().map(|it| flag(key, it)));
        Schema::new().parse(flags)
    }
}

/// Reads a configuration file into a layer of its own.
struct FileReader<'a> {
    schema: &'a Schema,
    text: &'a str,
    folder: &'a Path,
    layer: Layers,
}

impl FileReader<'_> {
    fn line_at(&self, offset: usize) -> usize {
        1 + self.text.bytes().take(offset).filter(|&byte| byte == b'\n').count()
    }

    fn read(&mut self) -> Result<()> {
        // The parser's own report quotes the line, which may hold a password.
        let table = DeTable::parse(self.text).map_err(|error| {
            let line = self.line_at(error.span().map_or(0, |span| span.start));
            let has_nbsp = self.text.lines().nth(line - 1).is_some_and(|it| it.contains('\u{a0}'));
            let hint = if has_nbsp { "; the line has a no-break space" } else { "" };
            anyhow!("line {line}: this is not TOML: {}{hint}", error.message())
        })?;
        self.read_table("", table.get_ref())
    }

    /// `cert` in the table `tls` is `tls-cert`, and so is `tls_cert`.
    fn read_table(&mut self, prefix: &str, table: &DeTable) -> Result<()> {
        let mut entries: Vec<_> = table.iter().collect();
        entries.sort_by_key(|(name, _)| name.span().start);
        for (name, value) in entries {
            let key = prefix.to_owned() + &name.get_ref().to_lowercase().replace(['_', '.'], "-");
            match value.get_ref() {
                DeValue::Table(table) => self.read_table(&(key + "-"), table)?,
                value => {
                    let line = self.line_at(name.span().start);
                    self.read_key(key, value, line).with_context(|| format!("line {line}"))?;
                }
            }
        }
        Ok(())
    }

    fn read_key(&mut self, key: String, value: &DeValue, line: usize) -> Result<()> {
        let is_path =
            self.schema.get(&key)?.get_value_parser().type_id() == TypeId::of::<PathBuf>();
        let items = match value {
            DeValue::Array(items) if self.schema.is_list(&key) => {
                items.iter().map(|item| item.get_ref()).collect()
            }
            one => vec![one],
        };
        let mut values = Vec::new();
        for item in items {
            let text: OsString = match item {
                DeValue::String(text) => text.as_ref().into(),
                // TOML reads 1_000 and +5 as other digits than were typed.
                _ if key == "default-pass" => bail!("put the password in quotes"),
                DeValue::Integer(number) if number.radix() == 10 => number.as_str().into(),
                DeValue::Float(number) => number.as_str().into(),
                DeValue::Boolean(switch) => switch.to_string().into(),
                other => bail!("{key} cannot be this {}", other.type_str()),
            };
            self.schema.check(&key, &text)?;
            values.push(if is_path { self.folder.join(text).into() } else { text });
        }
        if values.is_empty() {
            // No value would mean the default.
            ensure!(key.ends_with("listen") || key == "loopback-users", "{key} cannot be empty");
            values.push("off".into());
        }
        if let Some(Setting { source: first, .. }) =
            self.layer.given.insert(key.clone(), Setting { values, source: Source::Line(line) })
        {
            bail!("{key} is also set on {first}");
        }
        Ok(())
    }
}

impl FromArgMatches for Layers {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let mut layers = Self::default();
        layers.update_from_arg_matches(matches)?;
        Ok(layers)
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        self.file = matches.get_one(FILE_FLAG).cloned();
        for (key, arg) in Schema::new().iter() {
            let id = arg.get_id().as_str();
            if matches.value_source(id) == Some(ValueSource::CommandLine) {
                let values = matches.get_raw(id).into_iter().flatten().map(Into::into).collect();
                self.given.insert(key.into(), Setting { values, source: Source::Flag });
            }
        }
        Ok(())
    }
}

impl Args for Layers {
    fn augment_args(command: Command) -> Command {
        let file = Arg::new(FILE_FLAG).long(FILE_FLAG).short('c').value_name("FILE");
        let help = "A TOML file whose keys are these flags' names. Each is also a variable, such as \
                    LEVERET_DATA_DIR. A flag overrides a variable, which overrides the file";
        Config::augment_args(command.arg(file.value_parser(value_parser!(PathBuf)).help(help)))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}
