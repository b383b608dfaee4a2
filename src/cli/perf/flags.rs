//! What makes a PerfTest command line work, and lets flags override a workload file.

use std::ffi::OsString;
use std::num::NonZeroU16;

use anyhow::Result;
use clap::parser::ValueSource;
use clap::{ArgMatches, Args, Command, FromArgMatches};
use serde_json::{Map, Value};

use super::refused::refusal;
use crate::load::Workload;

/// PerfTest's short flags of several letters, which clap would read as several flags.
const SPELLINGS: &[(&str, &str)] = &[
    ("-ad", "--auto-delete"),
    ("-bc", "--body-count"),
    ("-bfc", "--body-field-count"),
    ("-ca", "--consumer-args"),
    ("-ct", "--patience"),
    ("--confirm-timeout", "--patience"),
    ("-dcr", "--disable-connection-recovery"),
    ("-em", "--exposed-metrics"),
    ("-ew", "--exit-when"),
    ("-jb", "--json-body"),
    ("-ll", "--leader-locator"),
    ("-ma", "--max-age"),
    ("-mlb", "--max-length-bytes"),
    ("-mp", "--message-properties"),
    ("-mpe", "--metrics-prometheus-endpoint"),
    ("-mpp", "--metrics-prometheus-port"),
    ("-mpr", "--metrics-prometheus"),
    ("-mpx", "--metrics-prefix"),
    ("-ms", "--use-millis"),
    ("-mt", "--metrics-tags"),
    ("-na", "--nack"),
    ("-pi", "--polling-interval"),
    ("-po", "--polling"),
    ("-prsd", "--producer-random-start-delay"),
    ("-qa", "--queue-args"),
    ("-qp", "--queue-pattern"),
    ("-qpf", "--queue-pattern-from"),
    ("-qpt", "--queue-pattern-to"),
    ("-qq", "--quorum-queue"),
    ("-re", "--requeue"),
    ("-sb", "--skip-binding-queues"),
    ("-sco", "--stream-consumer-offset"),
    ("-smssb", "--stream-max-segment-size-bytes"),
    ("-sq", "--stream-queue"),
    ("-sst", "--servers-startup-timeout"),
    ("-vl", "--variable-latency"),
    ("-vr", "--variable-rate"),
    ("-vs", "--variable-size"),
];

/// PerfTest's flags for its own threads and output, which change nothing that the broker sees:
/// both spellings, and how many values follow.
const WITHOUT_EFFECT: [(&str, &str, usize); 12] = [
    ("-ctp", "--consumers-thread-pools", 1),
    ("-hst", "--heartbeat-sender-threads", 1),
    ("-mf", "--metrics-format", 1),
    ("-niot", "--nio-threads", 1),
    ("-niotp", "--nio-thread-pool", 1),
    ("-nty", "--netty", 0),
    ("-ntyep", "--netty-epoll", 0),
    ("-ntykq", "--netty-kqueue", 0),
    ("-ntyt", "--netty-threads", 1),
    ("-pst", "--producer-scheduler-threads", 1),
    ("-st", "--shutdown-timeout", 1),
    ("-udsc", "--use-default-ssl-context", 0),
];

/// How many arguments, from this one on, are such a flag and its value.
fn length_without_effect(argument: &str) -> Option<usize> {
    let (name, is_joined) =
        argument.split_once('=').map_or((argument, false), |(name, _)| (name, true));
    let (.., values) =
        WITHOUT_EFFECT.iter().find(|(short, long, _)| name == *short || name == *long)?;
    Some(if is_joined { 1 } else { 1 + values })
}

/// Puts the arguments of `leveret perf` in clap's spelling, and leaves any others alone.
pub fn respell(arguments: impl Iterator<Item = OsString>) -> Result<Vec<OsString>, clap::Error> {
    let mut arguments: Vec<_> = arguments.collect();
    if arguments.get(1).is_none_or(|command| command != "perf") {
        return Ok(arguments);
    }
    let mut at = 2;
    while at < arguments.len() {
        if let Some(text) = arguments[at].to_str().and_then(refusal) {
            return Err(clap::Error::raw(clap::error::ErrorKind::UnknownArgument, text + "\n"));
        }
        if let Some(length) = arguments[at].to_str().and_then(length_without_effect) {
            arguments.drain(at..arguments.len().min(at + length));
            continue;
        }
        let precedes_number =
            arguments.get(at + 1).and_then(|it| it.to_str()?.parse::<u64>().ok()).is_some();
        let argument = &mut arguments[at];
        // `-T` is the pattern's end too, beside `-F`, and no content type is a number.
        if argument == "-T" && precedes_number {
            *argument = "--queue-pattern-to".into();
        } else if let Some((_, long)) = SPELLINGS.iter().find(|(short, _)| argument == short) {
            *argument = long.into();
        } else if let Some(unknown) = argument.to_str().filter(|text| is_long_short(text)) {
            // So that a mistaken `-sqq` is refused by name, and not taken for a size.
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
    Ok(arguments)
}

fn is_long_short(text: &str) -> bool {
    let letters = text.strip_prefix('-').unwrap_or_default();
    letters.len() > 1 && letters.bytes().all(|letter| letter.is_ascii_lowercase())
}

/// PerfTest's way to count clients, in which `-x` and `-y` are connections.
#[derive(Args)]
pub struct ChannelCounts {
    /// Make each of -x a connection with this many publishers
    #[arg(short = 'X', long, value_name = "N", help_heading = "Publishers")]
    producer_channel_count: Option<NonZeroU16>,
    /// Make each of -y a connection with this many consumers
    #[arg(short = 'Y', long, value_name = "N", help_heading = "Consumers")]
    consumer_channel_count: Option<NonZeroU16>,
}

impl ChannelCounts {
    pub fn apply(&self, mut workload: Workload) -> Workload {
        for (count, clients, channels) in [
            (
                self.producer_channel_count,
                &mut workload.producers,
                &mut workload.publisher_channels,
            ),
            (self.consumer_channel_count, &mut workload.consumers, &mut workload.consumer_channels),
        ] {
            if let Some(count) = count.map(NonZeroU16::get) {
                (*clients, *channels) = (clients.saturating_mul(count.into()), Some(count));
            }
        }
        workload
    }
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
        Ok(changed.without_zeros())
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
