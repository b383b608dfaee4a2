//! The commands of `rabbitmqadmin`, in its first version, by which Testcontainers and start-up
//! scripts set a broker up. As that does, this logs in over HTTP.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result};
use clap::{Args, Parser, Subcommand, ValueEnum};
use serde_json::{Map, Value};

use super::parameters::document;
use crate::cli::input;
use crate::cli::manage::api::{Api, Credentials, Path};
use crate::cli::manage::arguments::name;
use crate::cli::manage::definitions;
use crate::cli::stdout::print;

const TIMEOUT: Duration = Duration::from_secs(120);
/// The fields whose values are not text.
const JSON_FIELDS: [&str; 8] = [
    "arguments",
    "definition",
    "value",
    "priority",
    "durable",
    "auto_delete",
    "internal",
    "tracing",
];

/// Declare and delete over the management API, as rabbitmqadmin 1 does
#[derive(Parser)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
    #[arg(long, short = 'H', default_value = "127.0.0.1", global = true)]
    host: String,
    #[arg(long, short = 'P', default_value_t = 15672, global = true)]
    port: u16,
    #[arg(long, default_value = "", global = true)]
    path_prefix: String,
    #[arg(long, short = 'V', value_parser = name, global = true)]
    vhost: Option<String>,
    #[arg(long, short, default_value = "guest", global = true)]
    username: String,
    #[arg(long, short, default_value = "guest", global = true)]
    password: String,
    #[arg(long, short, global = true)]
    quiet: bool,
}

#[derive(Subcommand)]
enum Command {
    /// Make something, or change it
    Declare(Thing),
    /// Delete something
    Delete(Thing),
    /// Add the definitions of a file
    Import { file: PathBuf },
    /// Write the definitions to a file
    Export { file: PathBuf },
}

#[derive(Args)]
struct Thing {
    kind: Kind,
    #[arg(value_name = "KEY=VALUE", value_parser = pair)]
    fields: Vec<(String, String)>,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
#[value(rename_all = "snake_case")]
enum Kind {
    Queue,
    Exchange,
    Binding,
    Vhost,
    VhostLimit,
    User,
    Permission,
    Policy,
    OperatorPolicy,
    Parameter,
}

fn pair(text: &str) -> Result<(String, String)> {
    text.split_once('=').map(|(key, value)| (key.into(), value.into())).context("write KEY=VALUE")
}

impl Kind {
    /// The path, in which `{field}` is filled in.
    fn template(self) -> &'static str {
        match self {
            Self::Queue => "queues/{vhost}/{name}",
            Self::Exchange => "exchanges/{vhost}/{name}",
            Self::Binding => "bindings/{vhost}/e/{source}/{destination_type}/{destination}",
            Self::Vhost => "vhosts/{name}",
            Self::VhostLimit => "vhost-limits/{vhost}/{name}",
            Self::User => "users/{name}",
            Self::Permission => "permissions/{vhost}/{user}",
            Self::Policy => "policies/{vhost}/{name}",
            Self::OperatorPolicy => "operator-policies/{vhost}/{name}",
            Self::Parameter => "parameters/{component}/{vhost}/{name}",
        }
    }
}

impl Thing {
    /// Its path, and the fields that are not part of that.
    fn request(&self, vhost: Option<&str>) -> Result<(Path, Map<String, Value>)> {
        let mut fields =
            BTreeMap::from_iter(self.fields.iter().map(|(key, value)| (&**key, &**value)));
        let mut parts = self.kind.template().split('/');
        let mut path = Path::new(parts.next().expect("there is always a first"));
        for part in parts {
            path = path.name(&match part.strip_prefix('{').and_then(|it| it.strip_suffix('}')) {
                None => part.into(),
                Some(key @ "destination_type") => {
                    fields.remove(key).unwrap_or("queue").chars().take(1).collect()
                }
                Some(key @ "vhost") => name(fields.remove(key).or(vhost).unwrap_or("/"))?,
                Some(key) => name(fields.remove(key).with_context(|| format!("give {key}=…"))?)?,
            });
        }
        let field = |(key, text): (&str, &str)| {
            let value = match text {
                "True" | "False" if JSON_FIELDS.contains(&key) => (text == "True").into(),
                _ if JSON_FIELDS.contains(&key) => document(text).context(key.to_owned())?,
                _ => text.into(),
            };
            Ok((key.into(), value))
        };
        Ok((path, fields.into_iter().map(field).collect::<Result<_>>()?))
    }

    fn label(&self) -> String {
        self.kind.to_possible_value().expect("none is hidden").get_name().into()
    }
}

pub(super) fn run(words: &[OsString]) -> Result<ExitCode> {
    let Arguments { command, host, port, path_prefix, vhost, username, password, quiet } =
        Arguments::parse_from(words);
    let (url, vhost) = (format!("http://{host}:{port}{path_prefix}"), vhost.as_deref());
    let api = Api::at(&url, None, TIMEOUT, || Ok(Credentials { user: username, password }))?;
    let said = match command {
        Command::Declare(thing) => {
            let (path, mut body) = thing.request(vhost)?;
            if matches!(thing.kind, Kind::Queue | Kind::Exchange) {
                body.entry("durable").or_insert(true.into());
            }
            if let Some(kind) = body.remove("queue_type") {
                body.insert("type".into(), kind);
            }
            match thing.kind {
                Kind::Binding => _ = api.post(path, body.into())?,
                _ => api.put(path, body.into())?,
            }
            format!("{} declared", thing.label())
        }
        Command::Delete(thing) => {
            let (path, body) = thing.request(vhost)?;
            let key = body.get("properties_key").and_then(Value::as_str).unwrap_or("~");
            api.delete(path.within((thing.kind == Kind::Binding).then_some(key)))?;
            format!("{} deleted", thing.label())
        }
        Command::Import { file } => {
            definitions::print_skipped(&definitions::import_text(
                &input::text(&file)?,
                &api,
                vhost,
            )?);
            format!("Uploaded definitions from \"{}\"", file.display())
        }
        Command::Export { file } => {
            let said = format!("Exported definitions to \"{}\"", file.display());
            definitions::export_to(Some(file), &api, vhost).map(|()| said)?
        }
    };
    if !quiet {
        print(|out| writeln!(out, "{said}"))?;
    }
    Ok(ExitCode::SUCCESS)
}
