//! The files that people mount for RabbitMQ.

use std::fs;
use std::process::Command;

use leveret::protocol::amqp091::codec::Method;

use crate::harness::commands::{done, failed, rabbitmq};
use crate::harness::*;

fn with_files(files: &[(&str, &str)]) -> Broker {
    let broker = Broker::stopped();
    fs::create_dir(broker.path("conf.d")).unwrap();
    files.iter().for_each(|(name, text)| fs::write(broker.path(name), text).unwrap());
    broker
}

fn check(broker: &Broker) -> Command {
    rabbitmq(broker, "leveret config check")
}

/// The settings that the files come to, on one line.
fn settings(files: &[(&str, &str)]) -> String {
    let output = done(&mut check(&with_files(files)));
    Vec::from_iter(output.lines().filter_map(|it| it.strip_suffix(" # RabbitMQ's files")))
        .join("; ")
}

#[test]
fn the_server_starts_with_all_of_them_and_says_what_it_left_out() {
    let mut broker = with_files(&[
        ("leveret.toml", "heartbeat = 1\nframe-max = 8192\ncores = 1"),
        (
            "rabbitmq.conf",
            "listeners.tcp.1 = 127.0.0.1:0\nheartbeat = 2\nchannel_max = 2\nnet_ticktime = 9",
        ),
        ("conf.d/20-a.conf", "\u{feff}heartbeat = $(BEAT)\r\nload_definitions = d.json\r\n"),
        (
            "conf.d/10-a.conf",
            "heartbeat = 3\nmanagement.tcp.ip = 127.0.0.1\nmanagement.tcp.port = 0",
        ),
        ("conf.d/30-a.conf.bak", "heartbeat = 5"),
        ("enabled_plugins", "[rabbitmq_management, rabbitmq_top]."),
        ("d.json", r#"{"users": [{"name": "ann", "password": "secret"}]}"#),
    ]);
    let mut server = rabbitmq(&broker, "rabbitmq-server");
    server.envs([("BEAT", "44"), ("LEVERET_CONFIG", "leveret.toml"), ("LEVERET_CHANNEL_MAX", "7")]);
    broker.launch(server).unwrap();
    let Method::ConnectionTune(tune) = Raw::connect(broker.address()).log_in("ann", "secret")
    else {
        panic!()
    };
    assert_eq!((tune.heartbeat, tune.channel_max, tune.frame_max), (44, 7, 8192));
    assert!(broker.logged("left out net_ticktime").contains("rabbitmq.conf, line 4"));
    broker.logged("left out the plugin rabbitmq_top");
}

#[test]
fn a_setting_that_guards_access_and_cannot_be_honoured_stops_the_start() {
    let tls = |line: &str| format!("listeners.ssl.1 = 5671\n{line}");
    for (file, text, named) in [
        ("rabbitmq.conf", "auth_backends.1 = ldap\nauth_backends.2 = internal", "auth_backends.1"),
        ("rabbitmq.conf", "default_permissions.write = ^$", "default_permissions.write"),
        ("rabbitmq.conf", "default_pass = encrypted:secret", "default_pass"),
        ("rabbitmq.conf", "management.tcp.ip = inside.example", "management.tcp.ip"),
        ("rabbitmq.conf", "prometheus.authentication.enabled = true", "prometheus.authentication"),
        ("rabbitmq.conf", &tls("ssl_options.crl_check = true"), "ssl_options.crl_check"),
        (
            "conf.d/a.conf",
            "management.ssl.port = 1\nmanagement.ssl.fail_if_no_peer_cert = true",
            "fail_if_no",
        ),
        (
            "conf.d/a.conf",
            "prometheus.ssl.port = 1\nprometheus.ssl.verify = verify_peer",
            "ssl.verify",
        ),
        ("conf.d/a.conf", "include more.conf", "include"),
        (
            "advanced.config",
            "[{rabbit, [{auth_backends, [{ldap, internal}]}]}].",
            "auth_backends.1",
        ),
        ("enabled_plugins", "[rabbitmq_trust_store].", "rabbitmq_trust_store"),
    ] {
        let broker = with_files(&[(file, text)]);
        let said = failed(&mut check(&broker));
        assert!(
            said.contains("guard access") && said.contains(named) && !said.contains("secret"),
            "{said}"
        );
    }
    let mut broker = with_files(&[("rabbitmq.conf", "auth_backends.1 = http")]);
    let exit = broker.launch(rabbitmq(&broker, "rabbitmq-server")).unwrap_err();
    assert!(exit.output.contains("auth_backends.1") && !broker.data_dir().exists(), "{exit:?}");
    assert!(
        failed(check(&with_files(&[])).env("RABBITMQ_SSL_VERIFY", "verify_peer"))
            .contains("guard access")
    );
}

#[test]
fn guards_that_say_what_leveret_does_or_have_no_effect_do_not() {
    let conf = "auth_backends.1 = ldap\nauth_backends.1 = internal\ndefault_permissions.read = .*\n\
                default_user_tags.administrator = true\nssl_options.certfile = /unused\n";
    assert_eq!(settings(&[("rabbitmq.conf", conf)]), "");
    // Kubernetes sets this for a service named rabbitmq-ssl.
    done(check(&with_files(&[])).env("RABBITMQ_SSL_PORT", "tcp://10.0.0.1:5671"));
}

#[test]
fn a_node_that_was_meant_to_find_others_does_not_run_alone() {
    let k8s = "cluster_formation.peer_discovery_backend = rabbit_peer_discovery_k8s\n";
    let node = |n| format!("cluster_formation.classic_config.nodes.{n} = r{n}@localhost\n");
    for (file, text) in [
        ("rabbitmq.conf", k8s),
        ("rabbitmq.conf", &(node(1) + &node(2))),
        ("advanced.config", "[{rabbit, [{cluster_nodes, {['r@a', 'r@b'], disc}}]}]."),
        ("advanced.config", "[{rabbit, [{cluster_formation, [{peer_discovery_backend, dns}]}]}]."),
    ] {
        let broker = with_files(&[(file, text), ("key", &"k".repeat(32))]);
        let said = failed(&mut check(&broker));
        assert!(said.contains("cannot find other nodes") && said.contains(file), "{said}");
        let cluster = [("LEVERET_CLUSTER", "a=a:1,b=b:1"), ("LEVERET_CLUSTER_KEY_FILE", "key")];
        done(check(&broker).envs(cluster).env("LEVERET_NODE", "a"));
    }
    for alone in [node(1), format!("{k8s}cluster_formation.target_cluster_size_hint = 1")] {
        assert_eq!(settings(&[("rabbitmq.conf", &alone)]), "");
    }
}

#[test]
fn guest_comes_from_elsewhere_only_if_the_files_ask_for_it() {
    let image =
        ("conf.d/10.conf", include_str!("../../scripts/packaging/container/10-defaults.conf"));
    let named = ("rabbitmq.conf", "default_user = guest");
    assert_eq!(settings(&[image]), "");
    assert_eq!(settings(&[image, named]), r#"default-user = "guest""#);
    assert_eq!(settings(&[named]), r#"default-user = "guest"; remote-guest = false"#);
    assert_eq!(
        settings(&[("rabbitmq.conf", "loopback_users.guest = false")]),
        "remote-guest = true"
    );
}

#[test]
fn the_list_of_plugins_opens_and_closes_ports() {
    let of = |plugins| {
        settings(&[("enabled_plugins", plugins), ("rabbitmq.conf", "prometheus.tcp.port = 9")])
    };
    assert_eq!(of("[]."), r#"http = "off"; https = "off""#);
    assert_eq!(of("[rabbitmq_management,rabbitmq_prometheus]."), r#"metrics = "0.0.0.0:9""#);
}

#[test]
fn the_plugin_for_events_names_their_vhost() {
    let plugin = ("enabled_plugins", "[rabbitmq_management,rabbitmq_event_exchange].");
    let named = ("rabbitmq.conf", "event_exchange.vhost = audit");
    assert_eq!(settings(&[plugin]), r#"event-exchange = "/""#);
    assert_eq!(settings(&[plugin, named]), r#"event-exchange = "audit""#);
    assert_eq!(settings(&[named]), "");
}

#[test]
fn erlang_terms_are_read_and_replace_whole_settings() {
    let advanced = r#"[{rabbit, [{tcp_listeners, [{"::1", 5673}]}, {loopback_users, [<<"ann">>]}, % c
        {default_consumer_prefetch, {false, 250}}, {disk_free_limit, {mem_relative, 1.5}}]},
        {rabbitmq_management, [{listener, [{port, 8080}]}]}]."#;
    let expected = r#"default-prefetch = 250; disk-free-limit = "150%"; http = "0.0.0.0:8080"; listen = ["[::1]:5673"]; loopback-users = ["ann"]; remote-guest = true"#;
    assert_eq!(
        settings(&[("rabbitmq.conf", "listeners.tcp.a = 1"), ("advanced.config", advanced)]),
        expected
    );
    let arguments =
        r#"+S 2:2 -rabbit heartbeat 5 -rabbitmq_management path_prefix "/mq" -kernel a b"#;
    let said = done(check(&with_files(&[])).env("RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS", arguments));
    assert!(
        said.contains("heartbeat = 5 #") && said.contains("http-path-prefix = \"/mq\" #"),
        "{said}"
    );
}

#[test]
fn variables_name_the_file_the_node_and_the_volume() {
    let broker = with_files(&[
        ("other.conf", "heartbeat = 5"),
        ("rabbitmq-env.conf", "NODENAME='hare@mq1'\n"),
    ]);
    let said = done(check(&broker).env("RABBITMQ_CONFIG_FILE", "other"));
    assert!(said.contains("heartbeat = 5 #") && said.contains("node = \"mq1\" #"), "{said}");
    assert!(failed(check(&broker).env("RABBITMQ_CONFIG_FILE", "none")).contains("does not exist"));
    let mut ping = rabbitmq(&broker, "rabbitmqctl ping");
    ping.env_remove("LEVERET_DATA_DIR")
        .env("LEVERET_CONFIG", "/dev/null")
        .env("XDG_DATA_HOME", broker.path(""));
    assert!(
        failed(ping.env("RABBITMQ_MNESIA_BASE", "volume"))
            .contains("from volume/leveret/control.sock")
    );
}
