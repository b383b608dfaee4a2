//! Settings, and every limit with its reason.

/// Tables and arrays are checked by recursion. Real headers nest three or four deep.
pub const FIELD_DEPTH_MAX: usize = 64;

/// What the load generator reads or writes at once. At 64 KiB, a message costs up to twice as much.
pub const LOAD_IO_BYTES: usize = 256 << 10;
/// The load generator encodes its messages beforehand, and holds them all in memory.
pub const LOAD_ENCODED_BYTES_MAX: usize = 2 << 30;
/// The largest body that RabbitMQ can be set to accept.
pub const LOAD_BODY_BYTES_MAX: usize = 512 << 20;
/// Clients, queues, bindings, keys or flows in one run. A flow's id has 24 bits, and the ids of
/// runs that share a queue should rarely meet.
pub const LOAD_OBJECTS_MAX: usize = 1_000_000;
