//! Which of RabbitMQ's settings guard access, so that leveret must not run without them.

/// However these are set, they say who may connect, from where, or with what rights.
const GUARDS: [&str; 15] = [
    "include",
    "auth_backends",
    "credential_validator.",
    "default_user",
    "default_pass",
    "default_permissions.",
    "load_definitions",
    "management.load_definitions",
    "definitions.local.",
    "definitions.import_backend",
    "listeners.",
    "proxy_protocol",
    "ssl_cert_login_",
    "ssl_options.",
    "trust_store.",
];
/// These guard access unless they are false.
const SWITCHES: [&str; 7] = [
    "loopback_users.",
    "management.disable_basic_auth",
    "management.restrictions.operator_policy_changes.",
    "management.ssl.fail_if_no_peer_cert",
    "management.listener.ssl_opts.fail_if_no_peer_cert",
    "prometheus.ssl.fail_if_no_peer_cert",
    "prometheus.authentication.",
];
/// The exceptions to [`GUARDS`]. Without them nobody gets in who did not before.
const HARMLESS: [&str; 16] = [
    "default_users.",
    "ssl_options.bypass_pem_cache",
    "ssl_options.cacertfile",
    "ssl_options.ciphers",
    "ssl_options.client_renegotiation",
    "ssl_options.depth",
    "ssl_options.dh",
    "ssl_options.eccs",
    "ssl_options.fail_if_no_peer_cert",
    "ssl_options.handshake_timeout",
    "ssl_options.hibernate_after",
    "ssl_options.honor_",
    "ssl_options.log_",
    "ssl_options.reuse_sessions",
    "ssl_options.secure_renegotiate",
    "ssl_options.versions",
];

pub(super) fn guards_access(name: &str, value: &str) -> bool {
    let is_among = |prefixes: &[&str]| prefixes.iter().any(|prefix| name.starts_with(prefix));
    is_among(&GUARDS) && !is_among(&HARMLESS)
        || is_among(&SWITCHES) && value != "false"
        || is_among(&["management.", "prometheus."])
            && (name.ends_with(".ip") || value == "verify_peer")
}
