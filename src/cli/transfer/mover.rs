//! Moves one queue. It finds all that can be found wrong before it takes a message.

use anyhow::{Result, anyhow, ensure};

use super::capacity::{Capacity, QueueLimits, SourceKind};
use super::connection::{CHANNEL, connect, counts};
use super::pipeline::Pipeline;
use super::refusal::RefusalRecord;
use super::source::SourceQueue;
use super::target::TargetQueue;
use crate::protocol::amqp091::client::{Address, Closed, Connection};
use crate::protocol::amqp091::codec::method::*;

pub(super) struct Mover {
    source: Connection,
    target: Connection,
    target_address: Address,
    moved: u64,
    substitute_exchange: Option<String>,
}

impl Mover {
    /// `vhost` replaces that of both addresses.
    pub(super) fn connect(from: &Address, to: &Address, vhost: Option<&str>) -> Result<Self> {
        let [from, to] = [from, to].map(|it| vhost.map_or(it.clone(), |name| it.with_vhost(name)));
        let (source, target) = (connect(&from)?, connect(&to)?);
        Ok(Self { source, target, target_address: to, moved: 0, substitute_exchange: None })
    }

    /// Moves until the queue is empty. After a failure, all that has not `moved` is still there.
    /// The `defined` limits stand in for the target's if it does not tell them.
    pub(super) fn run(
        &mut self,
        queue: &[u8],
        kind: SourceKind,
        defined: QueueLimits,
    ) -> Result<()> {
        let outcome = self.move_all(queue, kind, defined);
        // The close makes sure that the acks before it have been read.
        let closed = self.source.close();
        // After a failure the target may be blocked, and would not answer a close.
        outcome.and(closed).and_then(|()| self.target.close())
    }

    pub(super) fn moved(&self) -> u64 {
        self.moved
    }

    /// The exchange that some moved messages name instead of their own.
    pub(super) fn substitute_exchange(&self) -> Option<&str> {
        self.substitute_exchange.as_deref()
    }

    fn move_all(&mut self, queue: &[u8], kind: SourceKind, defined: QueueLimits) -> Result<()> {
        let found = counts(&mut self.source, queue)?;
        if kind != SourceKind::Stream {
            let is_unused = found.consumers == 0;
            ensure!(is_unused, "it has consumers, which may hold messages; stop them first");
            if found.ready == 0 {
                return Ok(());
            }
        }
        ensure!(kind != SourceKind::AutoDelete, "consuming an auto-delete queue would delete it");
        self.check_vhosts_differ()?;
        let record =
            (kind == SourceKind::Quorum).then(|| RefusalRecord::of(queue, &self.target_address));
        let target = TargetQueue::open(&mut self.target, queue)?;
        let limits = target.limits().unwrap_or(defined);
        record.iter().try_for_each(|record| record.check(limits))?;

        let capacity = Capacity::new(limits, kind);
        let mut pipeline =
            Pipeline::new(SourceQueue::new(&mut self.source, queue), target, capacity);
        let outcome = match kind {
            SourceKind::Stream => pipeline.copy_stream(found.ready),
            _ => pipeline.empty_queue(found.ready),
        };
        self.moved = pipeline.moved();
        self.substitute_exchange = pipeline.substitute_exchange().map(String::from);
        outcome.map_err(|error| {
            match record.zip(pipeline.refused()).map(|(record, facts)| record.write(facts)) {
                Some(Err(cause)) => anyhow!(
                    "{error:#}. Each try counts towards that message's delivery limit, since the \
                     refusal cannot be recorded: {cause:#}"
                ),
                _ => error,
            }
        })
    }

    /// Two addresses can lead to one vhost. What the target declares then shows at the source.
    fn check_vhosts_differ(&mut self) -> Result<()> {
        let name = format!("leveret.move.{:016x}", fastrand::u64(..));
        let exchange = name.as_bytes();
        let declare = ExchangeDeclare { exchange, kind: b"fanout", ..Default::default() };
        self.target.call(CHANNEL, declare)?;
        let seen =
            self.source.call(CHANNEL, ExchangeDeclare { passive: true, ..declare }).map(drop);
        self.target.call(CHANNEL, ExchangeDelete { exchange, ..Default::default() })?;
        match seen {
            Ok(()) => Err(anyhow!("the source and the target are the same queue")),
            Err(error) if error.is::<Closed>() => self.source.reopen(CHANNEL),
            Err(error) => Err(error),
        }
    }
}
