//! Every limit, with its reason.

pub const KIB: usize = 1 << 10;
pub const MIB: usize = 1 << 20;

// ---- Memory ----

/// What is resident of the program's code and the C library's, once every feature has run.
pub const CODE_BYTES: usize = 16 * MIB;
/// The same with the threads other than shards.
pub const PROGRAM_BYTES: usize = CODE_BYTES + 2 * MIB;
/// What each shard takes: its ring, stacks, scratch space and part-filled pages of the allocator.
pub const CORE_BYTES: usize = 3 * MIB;
/// The least that must be left for messages, definitions and clients.
pub const WORKING_MIN_BYTES: usize = 8 * MIB;
/// Nothing tells a shard when another has freed memory. So one that waits looks again after an
/// eighth of the time for which it has waited, and after this at the latest.
pub const ROOM_POLL_MAX_MS: u64 = 50;
/// How long a client may take nothing of a large message while others wait for its room. A blocking
/// client does not read while it works on an earlier message.
pub const LARGE_STALL_MS: u64 = 60_000;
/// The same while unread output fills its share. It is shorter, as no queue delivers meanwhile.
pub const OUTPUT_STALL_MS: u64 = 20_000;

// ---- Connections and the handshake ----

/// What an idle connection takes, before it opens a channel.
pub const CONNECTION_BYTES: usize = 2 * KIB;
/// How many clients of one listener may be in a PROXY header or a TLS handshake at once.
pub const PENDING_HANDSHAKES_MAX: usize = 2048;
/// The longest PROXY header. Version 1 has at most 107 bytes, and version 2's extensions, as load
/// balancers fill them, take hundreds.
pub const PROXY_HEADER_MAX_BYTES: usize = 4 * KIB;
/// The most of an unfinished TLS record or handshake message that is kept. A record has at most 18
/// KiB, and the rest is for a client's chain of certificates.
pub const TLS_UNFINISHED_MAX_BYTES: usize = 32 * KIB;
/// The time for a handshake, as in RabbitMQ, and for the reply to `connection.close`.
pub const HANDSHAKE_TIMEOUT_MS: u64 = 10_000;
/// The largest frame from a client that has not logged in. A token fits.
pub const HANDSHAKE_FRAME_MAX_BYTES: usize = 16 * KIB;
/// The lowest `frame_max` that AMQP allows. Older clients ask for exactly this.
pub const FRAME_MIN_BYTES: usize = 4 * KIB;
/// Reading stops while this much of a client's replies and returns is unsent.
pub const UNSENT_REPLIES_MAX_BYTES: usize = 256 * KIB;

// ---- Failed logins ----

/// How many steps of the time of day are remembered, and how many downtimes that were counted late.
/// Each reboot may add one of each, and all are stored every minute.
pub const TIME_HISTORY_MAX: usize = 128;
/// Two clocks are read one after the other, in whole milliseconds, so their difference varies by
/// this much although neither is set.
pub const CLOCK_JITTER_MS: u64 = 2;

/// How long a wrong password counts against its address, and the longest that a login is delayed.
/// Java's client and py-amqp give up on a handshake after 5 seconds.
pub const GUESS_WINDOW_MS: u64 = 4000;
/// This many wrong passwords cause no delay.
pub const GUESSES_FREE: u64 = 5;
/// What each further wrong password adds to the delay. It holds one client to about five a second.
pub const GUESS_DELAY_MS: u64 = 20;
/// A wrong password that is given again waits this long, which calms a client that retries at once.
pub const GUESS_REPEAT_MS: u64 = 200;
/// How many wrong passwords a shard remembers, in at most 2 MiB. The oldest goes first.
pub const GUESSES_MAX: usize = 8192;
/// Of the logins from one address that wait at once under one name, this many are told their
/// outcome. It is more than a guesser can keep open with the usual 1,024 descriptors, and holds one
/// that has more to a few hundred guesses a second.
pub const DELAYED_LOGINS_MAX: usize = 1280;

// ---- Channels and consumers ----

/// Closing a channel or changing its prefetch visits all its consumers in one step, which for this
/// many takes about 15 ms. Real channels have thousands at most. RabbitMQ has no limit.
pub const CHANNEL_CONSUMERS_MAX: usize = 1 << 15;
/// A shard has room for this much of connections, channels and consumers as part of [`CORE_BYTES`].
pub const CLIENTS_MIN_BYTES: usize = 256 * KIB;
/// The same for the records of unacknowledged deliveries.
pub const TRACKING_MIN_BYTES: usize = 128 * KIB;
/// The memory that a connection may always use for channels and consumers, whatever others use.
pub const CLIENT_FREE_BYTES: usize = 16 * KIB;
/// For this long, frames that still come for a closed channel are discarded. It covers a slow round
/// trip.
pub const CLOSED_CHANNEL_GRACE_MS: u64 = 1000;

/// However many consumers share the budget, each may be sent this much at a time.
pub const WINDOW_MIN_BYTES: usize = 4 * KIB;
/// How long a new message is spared its TTL and the length limit while its queue waits for a
/// channel to grant prefetch credit. That takes microseconds unless the shards are overloaded.
pub const CREDIT_WAIT_MS: u64 = 500;

// ---- Messages, routing and queues ----

/// How deep tables and arrays may nest, as they are checked by recursion. Real headers nest three
/// or four deep.
pub const FIELD_DEPTH_MAX: usize = 64;
/// How many routing keys a message may have, with `CC` and `BCC`. Each one multiplies its cost.
pub const ROUTING_KEYS_MAX: usize = 1024;
/// The most work for routing one message, in steps of a few nanoseconds. Each queue reached takes
/// 2, and each exchange 48 plus 16 for each key, so this also bounds the graph of exchanges.
pub const ROUTE_STEPS_MAX: usize = 1 << 21;
/// What one `tx.commit` may publish. It waits in memory, so the memory limit can lower this.
pub const TRANSACTION_MAX_BYTES: usize = 256 * MIB;
/// When unfinished messages and transactions fill their budget, a connection whose own have not
/// grown for this long is closed to make room. The same holds for direct replies that are not read.
/// It is also how long anything waits for traces and events that a full store does not take.
pub const STALL_MS: u64 = 5000;
/// Ten years, as in RabbitMQ: the longest TTL, expiry or retry delay.
pub const DURATION_MAX_MS: u64 = 315_360_000_000;
/// How many ids a queue may remember. Each takes about 24 bytes, and is written at each checkpoint.
pub const DEDUPLICATION_CACHE_MAX: u64 = 1 << 20;
/// How far beyond its deliveries a queue's messages may be flagged `redelivered` by a crash. It grows
/// from the least only while consumers take more than that during one sync of the disk.
pub const DELIVERY_LOOKAHEAD_MIN: u64 = 64;
pub const DELIVERY_LOOKAHEAD_MAX: u64 = 32 * 1024;
/// How long a queue waits before it offers a refused dead letter or delayed message again. The
/// pause doubles while nothing is taken.
pub const REOFFER_PAUSE_MIN_MS: u64 = 10;
pub const REOFFER_PAUSE_MAX_MS: u64 = 1000;

// ---- Patterns in permissions, policies and filters ----

/// The longest pattern. Shards run patterns, and real ones are a line long.
pub const PATTERN_MAX_BYTES: usize = 8 * KIB;
/// PCRE's match limit, from one starting place in a name. A list of alternatives takes one step for
/// each.
pub const PATTERN_STEPS_MAX: usize = 20_000;
/// The memory that one match may use for backtracking. A group repeated over a whole name takes
/// about 100 KiB.
pub const PATTERN_HEAP_MAX_KIB: usize = 1024;
/// How long filtering a list by a pattern may take. Any user of the API can ask for that, and all
/// requests share one thread.
pub const FILTER_MS: u64 = 2000;

// ---- Shards, and the work of one turn ----

/// How many shards there can be. Each keeps a mailbox for every other.
pub const SHARDS_MAX: usize = 1024;
/// How often heartbeats, timeouts and the store's upkeep are looked at.
pub const TICK_MS: u64 = 200;
/// How many commands and queues a shard attends to in a turn. A batch counts once for each queue.
pub const TURN_COMMANDS: usize = 16 * 1024;
/// The weight of the topology changes that a shard applies in a turn: a few hundred bindings.
pub const TURN_CHANGE_BYTES: usize = 128 * KIB;
/// How many routing steps one connection's publishes, or a shard's dead letters, may take in a
/// turn.
pub const TURN_ROUTE_STEPS: usize = 1 << 20;
/// What it costs a queue to take a batch, in routing steps.
pub const ENQUEUE_STEPS: usize = 128;
/// How many of a channel's records of unacknowledged deliveries are settled in a turn.
pub const TURN_SPANS: usize = 4096;
/// How many batches one queue may handle in a turn. The rest waits until sockets have been served.
pub const QUEUE_TURN_STEPS: u32 = 4096;
/// How many bytes of messages one queue may rewrite or discard in a turn.
pub const QUEUE_TURN_BYTES: usize = 512 * KIB;
/// When one event makes more commands than this, such as closing a channel with many consumers,
/// they are sent at a steady pace.
pub const UNPACED_COMMANDS_MAX: usize = 8;
/// That pace. Any shard handles commands faster.
pub const PACED_COMMANDS_EACH_MS: usize = 256;
/// How long a settlement may wait to share a journal write with something that needs one.
pub const JOURNAL_LINGER_MS: u64 = 20;

// ---- Socket reads and writes ----

/// The size of a socket read or write. Smaller ones cost up to twice as much for each message.
pub const SOCKET_BATCH_BYTES: usize = 256 * KIB;
/// A socket whose last read was smaller than this does not wait behind those that stream.
pub const LIGHT_READ_BYTES: usize = 4 * KIB;
/// What TLS seals for a socket that seems full, and so about what it keeps for one that is.
pub const SEALED_MIN_BYTES: usize = 4 * KIB;
/// A kernel that is short of memory takes less than its sockets have room for. Once so many of a
/// shard's have been left with a sealed batch, TLS seals one record at a time.
pub const SEALED_BATCHES_MAX: usize = 2;
/// From this size a body is cheaper to write from where it lies than to copy.
pub const VECTORED_BODY_BYTES: usize = 8 * KIB;

// ---- Migration of connections between shards ----

/// A publisher migrates to its queue's shard after this many messages or batches, so that one which
/// connects for each message never does.
pub const MIGRATE_AFTER_ROUTES: u32 = 16;
/// How many connections may migrate to one queue. The others go on sharing its socket work.
pub const QUEUE_MIGRATIONS_MAX: u32 = 4;
/// How many more connections may migrate to a shard than have migrated away from it.
pub const SHARD_SURPLUS_MAX: i64 = 4;

// ---- Stopping and logging ----

/// At a stop, how long acknowledgements that are on their way are still read.
pub const STOP_DRAIN_MS: u64 = 100;
/// At a stop, how long clients have to answer `connection.close`.
pub const STOP_GRACE_MS: u64 = 1000;
/// How long dead letters may stand still on a full disk before a stop gives them up, or before a
/// queue that ends answers without them. A busy disk finishes a sync well within this.
pub const DRAIN_STALL_MS: u64 = 2000;
/// The same for a stop on a disk that has room. It is under the 20 s after which a stop fails.
pub const STOP_STALL_MS: u64 = 16_000;
/// How much of the log may wait for stderr. Further lines are dropped and counted.
pub const LOG_BACKLOG_MAX_BYTES: usize = 2 * MIB;

// ---- HTTP ----

/// The connections of all HTTP listeners, where memory allows. Each takes a descriptor that an AMQP
/// client could have had.
pub const HTTP_CONNECTIONS_MAX: usize = 768;
/// The further connections for logins that wait because of wrong passwords, where memory and
/// descriptors allow. Guesses then take no place from others, and seldom lose their own.
pub const HTTP_DELAYED_LOGINS_MAX: usize = 4096;
/// The connections that any memory limit allows. A browser opens six.
pub const HTTP_CONNECTIONS_MIN: usize = 16;
/// What an HTTP connection takes at most: a head, a small body, and a part of an answer.
pub const HTTP_CONNECTION_BYTES: usize = 64 * KIB;
/// A request whose body is no longer than this waits for no memory.
pub const HTTP_SMALL_BODY_BYTES: usize = 2 * KIB;
/// An answer is kept and sent in parts of this size.
pub const HTTP_PART_BYTES: usize = 16 * KIB;
/// How much of an answer the kernel takes before it can send it. Its default is megabytes, which a
/// container is charged for, and which hide for seconds whether a client reads.
pub const HTTP_UNSENT_BYTES: usize = 128 * KIB;
/// While others wait for a slot, a connection that has waited this long can lose its own.
pub const HTTP_CROWDED_MS: u64 = 1000;
/// While others wait for memory, a transfer that holds some ends if it stands still for this long.
pub const HTTP_STALLED_MS: u64 = 2000;
/// It also ends if it has lasted this long, which leaves those who wait time to be served.
pub const HTTP_SLOW_MS: u64 = HTTP_REQUEST_MS / 2;
/// How often one who waits looks for a connection to displace.
pub const HTTP_DISPLACE_MS: u64 = 50;
/// The parameters of a query. No endpoint has more than ten.
pub const HTTP_PARAMETERS_MAX: usize = 32;
/// The keys of one JSON object in a request. No more fit in the table that it would become.
pub const JSON_KEYS_MAX: usize = 1 << 15;
/// After this an HTTP connection takes no further request, and is cut once it stands still as long.
pub const HTTP_CONNECTION_MS: u64 = 120_000;
/// The size of a request's line and headers, as in Node.js. RabbitMQ allows 4 KiB for one header.
pub const HTTP_HEAD_MAX_BYTES: usize = 16 * KIB;
/// How long a request's line and headers may take to come, and how long a connection may idle.
pub const HTTP_HEAD_MS: u64 = 10_000;
/// How long a request's body may take to come, and again how long its answer may take.
pub const HTTP_REQUEST_MS: u64 = 30_000;
/// The body of a request, other than a publish or an import.
pub const HTTP_BODY_MAX_BYTES: usize = 256 * KIB;
/// A login to the console lasts a long working day.
pub const SESSION_MS: u64 = 12 * 60 * 60 * 1000;
/// How many console logins a user may have. It is enough for a team, and bounds their memory.
pub const SESSIONS_PER_USER_MAX: usize = 64;

// ---- The management API ----

/// A message's properties, or a declaration's arguments, that come through the HTTP API. With the
/// rest of its frame, each fits the `frame_max` that clients have by default.
pub const API_TABLE_MAX_BYTES: usize = 128 * KIB - 20;
/// The largest import of definitions. A million queues fit. Only an administrator can send one.
pub const DEFINITIONS_MAX_BYTES: usize = 128 * MIB;
/// Getting messages over HTTP stops after this many bytes, as the answer is built in memory.
pub const HTTP_GET_MAX_BYTES: usize = 32 * MIB;
/// How many messages one page of a browse has at most. It is bounded in bytes as a get is.
pub const BROWSE_COUNT_MAX: usize = 1000;
/// How many messages of a redrive are on their way at once.
pub const REDRIVE_WINDOW_MESSAGES: u64 = 16 * 1024;
/// A filtered redrive stops when the numbers of what it leaves behind take this much memory, which
/// is so for 20 million messages at the least, or when it has counted this many target queues.
pub const REDRIVE_LEFTOVERS_MAX_BYTES: usize = 4 * MIB;
pub const REDRIVE_TARGETS_MAX: usize = 1 << 18;
/// The most rows in a page of a list, as in RabbitMQ.
pub const PAGE_SIZE_MAX: usize = 500;
/// How many queues, or connections, channels and consumers, a shard reports at a time.
pub const REPORT_ROWS: usize = 256;
/// How many of a shard's queues may read the disk in one report, to learn the age of their oldest
/// message.
pub const HEAD_AGE_READS_MAX: usize = 16;
/// How long a request waits for another node's report before it goes on without, and for another
/// node's queue, which may have to read its disk.
pub const PEER_REPORT_MS: u64 = 3000;
pub const PEER_QUEUE_MS: u64 = HTTP_REQUEST_MS / 2;
/// How many of other nodes' questions the admin thread works on, and how many of their packets may
/// wait for it.
pub const PEER_QUESTIONS_MAX: usize = 256;
pub const PEER_PACKETS_MAX: usize = 1024;
/// A page of messages for another node ends at this size, as it shares its link with replication.
pub const PEER_PAGE_MAX_BYTES: usize = 4 * MIB;
/// Rates are taken over this long, as in RabbitMQ.
pub const RATE_INTERVAL_MS: u64 = 5000;
/// The most memory that the history of rates and depths takes, and the part of the HTTP share that
/// it may take where that is less.
pub const HISTORY_MAX_BYTES: usize = 32 * MIB;
pub const HISTORY_SHARE_DIVISOR: usize = 16;
/// The most steps of one figure's history that a request may ask for, as in RabbitMQ, and the most
/// for all the rows of a list together.
pub const SAMPLE_STEPS_MAX: u64 = 500;
pub const LIST_SAMPLE_STEPS_MAX: u64 = 250_000;
/// The most that a trace has of a message's headers, and again of the names of its queues and keys.
/// Together they fit the usual `frame_max`.
pub const TRACE_HEADERS_MAX_BYTES: usize = 32 * KIB;
/// How many taps may be open, how many messages one shows in a second, and how much of each.
pub const TAPS_MAX: usize = 16;
pub const TAP_RATE_MAX: usize = 1000;
pub const TAP_BODY_MAX_BYTES: usize = 64 * KIB;
pub const TAP_PROPERTIES_MAX_BYTES: usize = 8 * KIB;
/// A tap ends when nobody has read from it for this long.
pub const TAP_LEASE_MS: u64 = 10_000;
/// After this long it gives way to a new tap of its user for which there is no room.
pub const TAP_LEFT_MS: u64 = 500;
/// How many keys that reached no queue an exchange remembers.
pub const UNROUTABLE_KEYS_MAX: usize = 16;
/// The headers that are kept with one of those keys, and with those of all exchanges together.
pub const UNROUTABLE_HEADERS_MAX_BYTES: usize = KIB;
pub const UNROUTABLE_ALL_HEADERS_MAX_BYTES: usize = 128 * KIB;
/// How many of the queues that a channel publishes to are noted.
pub const PUBLISHED_QUEUES_MAX: usize = 8;
/// How many matching bindings, and how many near misses, an explanation lists for one exchange.
pub const EXPLAIN_MATCHES_MAX: usize = 1000;
pub const EXPLAIN_MISSES_MAX: usize = 10;
/// Describing a near miss takes time, so only this many exchanges of a route get any.
pub const EXPLAIN_MISSING_HOPS_MAX: usize = 32;

// ---- The load generator ----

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

/// In a cluster, a queue that has no leader holds its publishes and requests this long before it refuses
/// them. That outlasts an election after a leader has fallen silent, several times over.
pub const LEADERLESS_WAIT_MS: u64 = 10_000;
/// Leaders pause for a backup's cut, which takes a few syncs. They go on after this long if its node has died.
pub const BACKUP_PAUSE_MS: u64 = 1000;
/// A node serves for this long after a status that the catalog's leader has answered. It is gone
/// when that has passed, so this is how long a frozen node can hold the others up.
pub const LEASE_MS: u64 = 1000;
/// A node without a lease for this long closes its clients, so that they go elsewhere.
pub const ISOLATION_MS: u64 = 4000;
/// How long a node that stops tries to hand over what it leads.
pub const HANDOVER_MS: u64 = 2000;
/// A group that could not be handed to its first member is not offered again sooner.
pub const REBALANCE_PAUSE_MS: u64 = 5000;
/// With the most cores, the streams of so many nodes still have ids.
pub const NODES_MAX: usize = 9;
