//! Which keys there are and which values they take, as derived from [`Config`].

use std::error::Error as _;
use std::ffi::OsString;

use anyhow::{Context, Result, bail, ensure};
use clap::error::ContextKind;
use clap::{Arg, ArgAction, Args, Command, FromArgMatches};

use super::keys::Config;

/// The keys, as clap sees them.
pub struct Schema(Command);

impl Schema {
    pub fn new() -> Self {
        Self(Config::augment_args(Command::new("").no_binary_name(true).disable_help_flag(true)))
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, &Arg)> {
        self.0.get_arguments().filter_map(|arg| Some((arg.get_long()?, arg)))
    }

    pub fn get(&self, key: &str) -> Result<&Arg> {
        self.iter().find(|(name, _)| *name == key).map(|(_, arg)| arg).with_context(|| {
            let error = self.0.clone().try_get_matches_from([format!("--{key}")]).err();
            match error.as_ref().and_then(|error| error.get(ContextKind::SuggestedArg)) {
                Some(near) => {
                    format!("unknown key `{key}`; did you mean `{}`?", &near.to_string()[2..])
                }
                None => format!("unknown key `{key}`; `leveret serve --help` lists them all"),
            }
        })
    }

    pub fn is_list(&self, key: &str) -> bool {
        self.get(key).is_ok_and(|arg| matches!(arg.get_action(), ArgAction::Append))
    }

    /// The line of a configuration file that sets this key.
    pub fn assignment(&self, key: &str, values: Vec<String>) -> String {
        let typed = |text: String| match text.parse() {
            Ok(plain @ (toml::Value::Integer(_) | toml::Value::Boolean(_)))
                if !matches!(
                    key,
                    "default-user" | "default-pass" | "default-vhost" | "event-exchange"
                ) && plain.to_string() == text =>
            {
                plain
            }
            _ => text.into(),
        };
        let mut values: Vec<_> = values.into_iter().map(typed).collect();
        let value = if self.is_list(key) { values.into() } else { values.swap_remove(0) };
        format!("{key} = {value}")
    }

    /// The configuration that these flags make.
    pub fn parse(self, flags: impl Iterator<Item = OsString>) -> Result<Config> {
        Ok(Config::from_arg_matches(&self.0.try_get_matches_from(flags)?)?)
    }

    /// Checks a value as its flag would.
    pub fn check(&self, key: &str, value: &OsString) -> Result<()> {
        ensure!(!value.is_empty(), "{key} cannot be empty");
        let Err(error) = self.0.clone().try_get_matches_from([flag(key, value)]) else {
            return Ok(());
        };
        let choices = self.get(key)?.get_possible_values();
        let choices: Vec<_> = choices.iter().map(|choice| choice.get_name()).collect();
        let cause = match error.source() {
            Some(cause) => cause.to_string(),
            None if choices.is_empty() => error.kind().to_string(),
            None => format!("write one of {}", choices.join(", ")),
        };
        bail!("{key} cannot be {value:?}: {cause}")
    }
}

pub fn flag(key: &str, value: &OsString) -> OsString {
    let mut flag = OsString::from(format!("--{key}="));
    flag.push(value);
    flag
}
