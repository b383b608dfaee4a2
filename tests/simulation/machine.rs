//! The machine: a disk, at most one broker, and the clients' tasks.

use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, Waker};

use leveret::base::limits::STOP_GRACE_MS;
use leveret::shard::Shard;
use leveret::store::RecoveryError;

use crate::clients::{ClientResult, expect_justified_close};
use crate::cluster::Cluster;
use crate::disk::Disk;
use crate::faults;
use crate::history::Exit;
use crate::process::Process;
use crate::sim::{BrokerEvent, Event, MS, SECOND, Sim, trace};

/// How long anything may take once faults have stopped.
pub const LIVENESS_TIMEOUT: u64 = 120 * SECOND;
/// Far more events than any run needs. Beyond this, something spins.
const EVENTS_MAX: u64 = 5_000_000;

struct Task {
    name: &'static str,
    future: Pin<Box<dyn Future<Output = ClientResult>>>,
}

pub struct Machine {
    pub sim: Rc<Sim>,
    pub disk: Disk,
    pub process: Option<Process>,
    /// With this, the disk and the process are unused.
    pub cluster: Option<Cluster>,
    tasks: Vec<Option<Task>>,
    running_tasks: usize,
    handled_events: u64,
}

impl Machine {
    pub fn new(sim: Rc<Sim>) -> Self {
        let disk = Disk::new(sim.clone());
        Self {
            sim,
            disk,
            process: None,
            cluster: None,
            tasks: Vec::new(),
            running_tasks: 0,
            handled_events: 0,
        }
    }

    pub fn process(&mut self) -> &mut Process {
        self.process.as_mut().expect("the broker runs")
    }

    pub fn cluster(&mut self) -> &mut Cluster {
        self.cluster.as_mut().expect("it is a cluster")
    }

    /// Of all processes that run.
    pub fn shards(&self) -> impl Iterator<Item = &Shard> {
        self.process
            .iter()
            .flat_map(Process::shards)
            .chain(self.cluster.iter().flat_map(Cluster::shards))
    }

    pub fn has_crashed(&self) -> bool {
        self.process.as_ref().is_some_and(|process| process.has_crashed)
    }

    /// Starts the broker. While faults are on, recovery may first be cut short several times.
    pub fn start(&mut self, shards: impl Fn() -> usize) -> Result<(), RecoveryError> {
        let sim = &self.sim;
        sim.is_broker_exiting.set(false);
        self.disk.flaky_percent = 0;
        loop {
            sim.clock.start(sim.now_ms());
            sim.shards.set(shards());
            trace!(sim, "starting with {} shards", sim.shards.get());
            self.disk.recovery_steps =
                (!sim.is_fault_free.get() && sim.percent(30)).then(|| sim.log_uniform(16) - 1);
            match Process::start(sim, &mut self.disk) {
                Err(RecoveryError::Io(_)) if self.disk.recovery_steps == Some(0) => {}
                started => return started.map(|process| self.process = Some(process)),
            }
            // A start that got as far as its journals counts as an incarnation that crashed.
            sim.history.borrow_mut().exits.push(Exit::Crash);
            if sim.percent(60) {
                self.disk.lose_power();
            }
        }
    }

    pub fn spawn(
        &mut self,
        name: &'static str,
        future: impl Future<Output = ClientResult> + 'static,
    ) {
        self.sim.soon(Event::Task(self.tasks.len()));
        self.tasks.push(Some(Task { name, future: Box::pin(future) }));
        self.running_tasks += 1;
    }

    /// Returns whether `is_done` came true within `duration`, and before any crash.
    pub fn run_until(&mut self, duration: u64, is_done: impl Fn(&Self) -> bool) -> bool {
        let limit = self.sim.now() + duration;
        while !self.has_crashed() {
            if is_done(self) {
                return true;
            }
            self.handled_events += 1;
            assert!(self.handled_events < EVENTS_MAX, "something spins");
            match (self.sim.next_event(limit), self.process.as_mut()) {
                (None, _) => break,
                (Some(Event::Task(index)), _) => self.poll(index),
                (Some(Event::Heartbeat(socket)), _) => socket.keep_sending_heartbeats(&self.sim),
                (Some(event), _) if self.cluster.is_some() => self.cluster().handle(event),
                (Some(Event::Fault), Some(_)) => faults::inject(self),
                (Some(Event::Broker(event)), Some(process)) => {
                    process.handle(event, &mut self.disk)
                }
                (Some(Event::Broker(BrokerEvent::Accept(socket))), None) => socket.close(&self.sim),
                (Some(_), _) => {}
            }
        }
        false
    }

    pub fn run_for(&mut self, duration: u64) {
        self.run_until(duration, |_| false);
    }

    pub fn has_no_tasks(&self) -> bool {
        self.running_tasks == 0
    }

    pub fn finish_tasks(&mut self) {
        self.run_until(LIVENESS_TIMEOUT, Self::has_no_tasks);
        self.expect_no_tasks();
    }

    pub fn expect_no_tasks(&self) {
        let stuck: Vec<_> = self.tasks.iter().flatten().map(|task| task.name).collect();
        let has_finished = self.has_no_tasks() && !self.has_crashed();
        assert!(has_finished, "faults have stopped, but these clients are stuck: {stuck:?}");
    }

    /// Runs one client to its end.
    pub fn run_client(
        &mut self,
        name: &'static str,
        future: impl Future<Output = ClientResult> + 'static,
    ) {
        self.spawn(name, future);
        self.finish_tasks();
    }

    /// Runs until `violation` returns `None`, and fails with its text if that takes too long.
    pub fn eventually(&mut self, violation: impl Fn(&mut Self) -> Option<String>) {
        let limit = self.sim.now() + LIVENESS_TIMEOUT;
        while let Some(violation) = violation(self) {
            assert!(self.sim.now() < limit, "{violation}");
            self.run_for(100 * MS);
        }
    }

    fn poll(&mut self, index: usize) {
        let Some(task) = &mut self.tasks[index] else { return };
        self.sim.task.set(index);
        self.sim.process.set(None);
        if let Poll::Ready(outcome) =
            task.future.as_mut().poll(&mut Context::from_waker(Waker::noop()))
        {
            let is_lost = matches!(outcome, Err(crate::connection::ClientError::ConnectionLost));
            assert!(
                !(is_lost && self.sim.forbids_connection_loss.get()),
                "the {} lost its connection",
                task.name
            );
            self.tasks[index] = None;
            self.running_tasks -= 1;
            expect_justified_close(&self.sim, outcome);
        }
    }

    /// Asks the broker to stop. Like the real one, it gives up if that takes too long.
    pub fn stop(&mut self) {
        trace!(self.sim, "stopping");
        self.sim.is_load_on.set(false);
        self.sim.is_broker_exiting.set(true);
        self.process().begin_stop();
        let begun_ms = self.sim.clock_ms();
        let has_stopped = self.run_until(20 * SECOND, |machine| {
            machine.process.as_ref().is_some_and(Process::has_stopped)
        });
        assert!(has_stopped || !self.sim.is_fault_free.get(), "the broker does not stop");
        self.end(match self.sim.clock_ms() - begun_ms {
            _ if !has_stopped => Exit::Crash,
            STOP_GRACE_MS.. => Exit::Slow,
            _ => Exit::Clean,
        });
    }

    /// Ends the process. Clients still read what it had sent.
    pub fn end(&mut self, exit: Exit) {
        let sim = self.sim.clone();
        trace!(sim, "the broker ends: {exit:?}");
        sim.is_load_on.set(false);
        sim.is_broker_exiting.set(true);
        self.process.take().expect("the broker runs").end(&mut self.disk);
        self.finish_tasks();
        sim.clear_events();
        sim.history.borrow_mut().exits.push(exit);
        if exit != Exit::Crash || sim.percent(30) {
            sim.clock.store(sim.now_ms());
        }
        if sim.percent(60) {
            self.disk.lose_power();
            sim.clock.reboot(sim.now_ms());
        }
        if sim.percent(30) {
            sim.suspend();
        }
        if sim.percent(30) {
            sim.step_clock();
        }
    }
}

/// Breaks the reference cycles: events hold sockets, and tasks hold the event queue.
impl Drop for Machine {
    fn drop(&mut self) {
        self.tasks.clear();
        self.sim.clear_events();
    }
}
