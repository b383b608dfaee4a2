//! Why leveret does not have some of RabbitMQ's commands, and what to use instead.

use anyhow::Error;

use super::exit::Code;

const REASONS: [(&str, &str); 8] = [
    ("stop_app", "it runs whole or not at all; use `stop`, or `drain` and `revive`"),
    ("reset force_reset", "to begin afresh, stop it and empty its data folder"),
    (
        "join_cluster forget_cluster_node force_boot change_cluster_node_type grow shrink add_member delete_member",
        "a node joins by its setting `cluster`, and leaves by `leveret cluster remove`; copies follow by themselves",
    ),
    ("set_vm_memory_high_watermark", "set memory-limit, and start it again"),
    ("set_disk_free_limit", "set disk-free-limit, and start it again"),
    ("rotate_logs log_tail log_tail_stream log_location", "its log goes to stderr"),
    ("environment", "`leveret config check` prints the settings"),
    (
        "eval eval_file exec observer remote_shell maybe_stuck force_gc erlang_version erlang_cookie_hash runtime_thread_stats",
        "it does not run on Erlang",
    ),
];

pub(super) fn refusal(command: &str) -> Error {
    match REASONS.iter().find(|(commands, _)| commands.split(' ').any(|it| it == command)) {
        Some((_, reason)) => {
            Code::Unavailable.because(format_args!("leveret does not have `{command}`: {reason}"))
        }
        None => Code::Usage.because(format_args!(
            "Command '{command}' not found. `help` lists those that leveret has."
        )),
    }
}
