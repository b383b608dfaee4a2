//! The threads of a run: workers move bytes, and a controller decides when to stop.

pub mod controller;
pub mod redial;
pub mod socket;
pub mod worker;
