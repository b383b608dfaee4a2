// The shapes of the API's answers, as far as the console reads them.

/**
 * @typedef {Record<string, unknown>} Table
 * @typedef {{ rate: number, samples?: { sample: number, timestamp: number }[] }} Rate
 * @typedef {Partial<Record<`${string}_details`, Rate>> & { publish?: number }} Stats
 * @typedef {{ vhost: string, name: string }} Named
 * @typedef {{ name: string, tags: string[], limits?: Limits }} User
 * @typedef {Record<string, unknown>} Limits Numbers, of which some may be too large for JavaScript's.
 * @typedef {{ vhost: string, user: string, exchange?: string } & Record<string, string>} Permission
 * @typedef {Record<"configure" | "write" | "read" | "publish", boolean>} Rights
 * @typedef {{ count: number, names: string[] }} SomeNames
 * @typedef {{ messages_ready: number, messages_unacknowledged: number } & Stats} Backlog
 */

/**
 * @template T
 * @typedef {{ items: T[], filtered_count: number, total_count: number, page: number }} Page
 */

/**
 * @typedef {object} Overview
 * @property {string} cluster_name
 * @property {string} node
 * @property {string} product_version
 * @property {{ name: string }[]} exchange_types
 * @property {Stats} message_stats
 * @property {Backlog} queue_totals
 * @property {Record<string, number>} object_totals
 */

/**
 * @typedef {{ name: string, running: boolean, being_drained: boolean }} NodeEntry
 * @typedef {{ leader?: string, members?: string[], online?: string[] }} Copies
 * @typedef {NodeEntry & NodeLoad} Node
 *
 * @typedef {object} NodeLoad Only a node that answers has it.
 * @property {number} uptime
 * @property {number} mem_used
 * @property {number} mem_limit
 * @property {number} disk_free
 * @property {number} disk_free_limit
 * @property {boolean} disk_free_alarm
 * @property {boolean} mem_alarm
 * @property {{ busy: number, connections: number }[]} cores
 */

/**
 * @typedef {object} Declared
 * @property {string} type
 * @property {boolean} durable
 * @property {boolean} auto_delete
 * @property {boolean} [internal]
 * @property {boolean} [exclusive]
 * @property {Table} arguments
 * @property {string} [policy]
 * @property {string} [operator_policy]
 * @property {string} [alternate_exchange]
 * @property {Rights} user_rights Only a record that is asked for by itself has them.
 * @property {Table} [effective_policy_definition]
 * @property {Stats} [message_stats]
 * @property {number} [messages_delayed]
 */

/**
 * @typedef {object} TimeInQueue
 * @property {number} count
 * @property {number} sum_ms
 * @property {{ le_ms: number | null, count: number }[]} buckets
 */

/**
 * @typedef {object} QueueStats
 * @property {string} state
 * @property {string} node
 * @property {number} [core]
 * @property {number} consumers
 * @property {number} messages
 * @property {number} message_bytes
 * @property {number} [oldest_message_age_ms]
 * @property {TimeInQueue} [time_in_queue]
 * @property {Consumer[]} [consumer_details]
 *
 * @typedef {Named & Declared & Backlog & QueueStats & Copies} Queue
 * @typedef {Named & Declared} Exchange
 */

/**
 * @typedef {object} Binding
 * @property {string} source
 * @property {string} destination
 * @property {"queue" | "exchange"} destination_type
 * @property {string} routing_key
 * @property {Table} arguments
 * @property {string} [properties_key]
 * @property {string} [reason] Why a near miss does not match.
 */

/**
 * @typedef {object} Link A way from a queue or an exchange to another, as the broker has worked it out.
 * @property {string} source
 * @property {"queue" | "exchange"} source_type
 * @property {string} destination
 * @property {"queue" | "exchange"} destination_type
 * @property {boolean} destination_exists
 * @property {"binding" | "alternate" | "dead_letter"} via
 * @property {"always" | "likely" | "possible"} reach
 * @property {string} [routing_key]
 * @property {Binding[]} bindings The first ones.
 */

/**
 * @typedef {object} Dependents
 * @property {number} bindings
 * @property {SomeNames} auto_deleted_exchanges
 * @property {SomeNames} dead_letter_sources
 * @property {SomeNames} alternate_of
 */

/**
 * @typedef {object} VhostState
 * @property {string} name
 * @property {string} description
 * @property {string[]} tags
 * @property {string} [default_queue_type]
 * @property {boolean} tracing
 * @property {boolean} protected_from_deletion
 * @property {number} messages
 * @property {Stats} [message_stats]
 * @property {number} [stored_bytes] This and the next two are there if it has a quota.
 * @property {number} [max_stored_bytes]
 * @property {boolean} [blocked]
 *
 * @typedef {VhostState & Backlog} Vhost
 */

/**
 * @typedef {object} Hop
 * @property {string | null} missing_alternate
 * @property {string} exchange
 * @property {string} type
 * @property {"publish" | "binding" | "alternate"} via
 * @property {string | null} from
 * @property {number} bindings
 * @property {number} matched_count
 * @property {boolean} deduplicates
 * @property {Binding[]} matched The first ones.
 * @property {Binding[]} near_misses
 *
 * @typedef {{ queues: string[], delay_ms: number | null, hops: Hop[] }} Explanation
 */

/**
 * @typedef {object} Message
 * @property {string} exchange
 * @property {string} routing_key
 * @property {boolean} [redelivered]
 * @property {Table & { headers?: Table }} properties
 * @property {string} payload
 * @property {number} payload_bytes
 * @property {"string" | "base64"} payload_encoding
 * @property {string} [state] This and the next two are a browsed message's.
 * @property {number} [age_ms]
 * @property {number | null} [due_in_ms]
 * @property {number} [time_ms] This and the next are a tapped one's.
 * @property {boolean} [headers_left_out]
 */

/**
 * @typedef {object} Redrive
 * @property {"running" | "done" | "cancelled" | "too_scattered"} state
 * @property {boolean} dry_run
 * @property {number} total
 * @property {number} examined
 * @property {number} matched
 * @property {number} moved
 * @property {number} failed
 * @property {{ queue: string, count: number, exists: boolean }[]} targets
 */

/**
 * @typedef {object} Connection
 * @property {string} name
 * @property {string} vhost
 * @property {string} user
 * @property {string} state
 * @property {unknown} [user_provided_name] A client may send any type.
 * @property {boolean} ssl
 * @property {number} channels
 * @property {string} node
 * @property {number} core
 * @property {number} timeout
 * @property {number} connected_at
 * @property {Table} client_properties
 * @property {Rate} [recv_oct_details]
 * @property {Rate} [send_oct_details]
 * @property {number} [rates_span_ms]
 */

/**
 * @typedef {object} Channel
 * @property {string} name
 * @property {string} vhost
 * @property {string} user
 * @property {{ name: string }} connection_details
 * @property {unknown} [user_provided_name]
 * @property {string} [latest_exchange]
 * @property {boolean} [certain] Whether it is known to have published to the queue that lists it.
 * @property {number} [rates_span_ms]
 * @property {number} messages_unconfirmed
 * @property {number} number
 * @property {boolean} confirm
 * @property {boolean} transactional
 * @property {number} prefetch_count
 * @property {number} consumer_count
 * @property {number} messages_unacknowledged
 * @property {Stats} [message_stats]
 */

/**
 * @typedef {object} Consumer
 * @property {string} consumer_tag
 * @property {Named} queue
 * @property {{ name: string, connection_name: string, user: string }} channel_details
 * @property {boolean} ack_required
 * @property {number} prefetch_count
 * @property {boolean} active
 * @property {unknown} [user_provided_name]
 * @property {number} messages_unacknowledged
 * @property {number} longest_unacknowledged_ms
 */

/** @typedef {Named & { pattern: string, "apply-to": string, priority: number, definition: Table }} Policy */

export {};
