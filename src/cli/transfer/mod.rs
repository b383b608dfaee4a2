//! `leveret move`: moves the messages of queues from one broker to another.
//!
//! For each queue, a `Mover` makes its checks and then runs a `Pipeline` from a `SourceQueue` to
//! a `TargetQueue`. `Capacity` says how many messages may be taken, and `AckTracker` which of them
//! may be acked.

mod accepted;
mod capacity;
mod confirms;
mod connection;
mod definitions;
mod message;
mod mover;
mod pipeline;
mod refusal;
mod route;
mod source;
mod target;

use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};

use self::definitions::{Definitions, QueueDefinition};
use self::mover::Mover;
use super::input;
use crate::base::text::harmless;
use crate::protocol::amqp091::client::Address;

#[derive(clap::Args)]
pub(super) struct Arguments {
    /// The source's exported definitions, which name the queues, or - for stdin
    definitions: PathBuf,
    /// The broker to empty, as an amqp:// or amqps:// URI. Other users can read a flag
    #[arg(long, env = "LEVERET_MOVE_FROM", hide_env_values = true, value_name = "URI")]
    from: String,
    /// The broker to fill, which must have the queues
    #[arg(long, env = "LEVERET_MOVE_TO", hide_env_values = true, value_name = "URI")]
    to: String,
    /// Only the queues of this vhost
    #[arg(long, short = 'p')]
    vhost: Option<String>,
    /// Only queues of this name. May be repeated
    #[arg(long, value_name = "NAME")]
    queue: Vec<String>,
}

pub(super) fn run(arguments: Arguments) -> Result<ExitCode> {
    let Arguments { definitions: file, from, to, vhost, queue: names } = arguments;
    let from = Address::parse(&from).context("--from")?;
    let to = Address::parse(&to).context("--to")?;
    let definitions: Definitions = serde_json::from_str(&input::text(&file)?)
        .with_context(|| format!("{} holds no definitions", file.display()))?;
    let mut queues = definitions.queues.clone();
    queues.retain(|it| vhost.is_none() || it.vhost == vhost);
    for name in &names {
        ensure!(queues.iter().any(|it| it.name == *name), "the definitions have no queue {name:?}");
    }
    queues.retain(|it| names.is_empty() || names.contains(&it.name));
    ensure!(!queues.is_empty(), "the definitions have no queue to move");
    for QueueDefinition { name, vhost, .. } in &queues {
        let mut names = vhost.iter().chain([name]);
        ensure!(names.all(|it| (1..=255).contains(&it.len())), "a name has 1 to 255 bytes");
    }

    let mut failures = 0;
    for queue in &queues {
        let mut mover = Mover::connect(&from, &to, queue.vhost.as_deref())?;
        let outcome = mover.run(queue.name.as_bytes(), queue.kind(), definitions.limits(queue));
        // The work goes on, and its outcome counts, even if nobody reads this.
        _ = writeln!(std::io::stdout(), "{}: {} moved", queue.title(), mover.moved());
        if let Some(exchange) = mover.substitute_exchange() {
            eprintln!(
                "note: {}: this target cannot keep a message's exchange, so some now name \
                 {exchange}, which leads to this queue; keep it until they are consumed",
                queue.title()
            );
        }
        if let Err(error) = outcome {
            eprintln!("error: {}: {}", queue.title(), harmless(&format!("{error:#}")));
            failures += 1;
        }
    }
    ensure!(failures == 0, "{failures} of {} queues were not moved whole", queues.len());
    Ok(ExitCode::SUCCESS)
}
