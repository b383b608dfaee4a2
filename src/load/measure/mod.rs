//! Counts and latencies, from the samples of each worker to the outcome of a run.

pub mod measurements;
pub mod outcome;
pub mod pause;
pub mod process;
pub mod recorder;
pub mod sampling;
