//! Every limit, with its reason.

pub const KIB: usize = 1 << 10;
pub const MIB: usize = 1 << 20;

/// Tables and arrays are checked by recursion. Real headers nest three or four deep.
pub const FIELD_DEPTH_MAX: usize = 64;
/// The specification's floor. Older clients ask for exactly this.
pub const FRAME_MIN_BYTES: usize = 4 * KIB;
/// Until it has logged in, a client cannot make the broker hold more. A token fits.
pub const HANDSHAKE_FRAME_MAX_BYTES: usize = 16 * KIB;
/// As in RabbitMQ. The same goes for a client that does not answer `connection.close`.
pub const HANDSHAKE_TIMEOUT_MS: u64 = 10_000;
/// For this long, what still comes for a closed channel is discarded. It covers a slow round trip.
pub const STRAGGLER_GRACE_MS: u64 = 1000;
/// Ten years, as in RabbitMQ: the longest TTL, expiry or retry delay.
pub const DURATION_MAX_MS: u64 = 315_360_000_000;
/// A channel's end and a change of its prefetch visit all its consumers in one step, which for so
/// many takes about 15 ms. Real channels have thousands at most. RabbitMQ has no limit.
pub const CHANNEL_CONSUMERS_MAX: usize = 1 << 15;
/// Each key is routed, so a message's `CC` and `BCC` headers multiply its cost.
pub const ROUTING_KEYS_MAX: usize = 1024;
/// The work of routing one message, in steps of a few nanoseconds. A queue that it reaches takes
/// 2, and an exchange that it passes 48 and 16 for each key, so this also bounds the exchanges' graph.
pub const ROUTE_STEPS_MAX: usize = 1 << 21;
/// A connection is accepted for each so much of the memory limit. An idle one takes 3 KiB.
pub const CONNECTION_SHARE_BYTES: usize = 32 * KIB;
/// So much a connection may keep in channels and consumers, whatever other connections keep.
pub const CLIENT_FREE_BYTES: usize = 16 * KIB;
/// A remembered id takes about 80 bytes, and is written again at each checkpoint.
pub const DEDUPLICATION_CACHE_MAX: u64 = 1 << 20;
/// What one `tx.commit` may publish. It waits in memory, so the memory limit can lower this.
pub const TRANSACTION_MAX_BYTES: usize = 256 * MIB;
/// When unfinished messages fill their budget, one that has not grown for this long makes room.
pub const STAGING_STALL_MS: u64 = 5000;
/// Reading stops while this much of a client's replies and returns is unsent.
pub const UNSENT_REPLIES_MAX_BYTES: usize = 256 * KIB;
/// A requester that falls this far behind in reading its direct replies has its channel closed.
pub const DIRECT_REPLIES_MAX_BYTES: usize = 32 * MIB;
/// How many shards there can be. Each keeps a mailbox for every other.
pub const SHARDS_MAX: usize = 1024;
/// How many clients of one listener may be in a PROXY header or a TLS handshake at once.
pub const LOBBY_CLIENTS_MAX: usize = 2048;
/// Version 1 has at most 107. Version 2's extensions, as load balancers fill them, take hundreds.
pub const PROXY_HEADER_MAX_BYTES: usize = 4 * KIB;
/// A TLS record has at most 18 KiB. The rest is for a client's chain of certificates.
pub const TLS_UNFINISHED_MAX_BYTES: usize = 32 * KIB;
/// Lines of the log that stderr has not taken. Beyond this they are dropped and counted.
pub const LOG_BACKLOG_MAX_BYTES: usize = 2 * MIB;

/// Smaller reads and writes cost up to twice as much for each message.
pub const SOCKET_BATCH_BYTES: usize = 256 * KIB;
/// A socket whose last read was smaller than this does not wait behind those that stream.
pub const LIGHT_READ_BYTES: usize = 4 * KIB;
/// From this size a body is cheaper to write from where it lies than to copy.
pub const VECTORED_BODY_BYTES: usize = 8 * KIB;
/// However many consumers share the budget, each may be sent this much at a time.
pub const WINDOW_MIN_BYTES: usize = 4 * KIB;
/// How many runs one queue may handle in a turn. The rest waits until sockets have been served.
pub const QUEUE_TURN_STEPS: u32 = 4096;
/// How many bytes of messages one queue may rewrite or discard in a turn.
pub const QUEUE_TURN_BYTES: usize = 512 * KIB;
/// How many commands and queues a shard attends to in a turn. A run counts once for each queue.
pub const TURN_COMMANDS: usize = 16 * 1024;
/// The weight of the topology changes that a shard applies in a turn: a few hundred bindings.
pub const TURN_CHANGE_BYTES: usize = 128 * KIB;
/// How many steps of routing one connection's publishes, or a shard's dead letters, may take in a turn.
pub const TURN_ROUTE_STEPS: usize = 1 << 20;
/// What it costs a queue to take a run, in steps of routing.
pub const ENQUEUE_STEPS: usize = 128;
/// How many of a channel's records of deliveries are settled in a turn.
pub const TURN_SPANS: usize = 4096;
/// A publisher moves to its queue's shard after this many messages or batches, so that one which
/// connects for each message never does.
pub const MOVE_AFTER_ROUTES: u32 = 16;
/// How many connections may move to one queue. The others go on sharing its socket work.
pub const QUEUE_MIGRATIONS_MAX: u32 = 4;
/// How many more connections may move to a shard than have moved away from it.
pub const SHARD_SURPLUS_MAX: i64 = 4;
/// When one event makes more commands than this, such as the end of a channel with many consumers,
/// they are sent so many each millisecond. Any shard handles them faster than that.
pub const UNPACED_COMMANDS_MAX: usize = 8;
pub const PACED_COMMANDS_EACH_MS: usize = 256;
/// How often heartbeats, timeouts and the store's upkeep are looked at.
pub const TICK_MS: u64 = 200;
/// How long a settlement may wait for a journal write that somebody else needs.
pub const JOURNAL_LINGER_MS: u64 = 20;
/// How long a new message is kept from its TTL and the length limit while a channel's answer to a
/// request for prefetch is on its way. That takes microseconds unless the shards are overloaded.
pub const CREDIT_WAIT_MS: u64 = 500;
/// How long a queue waits before it offers a refused dead letter or delayed message again. The
/// pause doubles while nothing is taken.
pub const REOFFER_PAUSE_MIN_MS: u64 = 10;
pub const REOFFER_PAUSE_MAX_MS: u64 = 1000;

/// At a stop, how long acknowledgements that are on their way are still read.
pub const STOP_DRAIN_MS: u64 = 100;
/// At a stop, how long clients have to answer `connection.close`.
pub const STOP_GRACE_MS: u64 = 1000;

/// How long a wrong password counts against its source, and the longest that a login waits for it.
/// Java's client and py-amqp give up on a handshake after 5 seconds.
pub const GUESS_WINDOW_MS: u64 = 4000;
/// So many responders cost nothing.
pub const GUESSES_FREE: u64 = 5;
/// What each further one adds to the wait. It holds one client to about five guesses a second.
pub const GUESS_DELAY_MS: u64 = 20;
/// A wrong password that is given again waits this long, which calms a client that retries at once.
pub const GUESS_REPEAT_MS: u64 = 200;
/// How many wrong passwords a shard remembers, in at most 2 MiB. The oldest goes first.
pub const GUESSES_MAX: usize = 8192;
/// How many logins of one source may wait at once. It leaves HTTP connections for other sources.
pub const DELAYED_LOGINS_MAX: usize = HTTP_CONNECTIONS_MAX / 8 * 7;

/// Patterns are compiled once, and run by shards. Real ones are a line long.
pub const PATTERN_MAX_BYTES: usize = 8 * KIB;
/// PCRE's steps from one starting place in a name. A long list of alternatives takes one for each.
pub const PATTERN_STEPS_MAX: usize = 20_000;
/// What one match may hold to backtrack by. A group repeated over a whole name takes about 100.
pub const PATTERN_HEAP_MAX_KIB: usize = 1024;
/// Any user of the API can filter a list by a pattern, and all requests share one thread.
pub const FILTER_MS: u64 = 2000;
/// The `frame_max` of the connections that the management API works through.
pub const INSIDE_FRAME_BYTES: usize = 128 * KIB;
/// For each HTTP listener. Each takes a descriptor that a client of the broker could have had.
pub const HTTP_CONNECTIONS_MAX: usize = 256;
/// A request's line and headers.
pub const HTTP_HEAD_MAX_BYTES: usize = 64 * KIB;
/// How long those may take to come, which is also how long a connection may idle.
pub const HTTP_HEAD_MS: u64 = 10_000;
/// How long a request's body may take to come, and again how long its answer may take.
pub const HTTP_REQUEST_MS: u64 = 30_000;
/// The body of a request, other than a publish or an import.
pub const HTTP_BODY_MAX_BYTES: usize = 256 * KIB;
/// A million queues fit. Only an administrator can send this much.
pub const DEFINITIONS_MAX_BYTES: usize = 128 * MIB;
/// Getting messages over HTTP stops after this many bytes, as the answer is built in memory.
pub const HTTP_GET_MAX_BYTES: usize = 32 * MIB;
/// How many messages one page of a browse has at most. It is bounded in bytes as a get is.
pub const BROWSE_COUNT_MAX: usize = 1000;
/// How many messages of a redrive are on their way at once.
pub const REDRIVE_WINDOW_MESSAGES: u64 = 16 * 1024;
/// A filtered redrive stops when what it leaves behind lies in this many pieces, of 80 bytes each.
pub const REDRIVE_FRAGMENTS_MAX: usize = 1 << 18;
/// As in RabbitMQ.
pub const PAGE_SIZE_MAX: usize = 500;
/// How many queues, or connections, channels and consumers, a shard reports at a time.
pub const REPORT_ROWS: usize = 256;
/// For the age of their oldest message, so many of a shard's queues may read in one sweep.
pub const DATING_READS_MAX: usize = 16;
/// How many keys that reached no queue an exchange remembers.
pub const UNROUTABLE_KEYS_MAX: usize = 16;
/// How many matching bindings, and how many near misses, an explanation lists for one exchange.
pub const EXPLAIN_MATCHES_MAX: usize = 1000;
pub const EXPLAIN_MISSES_MAX: usize = 10;
/// Wording a near miss takes time, so only this many exchanges on a way get any.
pub const EXPLAIN_MISSING_HOPS_MAX: usize = 32;
/// Rates are taken over this long, as in RabbitMQ.
pub const RATE_INTERVAL_MS: u64 = 5000;
/// After this an HTTP connection takes no further request, and after twice this it is cut.
pub const HTTP_CONNECTION_MS: u64 = 120_000;
/// A login to the console lasts a long working day.
pub const SESSION_MS: u64 = 12 * 60 * 60 * 1000;
/// Enough for a team that shares a user. It bounds the memory that logins can take.
pub const SESSIONS_PER_USER_MAX: usize = 64;

/// What the load generator reads or writes at once. At 64 KiB, a message costs up to twice as much.
pub const LOAD_IO_BYTES: usize = 256 << 10;
/// The load generator encodes its messages beforehand, and holds them all in memory.
pub const LOAD_ENCODED_BYTES_MAX: usize = 2 << 30;
/// What the relay holds for a consumer that has no credit. It is far above any usual `--in-flight`.
pub const LOAD_RELAY_HELD_BYTES_MAX: usize = 256 << 20;
/// The largest body that RabbitMQ can be set to accept.
pub const LOAD_BODY_BYTES_MAX: usize = 512 << 20;
/// Clients, queues, bindings, keys or flows in one run. A flow's id has 24 bits, and the ids of
/// runs that share a queue should rarely meet.
pub const LOAD_OBJECTS_MAX: usize = 1_000_000;
