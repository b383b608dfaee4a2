//! Permissions, limits and policies, on live connections and across restarts.

use base64::prelude::{BASE64_STANDARD, Engine};
use lapin::options::{BasicPublishOptions, ExchangeDeclareOptions, QueueDeclareOptions};
use leveret::topology::{HashAlgorithm, Password};
use serde_json::json;

use crate::harness::{Broker, Client, persistent, poll, until, wait};

/// Whether the broker confirms the publish rather than close the channel.
fn may_publish(
    client: &Client,
    exchange: &str,
    key: &str,
    properties: lapin::BasicProperties,
) -> bool {
    let channel = wait(client.connection.create_channel()).unwrap();
    wait(channel.confirm_select(Default::default())).unwrap();
    let options = BasicPublishOptions::default();
    let sent = wait(channel.basic_publish(exchange.into(), key.into(), options, b"x", properties));
    sent.is_ok_and(|confirm| wait(confirm).is_ok_and(|it| it.is_ack()))
}

#[test]
fn a_blank_password_never_logs_in() {
    let broker = Broker::start();
    let (api, blank) = (broker.api(), Password::new(HashAlgorithm::Sha256, b"", [1, 2, 3, 4]));
    for (user, change) in [
        ("imported", json!({"password_hash": BASE64_STANDARD.encode(blank.salted_hash())})),
        ("blank", json!({"password": ""})),
        ("unhashed", json!({"password_hash": ""})),
    ] {
        api.add_user(user, "administrator", "%2F");
        api.put(&format!("users/{user}"), change);
        assert_eq!(api.user(user, "").status("POST", "session"), 401, "{user}");
        for mechanism in ["plain", "amqplain"] {
            let vhost = format!("%2f?auth_mechanism={mechanism}");
            assert!(broker.client_as(user, "", &vhost).is_err(), "{user} by {mechanism}");
        }
        broker.logged(&format!("refused the user {user:?} from"));
    }
}

#[test]
fn losing_the_right_to_read_ends_a_consumer() {
    let broker = Broker::start();
    let api = broker.api();
    api.add_user("u", "", "%2F");
    let client = broker.client_as("u", "secret", "%2f").unwrap();
    client.queue("q");
    client.send("q", "held");
    let mut consumer = client.consume("q", 1);
    client.take(&mut consumer, 1);
    api.put("permissions/%2F/u", json!({"configure": "", "write": "", "read": "^other$"}));
    until("the channel to close", || !client.channel.status().connected());
    broker.client().await_count("q", 1);
    assert!(!may_publish(&client, "", "q", persistent()));
}

#[test]
fn topic_permissions_limit_keys_and_only_an_impersonator_claims_another_name() {
    let broker = Broker::start();
    let api = broker.api();
    api.add_user("u", "", "%2F");
    let client = broker.client_as("u", "secret", "%2f").unwrap();
    api.put(
        "topic-permissions/%2F/u",
        json!({"exchange": "amq.topic", "write": "^{username}\\.", "read": ""}),
    );
    assert!(may_publish(&client, "amq.topic", "u.1", persistent()));
    assert!(!may_publish(&client, "amq.topic", "v.1", persistent()));
    let forged = || may_publish(&client, "amq.direct", "k", persistent().with_user_id("v".into()));
    assert!(!forged());
    api.put("users/u", json!({"tags": "impersonator"}));
    assert!(forged());
}

#[test]
fn limits_count_over_all_cores_and_count_what_is_open_already() {
    let broker = Broker::start();
    let api = broker.api();
    api.add_user("u", "", "%2F");
    let connect = || broker.client_as("u", "secret", "%2f");
    let first = connect().unwrap();
    api.put("vhost-limits/%2F/max-connections", json!({"value": 2}));
    api.put("user-limits/u/max-channels", json!({"value": 2}));
    let second = connect().unwrap();
    assert!(connect().is_err());
    first.close();
    let _third = poll("the quota to be free", || connect().ok());
    assert!(wait(second.connection.create_channel()).is_err());

    api.put("vhost-limits/%2F/max-queues", json!({"value": 1}));
    assert_eq!(
        ["a", "b", "a"].map(|it| api.status("PUT", &format!("queues/%2F/{it}"))),
        [201, 400, 204]
    );
}

#[test]
fn users_and_policies_survive_a_kill() {
    let mut broker = Broker::start();
    let api = broker.api();
    api.put("vhosts/v", json!({"default_queue_type": "quorum"}));
    api.add_user("u", "", "v");
    api.put("queues/v/q", json!({"arguments": {"x-delivery-limit": 9}}));
    api.put(
        "policies/v/p",
        json!({"pattern": "^(?!amq\\.)", "definition": {"max-length": 5, "delivery-limit": -1}}),
    );
    api.put("operator-policies/v/p", json!({"pattern": "q", "definition": {"max-length": 2}}));
    let before = api.get("definitions");
    broker.kill();
    broker.restart(2);
    assert_eq!(broker.api().get("definitions"), before);
    let client = broker.client_as("u", "secret", "v").unwrap();
    client.publish("", "q", persistent(), ["1", "2", "3", "4"]);
    client.await_count("q", 2);
    assert_eq!(broker.api().get("queues/v/q")["delivery_limit"], 9);
}

#[test]
fn permissions_policies_and_filters_are_pcre_on_bytes() {
    let broker = Broker::start();
    let api = broker.api();
    let user = api.add_user("u", "management", "%2F");
    api.put("permissions/%2F/u", json!({"configure": r"^[\w-.]{1,255}$", "write": "", "read": ""}));
    assert_eq!(user.status("PUT", "queues/%2F/a.b"), 201);
    assert_eq!(user.status("PUT", "queues/%2F/%C3%89"), 401);
    api.put("queues/%2F/%C3%89", json!({}));
    api.put("policies/%2F/p", json!({"pattern": r"^\Qa.b\E$", "definition": {"max-length": 1}}));
    assert_eq!(api.get("queues/%2F/a.b")["policy"], "p");
    let found = |filter: &str| api.get(&format!("queues?columns=name&{filter}"));
    assert_eq!(found("use_regex=true&name=%5E..$"), json!([{"name": "É"}]));
    assert_eq!(found("use_regex=true&name=%5CQA.%5CE"), json!([{"name": "a.b"}]));
    assert_eq!(found("name=%C3%A9"), json!([{"name": "É"}]));
}

#[test]
fn a_passive_declare_needs_some_right_and_without_one_tells_nothing() {
    let broker = Broker::start();
    let api = broker.api();
    api.add_user("u", "", "%2F");
    api.put("permissions/%2F/u", json!({"configure": "^c", "write": "^w", "read": "^r"}));
    for name in ["c", "w", "r", "hidden"] {
        api.put(&format!("queues/%2F/{name}"), json!({}));
        api.put(&format!("exchanges/%2F/{name}"), json!({"type": "direct"}));
    }
    let client = broker.client_as("u", "secret", "%2f").unwrap();
    let channel = || wait(client.connection.create_channel()).unwrap();
    let queue = QueueDeclareOptions { passive: true, ..Default::default() };
    let exchange = ExchangeDeclareOptions { passive: true, ..Default::default() };
    for (name, refusal) in [
        ("c", None),
        ("w", None),
        ("r", None),
        ("rare", Some("NOT_FOUND")),
        ("hidden", Some("ACCESS_REFUSED")),
        ("absent", Some("ACCESS_REFUSED")),
    ] {
        let (kind, none) = (Default::default(), Default::default);
        for error in [
            wait(channel().queue_declare(name.into(), queue, none())).err(),
            wait(channel().exchange_declare(name.into(), kind, exchange, none())).err(),
        ] {
            let said = error.map(|error| error.to_string());
            let found = said.as_ref().map(|said| refusal.is_some_and(|it| said.contains(it)));
            assert_eq!(found, refusal.map(|_| true), "{name}: {said:?}");
        }
    }
}

#[test]
fn a_request_may_ask_to_keep_an_administrator_or_not_to_revive_a_user() {
    let broker = Broker::start();
    let api = broker.api();
    let demoted = json!({"users": [{"name": "guest", "tags": []}]}).to_string();
    for (method, path, body) in [
        ("DELETE", "users/guest", ""),
        ("PUT", "users/guest", r#"{"tags": "monitoring"}"#),
        ("PUT", "users/guest", r#"{"password_hash": ""}"#),
        ("POST", "definitions", &demoted),
    ] {
        let path = format!("{path}?keep-administrator=true");
        assert_eq!(api.send(method, &path, body.as_bytes()).0, 409, "{method} {path} {body}");
    }
    let (exists, is_new) = (api.header("If-Match", "*"), api.header("If-None-Match", "*"));
    let tries = [&exists, &is_new, &is_new, &exists].map(|it| it.send("PUT", "users/ann", b"{}").0);
    assert_eq!(tries, [412, 201, 412, 204]);
    assert_eq!(api.status("DELETE", "users/guest"), 204, "without the flag it is as in RabbitMQ");
}
