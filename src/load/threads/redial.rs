//! Finds a node for a lost connection. That blocks, so each search has a thread of its own.

use std::thread::{self, Scope};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use crossbeam_channel::{Receiver, Sender};

use crate::load::traffic::shared::{Phase, SharedState};
use crate::load::workload::plan::RunPlan;
use crate::protocol::amqp091::client::{Address, Closed, Connection, Transport, Tuning};

/// How long a node has to answer at first. One that hangs still accepts connections.
pub const FIRST_TIMEOUT: Duration = Duration::from_secs(2);
/// The wait after every node has been tried in vain.
const ROUND_PAUSE: Duration = Duration::from_millis(50);

/// The socket broke or fell silent, which is no fault of what was sent.
#[derive(Debug, thiserror::Error)]
#[error(transparent)]
pub(super) struct Lost(anyhow::Error);

impl Lost {
    #[cold]
    pub(super) fn wrap(error: anyhow::Error) -> anyhow::Error {
        Self(error).into()
    }

    /// Whether another node may do better.
    pub(super) fn is_cause_of(error: &anyhow::Error) -> bool {
        error.is::<Self>() || error.downcast_ref().is_some_and(Closed::is_forced)
    }
}

/// Opens a connection, and sets up its clients' channels.
pub type Open = fn(&Address, &RunPlan, Opening) -> Result<Connection>;

#[derive(Clone, Copy)]
pub struct Opening<'a> {
    pub first_client: usize,
    pub timeout: Duration,
    /// Where in its stream each of the connection's consumers goes on, if it has got anywhere.
    pub stream_offsets: &'a [Option<i64>],
}

/// How a connection is opened again.
#[derive(Clone, Copy)]
pub struct Dial {
    pub open: Open,
    pub first_client: usize,
    /// The node that it was last opened on.
    pub node: usize,
}

pub(super) struct Redialled {
    pub dial: Dial,
    pub tuning: Tuning,
    pub transport: Transport,
    pub unread: Vec<u8>,
}

/// The index of a worker's socket, and what its search found.
type Found = (usize, Result<Redialled>);

/// One worker's searches.
pub struct Redialler<'a> {
    nodes: &'a [Address],
    plan: &'a RunPlan,
    shared: &'a SharedState,
    worker: usize,
    /// The sockets whose searches have not been started.
    waiting: Vec<Search>,
    running: usize,
    sender: Sender<Found>,
    results: Receiver<Found>,
}

impl<'a> Redialler<'a> {
    pub fn new(
        nodes: &'a [Address],
        plan: &'a RunPlan,
        shared: &'a SharedState,
        worker: usize,
    ) -> Self {
        let (sender, results) = crossbeam_channel::unbounded();
        Self { nodes, plan, shared, worker, waiting: Vec::new(), running: 0, sender, results }
    }

    pub(super) fn add(&mut self, socket: usize, dial: Dial, stream_offsets: Vec<Option<i64>>) {
        self.shared.add_reconnecting();
        self.waiting.push(Search { socket, dial, stream_offsets });
    }

    /// Starts the searches that were added. Each wakes the worker when it ends.
    pub(super) fn start<'scope>(&mut self, scope: &'scope Scope<'scope, '_>) -> Result<()>
    where
        'a: 'scope,
    {
        let Self { nodes, plan, shared, worker, .. } = *self;
        while let Some(search) = self.waiting.pop() {
            let sender = self.sender.clone();
            let search = move || {
                let found = search.run(nodes, plan, shared);
                sender.send((search.socket, found)).expect("a worker outlives its searches");
                shared.wakeups()[worker].notify();
            };
            let started = thread::Builder::new().name("redial".into()).spawn_scoped(scope, search);
            started.context("cannot start a thread to reconnect")?;
            self.running += 1;
        }
        Ok(())
    }

    pub(super) fn take_found(&mut self) -> Option<Found> {
        let found = (self.running > 0).then(|| self.results.try_recv().ok())??;
        self.running -= 1;
        Some(found)
    }
}

struct Search {
    socket: usize,
    dial: Dial,
    stream_offsets: Vec<Option<i64>>,
}

impl Search {
    /// Tries the nodes in turn, from the next one on, until one answers or patience or the run ends.
    fn run(&self, nodes: &[Address], plan: &RunPlan, shared: &SharedState) -> Result<Redialled> {
        let (began, mut dial, stream_offsets) =
            (Instant::now(), self.dial, &self.stream_offsets[..]);
        let patience = Duration::from_secs_f64(plan.workload.patience);
        loop {
            dial.node = (dial.node + 1) % nodes.len();
            // The timeout grows, since a node that is merely slow must get its chance.
            let timeout = FIRST_TIMEOUT.max(began.elapsed() / 2).min(patience);
            let opening = Opening { first_client: dial.first_client, timeout, stream_offsets };
            let opened = (dial.open)(&nodes[dial.node], plan, opening);
            let attempt = opened.and_then(|connection| {
                let tuning = connection.tuning();
                let (transport, unread) = connection.into_transport()?;
                Ok(Redialled { dial, tuning, transport, unread })
            });
            if attempt.is_ok() || began.elapsed() >= patience || shared.phase() >= Phase::Closing {
                let seconds = plan.workload.patience;
                return attempt
                    .with_context(|| format!("could not reconnect in {seconds} s (--patience)"));
            }
            if dial.node == self.dial.node {
                thread::sleep(ROUND_PAUSE);
            }
        }
    }
}
