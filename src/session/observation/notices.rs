//! Publishing the broker's own messages.

use crate::base::ids::{ConnectionAddr, QueueAddr};
use crate::base::limits::ENQUEUE_STEPS;
use crate::base::text::cut;
use crate::command::batcher::{Batcher, Frames, Input};
use crate::command::outbox::{Outbox, QUEUE_BYTES};
use crate::command::{Offer, Publisher};
use crate::message::{self, BatchMeta, Properties};
use crate::session::{Admission, Context, Gauges};
use crate::topology::{Ingress, Routes};

/// A message for one of the broker's own exchanges.
pub(super) struct Notice<'a> {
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
    /// What the gathered ones will take of the shard's window, at most.
    unsent_bytes: usize,
    dropped_count: u64,
    is_halted: bool,
}

impl Notices {
    pub(in crate::session) fn new(batch_max_bytes: usize, seed: u64) -> Self {
        Self {
            routes: Routes::with_seed(seed),
            batcher: Batcher::new(batch_max_bytes),
            frames: Vec::new(),
            unsent_bytes: 0,
            dropped_count: 0,
            is_halted: false,
        }
    }

    /// Gathers a notice for those of its queues that are `wanted`. Returns the steps of its route.
    pub(super) fn publish(
        notice: &Notice,
        is_wanted: impl FnMut(&QueueAddr) -> bool,
        cx: &mut Context,
    ) -> usize {
        let (&Notice { vhost, exchange, key, ref properties, body }, this) =
            (notice, &mut cx.notices);
        let def = cx.routing.topology.exchange_named(vhost, exchange.as_bytes());
        let Some(def) = def.ok().filter(|_| !this.is_halted) else { return 0 };
        let key = cut(key, u8::MAX.into());
        cx.routing.route(Ingress::Published(def.id), &[key], properties, &mut this.routes);
        this.routes.queues.retain(is_wanted);
        let queues = &this.routes.queues;
        if queues.is_empty() {
            return this.routes.steps();
        }
        // The events of an alarm are few, and are what is wanted most while publishers are blocked.
        let is_blocked = !key.starts_with(b"alarm.")
            && (cx.gauges.is_store_full()
                || matches!(cx.storage_quotas.admission(&def.vhost), Admission::Blocked { .. }));
        if is_blocked || !cx.gauges.takes_notices(this.unsent_bytes, &cx.budget) {
            this.dropped_count += 1;
            return this.routes.steps();
        }
        this.frames.clear();
        message::write(&mut this.frames, exchange.as_bytes(), key, properties, body);
        let persistent = properties.delivery_mode == Some(Properties::PERSISTENT);
        let batch = this.batcher.batch_for(
            queues,
            BatchMeta { persistent, ..Default::default() },
            this.frames.len(),
        );
        this.batcher.add(batch, Frames::Borrowed(&this.frames), body.len(), None);
        this.unsent_bytes += this.frames.len() + QUEUE_BYTES * queues.len();
        this.routes.steps() + ENQUEUE_STEPS * queues.len()
    }

    /// Sends what has been gathered, as a session that no client can have.
    #[inline]
    pub fn send(&mut self, outbox: &mut Outbox, gauges: &mut Gauges) {
        if std::mem::take(&mut self.unsent_bytes) > 0 {
            let publisher = Publisher::Session(ConnectionAddr::for_api(outbox.shard(), 0).socket());
            gauges.take_window(self.batcher.send(
                &Input::default(),
                publisher,
                Offer::Publish,
                outbox,
                |_| None,
            ));
            self.frames = Vec::new();
        }
    }

    /// The broker is stopping, and its queues are to get nothing more.
    pub fn halt(&mut self) {
        self.is_halted = true;
    }

    pub fn dropped_count(&self) -> u64 {
        self.dropped_count
    }
}
