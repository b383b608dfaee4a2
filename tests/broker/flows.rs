//! Feeders, dead-letter paths and dependents, against real publishes, rejects and deletes.

use std::collections::BTreeSet;

use fastrand::Rng;
use serde_json::{Value, json};

use crate::explain::{column, define, pick, random_headers, random_key, random_topology};
use crate::harness::{Api, Broker, until};

type Names = BTreeSet<String>;

const QUEUES: [&str; 5] = ["q0", "q1", "q2", "q3", "q4"];
const EXCHANGES: [&str; 6] = ["x0", "x1", "x2", "x3", "x4", ""];

fn names<'a>(links: impl IntoIterator<Item = &'a Value>, end: &str, kind: &str) -> Names {
    let ends = links.into_iter().filter(|it| it[format!("{end}_type")] == kind);
    ends.map(|it| it[end].as_str().unwrap().to_owned()).collect()
}

/// A random topology in a vhost of its own, whose queues dead-letter by argument or by policy.
struct Sample<'a> {
    api: &'a Api,
    vhost: String,
    rng: Rng,
    exchanges: Vec<Value>,
}

impl<'a> Sample<'a> {
    fn new(api: &'a Api, seed: u64) -> Self {
        let (mut rng, vhost) = (Rng::with_seed(seed), format!("seed{seed}"));
        api.put(&format!("vhosts/{vhost}"), json!({}));
        let (mut exchanges, bindings) = random_topology(&mut rng);
        let (mut queues, mut policies) = (Vec::new(), Vec::new());
        let mut policy = |name: &str, definition: Value| {
            policies.push(json!({"name": name, "pattern": name, "definition": definition}));
        };
        for name in QUEUES {
            let exchange = pick(&mut rng, &["x0", "x1", "x2", "x3", "x4", "gone", ""]);
            let key = (rng.u8(..4) > 0).then(|| random_key(&mut rng, &["q0", "b"]));
            let prefix = pick(&mut rng, &["x-", "x-", ""]);
            let settings =
                [("exchange", Some(exchange)), ("routing-key", key.as_deref())].into_iter();
            let mut settings: Value = settings
                .filter_map(|(name, value)| Some((format!("{prefix}dead-letter-{name}"), value?)))
                .collect();
            if prefix.is_empty() {
                policy(name, std::mem::replace(&mut settings, json!({})));
            }
            queues.push(json!({"name": name, "durable": false, "arguments": settings}));
        }
        for exchange in &mut exchanges {
            exchange["auto_delete"] = rng.bool().into();
            let arguments = exchange["arguments"].as_object_mut().unwrap();
            if let Some(alternate) =
                rng.bool().then(|| arguments.remove("alternate-exchange")).flatten()
            {
                policy(
                    exchange["name"].as_str().unwrap(),
                    json!({"alternate-exchange": alternate}),
                );
            }
        }
        let all = json!({"exchanges": exchanges, "queues": queues, "policies": policies, "bindings": bindings});
        api.ok("POST", &format!("definitions/{vhost}"), all);
        Self { api, vhost, rng, exchanges }
    }

    fn list(&self, queue: &str, what: &str) -> Vec<Value> {
        self.api.get(&format!("queues/{}/{queue}/{what}", self.vhost)).as_array().unwrap().clone()
    }

    fn publish(&self, exchange: &str, key: &str, headers: Value) {
        let exchange = if exchange.is_empty() { "amq.default" } else { exchange };
        let message =
            json!({"routing_key": key, "properties": {"headers": headers}, "payload": ""});
        self.api.ok("POST", &format!("exchanges/{}/{exchange}/publish", self.vhost), message);
    }

    fn publish_random(&mut self, exchange: &str, copy_to: Option<&str>) {
        let (key, mut headers) =
            (random_key(&mut self.rng, &["q0", "b"]), random_headers(&mut self.rng));
        if let Some(queue) = copy_to {
            headers["CC"] = json!([queue]);
        }
        self.publish(exchange, &key, headers);
    }

    fn take(&self, queue: &str, ackmode: &str) -> bool {
        let request = json!({"count": 10, "ackmode": ackmode});
        self.api.ok("POST", &format!("queues/{}/{queue}/get", self.vhost), request) != json!([])
    }

    /// Empties the queues that have messages, and names them. A source keeps its dead letter, as
    /// `messages_delayed`, until every queue has it.
    fn arrivals(&self) -> Names {
        let queues = || {
            self.api.get(&format!("queues/{}?columns=name,messages,messages_delayed", self.vhost))
        };
        until("all to arrive", || column(&queues(), "messages_delayed") == json!([0, 0, 0, 0, 0]));
        let queues = queues();
        let filled = queues.as_array().unwrap().iter().filter(|it| it["messages"] != 0);
        let filled = filled.map(|it| it["name"].as_str().unwrap().to_owned());
        filled.inspect(|it| assert!(self.take(it, "ack_requeue_false"))).collect()
    }

    /// Where a message goes that is rejected in this queue.
    fn reject_in(&mut self, queue: &str) -> Names {
        self.publish_random("", Some(queue));
        // The random key may be that queue's name.
        if queue != "q0" {
            self.take("q0", "ack_requeue_false");
        }
        assert!(self.take(queue, "reject_requeue_false"));
        self.arrivals()
    }

    /// Whether the key alone decides what the exchange does.
    fn reads_only_keys(&self, name: &Value) -> bool {
        self.exchanges.iter().filter(|it| it["name"] == *name).all(|it| {
            let kind = it["arguments"].get("x-delayed-type").unwrap_or(&it["type"]);
            ["direct", "topic", "fanout"].contains(&kind.as_str().unwrap())
        })
    }
}

#[test]
fn dead_letters_go_where_their_path_and_the_feeders_say() {
    let broker = Broker::stopped().cores(2).started();
    let (api, mut exact, mut open) = (broker.api(), 0, 0);
    for seed in 0..20 {
        let mut sample = Sample::new(&api, seed);
        let feeders = QUEUES.map(|it| sample.list(it, "feeders"));
        for source in QUEUES {
            let path = sample.list(source, "dead-letter-path");
            let ends = || path.iter().filter(|it| it["destination_exists"] == true);
            let possible = names(ends(), "destination", "queue");
            let certain =
                names(ends().filter(|it| it["reach"] == "always"), "destination", "queue");
            let reached = sample.reject_in(source);
            let is_between = certain.is_subset(&reached) && reached.is_subset(&possible);
            assert!(is_between, "seed {seed}: {source} reaches {reached:?}, not {}", json!(path));
            // A key that meets only exchanges which read nothing else leaves no doubt.
            if path[0]["routing_key"].is_string()
                && path.iter().all(|it| sample.reads_only_keys(&it["source"]))
            {
                assert_eq!(certain, possible, "seed {seed}: {source}");
            }
            for (queue, feeders) in QUEUES.into_iter().zip(&feeders) {
                let link = feeders.iter().find(|it| it["source"] == source);
                let said = (link.is_some(), link.is_some_and(|it| it["reach"] == "always"));
                let expected = (possible.contains(queue), certain.contains(queue));
                assert_eq!(said, expected, "seed {seed}: {source} as a feeder of {queue}");
            }
            exact += usize::from(certain == possible && !reached.is_empty());
            open += usize::from(certain != reached);
        }
    }
    assert!(exact > 10 && open > 10, "{exact} {open}");
}

#[test]
fn a_publish_reaches_a_queue_only_from_its_feeders_and_can_from_each() {
    let broker = Broker::stopped().cores(2).started();
    let (api, mut far, mut witnessed) = (broker.api(), 0, 0);
    for seed in 0..15 {
        let mut sample = Sample::new(&api, seed);
        let feeders = QUEUES.map(|it| sample.list(it, "feeders"));
        for exchange in EXCHANGES {
            (0..3).for_each(|_| sample.publish_random(exchange, None));
            let reached = sample.arrivals();
            for (queue, links) in
                QUEUES.into_iter().zip(&feeders).filter(|it| reached.contains(it.0))
            {
                assert!(
                    names(links, "source", "exchange").contains(exchange),
                    "seed {seed}: {exchange} feeds {queue}"
                );
                far += usize::from(
                    !links.iter().any(|it| it["source"] == exchange && it["destination"] == queue),
                );
            }
        }
        // A message that has a key for each binding of a way takes that way.
        let (queue, links) = (QUEUES[seed as usize % 5], &feeders[seed as usize % 5]);
        let (mut ends, mut keys) = (vec![json!(queue)], Vec::new());
        for link in links
            .iter()
            .filter(|it| it["via"] == "binding" && sample.reads_only_keys(&it["source"]))
        {
            if ends.contains(&link["destination"]) {
                ends.push(link["source"].clone());
                keys.push(
                    link["bindings"][0]["routing_key"].as_str().unwrap().replace(['*', '#'], "b"),
                );
                sample.publish(link["source"].as_str().unwrap(), "", json!({"CC": keys}));
                assert!(sample.arrivals().contains(queue), "seed {seed}: {link} leads to {queue}");
                witnessed += 1;
            }
        }
    }
    assert!(far > 10 && witnessed > 25, "{far} {witnessed}");
}

#[test]
fn dependents_are_what_a_deletion_takes_with_it() {
    let broker = Broker::stopped().cores(1).started();
    let (api, mut cascades) = (broker.api(), 0);
    for seed in 0..10 {
        let Sample { vhost, mut rng, .. } = Sample::new(&api, seed);
        let list = |what: &str| {
            let all = api.get(&format!("{what}/{vhost}")).as_array().unwrap().clone();
            Vec::from_iter(all.into_iter().filter(|it| it["source"] != ""))
        };
        while let bindings @ [_, ..] = &list("bindings")[..] {
            let [source, to, kind, key] =
                ["source", "destination", "destination_type", "properties_key"].map({
                    let binding = pick(&mut rng, bindings);
                    move |field| binding[field].as_str().unwrap().replace('%', "%25")
                });
            let (path, named) = match rng.u8(..3) {
                0 => (format!("{kind}s/{vhost}/{to}"), json!(to)),
                _ => {
                    (format!("bindings/{vhost}/e/{source}/{}/{to}/{key}", &kind[..1]), Value::Null)
                }
            };
            let (said, mut gone) = (api.get(&format!("{path}/dependents")), list("exchanges"));
            api.ok("DELETE", &path, json!({}));
            let left = column(&json!(list("exchanges")), "name");
            gone.retain(|it| {
                it["name"] != named && !left.as_array().unwrap().contains(&it["name"])
            });
            assert_eq!(
                said["auto_deleted_exchanges"]["names"],
                column(&json!(gone), "name"),
                "{path}"
            );
            assert_eq!(said["bindings"], bindings.len() - list("bindings").len(), "{path}");
            cascades += gone.len();
        }
    }
    assert!(cascades > 10, "{cascades}");
}

#[test]
fn dead_letters_that_keep_their_keys_are_likely_to_have_their_queues_own() {
    let broker = Broker::start();
    let api = broker.api();
    api.put("queues/%2F/work", json!({"arguments": {"x-dead-letter-exchange": "amq.direct"}}));
    let bind = |source, to, key| json!({"source": source, "destination": to, "destination_type": "queue", "routing_key": key});
    define(
        &api,
        "%2F",
        vec![],
        vec![bind("amq.direct", "other", "b"), bind("amq.direct", "own", "a")],
    );
    api.ok("POST", "bindings/%2F/e/amq.topic/q/work", json!({"routing_key": "a"}));
    let path = api.get("queues/%2F/work/dead-letter-path");
    assert_eq!(column(&path, "destination"), json!(["amq.direct", "own", "other"]));
    assert_eq!(column(&path, "reach"), json!(["always", "likely", "possible"]));
    let sources = ["own", "other"].map(|it| {
        api.get(&format!("queues/%2F/{it}/dependents"))["dead_letter_sources"]["count"].take()
    });
    assert_eq!(sources, [1, 0]);
}
