//! What single settings do to a running broker.

use serde_json::json;

use crate::harness::*;

fn with(flags: &[&str]) -> Broker {
    Broker::stopped().cores(2).flags(flags).started()
}

#[test]
fn a_path_prefix_moves_the_api_and_the_console() {
    let broker = with(&["--http-path-prefix", "mq/one/", "--listen", "localhost:0", "--http", "0"]);
    let api = broker.api();
    for (path, status) in [
        ("/mq/one/api/vhosts/%2F", 200),
        ("/mq/one/", 200),
        ("/api/overview", 404),
        ("/mq/oneapi", 404),
    ] {
        assert_eq!(api.status("GET", path), status, "{path}");
    }
    assert!(api.whole_answer("GET", "/mq/one", b"").contains("location: /mq/one/\r\n"));
    assert_eq!(api.get("/mq/one/api/vhosts?columns=name"), json!([{"name": "/"}]));
    assert_eq!(api.get("/mq/one/api/overview")["contexts"][0]["path"], "/mq/one");
}

#[test]
fn only_the_origins_that_are_named_may_use_the_api() {
    let broker = with(&["--cors-origins", "https://ops.example"]);
    let page =
        broker.api().header("Origin", "https://ops.example").header("Sec-Fetch-Site", "cross-site");
    let answer = page.whole_answer("GET", "whoami", b"");
    assert!(answer.contains(" 200 ") && answer.contains("allow-origin: https://ops.example\r\n"));
    let asking = broker.anonymous("HTTP").header("Origin", "https://ops.example");
    let answer = asking
        .header("Access-Control-Request-Headers", "authorization")
        .whole_answer("OPTIONS", "vhosts/a", b"");
    assert!(
        answer.contains(" 200 ") && answer.contains("allow-headers: authorization\r\n"),
        "{answer}"
    );
    let answer = page.header("Origin", "https://other.example").whole_answer("GET", "whoami", b"");
    assert!(answer.contains(" 403 ") && !answer.contains("allow-origin"));
}

#[test]
fn any_origin_never_acts_with_a_login_that_the_browser_remembers() {
    let broker = with(&["--cors-origins", "*"]);
    let page = broker.api().header("Origin", "https://other.example");
    let answer = page.whole_answer("GET", "whoami", b"");
    assert!(answer.contains("allow-origin: *\r\n") && !answer.contains("allow-credentials"));
    let post = |kind| page.header("Content-Type", kind).send("POST", "definitions", b"{}").0;
    assert_eq!(["text/plain", "application/json"].map(post), [403, 204]);
}

#[test]
fn connection_max_counts_the_connections_of_all_cores() {
    let broker = with(&["--connection-max", "2"]);
    let (first, _second) = (broker.client(), broker.client());
    let refusal = broker.client_as("guest", "guest", "%2f").err().unwrap().to_string();
    assert!(refusal.contains("node connection limit (2) is reached"), "{refusal}");
    assert_eq!(broker.api().status("GET", "health/checks/below-node-connection-limit"), 503);
    drop(first);
    until("room", || broker.client_as("guest", "guest", "%2f").is_ok());
}

#[test]
fn the_default_prefetch_holds_until_a_channel_sets_its_own() {
    let broker = with(&["--default-prefetch", "3"]);
    let client = broker.client();
    client.queue("q");
    client.publish("", "q", transient(), ["1", "2", "3", "4", "5"]);
    let _plain = wait(client.channel.basic_consume(
        "q".into(),
        "".into(),
        Default::default(),
        Default::default(),
    ))
    .unwrap();
    until("three deliveries", || client.count("q") == Some(2));
    let _unlimited = client.consume("q", 0);
    until("the rest", || client.count("q") == Some(0));
    let consumers = broker.api().get("consumers?sort=prefetch_count&columns=prefetch_count");
    assert_eq!(consumers, json!([{"prefetch_count": 0}, {"prefetch_count": 3}]));
}

#[test]
fn new_vhosts_get_the_default_limits_and_policies_and_old_ones_keep_theirs() {
    let mut broker = with(&[
        "--default-limits",
        r#"{"vhosts": "^dev", "max-queues": 1}"#,
        "--default-limits",
        r#"{"max-queues": 9}"#,
        "--default-policies",
        r#"{"name": "cap", "vhosts": "^dev", "max-length": 1}"#,
    ]);
    broker.api().put("vhosts/dev", json!({}));
    let limits = json!([{"vhost": "/", "value": {"max-queues": 9}}, {"vhost": "dev", "value": {"max-queues": 1}}]);
    assert_eq!(broker.api().get("vhost-limits"), limits);
    broker.api().put("queues/dev/q", json!({}));
    assert_eq!(
        broker.api().get("queues/dev/q")["effective_policy_definition"],
        json!({"max-length": 1})
    );
    assert_eq!(broker.api().status("PUT", "queues/dev/second"), 400);
    broker.api().ok("DELETE", "operator-policies/dev/cap", json!({}));
    broker.stop();
    broker.restart(1);
    broker.api().put("vhosts/dev", json!({"description": "changed"}));
    assert_eq!(broker.api().get("operator-policies"), json!([]));
    assert_eq!(broker.api().get("vhost-limits"), limits);
}

#[test]
fn names_and_shares_of_the_memory_show_in_the_api() {
    let broker = with(&[
        "--cluster-name",
        "shop",
        "--total-memory",
        "200MB",
        "--memory-limit",
        "0.5",
        "--disk-free-limit",
        "10%",
        "--metrics-per-object",
    ]);
    let (overview, node) = (broker.api().get("overview"), broker.api().get("nodes")[0].take());
    assert_eq!(overview["cluster_name"], "shop");
    assert!(node["name"].as_str().unwrap().starts_with("rabbit@"));
    assert_eq!([&node["mem_limit"], &node["disk_free_limit"]], [100_000_000, 20_000_000]);
    broker.client().queue("named");
    assert!(broker.anonymous("metrics").send("GET", "/metrics", b"").1.contains("queue=\"named\""));
}
