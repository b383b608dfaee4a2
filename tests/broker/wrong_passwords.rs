//! Wrong passwords slow their source. Only lower bounds on time are asserted, which load cannot
//! break.

use std::thread;
use std::time::{Duration, Instant};

use leveret::base::limits::{
    GUESS_DELAY_MS, GUESS_REPEAT_MS, GUESS_WINDOW_MS, GUESSES_FREE, TICK_MS,
};
use leveret::protocol::amqp091::codec::Method;

use crate::harness::{Broker, Raw};

const GUESSES: u64 = 40;

/// Makes all guesses at once, and then logs in.
fn assert_slowed(is_let_in: impl Fn(&str) -> bool + Sync) {
    let (start, is_let_in) = (Instant::now(), &is_let_in);
    thread::scope(|scope| {
        for guess in 0..GUESSES {
            scope.spawn(move || assert!(!is_let_in(&guess.to_string())));
        }
    });
    let guessed = Instant::now();
    assert!(is_let_in("guest"));
    // A shard answers at a tick, which may come at once.
    let delay = Duration::from_millis((GUESSES - GUESSES_FREE) * GUESS_DELAY_MS - TICK_MS);
    let may_be_forgotten = start.elapsed() > Duration::from_millis(GUESS_WINDOW_MS - TICK_MS);
    assert!(guessed.elapsed() >= delay || may_be_forgotten, "{:?}", guessed.elapsed());
}

#[test]
fn guesses_on_all_cores_delay_even_the_right_password_and_do_not_lock_it_out() {
    let broker = Broker::start();
    let address = broker.address();
    assert_slowed(|password| {
        matches!(Raw::connect(address).log_in("guest", password), Method::ConnectionTune(_))
    });
}

#[test]
fn guesses_over_http_delay_even_the_right_password_and_do_not_lock_it_out() {
    let broker = Broker::start();
    let api = broker.api();
    assert_slowed(|password| match api.user("guest", password).status("GET", "whoami") {
        200 => true,
        401 => false,
        other => panic!("{other}"),
    });
}

#[test]
fn hundreds_of_guesses_that_wait_under_a_name_do_not_keep_its_user_out() {
    let broker = Broker::start();
    let guess = |number: usize| {
        let mut raw = Raw::connect(broker.address());
        raw.send_login("guest", &number.to_string());
        raw
    };
    let _waiting: Vec<_> = (0..500).map(guess).collect();
    let mut user = Raw::connect(broker.address());
    assert!(matches!(user.log_in("guest", "guest"), Method::ConnectionTune(_)));
}

#[test]
fn the_same_wrong_password_is_refused_slowly() {
    let broker = Broker::start();
    let (stale, start) = (broker.api().user("guest", "outdated"), Instant::now());
    assert_eq!([(); 3].map(|()| stale.status("GET", "whoami")), [401; 3]);
    assert!(start.elapsed() >= Duration::from_millis(2 * GUESS_REPEAT_MS));
}
