//! Moves one queue. It finds all that can be found wrong before it takes a message.

use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};

use super::capacity::QueueLimits;
use super::connection::{CHANNEL, connect, counts};
use super::definitions::SourceKind;
use super::interrupts::Interrupts;
use super::pipeline::Pipeline;
use super::source::{HAS_CONSUMERS, SourceQueue};
use super::spool::Spool;
use super::target::TargetQueue;
use crate::protocol::amqp091::client::{Address, Closed, Connection};
use crate::protocol::amqp091::codec::method::*;

pub(super) struct Mover<'a> {
    source: Connection,
    target: Connection,
    source_address: Address,
    target_address: &'a Address,
    spool_dir: Option<&'a Path>,
    interrupts: &'a Interrupts,
    /// Only a quorum queue has one.
    spool: Option<Spool>,
    moved: u64,
    substitute_exchange: Option<String>,
}

impl<'a> Mover<'a> {
    pub(super) fn connect(
        from: Address,
        to: &'a Address,
        spool_dir: Option<&'a Path>,
        interrupts: &'a Interrupts,
    ) -> Result<Self> {
        Ok(Self {
            source: connect(&from)?,
            target: connect(to)?,
            source_address: from,
            target_address: to,
            spool_dir,
            interrupts,
            spool: None,
            moved: 0,
            substitute_exchange: None,
        })
    }

    /// Moves until the queue is empty. After a failure, all that has not `moved` is still there or
    /// in the `spool`. The `defined` limits stand in for the target's if it does not tell them.
    /// No message is taken from the source if `may_take` is an error.
    pub(super) fn run(
        &mut self,
        queue: &[u8],
        kind: SourceKind,
        defined: QueueLimits,
        may_take: Result<()>,
    ) -> Result<()> {
        if kind == SourceKind::Quorum {
            let root = self.spool_dir.context("there is no home folder; give --spool-dir")?;
            self.spool = Some(Spool::open(root, &self.source_address.to_string(), queue)?);
            self.interrupts.put_off(&self.target)?;
        }
        let outcome = self.move_all(queue, kind, defined, may_take);
        // The close makes sure that the acks before it have been read.
        let closed = self.source.close();
        // After a failure the target may be blocked, and would not answer a close.
        let outcome = outcome.and(closed).and_then(|()| self.target.close());
        self.interrupts.allow();
        // A signal cuts the target off, which is then not the one to blame.
        outcome.or_else(|error| self.interrupts.check().and(Err(error)))
    }

    /// Fails if messages have been lost from the spool.
    pub(super) fn check_spool(&self) -> Result<()> {
        self.spool.as_ref().map_or(Ok(()), Spool::check_sound)
    }

    /// The spool, if messages wait in it.
    pub(super) fn spool(&self) -> Option<&Spool> {
        self.spool.as_ref().filter(|spool| spool.count() > 0)
    }

    pub(super) fn moved(&self) -> u64 {
        self.moved
    }

    /// The exchange that some moved messages name instead of their own.
    pub(super) fn substitute_exchange(&self) -> Option<&str> {
        self.substitute_exchange.as_deref()
    }

    fn move_all(
        &mut self,
        queue: &[u8],
        kind: SourceKind,
        defined: QueueLimits,
        may_take: Result<()>,
    ) -> Result<()> {
        let found = counts(&mut self.source, queue)?;
        if kind != SourceKind::Stream {
            ensure!(found.consumers == 0, HAS_CONSUMERS);
            if found.ready == 0 && self.spool().is_none() {
                return Ok(());
            }
        }
        ensure!(kind != SourceKind::AutoDelete, "consuming an auto-delete queue would delete it");
        if found.ready > 0 {
            may_take?;
        }
        self.check_vhosts_differ()?;
        let target = TargetQueue::open(&mut self.target, self.target_address, queue)?;
        let mut limits = target.limits().unwrap_or(defined);
        if kind == SourceKind::Stream {
            limits = limits.without_retention();
        }
        limits.check_drops_nothing()?;

        let source = &mut SourceQueue::new(&mut self.source, queue, kind);
        let mut pipeline = Pipeline::new(target, limits);
        let outcome = match (&mut self.spool, kind) {
            (Some(spool), _) => pipeline.empty_through(source, spool, self.interrupts),
            (None, SourceKind::Stream) => pipeline.copy_stream(source, found.ready),
            (None, _) => pipeline.empty_queue(source),
        };
        self.moved = pipeline.moved();
        self.substitute_exchange = pipeline.substitute_exchange().map(String::from);
        outcome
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
