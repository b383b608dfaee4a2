//! `leveret move`: moves the messages of queues from one broker to another.
//!
//! For each queue, a `Mover` makes its checks and then runs a `Pipeline` from a `SourceQueue` to
//! a `TargetQueue`, through a `Spool` if the source is a quorum queue. `QueueLimits` says how many
//! messages may be taken, and `AckTracker` which of them may be acked.

mod accepted;
mod capacity;
mod confirms;
mod connection;
mod definitions;
mod interrupts;
mod message;
mod mover;
mod pipeline;
mod route;
mod source;
mod spool;
mod spool_file;
mod stream_prefix;
mod target;

use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};

use self::definitions::{Definitions, QueueDefinition};
use self::interrupts::Interrupts;
use self::mover::Mover;
use super::input;
use crate::base::text::harmless;
use crate::protocol::amqp091::client::Address;

/// AMQP has no way to count them.
const UNACKNOWLEDGED_NOTE: &str = "note: a move cannot see messages that clients hold \
    unacknowledged; before you give the source up, see that only its streams have messages, with \
    `rabbitmqctl list_queues -p VHOST name type messages` for each vhost, or `leveret queues list`; \
    if others have some, close their clients or let them drain, and move again";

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
    /// Where messages from a quorum queue wait until the target has them
    /// [default: ~/.local/state/leveret/move]
    #[arg(long, env = "LEVERET_MOVE_SPOOL_DIR", value_name = "DIR")]
    spool_dir: Option<PathBuf>,
    /// Move a quorum queue that has a delivery limit, though a kill could then lose messages
    #[arg(long)]
    ignore_delivery_limit: bool,
}

/// Writes a line to stderr. The work goes on even if the terminal is gone.
fn tell(line: &str) {
    _ = writeln!(std::io::stderr(), "{}", harmless(line));
}

pub(super) fn run(arguments: Arguments) -> Result<ExitCode> {
    let Arguments { definitions: file, from, to, vhost, queue: names, spool_dir, .. } = arguments;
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

    let spool_dir =
        spool_dir.or_else(|| xdg::BaseDirectories::with_prefix("leveret").get_state_file("move"));
    let (interrupts, mut failures) = (Interrupts::watch()?, 0);
    for queue in &queues {
        interrupts.check()?;
        let [from, to] = [&from, &to]
            .map(|it| queue.vhost.as_ref().map_or(it.clone(), |name| it.with_vhost(name)));
        let mut mover = Mover::connect(from, &to, spool_dir.as_deref(), &interrupts)?;
        let may_take = match arguments.ignore_delivery_limit {
            true => Ok(()),
            false => definitions.check_delivery_limit(queue),
        };
        let outcome =
            mover.run(queue.name.as_bytes(), queue.kind(), definitions.limits(queue), may_take);
        // The work goes on, and its outcome counts, even if nobody reads this.
        _ = writeln!(std::io::stdout(), "{}: {} moved", queue.title(), mover.moved());
        if let Some(exchange) = mover.substitute_exchange() {
            tell(&format!(
                "note: {}: this target cannot keep a message's exchange, so some now name \
                 {exchange}, which leads to this queue; keep it until they are consumed",
                queue.title()
            ));
        }
        let errors =
            Vec::from_iter([outcome, mover.check_spool()].into_iter().filter_map(Result::err));
        errors.iter().for_each(|error| tell(&format!("error: {}: {error:#}", queue.title())));
        failures += usize::from(!errors.is_empty());
        if let Some(spool) = mover.spool() {
            tell(&format!(
                "note: {}: {} messages have left the source and wait in {}; keep that file, and \
                 the next move with the same --from sends them first",
                queue.title(),
                spool.count(),
                spool.path().display()
            ));
        }
    }
    ensure!(failures == 0, "{failures} of {} queues were not moved whole", queues.len());
    for folder in spool_dir.iter().flat_map(|it| spool::unfinished(it)) {
        tell(&format!("note: {} holds messages of a move of another queue", folder.display()));
    }
    tell(UNACKNOWLEDGED_NOTE);
    Ok(ExitCode::SUCCESS)
}
