//! What a faulty broker does is caught, and named for what it is.

use std::time::Duration;

use leveret::protocol::amqp091::codec::Encode;
use leveret::protocol::amqp091::codec::method::ChannelClose;

use crate::proxy::{self, Fault};
use crate::{Finished, Server, perf};

fn through(fault: Fault, victim: usize, options: &str) -> Finished {
    let server = Server::start();
    let port = proxy::start(server.port, fault, victim);
    perf(&format!("-h amqp://127.0.0.1:{port} -a -C 1000 {options}"))
}

/// A message that never comes is waited for in vain, so those runs have little patience.
const IMPATIENT: &str = "--patience 3";

#[test]
fn faithful_proxy_passes_every_check() {
    let finished = through(Fault::None, 0, "-c 100");
    assert!(finished.is_success, "{}", finished.text);
    assert_eq!(finished.checks("passed").len(), 6);
    assert_eq!(finished.run()["delivered"], 1000);
}

#[test]
fn dropped_message_is_lost_even_if_it_is_the_last() {
    for victim in [500, 999] {
        let finished = through(Fault::Drop, victim, IMPATIENT);
        assert_eq!((finished.is_success, finished.breaches()), (false, vec![("lost", 1)]));
        assert!(finished.text.contains("BREACH: 1 lost"), "{}", finished.text);
    }
}

#[test]
fn repeated_message_is_caught() {
    let finished = through(Fault::Repeat, 500, "");
    assert_eq!((finished.is_success, finished.breaches()), (false, vec![("repeated", 1)]));
}

#[test]
fn swapped_messages_are_caught() {
    let finished = through(Fault::Swap, 500, "");
    assert_eq!((finished.is_success, finished.breaches()), (false, vec![("reordered", 1)]));
}

#[test]
fn swap_is_no_breach_where_priorities_allow_it() {
    let finished = through(Fault::Swap, 500, "-qa x-max-priority=5");
    assert!(finished.is_success, "{}", finished.text);
    assert!(
        finished.text.contains("Not checked: reordered, since priorities"),
        "{}",
        finished.text
    );
}

#[test]
fn flipped_bit_is_caught_and_leaves_its_message_missing() {
    let finished = through(Fault::Flip(63), 500, &format!("-s 64 {IMPATIENT}"));
    assert_eq!(finished.breaches(), [("lost", 1), ("corrupt", 1)]);
    assert!(!finished.is_success);
}

/// With one message in flight, a generator that timed from the actual send would see the stall in
/// one sample of a thousand. Here it must show in the 500 that fell due meanwhile.
#[test]
fn stall_shows_in_every_message_that_it_held_up() {
    let finished = through(Fault::Stall(Duration::from_millis(500)), 100, "-r 1000 --in-flight 1");
    assert!(finished.is_success, "{}", finished.text);
    let millis = |name| finished.run()["delivery_latency"][name].as_f64().unwrap() / 1e3;
    assert!(millis("max") >= 500.0 && millis("p99") >= 480.0, "{}", finished.text);
    assert!(millis("p90") >= 390.0, "{}", finished.text);
}

#[test]
fn broker_that_hangs_up_gives_an_error_and_the_results_so_far() {
    let finished = through(Fault::HangUp, 300, "--in-flight 1");
    assert!(!finished.is_success);
    assert!(finished.text.contains("FAILED: consumer 0: the broker hung up"), "{}", finished.text);
    assert_eq!((finished.run()["delivered"].as_u64(), finished.breaches()), (Some(300), vec![]));
}

#[test]
fn closed_channel_is_reported_in_the_words_of_the_broker() {
    let close = |out: &mut Vec<u8>| {
        let reply_text = b"PRECONDITION_FAILED - \x1b[2Jtimed out";
        ChannelClose { reply_code: 406, reply_text, ..Default::default() }.encode(1, out);
    };
    let finished = through(Fault::Insert(close), 300, "");
    let expected = "the broker closed the channel: 406 PRECONDITION_FAILED -  [2Jtimed out";
    assert!(!finished.is_success && finished.text.contains(expected), "{}", finished.text);
    assert_eq!(finished.run()["delivered"], 300);
}

#[test]
fn publisher_goes_on_after_its_socket_was_full() {
    let finished = through(Fault::Stall(Duration::from_millis(300)), 0, "-s 60000 --in-flight 0");
    assert_eq!(finished.run()["delivered"], 1000, "{}", finished.text);
}

/// The broker's answers wait during the pause as well, so it is the deliveries that tell: they
/// would not be late if the publisher went on.
#[test]
fn blocked_publisher_waits_until_it_is_unblocked() {
    let finished = through(Fault::Block(Duration::from_millis(500)), 0, "-r 1000 -c 1000");
    assert!(
        finished.is_success && finished.text.contains("connection.blocked"),
        "{}",
        finished.text
    );
    let slowest = finished.run()["delivery_latency"]["max"].as_f64().unwrap();
    assert!(slowest >= 400_000.0, "{}", finished.text);
}

#[test]
fn silent_broker_is_noticed_by_its_missing_heartbeats() {
    let finished = through(Fault::Stall(Duration::from_secs(3600)), 10, "-b 2");
    assert!(!finished.is_success && finished.text.contains("heartbeats"), "{}", finished.text);
}
