//! Every limit, from just below and just above, under a memory cap and beside a quiet client.

mod connections;
mod http;
mod messages;
mod topology;

use std::time::{Duration, Instant};

use crate::harness::Refusal;

#[track_caller]
fn refused(outcome: Result<(), Refusal>, code: u16, words: &str) {
    let refusal = outcome.expect_err("it was granted");
    assert!(refusal.0 == code && refusal.1.contains(words), "{refusal:?}");
}

/// Asserts that something which began at `start` has just ended by its time limit.
#[track_caller]
fn timed_out(start: Instant, limit_ms: u64) {
    let (took, limit) = (start.elapsed(), Duration::from_millis(limit_ms));
    assert!(took > limit.mul_f32(0.95) && took < limit + Duration::from_secs(3), "{took:?}");
}

fn sleep_most_of(limit_ms: u64) {
    std::thread::sleep(Duration::from_millis(limit_ms) - Duration::from_secs(2));
}
