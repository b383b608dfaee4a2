//! What makes a PerfTest command line work, and lets flags override a workload file.

use std::ffi::OsString;

use anyhow::Result;
use clap::parser::ValueSource;
use clap::{ArgMatches, Args, Command, FromArgMatches};
use serde_json::{Map, Value};

use crate::load::Workload;

/// PerfTest's short flags of several letters, which clap would read as several flags.
const SPELLINGS: [(&str, &str); 16] = [
    ("-ad", "--auto-delete"),
    ("-ca", "--consumer-args"),
    ("-ct", "--patience"),
    ("--confirm-timeout", "--patience"),
    ("-mp", "--message-properties"),
    ("-na", "--nack"),
    ("-pi", "--polling-interval"),
    ("-po", "--polling"),
    ("-qa", "--queue-args"),
    ("-qp", "--queue-pattern"),
    ("-qpf", "--queue-pattern-from"),
    ("-qpt", "--queue-pattern-to"),
    ("-qq", "--quorum-queue"),
    ("-re", "--requeue"),
    ("-sb", "--skip-binding-queues"),
    ("-sq", "--stream-queue"),
];

/// Puts the arguments of `leveret perf` in clap's spelling, and leaves any others alone.
pub fn respell(arguments: impl Iterator<Item = OsString>) -> Vec<OsString> {
    let mut arguments: Vec<_> = arguments.collect();
    if arguments.get(1).is_none_or(|command| command != "perf") {
        return arguments;
    }
    let mut at = 2;
    while let Some(argument) = arguments.get_mut(at) {
        if let Some((_, long)) = SPELLINGS.iter().find(|(short, _)| argument == short) {
            *argument = long.into();
        } else if let Some(unknown) = argument.to_str().filter(|text| is_long_short(text)) {
            // So that `-vr` is refused by name, and `-sco` is not taken for a size.
            *argument = format!("-{unknown}").into();
        }
        let is = |names: &[&str]| names.iter().any(|name| arguments[at] == *name);
        // PerfTest writes -1 for "off" and "for ever".
        let is_off = arguments.get(at + 1).is_some_and(|value| value == "-1");
        if is_off && is(&["-c", "--confirm", "-r", "--rate", "-R", "--consumer-rate"]) {
            arguments.drain(at..at + 2);
            continue;
        }
        if is_off && is(&["--patience"]) {
            arguments[at + 1] = "1e9".into();
        }
        at += 1;
    }
    arguments
}

fn is_long_short(text: &str) -> bool {
    let letters = text.strip_prefix('-').unwrap_or_default();
    letters.len() > 1 && letters.bytes().all(|letter| letter.is_ascii_lowercase())
}

/// The workload's flags that the command line gave.
pub struct Overrides(Map<String, Value>);

impl Overrides {
    pub fn apply(&self, workload: &Workload) -> Result<Workload> {
        const NEUTRAL: [&str; 6] = ["id", "description", "time", "warmup", "interval", "patience"];
        let (mut keys, mut changes) = (keys_of(workload), Vec::new());
        for (key, value) in &self.0 {
            let is_changed = keys.insert(key.clone(), value.clone()).as_ref() != Some(value);
            if is_changed && !NEUTRAL.contains(&key.as_str()) {
                changes.push(format!("{key} = {value}"));
            }
        }
        let mut changed: Workload = serde_json::from_value(keys.into())?;
        // The file's description may no longer be true.
        if let Some(text) = &workload.description
            && changed.description == workload.description
            && !changes.is_empty()
        {
            changed.description = Some(format!("{text} Changed here: {}.", changes.join(", ")));
        }
        Ok(changed)
    }
}

fn keys_of(workload: &Workload) -> Map<String, Value> {
    match serde_json::to_value(workload) {
        Ok(Value::Object(keys)) => keys,
        _ => unreachable!("a workload is a struct of plain data"),
    }
}

impl FromArgMatches for Overrides {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let mut keys = keys_of(&Workload::from_arg_matches(matches)?);
        keys.retain(|key, _| {
            matches.value_source(&key.replace('-', "_")) == Some(ValueSource::CommandLine)
        });
        // JSON has no NaN or infinity, and would turn them into "not given".
        match keys.iter().find(|(_, value)| value.is_null()) {
            None => Ok(Self(keys)),
            Some((key, _)) => Err(clap::Error::raw(
                clap::error::ErrorKind::InvalidValue,
                format!("--{key} must be a finite number\n"),
            )),
        }
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|given| self.0.extend(given.0))
    }
}

impl Args for Overrides {
    fn augment_args(command: Command) -> Command {
        Workload::augment_args(command)
    }

    fn augment_args_for_update(command: Command) -> Command {
        Workload::augment_args_for_update(command)
    }
}
