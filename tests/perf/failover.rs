//! A lost connection goes to the next URI, and every message is still checked.

use leveret::protocol::amqp091::codec::Encode;
use leveret::protocol::amqp091::codec::method::ConnectionClose;
use serde_json::Value;

use crate::proxy::{self, Fault};
use crate::{Finished, Server, perf};

/// Runs against one broker with a proxy for each URI. The first publisher and the first consumer
/// begin at the first.
fn through(faults: &[Fault], options: &str) -> Finished {
    let server = Server::start();
    let uri =
        |fault: &Fault| format!("amqp://127.0.0.1:{}", proxy::start(server.port, *fault, 300));
    let uris: Vec<_> = faults.iter().map(uri).collect();
    perf(&format!("-h {} -C 1000 {options}", uris.join(",")))
}

/// The figures of a run that passed every check.
fn failover(finished: &Finished) -> &Value {
    assert!(finished.is_success && finished.checks("passed").len() == 6, "{}", finished.text);
    assert_eq!(finished.run()["published"], finished.run()["confirmed"], "{}", finished.text);
    &finished.run()["failover"]
}

fn close_with<const CODE: u16>(out: &mut Vec<u8>) {
    ConnectionClose { reply_code: CODE, ..Default::default() }.encode(0, out);
}

#[test]
fn consumer_subscribes_at_the_next_uri_and_its_repeats_are_counted() {
    for fault in [Fault::HangUp, Fault::Insert(close_with::<320>)] {
        // The last 20 of the 300 deliveries have no ack.
        let finished = through(&[fault, Fault::None], "-c 50 -q 100 -A 40 -D 1000");
        let failover = failover(&finished);
        assert!(failover["reconnections"] == 1 && failover["resent"] == 0, "{failover}");
        assert!(failover["repeated"].as_u64() >= Some(20), "{failover}");
        let (stayed, moved) = (&failover["stayed"], &failover["moved"]);
        assert!(stayed["confirms"].is_number() && stayed["deliveries"].is_null(), "{failover}");
        assert!(moved["confirms"].is_null() && moved["deliveries"].is_number(), "{failover}");
        assert!(finished.text.contains("connections that moved (1): "), "{}", finished.text);
    }
}

#[test]
fn consumer_of_a_stream_goes_on_where_it_stopped() {
    let finished = through(&[Fault::HangUp, Fault::None], "-c 50 --stream-queue");
    assert!(failover(&finished)["reconnections"] == 1 && finished.run()["delivered"] == 1000);
}

#[test]
fn publisher_sends_what_was_unconfirmed_again_at_the_next_uri() {
    for options in ["-c 50", "-m 50", "-c 50 -X 2 -y 3 --queues 3 --keys 7"] {
        let finished = through(&[Fault::HangUpOnPublisher, Fault::None], options);
        let failover = failover(&finished);
        assert!(failover["reconnections"] == 1 && failover["resent"].as_u64() >= Some(50));
        assert!(failover["moved"]["confirms"].is_number(), "{failover}");
    }
}

#[test]
fn nacked_message_is_sent_again() {
    let finished = through(&[Fault::Nack, Fault::None], "-c 50");
    let (failover, nacked) = (failover(&finished), &finished.run()["nacked"]);
    assert!(nacked.as_u64() > Some(0) && failover["resent"] == *nacked, "{}", finished.text);
}

#[test]
fn faults_of_the_broker_are_still_breaches_after_a_failover() {
    for (fault, breach) in [(Fault::Repeat, "repeated"), (Fault::Drop, "lost")] {
        // The second consumer is at the second URI.
        let finished = through(&[Fault::HangUpOnPublisher, fault], "-c 50 -y 2 -a --patience 3");
        assert_eq!(finished.run()["failover"]["reconnections"], 1, "{}", finished.text);
        assert_eq!(finished.breaches(), [(breach, 1)], "{}", finished.text);
    }
}

#[test]
fn loss_is_not_checked_once_a_consumer_without_acks_has_moved() {
    let finished = through(&[Fault::HangUp, Fault::None], "-c 50 -a");
    let excuse = "Not checked: lost, since a consumer without acks reconnected";
    assert!(finished.is_success && finished.text.contains(excuse), "{}", finished.text);
}

#[test]
fn single_uri_is_tried_again_if_a_flag_asks_for_it() {
    let finished = through(&[Fault::HangUp], "-c 50 -q 10 --reconnect");
    assert!(failover(&finished)["reconnections"].as_u64() >= Some(3), "{}", finished.text);
}

#[test]
fn other_closes_and_disabled_recovery_end_the_run() {
    for (fault, options) in [(Fault::Insert(close_with::<541>), ""), (Fault::HangUp, "-dcr")] {
        let finished = through(&[fault, Fault::None], options);
        assert!(finished.text.contains("FAILED: consumer 0: the "), "{}", finished.text);
    }
}
