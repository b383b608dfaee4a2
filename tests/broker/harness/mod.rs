//! What every topic shares: the broker as a process, and two clients for it.

// Each topic uses its own part.
#![allow(dead_code, unused_imports)]

mod api;
mod bulk;
mod bystander;
mod client;
pub mod commands;
mod load;
mod numbered;
mod process;
mod raw;
mod resets;
mod seccomp;
mod tunnel;

use std::time::{Duration, Instant};

use futures_lite::FutureExt;

pub use self::api::Api;
pub use self::bulk::{Refusal, encoded};
pub use self::bystander::{capped, capped_settings, with_memory};
pub use self::client::{Client, arguments, persistent, text, transient};
pub use self::numbered::{Feed, number_of};
pub use self::process::{Broker, Exit, leveret, put_back, run, snapshot};
pub use self::raw::{Delivered, Raw};
pub use self::resets::ResettingClients;
pub use self::seccomp::refusing;
pub use self::tunnel::{Authority, tunnel};

/// Only a test that fails waits this long.
pub const TIMEOUT: Duration = Duration::from_secs(120);

/// Polls until `probe` gives something. `what` completes "waiting for".
#[track_caller]
pub fn poll<T>(what: &str, mut probe: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + TIMEOUT;
    loop {
        if let Some(found) = probe() {
            return found;
        }
        assert!(Instant::now() < deadline, "gave up waiting for {what}");
        std::thread::sleep(Duration::from_millis(5));
    }
}

#[track_caller]
pub fn until(what: &str, mut holds: impl FnMut() -> bool) {
    poll(what, || holds().then_some(()));
}

/// Blocks on one of lapin's futures, and fails the test rather than hang.
#[track_caller]
pub fn wait<T>(future: impl Future<Output = T>) -> T {
    let timeout = async {
        async_io::Timer::after(TIMEOUT).await;
        None
    };
    futures_lite::future::block_on(async { Some(future.await) }.or(timeout)).expect("no answer")
}
