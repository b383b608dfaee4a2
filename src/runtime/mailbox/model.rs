//! The doorbell under loom, which tries every order of its steps with a few preemptions, and every
//! stale value that a load may see. The channel and the socket promise only release and acquire.

#[expect(clippy::duplicate_mod, reason = "the real code is what is to be checked")]
#[path = "doorbell.rs"]
mod doorbell;

use std::io;
use std::marker::PhantomData;
use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};

use loom::sync::atomic::{AtomicBool, AtomicUsize, fence};

/// Either end of a channel, which only counts its items.
struct Sender<T> {
    sent: Arc<AtomicUsize>,
    taken: std::sync::atomic::AtomicUsize,
    items: PhantomData<T>,
}

type Receiver<T> = Sender<T>;

fn unbounded<T>() -> (Sender<T>, Receiver<T>) {
    let sent = Arc::new(AtomicUsize::new(0));
    let end = || Sender { sent: sent.clone(), taken: 0.into(), items: PhantomData };
    (end(), end())
}

impl<T> Sender<T> {
    fn send(&self, _: T) -> usize {
        self.sent.fetch_add(1, Release)
    }

    fn is_empty(&self) -> bool {
        self.sent.load(Acquire) == self.taken.load(Relaxed)
    }

    /// Counts an item as taken. The model stores no items, so it returns none.
    fn try_recv(&self) -> Result<T, ()> {
        self.taken.fetch_add((!self.is_empty()).into(), Relaxed);
        Err(())
    }
}

/// Either end of a socket pair, and whether that has bytes to read.
struct UnixStream(Arc<AtomicBool>);

impl UnixStream {
    fn pair() -> io::Result<(Self, Self)> {
        let has_bytes = Arc::new(AtomicBool::new(false));
        Ok((Self(has_bytes.clone()), Self(has_bytes)))
    }

    fn set_nonblocking(&self, _: bool) -> io::Result<()> {
        Ok(())
    }

    fn drain(&self) -> bool {
        self.0.swap(false, AcqRel)
    }
}

impl io::Write for &UnixStream {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.swap(true, AcqRel);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Each sender sends its count of items, while the receiver acts as the event loop does. It is
/// woken `other_wakes` times by something else, and is left asleep once its bell is silent.
fn check(counts: &'static [usize], other_wakes: usize, preemptions: usize) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(preemptions);
    model.check(move || {
        let (sender, mailbox) = doorbell::mailbox().unwrap();
        let sender = Arc::new(sender);
        let start = |&count| {
            let sender = sender.clone();
            loom::thread::spawn(move || (0..count).for_each(|_| sender.send(())))
        };
        let senders: Vec<_> = counts.iter().map(start).collect();
        let mut other_wakes = 0..other_wakes;
        while !mailbox.may_sleep() || other_wakes.next().is_some() || mailbox.bell.drain() {
            mailbox.note_awake();
            mailbox.try_receive();
        }
        senders.into_iter().for_each(|thread| thread.join().unwrap());
        assert!(
            mailbox.is_empty() || mailbox.bell.drain(),
            "it sleeps on with an item in its mailbox"
        );
    });
}

#[test]
fn no_item_is_slept_through_whatever_else_wakes_the_receiver() {
    check(&[2], 0, 4);
    check(&[2], 1, 3);
}

#[test]
fn one_ring_serves_two_senders() {
    check(&[1, 1], 0, 2);
}
