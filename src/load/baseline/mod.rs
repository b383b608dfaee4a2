//! Stand-ins for a broker, which show what the machine's network and disk allow.

pub mod disk;
pub mod relay;
