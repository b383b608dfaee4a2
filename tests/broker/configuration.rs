//! The file, the environment and flags, and the conversion of a `rabbitmq.conf`.

use std::fs;

use leveret::protocol::amqp091::codec::Method;
use tempfile::TempDir;

use crate::harness::*;

/// Runs `leveret config` in a folder of its own, where `text` is the file `f`.
fn config(arguments: &[&str], text: impl AsRef<[u8]>) -> Exit {
    let folder = TempDir::new().unwrap();
    fs::write(folder.path().join("f"), text).unwrap();
    run(leveret().current_dir(&folder).arg("config").args(arguments).arg("f"))
}

fn check(text: impl AsRef<[u8]>) -> Exit {
    config(&["check", "--config"], text)
}

#[test]
fn flag_overrides_variable_which_overrides_file() {
    let broker = Broker::stopped();
    let file = broker.path("leveret.toml");
    fs::write(&file, "heartbeat = 11\nchannel-max = 12\nframe-max = '8KiB'\n").unwrap();
    let broker = (broker.env("LEVERET_CONFIG", file.to_str().unwrap()))
        .env("LEVERET_HEARTBEAT", "21")
        .env("LEVERET_CHANNEL_MAX", "22")
        .env("LEVERET_FRAME_MAX", "")
        .env("LEVERET_HEARTBAET", "1")
        .flags(&["--heartbeat", "31s"])
        .started();
    let mut raw = Raw::connect(broker.address());
    let Method::ConnectionTune(tune) = raw.log_in("guest", "guest") else { panic!() };
    assert_eq!((tune.heartbeat, tune.channel_max, tune.frame_max), (31, 22, 8192));
    assert!(broker.logged("LEVERET_HEARTBAET").contains("LEVERET_HEARTBEAT"));
}

#[test]
fn file_means_the_same_however_it_was_saved() {
    let clean = check("default-vhost = \"café\"\nlog-level = \"warn\"\nheartbeat = 5\n");
    let saved =
        check("\u{feff}default_vhost='café' # é\r\n\tlog.level\t=\t\"warn\"\r\nHeartbeat=\"5\"");
    assert!(clean.status.success() && clean.output.contains("café"), "{clean:?}");
    assert_eq!(saved.output, clean.output);
}

#[test]
fn mistake_in_the_file_is_named_with_its_line_and_shows_no_password() {
    for (text, said) in [
        (&b"\n\nheartbaet = 5"[..], "line 3: unknown key `heartbaet`; did you mean `heartbeat`?"),
        (b"[log]\ncores = 1", "line 2: unknown key `log-cores`"),
        (b"log_level = 'info'\n[log]\nlevel = 'warn'", "line 3: log-level is also set on line 1"),
        (b"listen = 'mq:1'", "line 1: listen cannot be \"mq:1\": write a port for loopback, an IP"),
        (b"memory-limit = 1.5", "a share is above 0% and at most 100%"),
        (b"default-limits = '{\"max-queue\": 1}'", "unknown field `max-queue`"),
        (b"consumer-timeout = 1800000", "write a time with its unit"),
        (b"memory-limit = '1,5GB'", "write a size"),
        (b"frame-max = 100", "the least is 4.0 KiB"),
        (b"log-format = 'xml'", "write one of text, json"),
        (b"cores = [1, 2]", "cores cannot be this array"),
        (b"\ndefault-pass = secret", "line 2: this is not TOML"),
        (b"heartbeat =\xc2\xa05", "no-break space"),
        (b"default-pass = ''", "default-pass cannot be empty"),
        (b"default-pass = 1_000", "put the password in quotes"),
        (b"\ndefault-pass = 'secret\xe9'", "line 2: this is not UTF-8"),
        (b"default-user = 'ann'", "default-user needs default-pass"),
        (b"tls-listen = '127.0.0.1:0'", "need tls-cert"),
        (b"tls-login = 'dns'", "tls-login needs tls-client-ca"),
        (b"listen = []", "listen is off"),
    ] {
        let exit = check(text);
        assert!(!exit.status.success() && exit.output.contains(said), "{exit:?}");
        assert!(!exit.output.contains("secret"), "{exit:?}");
    }
    let exit = check("default-pass = 'secret'");
    assert_eq!(exit.output, "# default-pass is set by line 1\n");
}

#[test]
fn manual_lists_every_setting() {
    let help = run(leveret().args(["serve", "-h"])).output;
    let flags = help.lines().filter_map(|line| line.trim().strip_prefix("--")?.split(' ').next());
    let flags: Vec<_> = flags.collect();
    assert!(flags.len() > 20);
    let manual = include_str!("../../docs/configuration.md");
    flags.iter().for_each(|key| assert!(manual.contains(&format!("| `{key}` |")), "{key}"));
}

#[test]
fn rabbitmq_variables_seed_only_the_first_start_and_that_user_may_come_from_elsewhere() {
    let mut broker = (Broker::stopped().flags(&["--proxy-protocol"]))
        .env("RABBITMQ_DEFAULT_USER", "ann")
        .env("RABBITMQ_DEFAULT_PASS", "first")
        .env("RABBITMQ_DEFAULT_VHOST", "shop")
        .started();
    broker.stop();
    let broker = broker.env("LEVERET_DEFAULT_PASS", "second").started();
    assert!(lets_in(&broker, "ann:first", "shop"));
    assert!(!lets_in(&broker, "ann:second", "shop") && !lets_in(&broker, "ann:first", "%2f"));
    assert!(!broker.log().contains("guest"));
}

fn lets_in(broker: &Broker, login: &str, vhost: &str) -> bool {
    let address = tunnel(broker.address(), b"PROXY TCP4 192.0.2.7 192.0.2.1 1 2\r\n", None);
    Client::connect(&format!("amqp://{login}@{address}/{vhost}")).is_ok()
}

#[test]
fn guest_comes_from_elsewhere_only_when_asked_for_and_with_a_warning() {
    for (flags, password, is_let_in) in [
        (&["--remote-guest"][..], "guest", true),
        (&["--default-user", "guest", "--default-pass", "guest"], "guest", true),
        (&["--default-user", "guest", "--default-pass", "own"], "own", true),
        (&["--default-pass", "own"], "own", false),
        (&[], "guest", false),
    ] {
        let broker = Broker::stopped().flags(&["--proxy-protocol"]).flags(flags).started();
        assert_eq!(broker.log().contains("WARN guest may log in"), is_let_in);
        assert_eq!(lets_in(&broker, &format!("guest:{password}"), "%2f"), is_let_in);
    }
}

#[test]
fn the_known_password_stays_on_loopback_when_the_operator_did_not_choose_it() {
    let mut broker = (Broker::stopped().flags(&["--proxy-protocol"]))
        .env("RABBITMQ_DEFAULT_USER", "guest")
        .env("RABBITMQ_DEFAULT_PASS", "")
        .started();
    assert!(!lets_in(&broker, "guest:guest", "%2f"));
    broker.stop();
    let broker = broker.env("RABBITMQ_DEFAULT_PASS", "too late to be stored").started();
    assert!(!lets_in(&broker, "guest:guest", "%2f"));
    assert_eq!(broker.api().status("GET", "whoami"), 200);
    assert_eq!(broker.api().header("X-Real-IP", "192.0.2.7").status("GET", "whoami"), 401);
}

#[test]
fn with_definitions_to_load_the_known_password_comes_from_elsewhere_only_if_they_have_it() {
    let mut broker = Broker::stopped().flags(&["--proxy-protocol", "--remote-guest"]).started();
    let file = broker.path("definitions.json");
    broker = broker.flags(&["--load-definitions", file.to_str().unwrap()]);
    for (users, is_let_in) in [
        (r#"{"name": "ann", "password": "guest"}"#, false),
        (r#"{"name": "guest", "tags": "administrator"}"#, false),
        (r#"{"name": "guest", "password": "guest"}"#, true),
    ] {
        broker.stop();
        fs::write(&file, format!(r#"{{"users": [{users}]}}"#)).unwrap();
        broker.restart(1);
        assert_eq!(lets_in(&broker, "guest:guest", "%2f"), is_let_in, "{users}");
        assert_eq!(broker.api().status("GET", "whoami"), 200);
    }
}

#[test]
fn a_loopback_user_is_refused_from_elsewhere() {
    let broker =
        Broker::stopped().flags(&["--proxy-protocol", "--loopback-users", "ann"]).started();
    let [ann, _] = ["ann", "bob"].map(|name| broker.api().add_user(name, "management", "%2F"));
    assert!(!lets_in(&broker, "ann:secret", "%2f") && lets_in(&broker, "bob:secret", "%2f"));
    assert_eq!(ann.status("GET", "whoami"), 200);
    assert_eq!(ann.header("X-Real-IP", "192.0.2.7").status("GET", "whoami"), 401);
}

#[test]
fn definitions_beside_the_file_are_loaded_at_start() {
    let broker = Broker::stopped();
    let definitions = r#"{"queues": [{"vhost": "/", "name": "café", "durable": true}]}"#;
    fs::write(broker.path("definitions.json"), definitions).unwrap();
    let file = broker.path("leveret.toml");
    fs::write(&file, "load-definitions = 'definitions.json'\ndefault-user = 'guest'").unwrap();
    let broker = broker.flags(&["-c", file.to_str().unwrap()]).started();
    assert_eq!(broker.client().count("café"), Some(0));
}

const RABBITMQ_CONF: &str = "\
# a comment
listeners.tcp.default = 5672
listeners.tcp.six = :::5673
management.tcp.ip = 127.0.0.1
heartbeat = 10
heartbeat = 30 # seconds
default_user = 007
default_pass = 'se#cret'
loopback_users.guest = false
consumer_timeout = 5400000
vm_memory_high_watermark.relative = 0.57
disk_free_limit.absolute = 2GB
log.console.level = warning
frame_max = 12
ssl_options.password = secret
cluster_name = one
cluster_partition_handling = ignore
";

#[test]
fn rabbitmq_conf_becomes_a_file_that_passes_the_check_and_says_what_was_left_out() {
    let exit = config(&["convert"], RABBITMQ_CONF);
    let (settings, remarks) = exit.output.split_once("\n\n").unwrap();
    let expected = r#"listen = ["0.0.0.0:5672", "[::]:5673"]
http = "127.0.0.1:15672"
cluster-name = "one"
memory-limit = "57%"
disk-free-limit = "2GB"
heartbeat = 30
consumer-timeout = "1h 30m"
default-user = "007"
default-pass = "se#cret"
remote-guest = true
log-level = "warn""#;
    assert_eq!(settings, expected);
    assert!(check(settings).status.success());
    for remark in [
        "heartbeat (f, line 5): f, line 6 overrides it",
        "frame_max (f, line 14): frame-max cannot be \"12\"",
        "ssl_options.password (f, line 15)",
        "cluster_partition_handling (f, line 17)",
    ] {
        assert!(remarks.contains(&format!("# left out {remark}")), "{remarks}");
    }
    assert!(!remarks.contains("secret"));
    let saved = format!("\u{feff}{}", RABBITMQ_CONF.replace('\n', " \r\n").replace(" = ", "\t="));
    assert_eq!(config(&["convert"], saved).output, exit.output);
    assert!(
        config(&["convert"], "\nheartbeat 5").output.contains("f, line 2: expected `name = value`")
    );
}

/// The settings that a `rabbitmq.conf` becomes, on one line.
fn converted(conf: &str) -> String {
    let output = config(&["convert"], conf).output;
    output.lines().take_while(|line| !line.is_empty()).collect::<Vec<_>>().join("; ")
}

#[test]
fn converted_definitions_bring_no_user_that_rabbitmq_did_not_make() {
    let conf = "default_user = ann\ndefault_pass = old\nload_definitions = /d.json";
    assert_eq!(converted(conf), r#"load-definitions = "/d.json""#);
}

#[test]
fn converted_static_peers_become_a_cluster_that_needs_a_key() {
    let node = |n| format!("cluster_formation.classic_config.nodes.{n} = rabbit@mq{n}\n");
    let toml = config(&["convert"], node(1) + &node(2)).output;
    assert!(toml.contains(r#"cluster = ["mq1=mq1:25672", "mq2=mq2:25672"]"#), "{toml}");
    assert!(toml.contains("note: cluster needs a cluster-key-file"), "{toml}");
    assert!(!converted(&node(1)).contains("cluster = "));
}

#[test]
fn converted_metrics_leave_loopback_only_for_an_address_that_is_named() {
    assert_eq!(converted("prometheus.tcp.port = 9"), r#"metrics = "127.0.0.1:9""#);
    assert_eq!(converted("prometheus.tcp.ip = 0.0.0.0"), r#"metrics = "0.0.0.0:15692""#);
}

#[test]
fn conversion_keeps_the_listeners_the_memory_and_the_defaults_of_vhosts() {
    for (conf, settings) in [
        ("management.listener.port = 8080", r#"http = "0.0.0.0:8080""#),
        (
            "management.ssl.port = 1",
            r#"http = "off"; metrics = "127.0.0.1:15692"; https = "0.0.0.0:1""#,
        ),
        ("prometheus.ssl.port = 1", r#"metrics = "off"; metrics-tls = "127.0.0.1:1""#),
        ("total_memory_available_override_value = 3G", r#"total-memory = "3GiB""#),
        (
            "default_limits.vhosts.1.pattern = ^a,b\ndefault_limits.vhosts.1.max_queues = 5",
            r#"default-limits = ['{"max-queues":5,"vhosts":"^a,b"}']"#,
        ),
        (
            "default_policies.operator.a.message_ttl = 1h",
            r#"default-policies = ['{"message-ttl":3600000,"name":"a"}']"#,
        ),
    ] {
        assert_eq!(converted(conf), settings);
    }
}

#[test]
fn conversion_fails_if_it_leaves_out_what_guards_access() {
    assert!(config(&["convert"], "tcp_listen_options.nodelay = true").status.success());
    let optional = "management.ssl.port = 1\nmanagement.ssl.verify = verify_peer\n\
                    management.ssl.fail_if_no_peer_cert = false";
    assert!(config(&["convert"], optional).status.success());
    let exit = config(&["convert"], "heartbeat = 5\nauth_backends.1 = ldap");
    assert!(!exit.status.success(), "{exit:?}");
    assert!(
        exit.output
            .starts_with("heartbeat = 5\n\n# GUARDS ACCESS, and is left out: auth_backends.1")
    );
}

#[test]
fn conversion_lets_no_user_in_from_further_than_rabbitmq_did() {
    let guest = "default_user = guest\ndefault_pass = guest\n";
    let kept = r#"default-user = "guest"; default-pass = "guest"; remote-guest = false"#;
    for (conf, settings) in [
        ("loopback_users = none", ""),
        ("loopback_users.guest = false", ""),
        (guest, kept),
        (&format!("{guest}loopback_users = none"), kept),
        (
            "loopback_users = none\ndefault_pass = own",
            r#"default-pass = "own"; remote-guest = true"#,
        ),
        ("loopback_users.a\\.b = true\nloopback_users.c = false", r#"loopback-users = ["a.b"]"#),
    ] {
        assert_eq!(converted(conf), settings, "{conf}");
    }
    assert!(config(&["convert"], "loopback_users = none").output.contains("open guest/guest"));
}

#[test]
fn converted_tls_checks_clients_exactly_when_rabbitmq_did() {
    let convert = |verify: &str| {
        let conf = "listeners.ssl.1 = 5671\nssl_options.cacertfile = /ca\nauth_mechanisms.1 = EXTERNAL\n\
                    ssl_cert_login_from = common_name\nssl_options.versions.1 = tlsv1.3\n";
        let output = config(&["convert"], format!("{conf}ssl_options.verify = {verify}")).output;
        output.lines().filter(|line| line.starts_with("tls-")).collect::<Vec<_>>().join("; ")
    };
    let open = r#"tls-listen = ["0.0.0.0:5671"]; tls-min-version = "1.3""#;
    let checked =
        r#"tls-client-ca = "/ca"; tls-client-cert = "required"; tls-login = "common-name""#;
    let only = "tls-login-only = true";
    assert_eq!(convert("verify_none"), format!("{open}; {only}"));
    assert_eq!(convert("verify_peer"), format!("{open}; {checked}; {only}"));
}

#[test]
fn a_cpu_that_no_machine_has_is_named() {
    let said = Broker::stopped().flags(&["--cpus", "5000"]).refusal();
    assert!(said.contains("cannot run on CPU 5000"), "{said}");
}
