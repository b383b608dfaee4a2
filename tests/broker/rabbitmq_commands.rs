//! `rabbitmqctl` and its kin. The expected output and exit codes are those of RabbitMQ 4.2.5.

use std::fs;
use std::net::{TcpListener, TcpStream};
use std::os::unix::fs::PermissionsExt;
use std::process::Stdio;

use serde_json::{Value, json};

use crate::harness::commands::{done, failed, rabbitmq};
use crate::harness::*;

#[track_caller]
fn ctl(broker: &Broker, words: &str) -> String {
    done(&mut rabbitmq(broker, &format!("rabbitmqctl {words}")))
}

#[track_caller]
fn json_of(broker: &Broker, words: &str) -> Value {
    serde_json::from_str(&ctl(broker, &format!("{words} --formatter json"))).unwrap()
}

fn code(broker: &Broker, words: &str) -> i32 {
    run(&mut rabbitmq(broker, words)).status.code().unwrap()
}

fn small() -> Broker {
    Broker::stopped().cores(1)
}

#[test]
fn probes_need_no_login_and_no_http_and_fail_once_the_broker_is_gone() {
    let mut broker = small().flags(&["--http", "off", "--node", "mq1"]).started();
    ctl(&broker, "delete_user guest");
    assert_eq!(done(&mut rabbitmq(&broker, "rabbitmq-diagnostics -q ping")), "Ping succeeded\n");
    let listener = format!("check_port_listener {}", broker.address().port());
    for check in [
        "check_running",
        "check_local_alarms",
        "check_port_connectivity",
        "check_virtual_hosts",
        &listener,
        "check_protocol_listener amqp",
        "check_certificate_expiration",
        "check_if_node_is_quorum_critical",
        "check_if_metadata_store_is_initialized",
        "check_for_quorum_queues_without_an_elected_leader",
        "await_startup",
        "await_online_nodes 1",
        "await_online_quorum_plus_one",
        "-n rabbit ping",
        "ping -n rabbit@mq1",
    ] {
        ctl(&broker, check);
    }
    for check in ["check_port_listener 1", "check_protocol_listener http", "ping -n rabbit@mq2"] {
        assert_eq!(code(&broker, &format!("rabbitmq-diagnostics {check}")), 69, "{check}");
    }
    let socket = broker.data_dir().join("control.sock");
    assert_eq!(socket.metadata().unwrap().permissions().mode() & 0o777, 0o600);
    broker.kill();
    assert_eq!(code(&broker, "rabbitmq-diagnostics -q ping"), 69);
    broker.restart(1);
    ctl(&broker, "ping");
    ctl(&broker, "stop");
    assert!(!socket.exists() && broker.wait().status.success());
}

#[test]
fn only_ping_succeeds_during_a_start_and_commands_wait_for_its_end() {
    // A node whose peer never comes stays in its start.
    let peer = TcpListener::bind("127.0.0.1:0").unwrap();
    let nodes = format!("a=127.0.0.1:1,b={}", peer.local_addr().unwrap());
    let mut broker = small().flags(&["--node", "a", "--cluster", &nodes]);
    let key = broker.path("key");
    fs::write(&key, [b'k'; 32]).unwrap();
    broker = broker.flags(&["--cluster-listen", "127.0.0.1:0"]);
    broker = broker.flags(&["--cluster-key-file", key.to_str().unwrap()]);
    broker.begin();
    until("a ping", || code(&broker, "rabbitmqctl ping") == 0);
    assert!(ctl(&broker, "-q is_booting").ends_with("is booting\n"));
    let codes = ["-n rabbit ping", "-n hare ping", "check_running", "-t 1 stop --idempotent"]
        .map(|words| code(&broker, &format!("rabbitmqctl {words}")));
    assert_eq!(codes, [0, 69, 69, 75]);

    fs::write(broker.path("pid"), "1").unwrap();
    let mut second = rabbitmq(&broker, "rabbitmq-server");
    second.envs([("RABBITMQ_PID_FILE", "pid"), ("LEVERET_LISTEN", "0"), ("LEVERET_HTTP", "0")]);
    assert!(failed(&mut second).contains("another leveret is using it"));
    assert_eq!(fs::read_to_string(broker.path("pid")).unwrap(), "1");
    broker.kill();
    assert_eq!(code(&broker, "rabbitmqctl ping"), 69);
}

#[test]
fn an_init_script_makes_a_user_who_can_log_in() {
    let broker = small().started();
    assert_eq!(ctl(&broker, "add_vhost shop --tags a,b"), "Adding vhost \"shop\" ...\n");
    for words in [
        "add_vhost shop",
        "add_user ann secret",
        "set_user_tags ann monitoring policymaker",
        r"set_permissions -p shop ann ^a\. .* .*",
        "set_topic_permissions -p shop ann amq.topic ^a ^b",
        r#"set_user_limits ann {"max-channels":5,"max-connections":0}"#,
        "clear_user_limits ann max-connections",
        "authenticate_user ann secret",
    ] {
        ctl(&broker, words);
    }
    broker.client_as("ann", "secret", "shop").unwrap();
    for (words, expected) in [
        (
            "list_users",
            "Listing users ...\nuser\ttags\nann\t[monitoring, policymaker]\nguest\t[administrator]\n",
        ),
        ("-q -p shop list_permissions", "user\tconfigure\twrite\tread\nann\t^a\\.\t.*\t.*\n"),
        ("-q list_user_topic_permissions ann", "shop\tamq.topic\t^a\t^b\n"),
        ("-s list_vhosts name tags", "/\t[]\nshop\t[a, b]\n"),
        ("-q list_user_limits --user ann", "{\"max-channels\":5}\n"),
        ("-q list_vhost_limits -p shop", "\n"),
    ] {
        assert_eq!(ctl(&broker, words), expected);
    }
    assert_eq!(
        json_of(&broker, "list_users")[1],
        json!({"user": "guest", "tags": ["administrator"]})
    );
    let hash = ctl(&broker, "-q hash_password other");
    ctl(&broker, &format!("add_user bob {} --pre-hashed-password", hash.trim()));
    ctl(&broker, "authenticate_user bob other");
    ctl(&broker, "clear_password bob");
    assert_eq!(code(&broker, "rabbitmqctl authenticate_user bob other"), 65);
}

#[test]
fn each_mistake_has_rabbitmqs_exit_code_and_changes_nothing() {
    let broker = small().started();
    let before = ctl(&broker, "export_definitions -");
    for (words, expected) in [
        ("nonsense", 64),
        ("add_user", 64),
        ("list_queues bogus", 64),
        ("delete_vhost ", 64),
        ("delete_queue none", 64),
        ("delete_vhost none", 65),
        ("purge_queue none", 65),
        ("change_password nobody x", 67),
        ("set_permissions nobody a b c", 67),
        ("set_permissions guest ( b c", 69),
        (r#"set_policy p ^ {"nonsense":1}"#, 69),
        ("clear_policy none", 69),
        ("stop_app", 69),
        ("add_user guest x", 70),
        ("wait none.pid --timeout 1", 75),
    ] {
        assert_eq!(code(&broker, &format!("rabbitmqctl {words}")), expected, "{words}");
    }
    assert_eq!(ctl(&broker, "export_definitions -"), before);
}

#[test]
fn queues_are_listed_purged_and_deleted_without_any_permission() {
    let broker = small().started();
    let definitions =
        json!({"queues": [{"vhost": "/", "name": "a\tb", "arguments": {"x-expires": 600000}}]});
    fs::write(broker.path("d.json"), definitions.to_string()).unwrap();
    ctl(&broker, "import_definitions d.json");
    ctl(&broker, r#"set_policy cap ^a {"max-length":9} --priority 2 --apply-to queues"#);
    let client = broker.client();
    client.publish("", "a\tb", persistent(), ["1", "2"]);
    ctl(&broker, "clear_permissions guest");
    assert_eq!(
        ctl(&broker, "-q list_queues name,messages policy"),
        "name\tmessages\tpolicy\na\\tb\t2\tcap\n"
    );
    assert!(ctl(&broker, "-s list_queues arguments").starts_with(r#"[{"x-expires",600000}"#));
    assert_eq!(ctl(&broker, "-s list_policies"), "/\tcap\t^a\tqueues\t{\"max-length\":9}\t2\n");
    assert_eq!(code(&broker, "rabbitmqctl delete_queue a\tb --if-empty"), 69);
    ctl(&broker, "purge_queue a\tb");
    assert_eq!(
        ctl(&broker, "-q delete_queue a\tb"),
        "Queue was successfully deleted with 0 ready messages\n"
    );
    let pid = ctl(&broker, "-s list_connections pid");
    ctl(&broker, &format!("close_connection {} bye", pid.trim()));
    until("the close", || json_of(&broker, "list_connections") == json!([]));
}

#[test]
fn a_drained_broker_refuses_clients_until_it_is_revived() {
    let broker = small().started();
    for _ in 0..2 {
        let _client = broker.client();
        done(&mut rabbitmq(&broker, "rabbitmq-upgrade drain"));
        assert!(TcpStream::connect(broker.address()).is_err());
        until("the close", || json_of(&broker, "list_connections") == json!([]));
        assert_eq!(json_of(&broker, "status")["is_under_maintenance"], true);
        assert_eq!(code(&broker, "rabbitmq-diagnostics check_protocol_listener amqp"), 69);
        let status = |check| broker.api().status("GET", &format!("health/checks/{check}"));
        assert_eq!(["is-in-service", "ready-to-serve-clients"].map(status), [503; 2]);
        done(&mut rabbitmq(&broker, "rabbitmq-upgrade revive"));
    }
    broker.client().queue("q");
    assert!(ctl(&broker, "status").contains("Is under maintenance?: false\n"));
    assert_eq!(
        json_of(&broker, "cluster_status")["running_nodes"],
        json!([broker.api().get("overview")["node"]])
    );
}

#[test]
fn the_owners_paths_are_not_served_over_the_network() {
    let broker = small().started();
    assert_eq!(broker.api().status("POST", "control/stop"), 404);
}

#[test]
fn the_log_level_changes_while_the_broker_runs_and_never_hides_the_start() {
    let mut broker = small().flags(&["--log-level", "warn"]).started();
    ctl(&broker, "add_vhost unseen");
    ctl(&broker, "set_log_level info");
    ctl(&broker, "add_vhost seen");
    broker.stop();
    assert!(broker.log().contains("\"seen\"") && !broker.log().contains("unseen"));
}

#[test]
fn an_operator_policy_is_among_the_parameters() {
    let broker = small().started();
    let value = r#"{"apply-to":"queues","definition":{"max-length":1},"pattern":"x","priority":0}"#;
    ctl(&broker, &format!("set_parameter operator_policy cap {value}"));
    assert_eq!(ctl(&broker, "-s list_parameters"), format!("operator_policy\tcap\t{value}\n"));
}

#[test]
fn a_plugin_counts_as_enabled_only_while_it_works() {
    let broker = small().flags(&["--metrics", "off"]).started();
    let said = done(&mut rabbitmq(&broker, "rabbitmq-plugins enable rabbitmq_event_exchange"));
    assert!(said.contains("starts again"), "{said}");
    let codes = ["management", "random_exchange", "prometheus", "event_exchange"]
        .map(|name| code(&broker, &format!("rabbitmq-plugins is_enabled rabbitmq_{name}")));
    assert_eq!(codes, [0, 0, 69, 69]);
    let listed = done(&mut rabbitmq(&broker, "rabbitmq-plugins list -q event|prom|random"));
    assert_eq!(Vec::from_iter(listed.lines().map(|it| &it[..4])), ["[E ]", "[  ]", "[e*]"]);
}

#[test]
fn plugins_that_are_built_in_are_enabled_without_a_broker_and_others_refused() {
    let broker = Broker::stopped();
    let plugins = |words: &str| done(&mut rabbitmq(&broker, &format!("rabbitmq-plugins {words}")));
    plugins("enable --offline rabbitmq_prometheus rabbitmq_consistent_hash_exchange");
    plugins("disable rabbitmq_management");
    assert_eq!(code(&broker, "rabbitmq-plugins enable rabbitmq_top rabbitmq_random_exchange"), 70);
    assert_eq!(
        plugins("list -q -E -m"),
        "rabbitmq_consistent_hash_exchange\nrabbitmq_prometheus\n"
    );
    let file = fs::read_to_string(broker.path("enabled_plugins")).unwrap();
    assert_eq!(file, "[rabbitmq_consistent_hash_exchange,rabbitmq_prometheus].\n");
}

#[test]
fn a_script_may_wait_for_a_server_that_has_yet_to_start() {
    let mut broker = Broker::stopped();
    let mut wait = rabbitmq(&broker, "rabbitmqctl wait run/pid --timeout 120")
        .stdout(Stdio::null())
        .spawn()
        .unwrap();
    let mut server = rabbitmq(&broker, "rabbitmq-server");
    server.envs([
        ("RABBITMQ_PID_FILE", "run/pid"),
        ("RABBITMQ_NODE_PORT", "0"),
        ("LEVERET_HTTP", "off"),
    ]);
    server.env("RABBITMQ_NODENAME", "hare@mq1");
    broker.launch(server).unwrap();
    assert!(wait.wait().unwrap().success());
    assert_eq!(
        fs::read_to_string(broker.path("run/pid")).unwrap(),
        json_of(&broker, "status")["pid"].to_string()
    );
    assert!(ctl(&broker, "-n hare check_running").contains("hare@mq1 is fully booted"));
    ctl(&broker, "shutdown");
    assert!(broker.wait().status.success() && !broker.path("run/pid").exists());
}

#[test]
fn rabbitmqadmin_declares_as_testcontainers_does() {
    let broker = small().started();
    for words in [
        "declare vhost name=v",
        "--vhost=v declare exchange name=x type=topic auto_delete=false arguments={}",
        r#"--vhost=v declare queue name=q arguments={"x-max-length":5}"#,
        "--vhost=v declare binding source=x destination=q routing_key=k",
        "declare user name=ann password=123 tags=",
        "declare permission vhost=v user=ann configure= write=.* read=.*",
    ] {
        done(&mut rabbitmq(
            &broker,
            &format!("rabbitmqadmin -P {} {words}", broker.api().address.port()),
        ));
    }
    broker.client_as("ann", "123", "v").unwrap().publish("x", "k", persistent(), ["1"]);
    assert_eq!(broker.client_as("guest", "guest", "v").unwrap().count("q"), Some(1));
}
