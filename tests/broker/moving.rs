//! `leveret move`, from one broker to another.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};

use lapin::message::Delivery;
use lapin::options::QueueDeclareOptions;
use lapin::types::{AMQPValue, FieldArray};
use leveret::message::{ArrayBuf, Properties, TableBuf, Value as Field};
use leveret::protocol::amqp091::codec::MOVE_EXCHANGE;
use leveret::protocol::amqp091::codec::method::*;
use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};

use crate::harness::*;

fn moved(from: &Broker, to: &Broker, queues: Value) -> Exit {
    moved_to_url(from, &to.url(), queues)
}

fn moved_to_url(from: &Broker, to: &str, queues: Value) -> Exit {
    run(&mut move_command(from, to, queues))
}

/// Its queues have strict delivery limits, so that a test sees any message that is given back.
fn move_command(from: &Broker, to: &str, queues: Value) -> Command {
    let mut command = default_move(from, to, json!({"queues": queues}));
    command.arg("--ignore-delivery-limit");
    command
}

fn default_move(from: &Broker, to: &str, definitions: Value) -> Command {
    let (file, mut command) = (from.path("definitions.json"), leveret());
    std::fs::write(&file, definitions.to_string()).unwrap();
    command.arg("move").arg(file).args(["--from", &from.url(), "--to", to]);
    command.arg("--spool-dir").arg(from.path("spool"));
    command
}

/// Moves the rest of `q`, after which nothing may be left in the spool.
#[track_caller]
fn finish(from: &Broker, to: &Broker, queues: Value) {
    let exit = moved(from, to, queues);
    assert!(exit.status.success(), "{exit:?}");
    assert_eq!(std::fs::read_dir(from.path("spool")).unwrap().count(), 0);
}

fn numbers(range: std::ops::Range<u32>) -> Vec<String> {
    range.map(|number| number.to_string()).collect()
}

fn texts(deliveries: &[Delivery]) -> Vec<String> {
    deliveries.iter().map(text).collect()
}

fn word(text: &str) -> AMQPValue {
    AMQPValue::LongString(text.into())
}

#[track_caller]
fn assert_fails_with(exit: Exit, words: &str) {
    assert!(exit.status.code() == Some(1) && exit.output.contains(words), "{exit:?}");
}

/// Declares the quorum queue `q`, which drops a message as soon as it comes back.
/// Returns its definition.
fn quorum_queue(client: &Client) -> Value {
    let settings = arguments([("x-queue-type", word("quorum")), ("x-delivery-limit", 0.into())]);
    client.queue_with("q", QueueDeclareOptions::durable(), settings);
    json!([{"name": "q", "type": "quorum"}])
}

/// A source whose [`quorum_queue`] has messages, and a target whose `q` has a limit by a policy.
struct Limited {
    source: Client,
    target: Client,
    old: Broker,
    new: Broker,
    queues: Value,
}

impl Limited {
    fn new(bodies: &[String], limit: Value) -> Self {
        let (old, new) = (Broker::start(), Broker::start());
        let (source, target) = (old.client(), new.client());
        let queues = quorum_queue(&source);
        source.publish("", "q", persistent(), bodies);
        target.queue("q");
        new.api().put("policies/%2F/p", json!({"pattern": "q", "definition": limit}));
        Self { source, target, old, new, queues }
    }

    #[track_caller]
    fn fail(&self, tries: u32, words: &str) {
        for _ in 0..tries {
            assert_fails_with(moved(&self.old, &self.new, self.queues.clone()), words);
        }
    }

    fn lift(&self) {
        assert_eq!(self.new.api().status("DELETE", "policies/%2F/p"), 204);
    }

    /// Starts a move that cannot write its spool, and waits until it holds a batch in memory.
    /// Also returns what it goes on to tell.
    fn hold(&self) -> (Child, impl Iterator<Item = String> + use<>) {
        let plain = move_command(&self.old, &self.new.url(), self.queues.clone());
        let mut command = Command::new("sh");
        command.args(["-c", "trap '' XFSZ; ulimit -f 0; exec \"$@\"", "-"]);
        command.arg(plain.get_program()).args(plain.get_args());
        let mut mover = command.stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
        let mut lines = BufReader::new(mover.stderr.take().unwrap()).lines().map(Result::unwrap);
        assert!(lines.any(|line| line.contains("held in memory")));
        (mover, lines)
    }

    /// Changes the first byte of a message's body in the spool.
    fn damage(&self, body: &str) {
        let (path, mut bytes) = snapshot(&self.old.path("spool")).pop_first().unwrap();
        let at = bytes.windows(body.len()).position(|it| it == body.as_bytes()).unwrap();
        bytes[at] = b'm';
        std::fs::write(self.old.path("spool").join(path), bytes).unwrap();
    }

    #[track_caller]
    fn finish(&self) {
        finish(&self.old, &self.new, self.queues.clone());
    }

    fn arrived(&self) -> Vec<String> {
        texts(&self.target.drain("q"))
    }
}

#[test]
fn dead_letter_whose_headers_have_outgrown_a_frame_is_not_given_back() {
    let (old, narrow) = (Broker::start(), Broker::start());
    let wide = Broker::stopped().flags(&["--frame-max", "256KiB"]).started();
    let queues = quorum_queue(&old.client());
    let (mut raw, expiring) = (old.raw(), TableBuf::default().with("x-message-ttl", Field::I32(0)));
    let dying = expiring.with("x-dead-letter-exchange", "").with("x-dead-letter-routing-key", "q");
    raw.queue("dying", &dying);
    let headers = TableBuf::default().with("trace", Field::String(&[b'x'; 131_000]));
    let properties = Properties { headers: Some(headers.as_table()), ..Default::default() };
    raw.publish("", "dying", properties, b"dead");
    until("the dead letter", || raw.ready("q") == 1);
    narrow.client().queue("q");
    assert_fails_with(moved(&old, &narrow, queues.clone()), "wait in");
    wide.client().queue("q");
    finish(&old, &wide, queues);
    assert_eq!(wide.raw().ready("q"), 1);
}

#[test]
fn messages_arrive_once_and_in_order_with_their_exchange_key_and_properties() {
    let (old, new) = (Broker::start(), Broker::stopped().flags(&["--frame-max", "8192"]).started());
    let (source, target) = (old.client(), new.client());
    for queue in ["q", "other"] {
        source.queue(queue);
        target.queue(queue);
    }
    source.bind("q", "amq.topic", "#");
    target.bind("other", "amq.topic", "#");
    let copy = AMQPValue::FieldArray(FieldArray::from(vec![word("other")]));
    let properties =
        persistent().with_message_id("id".into()).with_headers(arguments([("CC", copy)]));
    let bodies = [numbers(0..1200), vec![String::new(), "large".repeat(100_000)]].concat();
    source.publish("amq.topic", "order.new", properties.clone(), &bodies);

    let exit = moved(&old, &new, json!([{"name": "q", "vhost": "/"}, {"name": "other"}]));
    assert!(exit.status.success(), "{exit:?}");
    let (counts, note) = exit.output.split_once("note: ").unwrap();
    assert_eq!(counts, "queue \"q\" in vhost \"/\": 1202 moved\nqueue \"other\": 0 moved\n");
    assert!(note.contains("unacknowledged") && note.lines().count() == 1);
    assert_eq!((source.count("q"), target.count("other")), (Some(0), Some(0)));
    let arrived = target.take(&mut target.consume("q", 0), bodies.len());
    assert!(texts(&arrived) == bodies);
    assert_eq!(target.count("q"), Some(0));
    assert_eq!(arrived[0].routing_key.as_str(), "order.new");
    assert_eq!(arrived[0].properties, properties);
    assert_eq!(arrived[0].exchange.as_str(), "amq.topic");
}

#[test]
fn what_the_target_refuses_stays_at_the_source() {
    let (old, new) = (Broker::start(), Broker::start());
    let (source, target) = (old.client(), new.client());
    let limit = [("x-max-length", 600.into()), ("x-overflow", word("reject-publish"))];
    target.queue_with("full", QueueDeclareOptions::durable(), arguments(limit));
    for queue in ["missing", "full"] {
        source.queue(queue);
        source.publish("", queue, persistent(), numbers(0..700));
    }

    let exit = moved(&old, &new, json!([{"name": "missing"}, {"name": "full"}]));
    assert_eq!(exit.status.code(), Some(1));
    for words in ["no queue 'missing'", "600 moved", "the target queue is full", "2 of 2 queues"] {
        assert!(exit.output.contains(words), "{exit:?}");
    }
    assert_eq!(source.count("missing"), Some(700));
    assert_eq!(texts(&target.drain("full")), numbers(0..600));
    assert_eq!(texts(&source.drain("full")), numbers(600..700));
}

#[test]
fn stream_is_copied_only_once() {
    let (old, new) = (Broker::start(), Broker::start());
    let (source, target) = (old.client(), new.client());
    for client in [&source, &target] {
        let kind = arguments([("x-queue-type", word("stream"))]);
        client.queue_with("log", QueueDeclareOptions::durable(), kind);
    }
    source.publish("", "log", persistent(), numbers(0..1100));
    let queues = json!([{"name": "log", "arguments": {"x-queue-type": "stream"}}]);
    assert!(moved(&old, &new, queues.clone()).status.success());
    assert!(moved(&old, &new, queues).output.contains(": 0 moved"));
    assert_eq!((source.count("log"), target.count("log")), (Some(1100), Some(1100)));
}

/// Declares the stream `log` with these messages, and returns its definition.
fn stream(client: &Client, bodies: &[String]) -> Value {
    let kind = arguments([("x-queue-type", word("stream"))]);
    client.queue_with("log", QueueDeclareOptions::durable(), kind);
    client.publish("", "log", persistent(), bodies);
    json!([{"name": "log", "type": "stream"}])
}

#[test]
fn copy_of_a_stream_goes_on_where_it_stopped_but_not_after_other_messages() {
    let (old, new) = (Broker::start(), Broker::start());
    let target = new.client();
    let queues = stream(&old.client(), &numbers(0..2500));
    stream(&target, &numbers(1..4));
    assert_fails_with(moved(&old, &new, queues.clone()), "does not begin with");
    target.delete("log");
    stream(&target, &numbers(0..1200));
    let exit = moved(&old, &new, queues);
    assert!(exit.status.success() && exit.output.contains(": 1300 moved"), "{exit:?}");
    assert_eq!(target.count("log"), Some(2500));
}

#[test]
fn streams_with_the_same_bodies_are_told_apart_by_their_ids() {
    let (old, new) = (Broker::start(), Broker::start());
    let queues = [(&old, "a"), (&new, "b")].map(|(broker, id)| {
        let (client, properties) = (broker.client(), persistent().with_message_id(id.into()));
        let queues = stream(&client, &[]);
        client.publish("", "log", properties, ["tick"]);
        queues
    });
    assert_fails_with(moved(&old, &new, queues[0].clone()), "does not begin with");
}

#[test]
fn stream_that_the_targets_retention_cuts_is_not_moved_whole() {
    let (old, new) = (Broker::start(), Broker::start());
    let queues = stream(&old.client(), &vec!["x".repeat(1000); 2000]);
    stream(&new.client(), &[]);
    let limit = json!({"pattern": "log", "definition": {"max-length-bytes": 100_000}});
    new.api().put("policies/%2F/p", limit);
    assert_fails_with(moved(&old, &new, queues), "of 2000 messages");
}

#[test]
fn batch_that_the_spool_cannot_take_is_held_until_the_target_takes_it() {
    let pair = Limited::new(&numbers(10..60), json!({"max-length-bytes": 40}));
    let (mut mover, _told) = pair.hold();
    pair.lift();
    assert!(mover.wait().unwrap().success());
    assert_eq!(pair.arrived(), numbers(10..60));
}

#[test]
fn consumer_that_comes_during_the_move_fails_it() {
    let pair = Limited::new(&numbers(10..60), json!({"max-length-bytes": 40}));
    let (mut mover, mut told) = pair.hold();
    let mut consumer = pair.source.consume("q", 1);
    pair.source.take(&mut consumer, 1);
    pair.lift();
    assert!(told.any(|line| line.contains("it has consumers")));
    assert_eq!(mover.wait().unwrap().code(), Some(1));
}

/// The target has the first 20 of 50 messages, and the spool's file those from the 16th to the 31st.
fn with_spool() -> Limited {
    let pair = Limited::new(&numbers(100_000..100_050), json!({"max-length-bytes": 120}));
    pair.fail(1, "wait in");
    pair.lift();
    pair
}

#[test]
fn damaged_spool_is_named_and_its_sound_messages_are_moved() {
    let pair = with_spool();
    pair.damage("100030");
    pair.fail(1, "is damaged: it has lost 1 of its 16 messages");
    assert_eq!(pair.arrived(), [numbers(100_000..100_030), numbers(100_031..100_050)].concat());
}

#[test]
fn damage_to_a_spooled_message_that_has_been_moved_is_no_loss() {
    let pair = with_spool();
    pair.damage("100016");
    pair.finish();
    assert_eq!(pair.arrived(), numbers(100_000..100_050));
}

#[test]
fn messages_that_have_come_back_are_taken_singly_and_arrive_as_published() {
    let (old, new) = (Broker::start(), Broker::start());
    let (source, target, lost) = (old.client(), new.client(), old.client());
    let kind = arguments([("x-queue-type", word("quorum"))]);
    source.queue_with("q", QueueDeclareOptions::durable(), kind);
    let with_header = |name| persistent().with_headers(arguments([(name, 7.into())]));
    let published = [persistent(), with_header("own"), with_header("x-delivery-count")];
    published.iter().for_each(|it| source.publish("", "q", it.clone(), numbers(10..20)));
    lost.take(&mut lost.consume("q", 20), 20);
    lost.close();
    let limit = arguments([("x-max-length-bytes", 20.into())]);
    target.queue_with("q", QueueDeclareOptions::durable(), limit);

    let (queues, mut arrived) = (json!([{"name": "q", "type": "quorum"}]), Vec::new());
    for _ in 0..2 {
        assert_fails_with(moved(&old, &new, queues.clone()), ": 1 messages have left the source");
        arrived.extend(target.drain("q"));
    }
    finish(&old, &new, queues);
    arrived.extend(target.drain("q"));
    let expected = published.iter().flat_map(|it| [it; 10]);
    assert_eq!(Vec::from_iter(arrived.iter().map(|it| &it.properties)), Vec::from_iter(expected));
}

#[test]
fn signal_ends_the_wait_for_a_frozen_target_and_gives_nothing_back() {
    let (old, new) = (Broker::start(), Broker::start());
    let (source, target) = (old.client(), new.client());
    let queues = quorum_queue(&source);
    target.queue("q");
    for signal in [Signal::HUP, Signal::QUIT] {
        source.publish("", "q", persistent(), numbers(0..5000));
        let mut command = move_command(&old, &new.url(), queues.clone());
        let mover = command.stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
        until("it to begin", || target.count("q") > Some(0));
        new.signal(Signal::STOP);
        kill_process(Pid::from_child(&mover), signal).unwrap();
        let ended = mover.wait_with_output().unwrap();
        new.signal(Signal::CONT);
        let told = String::from_utf8_lossy(&ended.stderr);
        assert!(ended.status.success() || told.contains("the move stops as soon as"), "{ended:?}");
        finish(&old, &new, queues.clone());
        assert!(target.purge("q") >= 5000);
    }
}

#[test]
fn quorum_queue_is_moved_only_once_its_delivery_limit_is_lifted_and_then_outlasts_kills() {
    let (old, new) = (Broker::start(), Broker::start());
    let (source, target, api) = (old.client(), new.client(), old.api());
    let kind = arguments([("x-queue-type", word("quorum"))]);
    source.queue_with("q", QueueDeclareOptions::durable(), kind);
    source.send("q", "on its last delivery");
    target.queue("q");
    let die_with_it = || {
        let lost = old.client();
        lost.take(&mut lost.consume("q", 1), 1);
        lost.close();
    };
    (0..20).for_each(|_| die_with_it());
    let moved = || run(&mut default_move(&old, &new.url(), api.get("definitions")));
    assert_fails_with(moved(), "set_operator_policy");
    let lifted = json!({"pattern": ".*", "definition": {"delivery-limit": -1}});
    api.put("operator-policies/%2F/move", lifted);
    die_with_it();
    assert!(moved().status.success());
    assert_eq!(texts(&target.drain("q")), ["on its last delivery"]);
}

#[test]
fn no_message_overtakes_a_refused_one_into_room_that_a_consumer_makes() {
    let (old, new) = (Broker::start(), Broker::start());
    let (source, target) = (old.client(), new.client());
    source.queue("q");
    source.publish("", "q", persistent(), numbers(1000..1600));
    let limit = arguments([("x-max-length-bytes", 80.into())]);
    target.queue_with("q", QueueDeclareOptions::durable(), limit);
    let mut consumer = target.consume("q", 10);
    std::thread::scope(|scope| {
        let mut command = move_command(&old, &new.url(), json!([{"name": "q"}]));
        scope.spawn(move || until("all to be moved", || run(&mut command).status.success()));
        let mut take = || target.take(&mut consumer, 1).pop().inspect(|it| target.ack(it)).unwrap();
        let arrived: Vec<_> = (0..600).map(|_| text(&take())).collect();
        assert_eq!(arrived, numbers(1000..1600));
    });
}

#[test]
fn queue_that_cannot_be_moved_safely_is_left_alone() {
    let (old, new) = (Broker::start(), Broker::start());
    let source = old.client();
    let auto_delete = QueueDeclareOptions { auto_delete: true, ..QueueDeclareOptions::durable() };
    source.queue_with("q", auto_delete, arguments([]));
    source.send("q", "kept");
    let refusal = |to, queue| moved(&old, to, json!([queue])).output;

    assert!(refusal(&new, json!({"name": "q", "auto_delete": true})).contains("auto-delete"));
    assert!(refusal(&old, json!({"name": "q"})).contains("the same queue"));
    assert_eq!(source.count("q"), Some(1));
    let _consumer = source.consume("q", 0);
    assert!(refusal(&new, json!({"name": "q"})).contains("has consumers"));
}

#[test]
fn drop_head_target_keeps_its_messages_and_the_source_keeps_what_does_not_fit() {
    let pair = Limited::new(&numbers(10..40), json!({"max-length": 15}));
    pair.target.publish("", "q", persistent(), numbers(0..10));

    pair.fail(5, "the target queue is full");
    assert_eq!(pair.arrived(), numbers(0..15));
    let left = pair.source.drain("q");
    assert_eq!(texts(&left), numbers(15..40));
    assert!(left.iter().all(|delivery| !delivery.redelivered));
}

#[test]
fn limit_in_bytes_pushes_nothing_out_and_lets_no_small_message_overtake() {
    let bodies = [numbers(10..40), numbers(0..10)].concat();
    let pair = Limited::new(&bodies, json!({"max-length-bytes": 47}));
    pair.target.send("q", "live");

    pair.fail(5, "messages have left the source and wait in");
    assert_eq!(pair.arrived(), [&["live".into()], &bodies[..21]].concat());
    pair.finish();
    assert_eq!(pair.arrived(), bodies[21..]);
}

#[test]
fn full_drop_head_queue_refuses_a_moved_message_and_still_takes_a_published_one() {
    let broker = Broker::start();
    let (client, mut raw) = (broker.client(), broker.raw());
    let limit = arguments([("x-max-length", 1.into())]);
    client.queue_with("q", QueueDeclareOptions::durable(), limit);
    client.send("q", "live");
    publish_immediate(&mut raw, MOVE_EXCHANGE, "q", Properties::default());
    publish_immediate(&mut raw, b"", "q", Properties::default());
    assert_eq!(raw.ready("q"), 1);
    assert_eq!(texts(&client.drain("q")), ["live"]);
    [b"old", b"new"].iter().for_each(|body| raw.publish("", "q", Properties::default(), *body));
    assert_eq!(raw.ready("q"), 1);
    assert_eq!(texts(&client.drain("q")), ["new"]);
}

#[test]
fn interrupt_or_crash_of_the_target_loses_nothing_of_a_quorum_queue() {
    const COUNT: u32 = 6000;
    let (old, mut new) = (Broker::start(), Broker::start());
    let source = old.client();
    let queues = quorum_queue(&source);
    source.publish("", "q", persistent(), numbers(0..COUNT));
    new.client().queue("q");
    for is_crash in [false, true] {
        let target = new.client();
        let (before, mut command) =
            (target.count("q"), move_command(&old, &new.url(), queues.clone()));
        let mut mover = command.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
        until("it to begin", || target.count("q") > before || before == Some(COUNT));
        if is_crash {
            new.kill();
            new.restart(2);
        } else {
            kill_process(Pid::from_child(&mover), Signal::TERM).unwrap();
        }
        mover.wait().unwrap();
    }
    finish(&old, &new, queues);
    let target = new.client();
    let count = target.count("q").unwrap() as usize;
    let mut arrived = texts(&target.take(&mut target.consume("q", 0), count));
    let mut seen = std::collections::HashSet::new();
    arrived.retain(|body| seen.insert(body.clone()));
    assert!(arrived == numbers(0..COUNT));
}

#[test]
fn message_with_the_user_id_of_another_outlasts_any_number_of_tries() {
    let (old, new) = (Broker::start(), Broker::start());
    let (source, target) = (old.client(), new.client());
    let queues = quorum_queue(&source);
    target.queue("q");
    source.publish("", "q", persistent(), numbers(0..30));
    source.publish("", "q", persistent().with_user_id("guest".into()), ["30"]);
    source.publish("", "q", persistent(), numbers(31..60));
    new.api().add_user("mover", "", "%2F");
    let url = format!("amqp://mover:secret@{}", new.address());

    for _ in 0..5 {
        assert_fails_with(moved_to_url(&old, &url, queues.clone()), "user_id property");
    }
    new.api().add_user("mover", "impersonator", "%2F");
    let exit = moved_to_url(&old, &url, queues);
    assert!(exit.status.success(), "{exit:?}");
    assert_eq!(texts(&target.drain("q")), numbers(0..60));
    assert_eq!(new.api().get("queues").as_array().unwrap().len(), 1);
}

#[test]
fn message_that_is_too_large_outlasts_any_number_of_tries() {
    let old = Broker::start();
    let mut new = Broker::stopped().flags(&["--max-message-size", "8KiB"]).started();
    let source = old.client();
    let queues = quorum_queue(&source);
    new.client().queue("q");
    let bodies = [numbers(0..30), vec!["large".repeat(2000)], numbers(30..60)].concat();
    source.publish("", "q", persistent(), &bodies);

    for _ in 0..5 {
        assert_fails_with(moved(&old, &new, queues.clone()), "max-message-size");
    }
    new.stop();
    new.flags.clear();
    let new = new.started();
    let exit = moved(&old, &new, queues);
    assert!(exit.status.success(), "{exit:?}");
    assert!(texts(&new.client().drain("q")) == bodies);
}

#[test]
fn message_that_is_larger_than_the_whole_target_queue_outlasts_any_number_of_tries() {
    let pair = Limited::new(&["large".into()], json!({"max-length-bytes": 3}));
    pair.fail(5, "max-length-bytes");
    pair.lift();
    pair.finish();
    assert_eq!(pair.arrived(), ["large"]);
}

/// Sends an empty `immediate` message, and returns the broker's refusal if there is one.
fn publish_immediate(raw: &mut Raw, exchange: &[u8], key: &str, properties: Properties) -> String {
    let routing_key = key.as_bytes();
    let mut frames =
        encoded(1, BasicPublish { exchange, routing_key, mandatory: false, immediate: true });
    leveret::message::frame::write_header(&mut frames, 1, 0, |out| properties.encode(out));
    raw.write(&frames);
    if exchange != MOVE_EXCHANGE {
        return raw.attempt(BasicQos::default()).err().map(|(_, text)| text).unwrap_or_default();
    }
    match raw.method() {
        Method::BasicReturn(_) => raw.body().map(|_| String::new()).unwrap(),
        Method::ChannelClose(close) => String::from_utf8_lossy(close.reply_text).into(),
        other => panic!("{}", other.name()),
    }
}

#[test]
fn publishing_under_the_name_of_an_exchange_takes_the_rights_to_route_from_it() {
    let broker = Broker::start();
    let (client, api) = (broker.client(), broker.api());
    client.queue("q");
    client.exchange("x", "topic");
    api.put("exchanges/%2F/inner", json!({"type": "fanout", "internal": true}));
    let permit = |configure: &str, write: &str, read: &str| {
        let rights = json!({"configure": configure, "write": write, "read": read});
        api.put("permissions/%2F/guest", rights);
    };
    let chosen = || {
        let mut raw = broker.raw();
        assert_eq!(publish_immediate(&mut raw, MOVE_EXCHANGE, "q", Properties::default()), "");
        raw
    };
    let refusal = |exchange: &str, key, properties| {
        publish_immediate(&mut chosen(), exchange.as_bytes(), key, properties)
    };
    let refuses = |exchange, key, words| {
        let text = refusal(exchange, key, Properties::default());
        assert!(text.contains(words), "{exchange} {key}: {text:?}");
    };

    permit("^$", "^(q|x|inner|gone)$", "^(x|inner|gone)$");
    assert_eq!(refusal("x", "k", Properties::default()), "");
    refuses("inner", "k", "configure access to exchange 'inner'");
    refuses("gone", "k", "configure access to exchange 'gone'");
    refuses("", "q", "write access to exchange 'amq.default'");
    let of_another = Properties { user_id: Some(b"ann"), ..Default::default() };
    assert!(refusal("x", "k", of_another).contains("user_id"));
    permit("^$", "^q$", "^x$");
    refuses("x", "k", "write access to exchange 'x'");
    permit("^$", "^(q|x)$", "^$");
    refuses("x", "k", "read access to exchange 'x'");

    permit(".*", ".*", ".*");
    assert_eq!(refusal("inner", "k", Properties::default()), "");
    assert_eq!(refusal("gone", "k", Properties::default()), "");
    let topics = json!({"exchange": "x", "write": "^(both|written)$", "read": "^(both|read)$"});
    api.put("topic-permissions/%2F/guest", topics);
    assert_eq!(refusal("x", "both", Properties::default()), "");
    refuses("x", "read", "write access to topic 'read'");
    refuses("x", "written", "read access to topic 'written'");
    let mut copies = ArrayBuf::default();
    copies.push("read");
    let headers = TableBuf::default().with("CC", Field::Array(copies.as_array()));
    let with_copy = Properties { headers: Some(headers.as_table()), ..Default::default() };
    assert!(refusal("x", "both", with_copy).contains("topic 'read'"));

    let mut chosen_earlier = chosen();
    permit(".*", "^x$", ".*");
    for (raw, exchange, key) in
        [(&mut broker.raw(), MOVE_EXCHANGE, "q"), (&mut chosen_earlier, b"x", "both")]
    {
        let text = publish_immediate(raw, exchange, key, Properties::default());
        assert!(text.contains("write access to queue 'q'"), "{text}");
    }
    client.await_count("q", 4);
}

#[test]
fn immediate_is_refused_until_a_queue_is_chosen_and_in_a_transaction() {
    let broker = Broker::start();
    broker.client().queue("q");
    let (unchosen, mut transacted) = (broker.raw(), broker.raw());
    publish_immediate(&mut transacted, MOVE_EXCHANGE, "q", Properties::default());
    transacted.must(TxSelect {});
    for mut raw in [unchosen, transacted] {
        let text = publish_immediate(&mut raw, b"", "q", Properties::default());
        assert!(text.contains("NOT_IMPLEMENTED"), "{text}");
    }
}
