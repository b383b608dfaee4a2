//! Publishing the broker's own messages.

use super::window::Window;
use crate::base::ids::{ConnectionAddr, QueueAddr, SessionAddr};
use crate::base::limits::ENQUEUE_STEPS;
use crate::base::settings::{Budget, Settings};
use crate::base::text::cut;
use crate::command::batcher::{Batcher, Frames, Input};
use crate::command::outbox::{Outbox, QUEUE_BYTES};
use crate::command::{Offer, Publisher};
use crate::message::{self, BatchMeta, Properties};
use crate::session::{Context, Gauges};
use crate::topology::{Ingress, Routes};

/// What a notice tells of, and so what waits while too many are on their way. Each has a window of
/// its own, so that a flood of one kind holds up no other.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Cause {
    Delivery,
    /// A login, a connection, a channel or a consumer. Their ends cannot wait, but free more
    /// memory than their events take.
    Client,
    Topology,
    /// A publish has waited for the shard's window already, and alarms are few.
    Unhindered,
}

/// A message for one of the broker's own exchanges.
pub(super) struct Notice<'a> {
    pub cause: Cause,
    pub vhost: &'a [u8],
    pub exchange: &'static str,
    pub key: &'a [u8],
    pub properties: Properties<'a>,
    pub body: &'a [u8],
}

/// It routes and gathers by itself, as a notice is made in the middle of a client's publish.
pub struct Notices {
    routes: Routes,
    batcher: Batcher,
    frames: Vec<u8>,
    /// The cause of all that are gathered, and what they will take of the windows, at most.
    unsent: Option<(Cause, usize)>,
    /// By cause. Their bytes count in the shard's window too.
    windows: [Window; Cause::Unhindered as usize],
    has_waiting_clients: bool,
    dropped_count: u64,
    is_halted: bool,
}

impl Notices {
    pub(in crate::session) fn new(budget: &Budget, seed: u64) -> Self {
        Self {
            routes: Routes::with_seed(seed),
            batcher: Batcher::new(budget.large_bytes),
            frames: Vec::new(),
            unsent: None,
            windows: std::array::from_fn(|_| Window::new(budget.read_bytes)),
            has_waiting_clients: false,
            dropped_count: 0,
            is_halted: false,
        }
    }

    /// A node must not hold changes back, as its packets wait for them, and with those its windows.
    /// Their events get room for those of a very large change instead.
    pub fn join_cluster(&mut self, settings: &Settings) {
        self.windows[Cause::Topology as usize] =
            Window::without_waiting(settings.definitions_bytes() / 4);
    }

    /// Gathers a notice for those of its queues that are `wanted`. Returns the steps of its route.
    pub(super) fn publish(
        notice: &Notice,
        is_wanted: impl FnMut(&QueueAddr) -> bool,
        cx: &mut Context,
    ) -> usize {
        let (&Notice { cause, vhost, exchange, key, ref properties, body }, this) =
            (notice, &mut cx.notices);
        let def = cx.routing.topology.exchange_named(vhost, exchange.as_bytes());
        let Some(def) = def.ok().filter(|_| !this.is_halted) else { return 0 };
        let key = cut(key, u8::MAX.into());
        cx.routing.route(Ingress::Published(def.id), &[key], properties, &mut this.routes);
        this.routes.queues.retain(is_wanted);
        if this.routes.queues.is_empty() {
            return this.routes.steps();
        }
        // One vhost's quota must not hold up the others, with which it shares the windows.
        if this.windows.get(cause as usize).is_some_and(|window| {
            window.is_given_up(&cx.gauges) || cx.storage_quotas.is_overfull(&def.vhost)
        }) {
            this.dropped_count += 1;
            return this.routes.steps();
        }
        if this.unsent.is_some_and(|(other, _)| other != cause) {
            this.send(&mut cx.outbox, &mut cx.gauges);
        }
        this.frames.clear();
        message::write(&mut this.frames, exchange.as_bytes(), key, properties, body);
        let queues = &this.routes.queues;
        let persistent = properties.delivery_mode == Some(Properties::PERSISTENT);
        let batch = this.batcher.batch_for(
            queues,
            BatchMeta { persistent, ..Default::default() },
            this.frames.len(),
        );
        this.batcher.add(batch, Frames::Borrowed(&this.frames), body.len(), None);
        let (bytes, steps) =
            (this.frames.len() + QUEUE_BYTES * queues.len(), ENQUEUE_STEPS * queues.len());
        this.unsent.get_or_insert((cause, 0)).1 += bytes;
        this.take_window(cause, bytes, &mut cx.gauges);
        this.routes.steps() + steps
    }

    fn take_window(&mut self, cause: Cause, bytes: usize, gauges: &mut Gauges) {
        gauges.take_window(bytes);
        self.windows.get_mut(cause as usize).into_iter().for_each(|it| it.take(bytes));
    }

    /// Sends what has been gathered, as a session that no client can have and that names the cause.
    #[inline]
    pub fn send(&mut self, outbox: &mut Outbox, gauges: &mut Gauges) {
        if let Some((cause, estimate_bytes)) = self.unsent.take() {
            let session = ConnectionAddr::for_api(outbox.shard(), cause as u32).socket();
            let (input, publisher) = (Input::default(), Publisher::Session(session));
            let bytes = self.batcher.send(&input, publisher, Offer::Publish, outbox, |_| None);
            gauges.take_window(bytes);
            gauges.return_window(estimate_bytes);
            if let Some(window) = self.windows.get_mut(cause as usize) {
                window.correct(estimate_bytes, bytes);
            }
            self.frames = Vec::new();
        }
    }

    /// Queues have taken what `session` has published. It may be any.
    #[inline]
    pub fn return_window(&mut self, session: SessionAddr, bytes: usize) {
        if Publisher::Session(session).is_of_notices()
            && let Some(window) = self.windows.get_mut(session.connection.generation as usize)
        {
            window.give_back(bytes);
        }
    }

    /// Whether what would cause more such notices must wait.
    #[inline]
    pub fn holds_up(&self, cause: Cause, gauges: &Gauges) -> bool {
        !self.is_halted && self.windows.get(cause as usize).is_some_and(|it| it.holds_up(gauges))
    }

    /// Whether a client may do what causes an event. If not, [`Notices::take_due_clients`] says when.
    pub(in crate::session) fn admit_client(&mut self, gauges: &Gauges) -> bool {
        let must_wait = self.holds_up(Cause::Client, gauges);
        self.has_waiting_clients |= must_wait;
        !must_wait
    }

    #[inline]
    pub fn has_due_clients(&self, gauges: &Gauges) -> bool {
        self.has_waiting_clients && !self.holds_up(Cause::Client, gauges)
    }

    #[inline]
    pub fn take_due_clients(&mut self, gauges: &Gauges) -> bool {
        self.has_due_clients(gauges) && std::mem::take(&mut self.has_waiting_clients)
    }

    pub fn tick(&mut self, gauges: &Gauges) {
        self.windows.iter_mut().for_each(|window| window.tick(gauges));
    }

    /// The broker is stopping, and its queues are to get nothing after what has been gathered.
    pub fn halt(&mut self, outbox: &mut Outbox, gauges: &mut Gauges) {
        self.send(outbox, gauges);
        self.is_halted = true;
    }

    pub fn dropped_count(&self) -> u64 {
        self.dropped_count
    }
}
