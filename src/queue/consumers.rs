//! A queue's consumers, what each may still be sent, and whose turn it is.

use std::collections::VecDeque;

use super::single_active::SingleActive;
use super::stream::Reader;
use crate::base::ids::{ConsumerAddr, IdMap, IdSet};
use crate::command::Subscription;
use crate::topology::{QueueDef, QueueKind};

/// A consumer's state with the prefetch of its whole channel.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Leave {
    NotNeeded,
    /// It must ask before it is sent anything.
    Needed,
    Asked,
    Granted(u32),
}

pub(super) struct Consumer {
    pub no_ack: bool,
    pub priority: i64,
    /// Counts up in the order of arrival.
    pub serial: u64,
    prefetch: u64,
    pub unacked: u64,
    /// Negative by at most one message, so that a message larger than the window still moves.
    pub window_bytes: i64,
    pub leave: Leave,
    pub reader: Option<Box<Reader>>,
    /// Whether it is in its priority's line.
    in_line: bool,
}

impl Consumer {
    /// How many messages it may be sent, once its channel has given leave.
    pub(super) fn capacity(&self) -> u64 {
        let leave = match self.leave {
            _ if self.window_bytes <= 0 => 0,
            Leave::NotNeeded | Leave::Needed => u64::MAX,
            Leave::Asked => 0,
            Leave::Granted(count) => count.into(),
        };
        leave.min(self.prefetch - self.unacked)
    }

    pub(super) fn charge(&mut self, count: u32, frame_bytes: usize) {
        self.window_bytes -= frame_bytes as i64;
        if !self.no_ack {
            self.unacked += u64::from(count);
        }
        if let Leave::Granted(left) = &mut self.leave {
            *left -= count;
        }
    }

    pub(super) fn share_prefetch(&mut self, shares: bool) {
        self.leave = if shares { Leave::Needed } else { Leave::NotNeeded };
    }

    /// Gives it leave for `count` messages, or with zero takes back what is left.
    pub(super) fn grant(&mut self, count: u32) {
        if self.leave != Leave::NotNeeded {
            self.leave = if count > 0 { Leave::Granted(count) } else { Leave::Needed };
        }
    }
}

pub(super) struct Consumers {
    all: IdMap<ConsumerAddr, Consumer>,
    /// For each priority, highest first, those who may have capacity, in the order of their turns.
    /// One that has left or run out is dropped when it comes to the front.
    lines: Vec<(i64, VecDeque<ConsumerAddr>)>,
    single_active: Option<Box<SingleActive>>,
    /// Those who have asked their channel's leave, and whose answer is on its way.
    pub asking: IdSet<ConsumerAddr>,
    /// When the first of those asked.
    pub asking_since_ms: u64,
    pub exclusive: bool,
    next_serial: u64,
    /// How many have left since the lines were last cleared of them.
    departures: usize,
}

impl Consumers {
    pub(super) fn new(def: &QueueDef) -> Self {
        let single_active = def.settings.single_active_consumer;
        let preempts = def.kind == QueueKind::Quorum;
        Self {
            all: IdMap::default(),
            lines: Vec::new(),
            single_active: single_active.then(|| SingleActive::new(preempts).into()),
            asking: IdSet::default(),
            asking_since_ms: 0,
            exclusive: false,
            next_serial: 0,
            departures: 0,
        }
    }

    pub(super) fn len(&self) -> usize {
        self.all.len()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.all.is_empty()
    }

    pub(super) fn has_had_any(&self) -> bool {
        self.next_serial > 0
    }

    pub(super) fn single_active(&self) -> Option<ConsumerAddr> {
        self.single_active.as_ref()?.active
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &Consumer> {
        self.all.values()
    }

    pub(super) fn iter_mut(&mut self) -> impl Iterator<Item = (&ConsumerAddr, &mut Consumer)> {
        self.all.iter_mut()
    }

    pub(super) fn add(&mut self, addr: ConsumerAddr, terms: &Subscription, reader: Option<Reader>) {
        let is_limited = terms.prefetch > 0 && !terms.no_ack;
        let consumer = Consumer {
            no_ack: terms.no_ack,
            priority: terms.arguments.priority,
            serial: self.next_serial,
            prefetch: if is_limited { terms.prefetch.into() } else { u64::MAX },
            unacked: 0,
            window_bytes: terms.window_bytes as i64,
            leave: if terms.shares_prefetch { Leave::Needed } else { Leave::NotNeeded },
            reader: reader.map(Box::new),
            in_line: false,
        };
        self.next_serial += 1;
        self.exclusive = terms.exclusive;
        if let Some(single_active) = &mut self.single_active {
            single_active.add(addr, &consumer);
        }
        self.all.insert(addr, consumer);
        self.update(addr, |_| {});
    }

    /// Whether there was such a consumer.
    pub(super) fn remove(&mut self, addr: ConsumerAddr) -> bool {
        let Some(consumer) = self.all.remove(&addr) else { return false };
        self.exclusive = false;
        self.asking.remove(&addr);
        if let Some(single_active) = &mut self.single_active {
            single_active.remove(addr, &consumer);
        }
        self.departures += 1;
        if self.departures > self.all.len() {
            self.departures = 0;
            self.lines.retain_mut(|(_, line)| {
                line.retain(|addr| self.all.contains_key(addr));
                !line.is_empty()
            });
        }
        true
    }

    pub(super) fn take(&mut self, is_meant: impl Fn(&ConsumerAddr) -> bool) -> Vec<ConsumerAddr> {
        let all: Vec<_> = self.all.keys().copied().filter(is_meant).collect();
        all.iter().for_each(|&addr| _ = self.remove(addr));
        all
    }

    /// Changes a consumer, if it is still there, and lines it up if that gave it capacity.
    pub(super) fn update(&mut self, addr: ConsumerAddr, change: impl FnOnce(&mut Consumer)) {
        let Some(consumer) = self.all.get_mut(&addr) else { return };
        change(consumer);
        let takes_turns = self.single_active.is_none() && consumer.reader.is_none();
        if takes_turns && !consumer.in_line && consumer.capacity() > 0 {
            consumer.in_line = true;
            let place =
                self.lines.binary_search_by(|(priority, _)| consumer.priority.cmp(priority));
            let index = place.unwrap_or_else(|index| {
                self.lines.insert(index, (consumer.priority, VecDeque::new()));
                index
            });
            self.lines[index].1.push_back(addr);
        }
    }

    /// The consumer whose turn it is, and how many messages it may have before the next one's.
    pub(super) fn next(&mut self) -> Option<(ConsumerAddr, u64)> {
        if let Some(single_active) = &mut self.single_active {
            let addr = single_active.elect(&self.all)?;
            return Some((addr, self.all[&addr].capacity())).filter(|&(_, capacity)| capacity > 0);
        }
        for (_, line) in &mut self.lines {
            while let Some(&addr) = line.front() {
                if let Some(consumer) = self.all.get_mut(&addr) {
                    match consumer.capacity() {
                        0 => consumer.in_line = false,
                        capacity => {
                            return Some((addr, if line.len() == 1 { capacity } else { 1 }));
                        }
                    }
                }
                line.pop_front();
            }
        }
        None
    }

    /// Ends the turn of the consumer that [`Consumers::next`] named.
    pub(super) fn end_turn(&mut self, addr: ConsumerAddr) {
        let consumer = self.get(addr);
        consumer.in_line &= consumer.capacity() > 0;
        let stays = consumer.in_line;
        if let Some((_, line)) = self.lines.iter_mut().find(|(_, line)| !line.is_empty()) {
            line.pop_front();
            line.extend(stays.then_some(addr));
        }
    }

    pub(super) fn get(&mut self, addr: ConsumerAddr) -> &mut Consumer {
        self.all.get_mut(&addr).expect("it has just been named")
    }
}
