//! Importing definitions.

use std::sync::Arc;

use leveret::runtime::DataFolder;
use serde_json::{Value, json};

use crate::harness::{Broker, leveret, persistent, run};

fn sample() -> Value {
    json!({
        "vhosts": [{"name": "café"}],
        // The password is "md5".
        "users": [{"name": "old", "password_hash": "c2FsdPZ74g4rxkiIODsozJoil3c=",
            "hashing_algorithm": "rabbit_password_hashing_md5", "tags": "management"}],
        "permissions": [{"user": "old", "vhost": "café", "configure": "", "write": "", "read": ".*"}],
        "queues": [{"name": "thé", "vhost": "café", "durable": true, "arguments": {}}],
        "bindings": [{"source": "amq.topic", "vhost": "café", "destination": "thé",
            "destination_type": "queue", "routing_key": "#"}],
    })
}

#[test]
fn a_file_reads_the_same_however_it_is_saved() {
    let broker = Broker::start();
    let api = broker.api();
    api.ok("POST", "definitions", sample());
    assert_eq!(api.user("old", "md5").get("queues")[0]["name"], "thé");
    let (expected, pretty) = (api.get("definitions"), format!("{:#}", sample()));
    for text in [
        pretty.replace('\n', "\r\n"),
        format!("\u{feff}{pretty}\n\n"),
        pretty.replace("  ", "\t").replace("\": ", "\" :  "),
        pretty.replace('é', "\\u00e9"),
    ] {
        assert_eq!(api.status("DELETE", "vhosts/caf%C3%A9"), 204);
        assert_eq!(api.send("POST", "definitions", text.as_bytes()).0, 204, "{text}");
        assert_eq!(api.get("definitions"), expected);
    }
    let utf16: Vec<_> = pretty.encode_utf16().flat_map(u16::to_le_bytes).collect();
    assert!(api.send("POST", "definitions", &utf16).1.contains("save it as UTF-8"));
}

#[test]
fn an_invalid_entry_is_named_and_nothing_changes() {
    let mut broker = Broker::start();
    let (before, mut file) = (broker.api().get("definitions"), sample());
    file["bindings"][0]["source"] = "missing".into();
    let (status, answer) = broker.api().send("POST", "definitions", file.to_string().as_bytes());
    assert!(
        status == 400 && answer.contains("bindings[0]") && answer.contains("no exchange 'missing'"),
        "{answer}"
    );
    broker.api().put("vhosts/%2F", json!({}));
    assert_eq!(broker.api().get("definitions"), before);
    broker.kill();
    broker.restart(1);
    assert_eq!(broker.api().get("definitions"), before);
}

#[test]
fn what_cannot_be_honoured_is_reported_by_name() {
    let (broker, mut file) = (Broker::start(), sample());
    file["parameters"] =
        json!([{"component": "shovel", "vhost": "café", "name": "mover", "value": {}}]);
    file["policies"] = json!([{"vhost": "café", "name": "mirror", "pattern": "", "definition": {"ha-mode": "all"}}]);
    let skipped = broker.api().ok("POST", "definitions", file)["skipped"].to_string();
    assert!(["mover", "mirror", "ha-mode"].iter().all(|it| skipped.contains(it)), "{skipped}");
    assert_eq!(broker.api().get("queues")[0]["name"], "thé");
}

#[test]
fn a_name_that_no_client_could_give_is_refused() {
    let broker = Broker::start();
    for (section, kind) in [("queues", "classic"), ("exchanges", "direct")] {
        let file = json!({section: [{"vhost": "/", "name": "or\nders", "type": kind}]});
        let (status, answer) =
            broker.api().send("POST", "definitions", file.to_string().as_bytes());
        assert!(status == 400 && answer.contains("line end"), "{answer}");
    }
}

fn loading(file: &Value) -> Broker {
    let broker = Broker::stopped();
    let path = broker.path("definitions.json");
    std::fs::write(&path, file.to_string()).unwrap();
    broker.flags(&["--load-definitions", path.to_str().unwrap()])
}

#[test]
fn each_start_loads_the_file_before_any_client_and_keeps_what_is_there() {
    let mut file = sample();
    file["permissions"][0]["write"] = ".*".into();
    let mut broker = loading(&file).flags(&["--default-user", "guest"]).started();
    let log = broker.log();
    assert!(log.find("imported 5 definitions").unwrap() < log.find("listening for AMQP").unwrap());
    let client = |broker: &Broker| broker.client_as("old", "md5", "caf%C3%A9").unwrap();
    client(&broker).publish("amq.topic", "any", persistent(), ["before"]);
    broker.api().put("users/old", json!({"password": "changed"}));
    broker.api().put("queues/%2F/other", json!({}));

    broker.stop();
    broker.restart(2);
    assert_eq!(client(&broker).count("thé"), Some(1));
    assert_eq!(broker.client().count("other"), Some(0));
}

#[test]
fn a_file_that_is_skipped_while_unchanged_brings_no_deleted_user_back() {
    let flags = ["--default-user", "guest", "--skip-unchanged-definitions"];
    let mut broker = loading(&sample()).flags(&flags).started();
    assert_eq!(broker.api().status("DELETE", "users/old"), 204);
    for (text, status) in [(sample().to_string(), 404), (format!("{:#}", sample()), 200)] {
        broker.stop();
        std::fs::write(broker.path("definitions.json"), text).unwrap();
        broker.restart(1);
        assert_eq!(broker.api().status("GET", "users/old"), status);
    }
}

#[test]
fn a_file_that_cannot_be_loaded_stops_the_start_and_changes_nothing() {
    let mut file = sample();
    file["bindings"][0]["source"] = "missing".into();
    let mut broker = loading(&file).flags(&["--default-user", "guest"]);
    let said = broker.refusal();
    assert!(["definitions.json", "bindings[0]"].iter().all(|it| said.contains(it)), "{said}");
    std::fs::write(broker.path("definitions.json"), "{}").unwrap();
    assert_eq!(broker.started().api().status("GET", "users/old"), 404);
}

#[test]
fn with_a_file_to_load_no_guest_is_made() {
    let broker = loading(&sample()).started();
    assert_eq!(broker.api().user("old", "md5").status("GET", "whoami"), 200);
    assert_eq!(broker.api().status("GET", "whoami"), 401);
}

#[test]
fn no_guest_is_made_after_a_first_import_has_failed() {
    let mut broker = loading(&json!({"users": "mistaken"}));
    broker.refusal();
    broker.flags.clear();
    assert_eq!(broker.started().api().status("GET", "whoami"), 401);
}

#[test]
fn resetting_a_password_in_a_catalog_that_was_never_seeded_makes_no_guest() {
    let mut broker = Broker::stopped();
    drop(Arc::new(DataFolder::open(&broker.data_dir()).unwrap()).catalog().unwrap());
    let mut reset = leveret();
    reset.args(["reset-password", "ann", "--data-dir"]).arg(broker.data_dir());
    let exit = run(reset.env("LEVERET_NEW_PASSWORD", "secret"));
    assert!(exit.status.success(), "{exit:?}");
    broker.restart(1);
    assert_eq!(broker.api().user("ann", "secret").get("users").as_array().unwrap().len(), 1);
}

#[test]
fn a_name_that_would_make_no_queue_of_its_own_is_refused() {
    let broker = Broker::start();
    for name in ["%0A", "amq.rabbitmq.reply-to"] {
        assert_eq!(broker.api().send("PUT", &format!("queues/%2F/{name}"), b"{}").0, 400);
    }
    assert_eq!(broker.api().get("queues"), json!([]));
}

#[test]
fn a_folder_is_loaded_in_order_and_leaves_a_queue_that_differs_alone() {
    let broker = Broker::stopped();
    let folder = broker.path("definitions");
    std::fs::create_dir(&folder).unwrap();
    let queue =
        |name, limit| json!({"vhost": "café", "name": name, "arguments": {"x-max-length": limit}});
    let later = json!({"queues": [queue("thé", 1), queue("more", 2)]});
    for (name, text) in
        [("1.json", sample().to_string()), ("2.json", later.to_string()), (".swap", "?".into())]
    {
        std::fs::write(folder.join(name), text).unwrap();
    }
    let broker = broker.flags(&["--load-definitions", folder.to_str().unwrap()]).started();
    let queues = broker.api().user("old", "md5").get("queues?columns=arguments");
    assert_eq!(queues, json!([{"arguments": {"x-max-length": 2}}, {"arguments": {}}]));
    assert!(broker.log().contains("stays as it is"));
}

#[test]
fn rabbitmqs_spellings_and_its_export_without_internal_exchanges_are_taken() {
    let broker = Broker::start();
    let (api, ages) = (broker.api(), 10_000_000_000_000_u64);
    let file = json!({
        "rabbit_version": "3.13.7",
        "queues": [
            {"name": "a", "arguments": {"x-queue-type": "undefined"}},
            {"name": "b", "type": "rabbit_quorum_queue"},
            {"name": "c", "type": "rabbit_classic_queue", "arguments": {"x-queue-type": "stream"}},
        ],
        "policies": [{"name": "long", "pattern": "", "definition": {"expires": ages}}],
        "bindings": [{"source": "inner", "destination": "a", "destination_type": "queue"}],
    });
    let skipped = api.ok("POST", "definitions/%2F", file)["skipped"].take();
    assert!(
        skipped[0].as_str().unwrap().contains("lacks the exchange \"inner\"")
            && skipped[1].is_null()
    );
    let kinds = ["classic", "quorum", "stream"].map(|kind| json!({"type": kind, "policy": "long"}));
    assert_eq!(api.get("queues?columns=type,policy"), json!(kinds));
}
